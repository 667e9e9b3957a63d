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

/// A whole schema, and what its parts cannot tell by themselves.
struct SchemaDocument {
  /// Refuses a text that is no schema, or is past the limits on size and depth.
  SchemaDocument(std::string_view text, Effort& work);
  SchemaDocument(const SchemaDocument&) = delete;
  SchemaDocument& operator=(const SchemaDocument&) = delete;

  Effort& effort;
  JsonValue root;
  int draft = 2020;  ///< The oldest that a `$schema` names.
  /// For each part that has a `$ref`, the nearest around it that has an `$id`, or else the root.
  std::map<const JsonValue*, const JsonValue*> bases;
  /// The doubles that stand in for its integers of more than 64 bits.
  std::set<double> rounded;
};

/// It points into the document, which must outlive it. A keyword of the wrong type is refused.
class Schema {
 public:
  explicit Schema(const SchemaDocument& document) : Schema(&document, {}) { add(document.root); }

  /// Equal for schemas that have the same parts.
  const std::vector<const JsonValue*>& identity() const { return parts_; }
  /// Its branches, and theirs in turn, down to those that have none.
  std::vector<Schema> leaves() const;
  /// The branches of its first anyOf or oneOf, each joined with all the rest; none if it has none.
  /// A oneOf whose branches may overlap is refused. The rest below ignore both keywords.
  std::optional<std::vector<Schema>> branches() const;

  /// `integer` is among them whenever `number` is.
  std::set<std::string> types() const;
  /// The same, of all its branches together. A constant counts as its type.
  std::set<std::string> possible_types() const;
  /// Those of which every value obeys some branch. It leaves out strings, and may miss others.
  std::set<std::string> free_types() const;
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
  Schema(const SchemaDocument* document, std::vector<const JsonValue*> parts)
      : document_(document), parts_(std::move(parts)) {}

  Schema with(const JsonValue& part) const;
  void add(const JsonValue& part);
  /// Without the parts of which the document's draft ignores something. They are enforced all the
  /// same, but a validator would not tell branches apart by them.
  Schema undisputed() const;
  /// Whether it is sure that no value obeys both.
  bool excludes(const Schema& other, int depth) const;
  bool is_rounded(const JsonValue& value) const;
  bool allows(const JsonValue& constant) const;

  const SchemaDocument* document_;
  /// Objects, `false`, and the lists of the branches that have been chosen from.
  std::vector<const JsonValue*> parts_;
};

}  // namespace backspool
