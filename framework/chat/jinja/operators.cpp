#include "framework/chat/jinja/operators.h"

#include <algorithm>
#include <cmath>
#include <compare>

#include "framework/chat/jinja/builtins.h"
#include "framework/chat/jinja/printing.h"
#include "framework/chat/jinja/strings.h"
#include "framework/core/error.h"
#include "framework/core/reporting.h"

namespace backspool::jinja {
namespace {

[[noreturn]] void refuse_long_integer() { refuse("integers past 64 bits are not supported"); }

bool is_list_or_tuple(const Value& value) { return value.is(Kind::list) || value.is(Kind::tuple); }

int64_t on_integers(std::string_view sign, int64_t a, int64_t b) {
  int64_t result = 1;
  if (sign == "**") {
    for (; b > 0; --b) {
      spend(1);
      result = on_integers("*", result, a);
    }
    return result;
  }
  if (sign == "//" || sign == "%") {
    if (b == -1) return sign == "%" ? 0 : on_integers("-", 0, a);
    const bool rounds_down = a % b != 0 && (a < 0) != (b < 0);
    return sign == "%" ? a % b + (rounds_down ? b : 0) : a / b - (rounds_down ? 1 : 0);
  }
  if (sign == "+"   ? __builtin_add_overflow(a, b, &result)
      : sign == "-" ? __builtin_sub_overflow(a, b, &result)
                    : __builtin_mul_overflow(a, b, &result))
    refuse_long_integer();
  return result;
}

double on_reals(std::string_view sign, double a, double b) {
  if (sign == "+" || sign == "-") return sign == "+" ? a + b : a - b;
  if (sign == "*" || sign == "/") return sign == "*" ? a * b : a / b;
  if (sign == "**") {
    if (!std::isfinite(std::pow(a, b))) refuse("a power is not a finite real number");
    return std::pow(a, b);
  }
  double left = std::fmod(a, b);
  if (left != 0 && (left < 0) != (b < 0)) left += b;
  return sign == "%" ? std::copysign(left, b) : std::copysign(std::round((a - left) / b), a / b);
}

Value on_numbers(std::string_view sign, const Value& a, const Value& b) {
  if (!a.digits().empty() || !b.digits().empty()) refuse_long_integer();
  if ((sign[0] == '/' || sign == "%") && b.real() == 0) refuse("a number is divided by zero");
  if (a.is_whole() && b.is_whole() && sign != "/" && (sign != "**" || b.integer() >= 0))
    return on_integers(sign, a.integer(), b.integer());
  return on_reals(sign, a.real(), b.real());
}

Value joined(const Value& a, const Value& b) {
  if (a.is(Kind::string)) {
    const bool is_markup = a.is_markup() || b.is_markup();
    Buffer text;
    for (const Value* part : {&a, &b})
      is_markup && !part->is_markup() ? text << escape_html(part->string())
                                      : text << part->string();
    return Value(text.take()).as_markup(is_markup);
  }
  List items = a.items();
  items.insert(items.end(), b.items().begin(), b.items().end());
  return {std::move(items), a.kind()};
}

Value repeated(const Value& sequence, int64_t times) {
  if (sequence.is(Kind::string))
    return Value(repeat(sequence.string(), times)).as_markup(sequence.is_markup());
  List items;
  Held held;
  for (int64_t i = 0; i < times && sequence.is_true(); ++i) {
    held.add(sequence.length() * static_cast<int64_t>(sizeof(Value)));
    items.insert(items.end(), sequence.items().begin(), sequence.items().end());
  }
  return {std::move(items), sequence.kind()};
}

std::partial_ordering order_of(const Value& a, const Value& b) {
  spend(1);
  if (a.is_whole() && b.is_whole()) return a.integer() <=> b.integer();
  if (a.is_number() && b.is_number()) return a.real() <=> b.real();
  if (a.is(Kind::string) && b.is(Kind::string)) {
    spend(std::ssize(a.string()) / 256);
    return a.string() <=> b.string();
  }
  if (!is_list_or_tuple(a) || a.kind() != b.kind())
    (a.is_null() ? a : b).refuse_for("this comparison");
  const auto [left, right] = std::ranges::mismatch(a.items(), b.items());
  if (left != a.items().end() && right != b.items().end()) return order_of(*left, *right);
  return a.length() <=> b.length();
}

bool contains(const Value& whole, const Value& part) {
  if (whole.is(Kind::string)) return find_text(whole.string(), part.string()) != std::string::npos;
  if (whole.is(Kind::dict)) return whole.find(part) != nullptr;
  if (whole.is(Kind::none)) whole.refuse_for("in");
  for (Cursor cursor(whole); const std::optional<Value> item = cursor.next();) {
    if (*item == part) return true;
  }
  return false;
}

std::optional<Value> entry_of(const Value& owner, const Value& key) {
  if (owner.is(Kind::undefined)) owner.refuse_for("a look-up");
  if (owner.is(Kind::dict) && !key.is(Kind::list) && !key.is(Kind::dict)) {
    if (const Value* found = owner.find(key)) return *found;
  }
  if (!key.is_whole() || owner.kind() < Kind::string || owner.kind() > Kind::range) return {};
  const int64_t length = owner.length(), at = key.integer() + (key.integer() < 0 ? length : 0);
  if (at < 0 || at >= length) return {};
  if (owner.has_items()) return owner.items()[at];
  const std::string& text = owner.string();
  return Value(character_at(text, offset_of(text, at))).as_markup(owner.is_markup());
}

std::optional<Value> member_of(const Value& owner, const Value& name) {
  if (!name.is(Kind::string)) return {};
  if (!owner.is(Kind::object)) return method_of(owner, name.string());
  const Object& object = owner.object();
  if (object.attribute) return object.attribute(name.string());
  // The sandbox hides what Python takes for private.
  if (!object.fields || name.string().starts_with('_')) return {};
  if (const Value* found = find(*object.fields, name)) return *found;
  return {};
}

Value missing(const Value& key) {
  const std::string name = key.is(Kind::string) ? key.string().substr(0, 50)
                           : key.is_number()    ? to_repr(key)
                                                : "?";
  return Value::undefined(fmt::format("there is no attribute or item {}", excerpt(name)));
}

}  // namespace

Value calculate(std::string_view sign, const Value& a, const Value& b) {
  if (sign == "~") return to_text(a) + to_text(b);
  if (a.is_number() && b.is_number()) return on_numbers(sign, a, b);
  const auto is_joinable = [](const Value& v) { return v.is(Kind::string) || is_list_or_tuple(v); };
  if (sign == "+" && is_joinable(a) && a.kind() == b.kind()) return joined(a, b);
  if (sign == "*" && is_joinable(a) && b.is_whole()) return repeated(a, b.integer());
  if (sign == "*" && is_joinable(b) && a.is_whole()) return repeated(b, a.integer());
  if (sign == "%" && a.is(Kind::string) && !a.is_markup()) return format_percent(a.string(), b);
  (a.is_null() || (b.is(Kind::string) && !a.is(Kind::string)) ? a : b)
      .refuse_for(fmt::format("this {}", sign));
}

bool compare(std::string_view sign, const Value& a, const Value& b) {
  if (sign == "==" || sign == "!=") return (a == b) == (sign == "==");
  if (sign.ends_with("in")) return contains(b, a) == (sign == "in");
  const std::partial_ordering order = order_of(a, b);
  return (sign[0] == '<' ? std::is_lt(order) : std::is_gt(order)) ||
         (sign.ends_with('=') && std::is_eq(order));
}

Value truncated(const Value& number) {
  if (number.is_whole()) return number.integer();
  if (!(std::abs(number.real()) < 0x1p63)) refuse_long_integer();
  return static_cast<int64_t>(number.real());
}

void sort_by_first(Entries& pairs, bool descends) {
  std::ranges::stable_sort(pairs, [&](const auto& a, const auto& b) {
    const std::partial_ordering order = order_of(a.first, b.first);
    if (order == std::partial_ordering::unordered) refuse("NaN cannot be sorted");
    return descends ? std::is_gt(order) : std::is_lt(order);
  });
}

Value attribute_of(const Value& owner, const Value& name) {
  std::optional<Value> found = member_of(owner, name);
  if (!found) found = entry_of(owner, name);
  return found ? std::move(*found) : missing(name);
}

Value item_of(const Value& owner, const Value& key) {
  std::optional<Value> found = entry_of(owner, key);
  if (!found) found = member_of(owner, key);
  return found ? std::move(*found) : missing(key);
}

Value slice_of(const Value& owner, const Value& start, const Value& stop, const Value& step) {
  if (owner.kind() < Kind::string || owner.kind() > Kind::range) owner.refuse_for("a slice");
  const int64_t length = owner.length();
  const int64_t stride =
      step.is(Kind::none) ? 1 : std::clamp(step.integer(), -length - 1, length + 1);
  if (stride == 0) refuse("a slice has a step of zero");
  const int64_t lowest = stride > 0 ? 0 : -1, highest = lowest + length;
  const auto bound = [&](const Value& given, int64_t usual) {
    if (given.is(Kind::none)) return usual;
    return std::clamp(given.integer() + (given.integer() < 0 ? length : 0), lowest, highest);
  };
  const int64_t first = bound(start, stride > 0 ? lowest : highest);
  const int64_t end = bound(stop, stride > 0 ? highest : lowest);
  if (owner.is(Kind::string) && stride == 1) {
    const std::string_view rest =
        std::string_view(owner.string()).substr(offset_of(owner.string(), first));
    return Value(rest.substr(0, offset_of(rest, end - first))).as_markup(owner.is_markup());
  }
  const Value all = owner.has_items() ? owner : list_of(owner);
  List items;
  for (int64_t at = first; stride > 0 ? at < end : at > end; at += stride)
    items.push_back(all.items()[at]);
  if (owner.has_items()) return {std::move(items), owner.kind()};
  std::string text;
  for (const Value& character : items) text += character.string();
  return Value(std::move(text)).as_markup(owner.is_markup());
}

Value call(const Value& callee, Arguments arguments) {
  if (!callee.is(Kind::object) || !callee.object().call) callee.refuse_for("a call");
  Value result = callee.object().call(arguments);
  arguments.check_taken(callee.object().name);
  return result;
}

}  // namespace backspool::jinja
