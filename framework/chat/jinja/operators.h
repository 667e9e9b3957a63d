// What a template's operators do, by Python's rules and the sandbox's.
#pragma once

#include <string_view>

#include "framework/chat/jinja/value.h"

namespace backspool::jinja {

/// One of + - * / // % ** and ~.
Value calculate(std::string_view sign, const Value& a, const Value& b);
/// One of == != < <= > >=, "in" and "not in".
bool compare(std::string_view sign, const Value& a, const Value& b);
/// Python's `int` of a number.
Value truncated(const Value& number);
/// It is stable, also when it descends.
void sort_by_first(Entries& pairs, bool descends = false);

/// `owner.name`: a method if there is one, and otherwise an entry.
Value attribute_of(const Value& owner, const Value& name);
/// `owner[key]`: an entry if there is one, and otherwise a method.
Value item_of(const Value& owner, const Value& key);
/// What is left out is none.
Value slice_of(const Value& owner, const Value& start, const Value& stop, const Value& step);
Value call(const Value& callee, Arguments arguments);

}  // namespace backspool::jinja
