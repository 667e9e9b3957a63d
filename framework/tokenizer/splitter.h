// What a tokenizer.json does to text before BPE: its normaliser and its pre-tokenizer.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "framework/io/json.h"

namespace backspool {

constexpr const char* kGpt2Words =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// A `Sequence` as its flat list of stages, and any other stage as a list of one.
std::vector<Json> stages_of(const Json& stage, std::string_view list_key);

/// Where a piece of text lies, which decides whether it gets a leading space.
enum class Origin : uint8_t {
  start,        ///< Of a document.
  after_token,  ///< After an added token.
  continued,    ///< In the middle of text that was cut into parts.
};

class Normalizer {
 public:
  explicit Normalizer(const Json& description);
  std::string operator()(std::string_view text, Origin origin) const;

 private:
  std::vector<std::function<std::string(std::string_view, Origin)>> stages_;
};

/// Cuts text into the words within which BPE merges.
class Splitter {
 public:
  using Sink = std::function<void(std::string_view, Origin)>;

  explicit Splitter(const Json& description);

  bool is_byte_level() const { return is_byte_level_; }
  /// Adds a last stage, which cuts before each run of `marker`.
  void break_before_runs(const std::string& marker);
  void operator()(std::string_view text, Origin origin, const Sink& sink) const {
    run(0, text, origin, sink);
  }

 private:
  using Stage = std::function<void(std::string_view, Origin, const Sink&)>;

  void add_stage(const Json& stage);
  void run(size_t first_stage, std::string_view text, Origin origin, const Sink& sink) const;

  std::vector<Stage> stages_;
  bool is_byte_level_ = false;
};

}  // namespace backspool
