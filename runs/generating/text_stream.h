#pragma once

#include <string>
#include <vector>

#include "framework/tokenizer/tokenizer.h"

namespace backspool {

/// Turns a sample into text a token at a time, and ends it before the first stop string.
class TextStream {
 public:
  /// Without a tokenizer, the text is the ids. At the start of a text, SentencePiece's space is
  /// dropped.
  TextStream(const Tokenizer* tokenizer, std::vector<std::string> stops, bool starts_text = false)
      : tokenizer_(tokenizer), stops_(std::move(stops)), is_at_start_(starts_text) {}

  /// Returns the text that is now certain: whole characters that are no part of a stop string.
  std::string add(int32_t token);
  /// The same for a token whose text is never returned, though a stop string may have it.
  std::string add_hidden(int32_t token);
  /// Returns the rest.
  std::string finish();

  bool has_stopped() const { return has_stopped_; }
  /// Whether it holds what may be the start of a stop string.
  bool is_unsure() const { return !unsure_.empty(); }
  /// Of all the text so far, returned or not.
  int64_t length() const { return length_; }

 private:
  std::string scan(const std::string& text, bool is_hidden = false);
  /// Removes the first bytes of `unsure_`, and returns those that are not hidden.
  std::string take(size_t count);

  const Tokenizer* tokenizer_;
  std::vector<std::string> stops_;
  std::string unfinished_, unsure_;
  std::vector<bool> is_hidden_;  ///< For each byte of `unsure_`.
  int64_t length_ = 0;
  bool is_at_start_, has_stopped_ = false;
};

}  // namespace backspool
