#include "framework/chat/jinja/value.h"

#include <algorithm>
#include <array>

#include "framework/chat/jinja/strings.h"
#include "framework/core/error.h"

namespace backspool::jinja {
namespace {

/// Values are compared, printed and freed recursively.
constexpr int kDeepestValue = 200;
constexpr int64_t kBytesOfValue = sizeof(Value);

}  // namespace

struct Value::Text {
  explicit Text(std::string from) : text(std::move(from)) {}
  std::string text;
  Held held{2 * kBytesOfValue + std::ssize(text)};
};

struct Value::Sequence {
  explicit Sequence(List from) : items(std::move(from)) {}
  List items;
  size_t read = 0;  ///< Of a generator.
  Held held{kBytesOfValue * (2 + std::ssize(items))};
};

struct Value::Mapping {
  explicit Mapping(Entries from) : entries(std::move(from)) {}
  Entries entries;
  Held held{2 * kBytesOfValue * (1 + std::ssize(entries))};
};

Value::Value(std::string text)
    : kind_(Kind::string), shared_(std::make_shared<Text>(std::move(text))) {}

Value::Value(List items, Kind kind) : kind_(kind) {
  spend(std::ssize(items));
  for (const Value& item : items) set_depth(item.depth_);
  shared_ = std::make_shared<Sequence>(std::move(items));
}

Value::Value(Entries entries) : kind_(Kind::dict) {
  for (const auto& [key, value] : entries) set_depth(std::max(key.depth_, value.depth_));
  shared_ = std::make_shared<Mapping>(std::move(entries));
}

Value::Value(std::shared_ptr<Object> object, int depth)
    : kind_(Kind::object), shared_(std::move(object)) {
  set_depth(depth);
}

void Value::set_depth(int inner) {
  if (inner >= kDeepestValue) refuse("a value is nested more than {} deep", kDeepestValue);
  depth_ = std::max(depth_, inner + 1);
}

Value Value::none() {
  Value value;
  value.kind_ = Kind::none;
  return value;
}

Value Value::undefined(std::string cause) {
  Value value(std::move(cause));
  value.kind_ = Kind::undefined;
  return value;
}

Value Value::long_integer(double nearest, std::string digits) {
  Value value(nearest);
  value.shared_ = std::make_shared<Text>(std::move(digits));
  return value;
}

bool Value::is_true() const {
  if (is_number()) return real() != 0;
  if (is(Kind::string)) return !string().empty();
  return is(Kind::generator) || is(Kind::object) || (!is_null() && length() > 0);
}

Value Value::as_markup(bool is_markup) const {
  Value value = *this;
  value.is_markup_ = is_markup && is(Kind::string);
  return value;
}

int64_t Value::integer() const {
  if (!is_whole()) refuse_for("what needs an integer");
  return integer_;
}

double Value::real() const {
  if (!is_number()) refuse_for("what needs a number");
  return is_whole() ? static_cast<double>(integer_) : real_;
}

const std::string& Value::string() const {
  if (!is(Kind::string)) refuse_for("what needs a string");
  return static_cast<const Text*>(shared_.get())->text;
}

const List& Value::items() const {
  if (!has_items()) refuse_for("what needs a list");
  return static_cast<const Sequence*>(shared_.get())->items;
}

const Entries& Value::entries() const {
  if (!is(Kind::dict)) refuse_for("what needs a dict");
  return static_cast<const Mapping*>(shared_.get())->entries;
}

Object& Value::object() const {
  if (!is(Kind::object)) refuse_for("what needs a function or a namespace");
  return *static_cast<Object*>(shared_.get());
}

int64_t Value::length() const {
  if (is(Kind::undefined)) return 0;
  if (is(Kind::string)) return count_characters(string());
  if (is(Kind::dict)) return std::ssize(entries());
  if (!has_items() || is(Kind::generator)) refuse_for("length");
  return std::ssize(items());
}

const Value* Value::find(const Value& key) const { return jinja::find(entries(), key); }

std::string_view Value::digits() const {
  if (!is(Kind::real) || !shared_) return {};
  return static_cast<const Text*>(shared_.get())->text;
}

void Value::refuse_for(std::string_view action) const {
  constexpr std::array kNames = {
      "an undefined value", "none",   "a boolean", "an integer", "a float",
      "a string",           "a list", "a tuple",   "a range",    "a dict's view",
      "a generator",        "a dict"};
  if (is(Kind::undefined) && shared_) refuse("{}", static_cast<const Text*>(shared_.get())->text);
  refuse("{} cannot take {}", action,
         is(Kind::object) ? object().name : kNames.at(static_cast<size_t>(kind_)));
}

Value make_function(std::string name, std::function<Value(Arguments&)> call, int depth) {
  const auto object = std::make_shared<Object>();
  object->name = std::move(name);
  object->call = std::move(call);
  return {object, depth};
}

Cursor::Cursor(Value source) : source_(std::move(source)) {
  if (source_.is(Kind::none) || source_.is_number() || source_.is(Kind::object))
    source_.refuse_for("a loop");
}

std::optional<Value> Cursor::next() {
  spend(1);
  if (source_.is(Kind::string)) {
    const std::string_view character = character_at(source_.string(), at_);
    at_ += character.size();
    if (!character.empty()) return character;
  } else if (source_.is(Kind::dict)) {
    if (at_ < source_.entries().size()) return source_.entries()[at_++].first;
  } else if (source_.has_items()) {
    auto& sequence = *static_cast<Value::Sequence*>(source_.shared_.get());
    size_t& at = source_.is(Kind::generator) ? sequence.read : at_;
    if (at < sequence.items.size()) return sequence.items[at++];
  }
  return std::nullopt;
}

List list_of(const Value& iterable) {
  List items;
  for (Cursor cursor(iterable); std::optional<Value> item = cursor.next();)
    items.push_back(std::move(*item));
  return items;
}

const Value* find(const Entries& entries, const Value& key) {
  if (key.is(Kind::list) || key.is(Kind::dict)) key.refuse_for("a dict's key");
  for (const auto& [known, value] : entries) {
    if (known == key) return &value;
  }
  return nullptr;
}

void put(Entries& entries, Value key, Value value) {
  if (const Value* known = find(entries, key)) {
    *const_cast<Value*>(known) = std::move(value);
  } else {
    entries.emplace_back(std::move(key), std::move(value));
  }
}

bool operator==(const Value& a, const Value& b) {
  spend(1);
  if (a.is_whole() && b.is_whole()) return a.integer() == b.integer();
  if (a.is_number() && b.is_number()) return a.real() == b.real();
  if (a.kind() != b.kind()) return false;
  if (a.is_null()) return true;
  if (a.is(Kind::string)) {
    spend(std::min(std::ssize(a.string()), std::ssize(b.string())) / 256);
    return a.string() == b.string();
  }
  if (a.is(Kind::object)) return &a.object() == &b.object();
  if (a.is(Kind::view) || a.is(Kind::generator)) a.refuse_for("==");
  if (a.has_items()) return a.items() == b.items();
  return a.length() == b.length() && std::ranges::all_of(a.entries(), [&](const auto& entry) {
           const Value* other = b.find(entry.first);
           return other != nullptr && *other == entry.second;
         });
}

std::optional<Value> Arguments::take_if_given(std::string_view name) {
  if (taken_ < positional.size()) return positional[taken_++];
  spend(std::ssize(named));
  for (auto entry = named.begin(); entry != named.end(); ++entry) {
    if (entry->first.string() != name) continue;
    Value value = std::move(entry->second);
    named.erase(entry);
    return value;
  }
  return std::nullopt;
}

Value Arguments::take(std::string_view name) {
  std::optional<Value> value = take_if_given(name);
  if (!value) refuse("the argument {} is missing", name);
  return std::move(*value);
}

Value Arguments::take(std::string_view name, const Value& fallback) {
  return take_if_given(name).value_or(fallback);
}

Arguments Arguments::rest() {
  Arguments rest;
  rest.positional.assign(positional.begin() + static_cast<int64_t>(taken_), positional.end());
  rest.named = std::exchange(named, {});
  taken_ = positional.size();
  return rest;
}

void Arguments::check_taken(std::string_view callee) const {
  if (taken_ < positional.size()) refuse("{} is given too many arguments", callee);
  if (!named.empty()) refuse("{} does not take the argument {}", callee, to_repr(named[0].first));
}

}  // namespace backspool::jinja
