#include "runs/feedback/pairs.h"

#include <algorithm>

#include "framework/core/random.h"
#include "framework/core/reporting.h"
#include "framework/data/documents.h"

namespace backspool {
namespace {

constexpr std::array kSides = {"chosen", "rejected"};
constexpr std::array kOpenAiSides = {"preferred_output", "non_preferred_output"};

/// A text, or a list of messages.
JsonValue reply_in(const EditableRecord& record, int side) {
  const JsonValue* field = record.find(kSides[side]);
  if (field == nullptr) field = record.find(kOpenAiSides[side]);
  if (field == nullptr) {
    refuse_unpaired(record);
    refuse("{}: the record has no {}; a pair has both chosen and rejected", record.place,
           kSides[side]);
  }
  if (field->is_object()) return JsonValue::array({*field});
  if (!field->is_string() && (!field->is_array() || field->empty()))
    refuse("{}: {} must be a text, a message or a list of messages", record.place, kSides[side]);
  if (field->is_string()) {  // A table holds a list as JSON in a cell.
    JsonValue list = JsonValue::parse(field->get_ref<const std::string&>(), nullptr, false);
    if (list.is_array() && !list.empty() && list[0].contains("role")) return list;
  }
  return *field;
}

bool is_assistants(const JsonValue& message) {
  const jinja::Value usual =
      in_usual_spelling(jinja::Value::from_json(json_text(JsonValue::array({message}))));
  return message.is_object() && usual.items()[0].find("role") != nullptr &&
         has_role(usual.items()[0], "assistant");
}

/// The chosen conversation and the rejected one. Without any prompt, two texts are documents.
std::array<DocumentPiece, 2> sides_of(EditableRecord record, DataRules rules) {
  std::array replies = {reply_in(record, 0), reply_in(record, 1)};
  if (const JsonValue* input = record.find("input");
      input != nullptr && input->contains("messages"))
    record.fields.update(JsonValue(*input));
  if (replies[0].is_array() && replies[1].is_array() &&
      (record.prompt_fields(rules).empty() || !is_assistants(replies[0][0]))) {
    JsonValue common = JsonValue::array();
    while (replies[0].size() > 1 && replies[1].size() > 1 &&
           nlohmann::json(replies[0][0]) == nlohmann::json(replies[1][0])) {
      common.push_back(replies[0][0]);
      for (JsonValue& list : replies) list.erase(0);
    }
    if (common.empty())
      refuse("{}: chosen and rejected do not begin with the same prompt", record.place);
    rules.prompt_fields = {"the prompt"};
    record.fields["the prompt"] = std::move(common);
  }
  const bool are_documents =
      replies[0].is_string() && replies[1].is_string() && record.prompt_fields(rules).empty();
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

void refuse_unpaired(const EditableRecord& record) {
  const JsonValue* label = record.find("kto_tag");
  if (label == nullptr && record.find("completion") != nullptr) label = record.find("label");
  if (label == nullptr || !label->is_boolean()) return;
  refuse(
      "{}: the record labels one reply as good or bad, which is for KTO; make pairs of chosen and "
      "rejected for DPO, or set objective to next_token to learn every reply",
      record.place);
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
  data.summary.push_back("the first chosen reply, with the tokens that count in ⟦ ⟧: " +
                         with_marks(*(*splits)[0][0][0], *model.tokenizer));
}

}  // namespace backspool
