// Reads a call's arguments, in each of the ways that templates write them.
#pragma once

#include <map>
#include <set>

#include "framework/chat/jinja/value.h"
#include "framework/chat/markers.h"
#include "framework/chat/reply_form.h"

namespace backspool {

/// The JSON types that each of a tool's parameters may have. One that is not listed may have any.
using ParameterTypes = std::map<std::string, std::set<std::string>>;

/// The JSON type that an argument without quotes is read as, if it may have these.
std::string type_of_bare_value(std::string_view text, const std::set<std::string>& types);

/// Each removes what it reads from the start of `text`. This reads a JSON object, or with a
/// `quote`, one that is written as `CallForm::Arguments::quoted`.
Found take_object(std::string_view& text, std::string_view quote, jinja::Value& object);
Found take_arguments(std::string_view& text, const CallForm& form, const ParameterTypes& types,
                     jinja::Value& arguments);

}  // namespace backspool
