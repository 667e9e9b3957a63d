#include "runs/feedback/records.h"

#include <algorithm>
#include <utility>

#include "framework/core/reporting.h"
#include "framework/data/records.h"

namespace backspool {

JsonValue usual_message(const JsonValue& message) {
  const jinja::Value list =
      in_usual_spelling(jinja::Value::from_json(json_text(JsonValue::array({message}))));
  JsonValue usual = JsonValue::object();
  for (const char* key : {"role", "content"}) {
    const jinja::Value* value = message.is_object() ? list.items()[0].find(key) : nullptr;
    usual[key] = value != nullptr ? to_text(*value) : "";
  }
  return usual;
}

bool is_assistants(const JsonValue& message) {
  return usual_message(message)["role"] == "assistant";
}

EditableRecord::EditableRecord(const Json& record, DataFormat format)
    : place(record.place()), format(format) {
  if (!record.is_object()) refuse("{}: the record is not an object with fields", place);
  fields = JsonValue::parse(record.source(), nullptr, false);
  if (!fields.is_object()) fields = JsonValue::parse(record.dump());
}

const JsonValue* EditableRecord::find(std::string_view name) const {
  auto found = fields.find(name);
  for (auto field = fields.begin(); found == fields.end() && field != fields.end(); ++field) {
    if (lowered(field.key()) == lowered(name)) found = field;
  }
  if (found == fields.end() || found->is_null()) return nullptr;
  const bool is_table = format == DataFormat::csv || format == DataFormat::tsv;
  const bool is_blank = found->is_string() && found->get_ref<const std::string&>().empty();
  return is_table && is_blank ? nullptr : &*found;
}

std::optional<JsonValue> EditableRecord::messages_in(std::string_view name) const {
  const JsonValue* field = find(name);
  if (field == nullptr) return std::nullopt;
  if (field->is_array()) return std::optional<JsonValue>(std::in_place, *field);
  if (field->is_object()) return JsonValue::array({*field});
  if (!field->is_string()) return std::nullopt;
  const auto& text = field->get_ref<const std::string&>();
  // Outside a table, one message would have been written as an object.
  const bool is_table = format == DataFormat::csv || format == DataFormat::tsv;
  const std::string list = is_table && text.starts_with('{') ? "[" + text + "]" : text;
  if (is_table && list.starts_with("[{'") &&
      (list.find("'role': ") != std::string::npos || list.find("'from': ") != std::string::npos))
    refuse("{}: {} has messages as Python prints them; write them as JSON", place, name);
  if (!trimmed(list).starts_with('[') || !is_list_of_messages(json_within(list)))
    return std::nullopt;
  return JsonValue::parse(list);
}

std::vector<std::string> EditableRecord::prompt_fields(const DataRules& rules) const {
  if (!rules.prompt_fields.empty()) return rules.prompt_fields;
  for (const char* name : {"prompt", "messages", "conversations", "conversation", "instruction",
                           "question", "problem", "query", "input"}) {
    if (find(name) != nullptr) return {name};
  }
  return {};
}

Conversation EditableRecord::with_reply(const JsonValue& reply, DataRules rules) const {
  rules.prompt_fields = prompt_fields(rules);
  if (rules.prompt_fields.empty()) {
    std::vector<std::string> names;
    for (const auto& field : fields.items()) names.push_back(excerpt(field.key()));
    refuse("{}: the record has no prompt; set prompt_field to what it has: {}", place,
           names.empty() ? "none" : some_of(names));
  }
  rules.completion_field = "the reply";
  rules.train_on = "replies";
  JsonValue whole = fields;
  whole[rules.completion_field] = reply;
  std::optional<Conversation> found =
      Conversation::in(Json::parse(json_text(whole), place), rules, format);
  if (!found) refuse("{}: the record has no field {}", place, excerpt(rules.prompt_fields[0]));
  const size_t first = found->chat.messages.size() - (reply.is_array() ? reply.size() : 1);
  std::erase_if(found->replies, [&](size_t message) { return message < first; });
  return std::move(*found);
}

std::string line_of_record(const std::string& record, const JsonValue& more) {
  JsonValue line = JsonValue::parse(record);
  for (const auto& field : more.items()) {
    std::string other = field.key();
    while (line.contains(other)) other.insert(0, "record_");
    JsonValue own = std::exchange(line[field.key()], field.value());
    if (other != field.key()) line[other] = std::move(own);
  }
  return json_line(line);
}

void peek_at_records(const DataSpec& spec, const std::function<bool(EditableRecord)>& use) try {
  if (spec.dataset.empty()) return;
  const std::vector<DataFile> files = files_in(find_dataset({spec.dataset[0]}, spec.data_rules));
  if (files.empty() || !files[0].holds_records() || !fs::is_regular_file(files[0].path)) return;
  for_each_record(files[0], [&](const Json& record) {
    return record.is_object() && use({record, files[0].format});
  });
} catch (const InputError&) {  // Whoever reads it all will say so.
  return;
}

std::optional<EditableRecord> first_record(const DataSpec& spec) {
  std::optional<EditableRecord> first;
  peek_at_records(spec, [&](EditableRecord record) {
    first = std::move(record);
    return false;
  });
  return first;
}

std::vector<bool> read_split_records(const DataSpec& spec,
                                     const std::function<void(EditableRecord)>& use) {
  if (!spec.dataset_weights.empty())
    refuse("dataset_weights is for text and conversations, not pairs or prompts; remove it");
  const auto read = [&](const DataFile& file) {
    if (!file.holds_records()) {
      refuse("{} has no records; pairs and prompts come as JSON Lines, JSON, CSV or Parquet",
             file.path.string());
    }
    int64_t count = 0;
    for_each_record(file, [&](const Json& record) {
      use({record, file.format});
      ++count;
      check_stop();
      return true;
    });
    return count;
  };
  const RunFiles found(spec);
  std::vector<bool> is_held_out;
  for (const DatasetEntry& entry : found.entries) {
    std::vector<int64_t> sizes;
    std::ranges::transform(entry.files, std::back_inserter(sizes), read);
    const bool gives_tails = found.held_out.empty() && entry.validation.empty();
    const std::vector<int64_t> tails = tails_of(sizes, gives_tails ? spec.val_fraction : 0);
    for (size_t i = 0; i < sizes.size(); ++i) {
      is_held_out.insert(is_held_out.end(), sizes[i] - tails[i], false);
      is_held_out.insert(is_held_out.end(), tails[i], true);
    }
    for (const DataFile& file : entry.validation)
      is_held_out.insert(is_held_out.end(), read(file), true);
  }
  for (const DataFile& file : found.held_out)
    is_held_out.insert(is_held_out.end(), read(file), true);
  return is_held_out;
}

TrainingData data_for_template(const std::shared_ptr<const Tokenizer>& tokenizer,
                               std::string_view saved) {
  if (!tokenizer) refuse("pairs and prompts need a model with a tokenizer");
  TrainingData data;
  data.records_digest = 0;
  if (tokenizer->chat_settings().templates.empty()) return data;
  const ChatTemplate format(tokenizer);
  data.end_of_turn = format.end_of_turn();
  if (format.reads_clock()) data.template_time = time_for_template(saved, std::time(nullptr));
  return data;
}

std::tm template_time_of(const TrainingData& data) {
  const std::time_t seconds = data.template_time.value_or(0);
  std::tm time{};
  return *gmtime_r(&seconds, &time);
}

bool LeftOut::admits(int64_t places, int64_t block_size) {
  needed = std::max(needed, places);
  if (places > block_size) {
    ++count;
    return false;
  }
  longest = std::max(longest, places);
  return true;
}

void LeftOut::check(int64_t kept, const DataSpec& spec, std::string_view noun) const {
  if (kept > 0) return;
  if (count == 0) refuse("the dataset {} has no {}", spec.dataset[0], noun);
  refuse("no {} of {} fits in {} tokens; raise that limit to {}, or shorten them", noun,
         spec.dataset[0], spec.block_size.value_or(0), needed);
}

}  // namespace backspool
