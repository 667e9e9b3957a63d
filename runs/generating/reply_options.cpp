#include "runs/generating/reply_options.h"

#include <algorithm>

#include "framework/chat/jinja/printing.h"
#include "framework/core/reporting.h"
#include "framework/grammar/compiler.h"
#include "framework/grammar/reply_grammar.h"
#include "framework/grammar/schema.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

constexpr size_t kMostTools = 512;

template <class Read>
auto in_reply_field(const char* field, Read read) try {
  return read();
} catch (const ReplyFieldError&) {
  throw;
} catch (const InputError& error) {
  throw ReplyFieldError(field, error.what());
}

std::string json_or_file(const std::string& given) {
  const std::string_view text = trimmed(given);
  return text.starts_with('{') || text.starts_with('[') ? given
                                                        : read_json_text(expand_home(given));
}

std::optional<std::string> format_expression(Ebnf& grammar, const ReplyOptions& options) {
  if (!options.regex.empty() && !options.json_schema.empty())
    throw ReplyFieldError("regex", "give a JSON schema or a regex, not both");
  if (!options.regex.empty())
    return in_reply_field("regex", [&] { return regex_expression(grammar, options.regex); });
  if (options.json_schema.empty()) return std::nullopt;
  return in_reply_field("response_format", [&] {
    return schema_expression(grammar, json_or_file(options.json_schema));
  });
}

/// A schema that is not enforced may be anything. What cannot be read of it says nothing.
ParameterTypes types_of_parameters(const std::string& parameters, Effort& effort) {
  ParameterTypes types;
  try {
    const SchemaDocument document(parameters, effort);
    const Schema schema(document);
    for (const std::string& name : schema.property_names()) {
      try {
        types[name] = schema.property(name).possible_types();
      } catch (const InputError&) {
        types[name] = Schema(SchemaDocument("true", effort)).types();
      }
    }
  } catch (const InputError&) {
    types.clear();
  }
  effort.spend(0);  // That refusal is not one to pass over.
  return types;
}

Tool tool_from(const jinja::Value& given, size_t number) {
  const auto member = [](const jinja::Value& object, const char* key) {
    const jinja::Value* value = object.is(jinja::Kind::dict) ? object.find(key) : nullptr;
    return value != nullptr ? *value : jinja::Value();
  };
  const jinja::Value function =
      member(given, "function").is_null() ? given : member(given, "function");
  const jinja::Value name = member(function, "name"), parameters = member(function, "parameters");
  if (!name.is(jinja::Kind::string) || !name.is_true() ||
      !std::ranges::all_of(name.string(), is_name_character))
    refuse("tool {} must be a function with a name of letters, digits, _, - and .", number);
  if (!parameters.is_null() && !parameters.is(jinja::Kind::dict))
    refuse("the parameters of the tool {} must be a JSON Schema", excerpt(name.string()));
  return {name.string(), parameters.is_null() ? "{}" : jinja::to_json(parameters),
          member(function, "strict").is_true()};
}

std::vector<Tool> tools_of(const Chat& chat, const ReplyOptions& options,
                           const ChatTemplate& format, const ReplyForm& form) {
  const jinja::Value* given = jinja::find(chat.variables, "tools");
  if (given == nullptr || !given->is_true()) return {};
  const bool needs_calls =
      options.needs_calls || !options.tools.empty() || options.tool_choice != "auto";
  constexpr const char* kCure =
      "use a model that was taught tools, or name a template that has "
      "them with --chat-template";
  if (!form.shows_tools && (needs_calls || !format.mentions("tools")))
    refuse("the chat template has no tools; {}", kCure);
  if (!form.calls) {
    if (needs_calls)
      refuse("the chat template does not show how a tool call is written; {}", kCure);
    note_once(
        "note: the chat template does not show how a tool call is written, so calls stay text");
    return {};
  }
  if (!given->is(jinja::Kind::list) || given->items().size() > kMostTools)
    refuse("tools must be a list of at most {} functions", kMostTools);
  std::vector<Tool> tools;
  Effort effort;
  for (const jinja::Value& item : given->items()) {
    Tool tool = tool_from(item, tools.size() + 1);
    if (form.calls->arguments == CallForm::Arguments::tagged)
      tool.types = types_of_parameters(tool.parameters, effort);
    if (std::ranges::count(tools, tool.name, &Tool::name) > 0)
      refuse("two tools are named {}", excerpt(tool.name));
    tools.push_back(std::move(tool));
  }
  return tools;
}

/// A named tool becomes the only one, and is called once.
ToolChoice choose_tools(ReplyRules& rules, const ReplyOptions& options) {
  const std::string& choice = options.tool_choice;
  if (choice == "auto") return ToolChoice::automatic;
  if (choice == "none") return ToolChoice::none;
  if (rules.tools.empty()) refuse("tool_choice is {}, but there are no tools", excerpt(choice));
  const std::string& name = choice == "required" ? options.named_tool : choice;
  if (name.empty()) return ToolChoice::required;
  std::erase_if(rules.tools, [&](const Tool& tool) { return tool.name != name; });
  if (rules.tools.empty())
    refuse("tool_choice names {}, which is not among the tools", excerpt(name));
  rules.has_one_call = true;
  return ToolChoice::required;
}

ReplyRules::Reasoning reasoning_after(const Chat& chat, std::span<const int32_t> prompt,
                                      const ReplyForm& form, const Tokenizer& tokenizer) {
  using enum ReplyRules::Reasoning;
  const std::string_view open = trimmed(form.reasoning_open), close = head_of(form.reasoning_close);
  if (open.empty()) return none;
  if (chat.continue_final_message) {
    const std::string& begun = chat.messages.back().find("content")->string();
    return trimmed(begun).starts_with(open) && begun.find(close) == std::string::npos ? is_open
                                                                                      : none;
  }
  constexpr size_t kLastTokens = 64;
  const std::string end = tokenizer.decode(prompt.last(std::min(prompt.size(), kLastTokens)));
  return trimmed(end).ends_with(open) ? is_open : trimmed(end).ends_with(close) ? none : may_open;
}

/// The special tokens that the reader must see.
std::vector<int32_t> marker_tokens(const ReplyRules& rules, const Tokenizer& tokenizer) {
  const ReplyForm& form = *rules.form;
  std::string markers;
  for (const std::string& open : form.text_open) markers += open;
  if (rules.reasoning != ReplyRules::Reasoning::none)
    markers += form.reasoning_open + form.reasoning_close;
  if (!rules.tools.empty()) {
    const CallForm& calls = *form.calls;
    markers += calls.before[0] + calls.middle[0] + calls.between.value_or("") + calls.after +
               calls.quote + calls.key_open + calls.key_close + calls.value_close;
  }
  std::vector<int32_t> ids;
  for (const ListedToken& added : tokenizer.added_tokens()) {
    if (added.is_special && markers.find(added.token.text) != std::string::npos)
      ids.push_back(added.token.id);
  }
  return ids;
}

}  // namespace

void ReplyOptions::add_options(Options& options) {
  const Heading heading(options, "Replies");
  options
      .add("json_schema", &json_schema, "the reply is JSON that obeys this schema, or file of one")
      .not_empty();
  options.add("regex", &regex, "the reply matches this regular expression").not_empty();
  options
      .add("tools", &tools, "a JSON list of the functions that a chat may call, or a file of one")
      .not_empty();
  options.add("tool_choice", &tool_choice, "auto, none, required, or the name of a tool")
      .not_empty();
  options.add("parallel_tool_calls", &parallel_tool_calls,
              "whether a reply may have several calls");
  options
      .add("reasoning_effort", &reasoning_effort, "for the chat template; none turns thinking off")
      .one_of({"none", "minimal", "low", "medium", "high", "xhigh", "max"});
}

void ReplyOptions::add_variables(Chat& chat) const {
  const auto offer = [&](const char* name, const jinja::Value& value) {
    if (jinja::find(chat.variables, name) == nullptr) chat.variables.emplace_back(name, value);
  };
  if (!tools.empty()) {
    const std::string text = json_or_file(tools);
    if (!Json::parse(text, "tools").is_array()) refuse("tools must be a JSON list of functions");
    offer("tools", jinja::Value::from_json(text));
  }
  if (reasoning_effort.empty()) return;
  for (const char* name : kThinkingSwitches) offer(name, reasoning_effort != "none");
  if (reasoning_effort != "none") offer("reasoning_effort", reasoning_effort);
}

void constrain_text(GenerationRequest& request, const ReplyOptions& options,
                    const Tokenizer* tokenizer) {
  if (options.regex.empty() && options.json_schema.empty()) return;
  if (tokenizer == nullptr) refuse("a schema or a regex needs a model with a tokenizer");
  Ebnf grammar;
  request.grammar = grammar.finish(format_expression(grammar, options).value_or(""));
}

void prepare_reply(GenerationRequest& request, const ReplyOptions& options, const Chat& chat,
                   const ChatTemplate& format, const std::shared_ptr<const ReplyForm>& form,
                   const Tokenizer& tokenizer) {
  ReplyRules rules{
      .form = form,
      .reasoning = reasoning_after(chat, request.prompt, *form, tokenizer),
      .tools = in_reply_field("tools", [&] { return tools_of(chat, options, format, *form); }),
      .has_one_call = !options.parallel_tool_calls};
  const ToolChoice choice =
      in_reply_field("tool_choice", [&] { return choose_tools(rules, options); });
  Ebnf grammar = grammar_for(tokenizer);
  const std::optional<std::string> text = format_expression(grammar, options);
  rules.has_format = text.has_value();
  rules.has_exact_gaps = !options.regex.empty();
  const std::optional<std::string> root =
      in_reply_field("tools", [&] { return reply_expression(grammar, rules, choice, text); });
  if (root) request.grammar = grammar.finish(*root);
  rules.closes_reasoning = root.has_value();
  if (choice == ToolChoice::none) rules.tools.clear();
  if (!rules.tools.empty() && form->calls->stop_token >= 0 && !request.stop_tokens.empty())
    request.stop_tokens.push_back(form->calls->stop_token);
  if (rules.reasoning == ReplyRules::Reasoning::none && rules.tools.empty() &&
      form->text_open.empty())
    return;
  request.shown_tokens = marker_tokens(rules, tokenizer);
  request.reply = std::make_shared<ReplyRules>(std::move(rules));
}

}  // namespace backspool
