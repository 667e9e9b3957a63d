// What may follow `is`.
#include "framework/chat/jinja/builtins.h"
#include "framework/chat/jinja/operators.h"
#include "framework/chat/jinja/strings.h"
#include "framework/core/error.h"

namespace backspool::jinja {
namespace {

/// Whether it is of one of these kinds.
template <Kind... kKinds>
Value kind_test(const Value& value, Arguments& /*a*/) {
  return (value.is(kKinds) || ...);
}

Value iterable_test(const Value& value, Arguments& /*a*/) {
  return !value.is(Kind::none) && !value.is_number() && !value.is(Kind::object);
}

Value callable_test(const Value& value, Arguments& /*a*/) {
  return value.is(Kind::undefined) || (value.is(Kind::object) && value.object().call);
}

Value sameas_test(const Value& value, Arguments& a) {
  const Value other = a.take("other");
  if (value.kind() != other.kind() || value != other) return false;
  if (!value.is(Kind::none) && !value.is(Kind::boolean)) value.refuse_for("sameas");
  return true;
}

Value leaves(const Value& value, const Value& divisor, int remainder) {
  return calculate("%", value, divisor) == Value(remainder);
}

const Builtins& tests() {
  using enum Kind;
  static const Builtins kTests = {
      {"boolean", kind_test<boolean>},
      {"callable", callable_test},
      {"defined", [](auto& v, auto&) -> Value { return !v.is(undefined); }},
      {"divisibleby", [](auto& v, auto& a) { return leaves(v, a.take("num"), 0); }},
      {"escaped", [](auto& v, auto&) -> Value { return v.is_markup(); }},
      {"even", [](auto& v, auto&) { return leaves(v, 2, 0); }},
      {"false", [](auto& v, auto&) -> Value { return v.is(boolean) && !v.is_true(); }},
      {"float", [](auto& v, auto&) -> Value { return v.is(real) && v.digits().empty(); }},
      {"integer", [](auto& v, auto&) -> Value { return v.is(integer) || !v.digits().empty(); }},
      {"iterable", iterable_test},
      {"lower", [](auto& v, auto&) -> Value { return has_only_case(to_text(v), false); }},
      {"mapping", kind_test<dict>},
      {"none", kind_test<none>},
      {"number", kind_test<boolean, integer, real>},
      {"odd", [](auto& v, auto&) { return leaves(v, 2, 1); }},
      {"sameas", sameas_test},
      {"sequence", kind_test<undefined, string, list, tuple, range, dict>},
      {"string", kind_test<string>},
      {"true", [](auto& v, auto&) -> Value { return v.is(boolean) && v.is_true(); }},
      {"undefined", kind_test<undefined>},
      {"upper", [](auto& v, auto&) -> Value { return has_only_case(to_text(v), true); }}};
  return kTests;
}

}  // namespace

bool apply_test(const std::string& name, const Value& value, Arguments arguments) {
  static const std::map<std::string_view, std::string_view> kComparisons = {
      {"==", "=="}, {"eq", "=="}, {"equalto", "=="},    {"!=", "!="}, {"ne", "!="}, {"<", "<"},
      {"lt", "<"},  {"<=", "<="}, {"lessthan", "<"},    {"le", "<="}, {">", ">"},   {"gt", ">"},
      {">=", ">="}, {"ge", ">="}, {"greaterthan", ">"}, {"in", "in"}};
  const bool compares = kComparisons.contains(name);
  if (!compares && !tests().contains(name))
    refuse("the test {} is not supported", to_repr(name.substr(0, 50)));
  const bool holds = compares ? compare(kComparisons.at(name), value, arguments.take("other"))
                              : tests().at(name)(value, arguments).is_true();
  arguments.check_taken(name);
  return holds;
}

}  // namespace backspool::jinja
