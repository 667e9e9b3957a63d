// The forms that a conversation has in a data file.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "framework/chat/chat_template.h"
#include "framework/data/format.h"
#include "framework/io/json.h"

namespace backspool {

/// Unlike a text that merely is JSON, such as a list of people with their roles.
bool is_list_of_messages(const jinja::Value& value);

struct Conversation {
  /// Nothing if the record is a document, or has no conversation's fields. Refuses a bad one.
  static std::optional<Conversation> in(const Json& record, const DataRules& rules,
                                        DataFormat format);
  /// Those that `in` may read.
  static std::vector<std::string> fields(const DataRules& rules);

  /// What a tokenizer can be made from: the roles and the texts.
  std::string plain_text() const;

  Chat chat{.add_generation_prompt = false};
  std::vector<size_t> replies;      ///< The messages to learn.
  std::vector<std::string> unused;  ///< The record's other fields that have a value.
  /// A prompt and its completion, if the record is no more than that. These need no template.
  std::optional<std::pair<std::string, std::string>> pair;
};

}  // namespace backspool
