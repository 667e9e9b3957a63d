#include "runs/feedback/pairs.h"

#include <algorithm>

#include "framework/core/random.h"
#include "framework/core/reporting.h"
#include "framework/data/documents.h"

namespace backspool {
namespace {

constexpr std::array kSides = {"chosen", "rejected"};
constexpr std::array kOpenAiSides = {"preferred_output", "non_preferred_output"};

/// Whether it labels one reply as good or bad. Beside a conversation, 0 or 1 may as well be a
/// class.
bool is_unpaired(const EditableRecord& record) {
  const auto has = [&](const char* name) { return record.find(name) != nullptr; };
  const JsonValue* label = record.find(has("kto_tag") ? "kto_tag" : "label");
  if (label == nullptr) return false;
  const std::string word = lowered(label->is_string() ? label->get<std::string>() : label->dump());
  const bool is_truth = word == "true" || word == "false";
  if (has("kto_tag") || has("completion"))
    return is_truth || word == "0" || word == "1" || word == "0.0" || word == "1.0";
  return is_truth && (has("messages") || has("conversations"));
}

[[noreturn]] void refuse_for_kto(const std::string& place) {
  refuse(
      "{}: the record labels one reply as good or bad, which is for KTO; make pairs of chosen and "
      "rejected for DPO, or set objective to next_token to learn every reply",
      place);
}

/// A text, or a list of messages.
JsonValue reply_in(const EditableRecord& record, int side) {
  const char* name = record.find(kSides[side]) != nullptr ? kSides[side] : kOpenAiSides[side];
  const JsonValue* field = record.find(name);
  if (field == nullptr) {
    if (is_unpaired(record)) refuse_for_kto(record.place);
    refuse("{}: the record has no {}; a pair has both chosen and rejected", record.place,
           kSides[side]);
  }
  JsonValue reply = record.messages_in(name).value_or(*field);
  if (!reply.is_string() && (!reply.is_array() || reply.empty()))
    refuse("{}: {} must be a text, a message or a list of messages", record.place, name);
  return reply;
}

using Replies = std::array<JsonValue, 2>;

/// Removes the messages that two lists begin with, short of their last, and returns them.
JsonValue take_common_start(Replies& replies) {
  JsonValue common = JsonValue::array();
  while (replies[0].size() > 1 && replies[1].size() > 1 &&
         nlohmann::json(replies[0][0]) == nlohmann::json(replies[1][0])) {
    common.push_back(replies[0][0]);
    for (JsonValue& list : replies) list.erase(0);
  }
  return common;
}

/// Whether a prompt's message is only a copy of one in the sides.
bool is_repeated(const JsonValue& message, const JsonValue& in) {
  const JsonValue usual = usual_message(message);
  if (in.is_string()) return usual["role"] == "assistant" && usual["content"] == in;
  return std::ranges::any_of(in, [&](const JsonValue& own) { return usual_message(own) == usual; });
}

/// The messages before the replies, each once, or nothing if the record's prompt stands as it is.
/// The sides may repeat the prompt or its end, and the prompt may end with one of the sides.
std::optional<JsonValue> take_prompt(const EditableRecord& record, const DataRules& rules,
                                     Replies& replies) {
  const std::vector<std::string> names = record.prompt_fields(rules);
  std::optional<JsonValue> given = names.size() == 1 ? record.messages_in(names[0]) : std::nullopt;
  if (given && !given->empty() && is_assistants(given->back()) &&
      std::ranges::any_of(replies, [&](const JsonValue& side) {
        return is_repeated(given->back(), side.is_array() ? JsonValue::array({side.back()}) : side);
      }))
    given->erase(given->size() - 1);
  if (!replies[0].is_array() || !replies[1].is_array()) return given;

  Replies rest = replies;
  const JsonValue common = take_common_start(rest);
  JsonValue prompt = JsonValue::array();
  for (const JsonValue& message : given.value_or(JsonValue::array())) {
    if (is_repeated(message, common)) break;
    prompt.push_back(message);
  }
  const bool repeats_prompt = given && prompt.size() < given->size();
  if (!names.empty() && !repeats_prompt && is_assistants(replies[0][0])) return given;
  prompt.insert(prompt.end(), common.begin(), common.end());
  if (prompt.empty() || (common.empty() && usual_message(replies[0][0])["role"] != "tool"))
    refuse("{}: chosen and rejected do not begin with the same prompt", record.place);
  replies = std::move(rest);
  return prompt;
}

/// Two texts that do not begin with the same word hold no prompt, so another field may have it.
void check_documents(const EditableRecord& record, const Replies& replies) {
  const auto first_word = [](const JsonValue& side) {
    const std::string_view text = trimmed(side.get_ref<const std::string&>());
    return text.substr(0, text.find_first_of(" \n"));
  };
  if (first_word(replies[0]) == first_word(replies[1])) return;
  std::vector<std::string> others;
  for (const auto& field : record.fields.items()) {
    if ((field.value().is_string() || field.value().is_array()) &&
        std::ranges::count(replies, field.value()) == 0)
      others.push_back(excerpt(field.key()));
  }
  if (others.empty()) return;
  refuse("{}: the pair has no prompt; set prompt_field to what it has, or remove that: {}",
         record.place, some_of(others));
}

/// The chosen conversation and the rejected one. Without any prompt, two texts are documents.
std::array<DocumentPiece, 2> sides_of(EditableRecord record, DataRules rules) {
  Replies replies = {reply_in(record, 0), reply_in(record, 1)};
  if (const JsonValue* field = record.find("input")) {
    const JsonValue input =
        field->is_string() ? JsonValue::parse(field->get<std::string>(), nullptr, false) : *field;
    if (input.contains("messages")) record.fields.update(input);
  }
  if (std::optional<JsonValue> prompt = take_prompt(record, rules, replies)) {
    rules.prompt_fields = {"the prompt"};
    record.fields["the prompt"] = std::move(*prompt);
  }
  const bool are_documents =
      replies[0].is_string() && replies[1].is_string() && record.prompt_fields(rules).empty();
  if (are_documents) check_documents(record, replies);
  std::array<DocumentPiece, 2> sides;
  for (const int side : {0, 1}) {
    sides[side].place = record.place;
    if (are_documents) {
      sides[side].text = replies[side].get<std::string>();
    } else {
      sides[side].conversation =
          std::make_shared<Conversation>(record.with_reply(replies[side], rules));
    }
  }
  return sides;
}

/// In two documents, the tokens that both begin with are the prompt.
Examples with_prompt_uncounted(Examples pair) {
  if (!pair[0]->is_document) return pair;
  const int64_t alike =
      std::ranges::mismatch(pair[0]->ids, pair[1]->ids).in1 - pair[0]->ids.begin();
  for (auto& side : pair) {
    Example reply = *side;
    std::fill_n(reply.counts.begin(), std::min(alike, reply.size() - 1), false);
    side = std::make_shared<Example>(std::move(reply));
  }
  return pair;
}

}  // namespace

bool is_pair(const EditableRecord& record) {
  const auto has = [&](const char* name) { return record.find(name) != nullptr; };
  return std::ranges::all_of(kSides, has) || std::ranges::all_of(kOpenAiSides, has);
}

void refuse_unpaired(const DataSpec& spec) {
  std::string first;
  bool are_all = false;
  peek_at_records(spec, [&](const EditableRecord& record) {
    if (first.empty()) first = record.place;
    are_all = is_unpaired(record);
    return are_all;
  });
  if (are_all) refuse_for_kto(first);
}

PairData::PairData(const DataSpec& spec, const ModelSource& model, std::string_view saved)
    : data(data_for_template(model.tokenizer, saved)) {
  DataRules rules = spec.data_rules;
  rules.train_on = "replies";
  std::vector<bool> is_held_out;
  std::vector<std::string> places;
  const auto read = [&](const PieceSink& encode) {
    is_held_out = read_split_records(spec, [&](EditableRecord record) {
      places.push_back(record.place);
      for (DocumentPiece& side : sides_of(std::move(record), rules)) encode(std::move(side));
    });
  };
  const Examples sides =
      encode_examples(read, model.tokenizer, rules, model.spec.vocab_size, template_time_of(data));

  uint64_t digest = 0;
  std::array<std::vector<int32_t>, 2> ids;
  std::map<std::string, int64_t> remarks;
  for (size_t i = 0; i < is_held_out.size(); ++i) {
    const Examples pair = with_prompt_uncounted({sides[2 * i], sides[2 * i + 1]});
    const int split = is_held_out[i] ? 1 : 0;
    for (const auto& side : pair) {
      if (side->counted() == 0) refuse("{}: a side of the pair has no reply to score", places[i]);
      for (const std::string& remark : side->remarks) ++remarks[remark];
      digest = random_bits(digest, side->digest + split);
    }
    const int64_t longer = std::max(pair[0]->size(), pair[1]->size()) - 1;
    if (!left_out.admits(longer, spec.block_size.value_or(INT64_MAX))) continue;
    (*splits)[split].push_back(pair);
    for (const auto& side : pair)
      ids[split].insert(ids[split].end(), side->ids.begin(), side->ids.end());
  }
  left_out.check(std::ssize((*splits)[0]), spec, "pair");
  data.records_digest = digest;
  data.train.append(ids[0]);
  data.validation.append(ids[1]);
  data.summary = {fmt::format(
      "read {}: {} to train on, {} held out, and {} left out as too long",
      format_count(std::ssize(is_held_out), "pair"), format_count(std::ssize((*splits)[0])),
      format_count(std::ssize((*splits)[1])), format_count(left_out.count))};
  for (const auto& [remark, count] : remarks)
    data.summary.push_back(fmt::format("note: {} ({})", remark, format_count(count, "time")));
  data.summary.push_back("the first chosen reply, with its loss mask in ⟦ ⟧: " +
                         with_marks(*(*splits)[0][0][0], *model.tokenizer));
}

}  // namespace backspool
