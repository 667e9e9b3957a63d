// What a JSON Schema says about one value. Several schemas may speak of it at once, through $ref,
// allOf and the branch of an anyOf, and it must obey them all.
#pragma once

#include <optional>
#include <set>
#include <span>

#include "framework/grammar/numbers.h"
#include "framework/grammar/patterns.h"
#include "framework/io/json_writer.h"

namespace backspool {

/// Refuses a text that is no schema, or is past the limits on size and depth. `place` is what
/// messages call it.
JsonValue parse_schema(std::string_view text, const std::string& place);

/// It points into the root, which must outlive it. A keyword of the wrong type is refused.
class Schema {
 public:
  explicit Schema(const JsonValue& root) : Schema(Schema(&root, {}).with(root)) {}

  /// Equal for schemas that have the same parts.
  const std::vector<const JsonValue*>& identity() const { return parts_; }
  /// The branches of its first anyOf or oneOf, each joined with all the rest; none if it has none.
  /// A oneOf whose branches may overlap is refused. The rest below ignore both keywords.
  std::optional<std::vector<Schema>> branches() const;

  /// `integer` is among them whenever `number` is.
  std::set<std::string> types() const;
  /// The same, of all its branches together. A constant counts as its type.
  std::set<std::string> possible_types() const;
  /// What enum and const leave, if it has either.
  std::optional<std::vector<JsonValue>> constants() const;
  NumberRange numbers() const;
  StringRule strings() const;

  /// The properties in their order, and then any others that are required.
  std::vector<std::string> property_names() const;
  bool is_required(const std::string& name) const;
  /// Without a name, of any other property.
  Schema property(const std::optional<std::string>& name) const;
  Schema key() const;
  /// How many of an array's first items have schemas of their own.
  int64_t tuple_length() const;
  Schema item(int64_t place) const;

  /// Each part's value for a keyword.
  std::vector<const JsonValue*> all(const char* keyword) const;
  /// The tightest of the counts that the parts give.
  int64_t at_least(const char* keyword) const;
  int64_t at_most(const char* keyword) const;
  /// If it has one of these keywords.
  void refuse_any(std::initializer_list<const char*> keywords, std::string_view when = "") const;

 private:
  Schema(const JsonValue* root, std::vector<const JsonValue*> parts)
      : root_(root), parts_(std::move(parts)) {}

  Schema with(const JsonValue& part) const;
  void add(const JsonValue& part);
  /// Whether it is sure that no value obeys both.
  bool excludes(const Schema& other, int depth) const;
  bool allows(const JsonValue& constant) const;

  const JsonValue* root_;
  /// Objects, `false`, and the lists of the branches that have been chosen from.
  std::vector<const JsonValue*> parts_;
};

}  // namespace backspool
