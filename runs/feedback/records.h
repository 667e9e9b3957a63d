// The records of a run that learns from pairs or from its own replies: their spellings, and their
// two splits.
#pragma once

#include <array>
#include <functional>

#include "framework/data/conversation.h"
#include "framework/io/json_writer.h"
#include "runs/datasets/data.h"

namespace backspool {

/// In the usual spelling, which has a `role` and a `content`.
JsonValue usual_message(const JsonValue& message);
bool is_assistants(const JsonValue& message);

/// A record as an object that can be edited, with its keys in their order.
struct EditableRecord {
  /// Refuses one that is not an object.
  EditableRecord(const Json& record, DataFormat format);

  /// In any letter case. Null if it is absent, null or an empty cell.
  const JsonValue* find(std::string_view name) const;
  /// A field as a list of messages, if it is one, or one message, or either as JSON in a text.
  std::optional<JsonValue> messages_in(std::string_view name) const;
  /// The fields that hold its prompt: those that `rules` name, or else the first usual one.
  std::vector<std::string> prompt_fields(const DataRules& rules) const;
  /// The conversation of that prompt and of `reply`, which is a text or a list of messages. No
  /// reply within the prompt is learnt.
  Conversation with_reply(const JsonValue& reply, DataRules rules) const;

  JsonValue fields;
  std::string place;
  DataFormat format;
};

/// A record in JSON with more fields. One of its own that has such a name gains the prefix
/// `record_`.
std::string line_of_record(const std::string& record, const JsonValue& more);

/// Gives the records of a dataset's first file to `use`, while that returns true. It gives none if
/// the file has no records, or cannot be read twice.
void peek_at_records(const DataSpec& spec, const std::function<bool(EditableRecord)>& use);
std::optional<EditableRecord> first_record(const DataSpec& spec);

/// Gives every record to `use`, in their order. For each one, it returns whether it is held out, as
/// a conversation in its place would be.
std::vector<bool> read_split_records(const DataSpec& spec,
                                     const std::function<void(EditableRecord)>& use);

/// What `TrainingData` says of the model's chat template. `saved` is as in `DataLoader::load`.
TrainingData data_for_template(const std::shared_ptr<const Tokenizer>& tokenizer,
                               std::string_view saved);
/// What that template is to take for the present.
std::tm template_time_of(const TrainingData& data);

/// How many records were too long for `block_size`.
struct LeftOut {
  /// Whether one of so many places fits. If not, it is counted.
  bool admits(int64_t places, int64_t block_size);
  /// Refuses data of which nothing is left to train on.
  void check(int64_t kept, const DataSpec& spec, std::string_view noun) const;

  int64_t count = 0;
  int64_t longest = 0;  ///< Of those that fit,
  int64_t needed = 0;   ///< and of all.
};

}  // namespace backspool
