// The filters, tests, methods and functions that a template can name. Any other is refused by name.
#pragma once

#include <ctime>
#include <map>
#include <optional>
#include <string_view>

#include "framework/chat/jinja/value.h"

namespace backspool::jinja {

/// A filter, a test or a method. It takes the value that it works on, and its other arguments.
using Builtin = Value (*)(const Value&, Arguments&);
using Builtins = std::map<std::string_view, Builtin>;

const Builtins& text_filters();
const Builtins& list_filters();

/// `value | name(arguments)`.
Value apply_filter(const std::string& name, const Value& value, Arguments arguments);
/// `value is name(arguments)`.
bool apply_test(const std::string& name, const Value& value, Arguments arguments);
/// Nothing if Python's type has no such method.
std::optional<Value> method_of(const Value& owner, const std::string& name);

/// `range`, `dict`, `raise_exception` and the like. `strftime_now` tells the time `now`.
std::optional<Value> global_function(const std::string& name, const std::tm& now);
/// What `dict(...)` and `namespace(...)` hold.
Entries entries_from(Arguments& arguments);

}  // namespace backspool::jinja
