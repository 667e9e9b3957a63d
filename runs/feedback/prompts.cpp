#include "runs/feedback/prompts.h"

#include "framework/core/random.h"
#include "framework/core/reporting.h"
#include "runs/generating/sampling.h"

namespace backspool {
namespace {

struct AskedChat {
  Conversation conversation;
  bool had_reply = false;  ///< The record's own, which is dropped.
};

AskedChat asked_in(const EditableRecord& record, const DataRules& rules) {
  AskedChat asked{record.with_reply("", rules)};
  jinja::List& messages = asked.conversation.chat.messages;
  messages.pop_back();
  asked.had_reply = messages.size() > 1 && has_role(messages.back(), "assistant");
  if (asked.had_reply) messages.pop_back();
  asked.conversation.chat.add_generation_prompt = true;
  return asked;
}

/// As a reward function is given it.
JsonValue prompt_of(const EditableRecord& record, const DataRules& rules, const AskedChat& asked) {
  const JsonValue* field = record.find(record.prompt_fields(rules)[0]);
  if (field != nullptr && field->is_array()) {
    JsonValue messages = *field;
    if (asked.had_reply) messages.erase(messages.size() - 1);
    return messages;
  }
  return to_text(*asked.conversation.chat.messages.back().find("content"));
}

}  // namespace

bool is_bare_prompt(const EditableRecord& record, const DataRules& rules) {
  if (!rules.completion_field.empty() || record.prompt_fields(rules).empty()) return false;
  for (const std::string& name :
       {rules.text_field, std::string("completion"), std::string("output")}) {
    if (record.find(name) != nullptr) return false;
  }
  // A conversation may have its first message under `prompt` as well.
  for (const char* name : {"messages", "conversations", "conversation"}) {
    const std::optional<JsonValue> list =
        rules.prompt_fields.empty() ? record.messages_in(name) : std::nullopt;
    if (list && !list->empty() && is_assistants(list->back())) return false;
  }
  return !asked_in(record, rules).had_reply;
}

PromptData::PromptData(const DataSpec& spec, const ModelSource& model, int64_t max_new_tokens,
                       std::string_view saved)
    : data(data_for_template(model.tokenizer, saved)) {
  ModelSource unbounded = model;  // A long prompt is counted, not refused.
  unbounded.spec.context = INT32_MAX;
  const RequestMaker maker(unbounded, "");
  SampleOptions options{.temperature = 1,
                        .top_p = 1,
                        .min_p = 0,
                        .repetition_penalty = 1,
                        .max_new_tokens = max_new_tokens,
                        .top_k = 0,
                        .seed = 0,
                        .trusts_special_tokens = spec.data_rules.trusts_special_tokens};
  // No grammar, such as a strict tool's, may make the draws differ from the model's own.
  options.reply.is_compiled_later = true;
  const bool has_template = !model.tokenizer->chat_settings().templates.empty();
  const auto request_at = [&](Conversation asked, const std::tm& time) {
    if (!has_template && asked.pair) return maker.from_text(options, asked.pair->first);
    asked.chat.time = time;
    return maker.from_chat(options, std::move(asked.chat));
  };
  uint64_t digest = 0;
  std::vector<PromptRecord> all;
  const std::vector<bool> is_held_out = read_split_records(spec, [&](const EditableRecord& record) {
    const AskedChat asked = asked_in(record, spec.data_rules);
    PromptRecord& own =
        all.emplace_back(PromptRecord{{},
                                      record.place,
                                      json_text(record.fields),
                                      json_text(prompt_of(record, spec.data_rules, asked))});
    try {
      own.request = request_at(asked.conversation, template_time_of(data));
    } catch (const InputError& error) {
      refuse("{}: {}", record.place, error.what());
    }
    own.request.grammar.clear();
    // The digest does not depend on the day, even if the tokens do.
    const std::vector<int32_t> ids = data.template_time
                                         ? request_at(asked.conversation, {.tm_mday = 1}).prompt
                                         : own.request.prompt;
    digest = checksum({reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(int32_t)},
                      checksum(own.record, digest));
  });

  const int64_t room = spec.block_size.value_or(model.spec.context);
  std::array<std::vector<int32_t>, 2> ids;
  for (size_t i = 0; i < all.size(); ++i) {
    const int split = is_held_out[i] ? 1 : 0;
    digest = random_bits(digest, split);
    GenerationRequest& request = all[i].request;
    if (!left_out.admits(std::ssize(request.prompt) + 1, room)) continue;
    request.max_new_tokens = std::min(max_new_tokens, room - std::ssize(request.prompt));
    ids[split].insert(ids[split].end(), request.prompt.begin(), request.prompt.end());
    (*splits)[split].push_back(std::move(all[i]));
  }
  left_out.check(std::ssize((*splits)[0]), spec, "prompt");
  data.records_digest = digest;
  data.train.append(ids[0]);
  data.validation.append(ids[1]);
  data.summary = {
      fmt::format("read {}: {} to train on, {} held out, and {} left out as too long",
                  format_count(std::ssize(all), "prompt"), format_count(std::ssize((*splits)[0])),
                  format_count(std::ssize((*splits)[1])), format_count(left_out.count))};
}

}  // namespace backspool
