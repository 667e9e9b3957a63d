#pragma once

#include <compare>
#include <cstdint>
#include <string>
#include <vector>

namespace backspool {

/// Which of a folder's files go to the splits that their names say. The others are read alike.
enum class SplitNames : uint8_t {
  all,
  none,
  /// Token files with `train` or `val` in their names, as for the runs that release 0.1 stored.
  /// Their conversations also have one held-out tail for an entry, and not one for each file.
  of_shards
};

/// The keys that say how files become tokens.
struct DataRules {
  std::string format = "auto", text_field = "text", add_bos = "auto";
  std::vector<std::string> prompt_fields;
  std::string completion_field, train_on = "replies";
  bool trusts_special_tokens = false;
  /// Whether a record that has both a `text` and a conversation is a document.
  bool prefers_text = false;
  SplitNames split_names = SplitNames::all;
  /// Whether a dataset of one text file ends with EOS. A text is scored as it is, without one.
  bool ends_lone_text = true;

  auto operator<=>(const DataRules&) const = default;  // NOLINT(modernize-use-nullptr)
};

}  // namespace backspool
