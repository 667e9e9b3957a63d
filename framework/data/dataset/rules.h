#pragma once

#include <compare>
#include <string>

namespace backspool {

/// The keys that say how files become tokens.
struct DataRules {
  std::string format = "auto", text_field = "text", add_bos = "auto";
  std::string prompt_field, completion_field, train_on = "replies";
  /// Whether a dataset of one text file ends with EOS. A text is scored as it is, without one.
  bool ends_lone_text = true;

  auto operator<=>(const DataRules&) const = default;  // NOLINT(modernize-use-nullptr)
};

}  // namespace backspool
