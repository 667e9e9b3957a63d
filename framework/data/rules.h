#pragma once

#include <compare>
#include <string>
#include <vector>

namespace backspool {

/// The keys that say how files become tokens.
struct DataRules {
  std::string format = "auto", text_field = "text", add_bos = "auto";
  std::vector<std::string> prompt_fields;
  std::string completion_field, train_on = "replies";
  bool trusts_special_tokens = false;
  /// Whether a record that has both a `text` and a conversation is a document.
  bool prefers_text = false;
  /// Whether a folder's files go to the splits that their names say. Otherwise all are read alike.
  bool heeds_split_names = true;
  /// Whether a dataset of one text file ends with EOS. A text is scored as it is, without one.
  bool ends_lone_text = true;

  auto operator<=>(const DataRules&) const = default;  // NOLINT(modernize-use-nullptr)
};

}  // namespace backspool
