// The options of `sample`, which sweeps share, and the text that comes of them.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "cli/common/model_source.h"
#include "cli/common/options.h"
#include "framework/data/text.h"
#include "framework/engine/generator.h"

namespace backspool::cli {

constexpr std::string_view kSampleSeparator = "\n---------------\n";

struct SampleOptions {
  std::string prompt, file;
  int64_t max_new_tokens = 256, num_samples = 1;
  std::optional<double> temperature, top_p;
  std::optional<int64_t> top_k, seed;
  double presence_penalty = 0;
  bool instruct = false, ignore_eos = false, pre_tokenized = false;

  void add_options(Options& options);
  /// Refuses a prompt that the model cannot take.
  GenerationRequest request_for(const ModelSource& source) const;
};

/// A file's text, or for "-" standard input's. The first rank reads it for all, as only that one
/// may have the pipe.
std::string read_prompt_file(const std::string& name, TextRules rules = {});

/// Names the place in `text` of the character that the tokenizer lacks.
[[noreturn]] void refuse_character(const std::string& text, const UnknownCharacter& error);

/// Ids separated by white space or commas.
std::vector<int32_t> parse_ids(std::string_view text);

/// Turns a sample into text a token at a time, in whole characters. Stop tokens are left out.
/// Without a tokenizer, the text is the ids.
class SampleText {
 public:
  SampleText(const Tokenizer* tokenizer, const GenerationRequest& request)
      : tokenizer_(tokenizer), request_(request) {}

  std::string prompt() const;
  std::string add(int32_t token);
  /// What is left of an unfinished character.
  std::string finish();
  /// Of all of `tokens`.
  std::string whole(std::span<const int32_t> tokens);

 private:
  const Tokenizer* tokenizer_;
  const GenerationRequest& request_;
  std::string held_;
};

}  // namespace backspool::cli
