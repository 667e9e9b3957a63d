#include "framework/grammar/schema_grammar.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "framework/core/error.h"

namespace backspool {
namespace {

using SchemaExpression = SchemaGrammar::Expression;

constexpr int kDeepestValue = 32;
constexpr int64_t kMostProperties = 500;
/// What a schema's rules count for in `Ebnf::spend`, beside their text.
constexpr int64_t kStatesOfValue = 20;

SchemaExpression any_expression(const std::vector<SchemaExpression>& ways) {
  std::vector<std::string> possible;
  for (const SchemaExpression& way : ways) {
    if (way) possible.push_back(*way);
  }
  return possible.empty() ? std::nullopt : SchemaExpression(Ebnf::either(possible));
}

}  // namespace

std::string SchemaGrammar::gap(bool precedes_value) {
  if (!quote_.empty()) return "";
  const std::string follow =
      precedes_value ? grammar_.rule(R"(["{\[0-9-] | "true" | "false" | "null")") : R"(["}\]])";
  return grammar_.regex(R"( {0,1}|\n[ \t]{0,40})", follow);
}

std::string SchemaGrammar::key(const std::string& name) const {
  return quote_.empty() ? Ebnf::literal(JsonValue(name).dump() + ":") + R"( " "? )"
                        : Ebnf::literal(name + ":");
}

std::string SchemaGrammar::constant(const JsonValue& value) const {
  if (value.is_string() && !quote_.empty())
    return fmt::format("{0} {1} {0}", grammar_.marker(quote_),
                       Ebnf::literal(value.get<std::string>()));
  if (!value.is_structured()) return Ebnf::literal(value.dump());
  std::vector<std::string> parts;
  for (const auto& entry : value.items())
    parts.push_back((value.is_object() ? key(entry.key()) : "") + " " + constant(entry.value()));
  return fmt::format(R"("{}" {} "{}")", value.is_object() ? '{' : '[',
                     fmt::join(parts, quote_.empty() ? R"( "," " "? )" : R"( "," )"),
                     value.is_object() ? '}' : ']');
}

SchemaExpression SchemaGrammar::value(const Schema& schema) {
  const auto [place, is_new] = known_.try_emplace(schema.identity());
  Known& known = place->second;
  if (!is_new) {
    known.is_recursive |= known.is_open;
    return known.name;
  }
  if (++depth_ > kDeepestValue) refuse("the schema is nested more than {} deep", kDeepestValue);
  const std::string name = grammar_.declare();
  known.name = name;
  const Expression body = each_branch(schema, [&](const Schema& one) { return typed(one, true); });
  --depth_;
  known.is_open = false;
  if (body) {
    grammar_.define(name, *body);
  } else if (known.is_recursive) {
    refuse("no value can obey a part of the schema that refers to itself");
  } else {
    known.name.reset();
  }
  return known.name;
}

SchemaExpression SchemaGrammar::each_branch(const Schema& schema, const Leaf& leaf) {
  grammar_.spend(kStatesOfValue);
  const auto branches = schema.branches();
  if (!branches) {
    schema.refuse_any({"not", "if", "$dynamicRef", "$recursiveRef", "extends", "disallow"});
    return leaf(schema);
  }
  std::vector<Expression> ways;
  for (const Schema& branch : *branches) ways.push_back(each_branch(branch, leaf));
  return any_expression(ways);
}

SchemaExpression SchemaGrammar::typed(const Schema& schema, bool has_strings) {
  std::vector<Expression> ways;
  if (const auto constants = schema.constants()) {
    for (const JsonValue& one : *constants) {
      grammar_.spend(std::ssize(one.dump()));
      if (has_strings || !one.is_string()) ways.emplace_back(constant(one));
    }
    return any_expression(ways);
  }
  const std::set<std::string> types = schema.types();
  if (types.contains("null")) ways.emplace_back(R"("null")");
  if (types.contains("boolean")) ways.emplace_back(R"("true" | "false")");
  if (types.contains("integer")) ways.push_back(number(schema));
  if (types.contains("string") && has_strings) ways.push_back(string(schema));
  if (types.contains("array")) ways.push_back(array(schema));
  if (types.contains("object")) ways.push_back(object(schema, true, false));
  return any_expression(ways);
}

SchemaExpression SchemaGrammar::number(const Schema& schema) {
  NumberRange range = schema.numbers();
  schema.refuse_any({"divisibleBy"});
  for (const JsonValue* step : schema.all("multipleOf")) {
    if (*step != 1) schema.refuse_any({"multipleOf"}, " unless it is 1");
    range.is_integer = true;
  }
  const std::string pattern = numbers_pattern(range);
  if (pattern.empty()) return std::nullopt;
  return grammar_.regex(pattern);
}

SchemaExpression SchemaGrammar::string(const Schema& schema) {
  if (quote_.empty()) return string_expression(grammar_, schema.strings(), {.is_json = true});
  const Expression text = bare_string(schema, quote_);
  return text ? Expression(fmt::format("{0} {1} {0}", grammar_.marker(quote_), *text)) : text;
}

SchemaExpression SchemaGrammar::bare_string(const Schema& schema, const std::string& closer,
                                            const std::string& shunned) {
  return each_branch(schema, [&](const Schema& one) -> Expression {
    if (const auto constants = one.constants()) {
      std::vector<Expression> ways;
      for (const JsonValue& text : *constants) {
        if (text.is_string()) ways.emplace_back(Ebnf::literal(text.get<std::string>()));
      }
      return any_expression(ways);
    }
    if (!one.types().contains("string")) return std::nullopt;
    const StringRule rule = one.strings();
    if (!shunned.empty()) {
      one.refuse_any({"pattern", "minLength", "maxLength"},
                     " for an argument that need not be a string, in this template's calls");
    }
    if (rule.pattern || rule.shortest > 0 || rule.longest < StringRule::kUnbounded)
      return string_expression(grammar_, rule, {.forbidden = closer[0]});
    const std::string text = grammar_.text_without({closer, std::string(1, kSpecialMark)});
    if (shunned.empty()) return text;
    // Its start is neither white space, which a reader skips, nor the closer's.
    return fmt::format(
        R"((([^\u0000- {0}\u{1:04x}] | [\u{1:04x}] [^\u0000- \u{1:04x}\u{2:04x}]) {3})?)", shunned,
        int{closer[0]}, int{closer.size() > 1 ? closer[1] : ' '}, text);
  });
}

SchemaExpression SchemaGrammar::other_than_string(const Schema& schema) {
  return each_branch(schema, [&](const Schema& one) { return typed(one, false); });
}

SchemaExpression SchemaGrammar::array(const Schema& schema) {
  schema.refuse_any({"contains", "unevaluatedItems"});
  const int64_t least = schema.at_least("minItems"), tuple = schema.tuple_length();
  int64_t most = schema.at_most("maxItems");
  std::vector<std::string> items;  // The last stands for all that follow the tuple's.
  for (int64_t place = 0; place < std::min(std::max<int64_t>(tuple, 1) + 1, most); ++place) {
    const Expression item = value(schema.item(place));
    if (!item) most = place;
    if (item) items.push_back(fmt::format("{} {} {}", place > 0 ? R"(",")" : "", gap(true), *item));
  }
  for (const JsonValue* is_unique : schema.all("uniqueItems")) {
    if (*is_unique != false && most > 1) schema.refuse_any({"uniqueItems"});
  }
  if (least > most) return std::nullopt;
  std::string rest;
  for (int64_t place = std::ssize(items); place-- > 0;) {
    if (place == std::max<int64_t>(tuple, 1)) {
      rest = fmt::format("{}{{{},{}}}", grammar_.rule(items[place]),
                         std::max<int64_t>(least - place, 0),
                         most < StringRule::kUnbounded ? std::to_string(most - place) : "");
    } else {
      rest = grammar_.rule(fmt::format("{} {}", items[place], rest));
      if (place >= least) rest += "?";
    }
  }
  return fmt::format(R"("[" {} {} "]")", rest, gap());
}

SchemaExpression SchemaGrammar::members(std::span<const Member> named, const Expression& others,
                                        const std::string& separator, const std::string& end,
                                        bool needs_one) {
  // Built from the back: `from` begins with a member, and `may_end` is whether none is required.
  Expression from;
  bool may_end = true;
  if (others) from = grammar_.rule(fmt::format("{0} ({1} {0})* {2}", *others, separator, end));
  for (auto member = named.rbegin(); member != named.rend(); ++member) {
    const auto& [expression, is_required] = *member;
    if (!expression && is_required) return std::nullopt;
    if (!expression) continue;
    std::vector<std::string> next;
    if (from) next.push_back(separator + " " + *from);
    if (may_end) next.push_back(end);
    const std::string own = *expression + " " + Ebnf::either(next);
    from = grammar_.rule(from && !is_required ? own + " | " + *from : own);
    may_end = may_end && !is_required;
  }
  return any_expression({from, may_end && !needs_one ? Expression(end) : std::nullopt});
}

int64_t SchemaGrammar::check_object(const Schema& schema, bool has_others) {
  schema.refuse_any(
      {"dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"});
  const std::vector<std::string> names = schema.property_names();
  if (std::ssize(names) > kMostProperties)
    refuse("an object of the schema has more than {} properties", kMostProperties);
  if (!names.empty()) schema.refuse_any({"propertyNames"}, " beside properties");
  const int64_t required = std::ranges::count_if(
      names, [&](const std::string& name) { return schema.is_required(name); });
  if (schema.at_least("minProperties") > std::max<int64_t>(required, 1))
    schema.refuse_any({"minProperties"}, " beyond one, or the required properties");
  const int64_t most = schema.at_most("maxProperties");
  if (most > required && most < (has_others ? StringRule::kUnbounded : std::ssize(names)))
    schema.refuse_any({"maxProperties"});
  return most - required;
}

SchemaExpression SchemaGrammar::other_member(const Schema& schema,
                                             std::span<const std::string> names) {
  const Expression rest = value(schema.property(std::nullopt));
  if (!rest) return std::nullopt;
  StringRule rule = schema.key().strings();
  for (const JsonValue* patterns : schema.all("patternProperties")) {
    if (patterns->empty()) continue;
    if (rule.pattern || !schema.key().identity().empty())
      schema.refuse_any({"patternProperties"}, " beside other properties or patterns");
    rule.pattern = patterns->begin().key();
  }
  if (!quote_.empty()) {
    schema.refuse_any({"patternProperties", "propertyNames"}, " in this template's calls");
    if (!names.empty()) return std::nullopt;
    return fmt::format(R"({} ":" {})", grammar_.regex("[A-Za-z0-9_.-]{1,64}"), *rest);
  }
  const auto strings = [&](const Schema& one) -> Expression {
    const auto constants = one.constants();
    if (!constants) return one.types().contains("string") ? string(one) : std::nullopt;
    std::vector<Expression> ways;
    for (const JsonValue& text : *constants) {
      if (text.is_string()) ways.emplace_back(constant(text));
    }
    return any_expression(ways);
  };
  const Expression name = !names.empty() ? other_key_expression(grammar_, names)
                          : schema.key().identity().empty()
                              ? string_expression(grammar_, rule, {.is_json = true})
                              : each_branch(schema.key(), strings);
  return name ? Expression(fmt::format(R"({} ":" " "? {})", *name, *rest)) : name;
}

SchemaExpression SchemaGrammar::object(const Schema& schema, bool may_have_others,
                                       bool sorts_keys) {
  std::vector<std::string> names = schema.property_names();
  if (sorts_keys) std::ranges::sort(names);
  const int64_t room = check_object(schema, false);
  if (room < 0) return std::nullopt;
  if (room == 0) std::erase_if(names, [&](auto& name) { return !schema.is_required(name); });
  const Expression others =
      may_have_others && room > 0 ? other_member(schema, names) : std::nullopt;
  if (others) check_object(schema, true);
  std::vector<Member> named;
  for (const std::string& name : names) {
    grammar_.spend(std::ssize(name));
    const Expression rest = value(schema.property(name));
    named.push_back({rest ? Expression(key(name) + " " + *rest) : rest, schema.is_required(name)});
  }
  const bool needs_one = schema.at_least("minProperties") > 0;
  const Expression some = members(named, others, R"("," )" + gap(), gap() + R"( "}")", true);
  const bool may_be_empty = !needs_one && std::ranges::none_of(named, &Member::is_required);
  const Expression body =
      any_expression({some, may_be_empty ? Expression(R"("}")") : std::nullopt});
  return body ? Expression(fmt::format(R"("{{" {} {})", gap(), *body)) : body;
}

SchemaExpression SchemaGrammar::arguments(const Schema& schema, bool sorts_keys) {
  return each_branch(schema, [&](const Schema& one) -> Expression {
    one.refuse_any({"enum", "const"}, " for a tool's arguments as a whole");
    if (!one.types().contains("object")) return std::nullopt;
    const bool speaks_of_others =
        !one.all("additionalProperties").empty() || !one.all("patternProperties").empty();
    return object(one, speaks_of_others, sorts_keys);
  });
}

}  // namespace backspool
