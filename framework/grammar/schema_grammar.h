// The values that obey a JSON Schema, as rules of a grammar. Whatever the rules allow is valid, and
// a keyword that they cannot enforce is refused by name.
//
// XGrammar has a converter of its own, but that drops keywords without a word, such as those beside
// $ref or anyOf, and lets a string with a maxLength hold characters that JSON forbids.
#pragma once

#include "framework/grammar/schema.h"

namespace backspool {

class SchemaGrammar {
 public:
  /// Nothing if no value obeys the schema.
  using Expression = std::optional<std::string>;

  /// With a `quote`, values are written as Gemma 4 writes them: strings stand between two of that
  /// marker, with no escapes, keys are bare, and there is no white space.
  explicit SchemaGrammar(Ebnf& grammar, std::string quote = "")
      : grammar_(grammar), quote_(std::move(quote)) {}

  Expression value(const Schema& schema);
  /// Only an object. If the schema is silent, it has no properties but those that are named.
  Expression arguments(const Schema& schema, bool sorts_keys);

  /// For arguments that each stand between markers: one that is a string, without quotes, before
  /// a `closer`, and one that is anything else. A string that is free to begin with anything
  /// begins with none of `shunned`, which is the inside of a class of characters.
  Expression bare_string(const Schema& schema, const std::string& closer,
                         const std::string& shunned = "");
  Expression other_than_string(const Schema& schema);
  /// Members in their order, of which those that are not `required` may be left out, and any
  /// number of `others` after them. Then comes `end`.
  struct Member {
    Expression expression;
    bool is_required = false;
  };
  Expression members(std::span<const Member> named, const Expression& others,
                     const std::string& separator, const std::string& end, bool needs_one = false);
  /// Refuses what an object's schema says that `members` would not enforce. Returns how many
  /// properties its maxProperties allows beyond those that are required.
  static int64_t check_object(const Schema& schema, bool has_others);

 private:
  using Leaf = std::function<Expression(const Schema&)>;

  /// The union over the schema's branches.
  Expression each_branch(const Schema& schema, const Leaf& leaf);
  Expression typed(const Schema& schema, bool has_strings);
  Expression number(const Schema& schema);
  Expression string(const Schema& schema);
  Expression array(const Schema& schema);
  Expression object(const Schema& schema, bool may_have_others, bool sorts_keys);
  Expression other_member(const Schema& schema, std::span<const std::string> names);
  std::string constant(const JsonValue& value) const;
  std::string key(const std::string& name) const;
  /// White space before a quote or a closing bracket, or before any value.
  std::string gap(bool precedes_value = false);

  Ebnf& grammar_;
  std::string quote_;
  struct Known {
    Expression name;
    bool is_open = true, is_recursive = false;
  };
  std::map<std::vector<const JsonValue*>, Known> known_;
  int depth_ = 0;
};

}  // namespace backspool
