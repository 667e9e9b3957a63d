#pragma once

#include <compare>
#include <cstdint>
#include <string>

namespace backspool {

/// The keys that say how files become tokens.
struct DataRules {
  static constexpr int64_t kLatest = 2;

  std::string format = "auto", text_field = "text", add_bos = "auto";
  std::string prompt_field, completion_field, train_on = "replies";
  /// A checkpoint records this, so that its run always resumes on the same tokens. Whatever changes
  /// how text becomes tokens or splits takes a new number, and keeps what the old ones do.
  int64_t rule = kLatest;
  /// Whether a dataset of one text file ends with EOS. A text is scored as it is, without one.
  bool ends_lone_text = true;

  auto operator<=>(const DataRules&) const = default;  // NOLINT(modernize-use-nullptr)
};

}  // namespace backspool
