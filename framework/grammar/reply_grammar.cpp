#include "framework/grammar/reply_grammar.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/grammar/schema_grammar.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

constexpr std::string_view kFewBlanks = R"([ \n]{0,2})";

class CallGrammar {
 public:
  CallGrammar(Ebnf& grammar, const ReplyRules& rules, bool enforces_all)
      : grammar_(grammar), form_(*rules.form->calls), has_one_call_(rules.has_one_call) {
    std::vector<std::string> calls;
    for (const Tool& tool : rules.tools) {
      try {
        calls.push_back(fmt::format(
            "{} {} {}", Ebnf::literal(tool.name), any_marker(form_.middle),
            arguments(enforces_all || tool.is_strict ? tool.parameters : unchecked(tool))));
      } catch (const InputError& error) {
        refuse("in the tool {}: {}", excerpt(tool.name), error.what());
      }
    }
    call_ = grammar_.rule(Ebnf::either(calls));
  }

  /// From the first marker on.
  std::string all() const {
    std::vector<std::string> before;
    for (const std::string& text : form_.before) before.push_back(text.substr(blanks_in(text)));
    return fmt::format("{} {} {}", kFewBlanks, any_marker(before), rest(true));
  }

  /// Text, in which a call obeys its schema wherever one begins.
  std::string amid_text(const std::string& open) const {
    if (form_.is_bare()) {
      // A special token is hidden from the reader, so a call could begin unseen after one.
      const std::string mark(1, kSpecialMark);
      const std::string start = open.empty() ? R"([^{\[\u0000- ])" : open;
      const std::string later = form_.before.size() > 1 ? form_.before[1] : mark;
      return Ebnf::either({all(), start + " " + grammar_.text_without({later})});
    }
    const std::string& before = form_.before[0];
    const std::string_view head = head_of(before);
    return grammar_.text_with(
        head, marker(before.substr(before.find(head) + head.size())) + " " + rest(form_.is_list),
        !has_one_call_);
  }

 private:
  static size_t blanks_in(const std::string& text) {
    return std::min(text.find_first_not_of(" \n"), text.size());
  }

  /// A schema that any arguments obey, as far as the form allows.
  static std::string unchecked(const Tool& tool) {
    JsonValue schema = {{"properties", JsonValue::object()}, {"additionalProperties", true}};
    for (const auto& entry : tool.types) schema["properties"][entry.first] = true;
    return schema.dump();
  }

  std::string rest(bool has_more) const {
    const std::string more = has_more && form_.between && !has_one_call_
                                 ? fmt::format("({} {})*", marker(*form_.between), call_)
                                 : "";
    return fmt::format("{} {} {} {}", call_, more, marker(form_.after), kFewBlanks);
  }

  std::string marker(std::string_view text) const {
    const size_t id = text.find(kAnyId);
    if (id == std::string_view::npos) return grammar_.marker(text);
    return fmt::format("{} [a-zA-Z0-9]{{1,9}} {}", grammar_.marker(text.substr(0, id)),
                       marker(text.substr(id + 1)));
  }

  std::string any_marker(const std::vector<std::string>& texts) const {
    std::vector<std::string> ways;
    ways.reserve(texts.size());
    for (const std::string& text : texts) ways.push_back(marker(text));
    return Ebnf::either(ways);
  }

  std::string arguments(const std::string& parameters) const {
    const SchemaDocument document(parameters, grammar_.effort());
    const Schema schema(document);
    SchemaGrammar values(grammar_, form_.quote);
    const SchemaGrammar::Expression expression = form_.arguments == CallForm::Arguments::tagged
                                                     ? tagged(values, schema)
                                                     : values.arguments(schema, form_.sorts_keys);
    if (!expression) refuse("no arguments can obey the schema");
    return *expression;
  }

  /// Without quotes, the string `[1]` is read as a list if the argument may be one, and that list
  /// may break the schema. Returns the characters that a string must then not begin with.
  std::string misread_starts(const Schema& argument, const std::string& name) const {
    const std::set<std::string> types = argument.possible_types();
    if (form_.key_close != form_.key_close_of_string || !types.contains("string")) return "";
    const std::set<std::string> free = argument.free_types();
    const auto is_bound = [&](const char* type) {
      return types.contains(type) && !free.contains(type);
    };
    for (const Schema& leaf : argument.leaves()) {
      for (const JsonValue& value : leaf.constants().value_or(std::vector<JsonValue>())) {
        if (!value.is_string()) continue;
        const std::string type = type_of_bare_value(value.get<std::string>(), types);
        if (type != "string" && type != "null" && !free.contains(type)) {
          refuse(
              "this template cannot tell the string {} in the enum or const of {} from another "
              "type",
              excerpt(value.get<std::string>()), excerpt(name));
        }
      }
    }
    return fmt::format("{}{}{}{}", is_bound("array") ? R"(\[)" : "", is_bound("object") ? "{" : "",
                       is_bound("integer") || is_bound("number") ? R"(0-9\u002d)" : "",
                       is_bound("boolean") ? "tfTF" : "");
  }

  SchemaGrammar::Expression tagged(SchemaGrammar& values, const Schema& schema) const {
    schema.refuse_any({"anyOf", "oneOf", "not", "if", "enum", "const"},
                      " for a tool's arguments as a whole");
    const int64_t room = SchemaGrammar::check_object(schema, false);
    if (room < 0 || !schema.types().contains("object")) return std::nullopt;
    const std::string closer(trimmed(form_.value_close));
    std::vector<std::string> names = schema.property_names();
    if (form_.sorts_keys) std::ranges::sort(names);
    std::vector<SchemaGrammar::Member> members;
    for (const std::string& name : names) {
      if (name.find(trimmed(form_.key_close)[0]) != std::string::npos || trimmed(name) != name)
        refuse("this template cannot write the parameter {}", excerpt(name));
      if (room == 0 && !schema.is_required(name)) continue;
      std::vector<std::string> ways;
      if (const auto text = values.bare_string(schema.property(name), closer,
                                               misread_starts(schema.property(name), name)))
        ways.push_back(marker(form_.key_close_of_string) + " " + *text);
      if (const auto other = values.other_than_string(schema.property(name)))
        ways.push_back(marker(form_.key_close) + " " + *other);
      SchemaGrammar::Member& member = members.emplace_back();
      member.is_required = schema.is_required(name);
      if (ways.empty()) continue;
      member.expression = fmt::format("{} {} {} {}", marker(form_.key_open), Ebnf::literal(name),
                                      Ebnf::either(ways), marker(form_.value_close));
    }
    return values.members(members, std::nullopt, "", R"("")", schema.at_least("minProperties") > 0);
  }

  Ebnf& grammar_;
  const CallForm& form_;
  bool has_one_call_;
  std::string call_;  ///< From a name to the end of its arguments.
};

std::optional<std::string> answer_expression(Ebnf& grammar, const ReplyRules& rules,
                                             ToolChoice choice,
                                             const std::optional<std::string>& format) {
  const ReplyForm& form = *rules.form;
  const std::string open = form.text_open.empty() ? "" : grammar.marker(form.text_open[0]) + " ";
  if (format && (rules.tools.empty() || choice == ToolChoice::none)) return open + *format;
  if (rules.tools.empty()) return std::nullopt;
  if (choice == ToolChoice::none) {
    if (form.calls->is_bare()) return std::nullopt;
    return grammar.text_without({std::string(head_of(form.calls->before[0]))});
  }
  const bool is_required = choice == ToolChoice::required;
  if (!is_required && !format && std::ranges::none_of(rules.tools, &Tool::is_strict))
    return std::nullopt;
  const CallGrammar calls(grammar, rules, is_required);
  if (is_required) return calls.all();
  if (format) return Ebnf::either({calls.all(), open + *format});
  return calls.amid_text(open);
}

}  // namespace

std::optional<std::string> reply_expression(Ebnf& grammar, const ReplyRules& rules,
                                            ToolChoice choice,
                                            const std::optional<std::string>& format) {
  std::optional<std::string> answer = answer_expression(grammar, rules, choice, format);
  if (!answer || rules.reasoning == ReplyRules::Reasoning::none) return answer;
  const ReplyForm& form = *rules.form;
  const std::string reasoning = fmt::format(
      "{} {} {}", grammar.text_without({std::string(head_of(form.reasoning_close))}),
      grammar.marker(form.reasoning_close),
      rules.has_exact_gaps ? Ebnf::literal(std::string(form.reasoning_gap, '\n')) : R"("\n"{0,2})");
  if (rules.reasoning == ReplyRules::Reasoning::is_open)
    return fmt::format("{} ({})", reasoning, *answer);
  return fmt::format("({} {})? ({})", grammar.marker(form.reasoning_open), reasoning, *answer);
}

}  // namespace backspool
