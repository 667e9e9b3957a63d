// The Python values that a template works on. As in transformers' sandbox, lists and dicts never
// change, so copies share their contents, and threads may share what they pass in.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "framework/chat/jinja/budget.h"

namespace backspool::jinja {

enum class Kind : uint8_t {
  undefined,  ///< It prints as nothing, is false and is empty. Any other use is an error.
  none,
  boolean,
  integer,
  real,
  string,
  list,
  tuple,
  range,
  view,       ///< A dict's keys, values or items.
  generator,  ///< What `map` and `select` give: always true, without a length, and read once.
  dict,
  object
};

class Value;
class Arguments;
struct Object;
using List = std::vector<Value>;
/// In the order of insertion, with distinct keys.
using Entries = std::vector<std::pair<Value, Value>>;

class Value {
 public:
  Value() = default;
  Value(bool flag) : kind_(Kind::boolean), integer_(flag ? 1 : 0) {}
  Value(int64_t number) : kind_(Kind::integer), integer_(number) {}
  Value(int number) : Value(int64_t{number}) {}
  Value(double number) : kind_(Kind::real), real_(number) {}
  Value(std::string text);
  Value(std::string_view text) : Value(std::string(text)) {}
  Value(const char* text) : Value(std::string(text)) {}
  Value(List items, Kind kind = Kind::list);
  Value(Entries entries);
  /// `depth` is that of the values that the object keeps alive.
  Value(std::shared_ptr<Object> object, int depth);

  static Value none();
  /// `cause` is the error that its use gives.
  static Value undefined(std::string cause);
  /// An integer past 64 bits. It prints exactly, and is otherwise a float.
  static Value long_integer(double nearest, std::string digits);
  /// `text` is valid JSON. Objects keep the order of their keys.
  static Value from_json(std::string_view text);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_null() const { return kind_ <= Kind::none; }
  bool is_whole() const { return is(Kind::boolean) || is(Kind::integer); }
  bool is_number() const { return is_whole() || is(Kind::real); }
  bool has_items() const { return kind_ >= Kind::list && kind_ <= Kind::generator; }
  bool is_true() const;
  int depth() const { return depth_; }

  /// The `safe` filter marks a string as HTML, and `+` then escapes whatever is joined to it.
  bool is_markup() const { return is_markup_; }
  Value as_markup(bool is_markup = true) const;

  // Each refuses another kind.
  int64_t integer() const;
  double real() const;
  const std::string& string() const;
  const List& items() const;
  const Entries& entries() const;
  Object& object() const;

  int64_t length() const;
  /// A dict's entry; null if it has none.
  const Value* find(const Value& key) const;
  /// Of a long integer; otherwise empty.
  std::string_view digits() const;
  /// "<action> cannot take a list", or the cause of an undefined value.
  [[noreturn]] void refuse_for(std::string_view action) const;

 private:
  friend class Cursor;
  struct Text;
  struct Sequence;
  struct Mapping;

  void set_depth(int inner);

  Kind kind_ = Kind::undefined;
  bool is_markup_ = false;
  int depth_ = 0;
  int64_t integer_ = 0;
  double real_ = 0;
  std::shared_ptr<void> shared_;
};

/// A function, a macro, a namespace or `loop`.
struct Object {
  std::string name;  ///< For messages.
  std::function<Value(Arguments&)> call;
  std::function<std::optional<Value>(const std::string&)> attribute;
  std::optional<Entries> fields;  ///< Of a namespace, the one thing that a template can change.
  Held held{256};
};

Value make_function(std::string name, std::function<Value(Arguments&)> call, int depth = 0);

/// Python's iteration: over items, a string's characters or a dict's keys.
class Cursor {
 public:
  explicit Cursor(Value source);
  std::optional<Value> next();

 private:
  Value source_;
  size_t at_ = 0;
};

List list_of(const Value& iterable);
const Value* find(const Entries& entries, const Value& key);
void put(Entries& entries, Value key, Value value);

/// What a call passes. The callee takes its parameters in order.
class Arguments {
 public:
  List positional;
  Entries named;

  std::optional<Value> take_if_given(std::string_view name);
  Value take(std::string_view name);
  Value take(std::string_view name, const Value& fallback);
  /// All that has not been taken.
  Arguments rest();
  /// Refuses what has not been taken.
  void check_taken(std::string_view callee) const;

 private:
  size_t taken_ = 0;
};

/// Python's `str`, `repr` and `==`.
std::string to_text(const Value& value);
std::string to_repr(const Value& value);
bool operator==(const Value& a, const Value& b);

}  // namespace backspool::jinja
