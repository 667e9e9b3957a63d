// The options of `sample`, which sweeps and the API share, and the text that comes of them.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "framework/data/text.h"
#include "framework/engine/generator.h"
#include "runs/inference/model_source.h"
#include "runs/model.h"
#include "runs/settings/options.h"

namespace backspool {

constexpr std::string_view kSampleSeparator = "\n---------------\n";

struct SampleOptions {
  std::string prompt, file;
  std::string system, chat_template;  ///< Either implies `instruct`.
  std::vector<int32_t> prompt_ids;    ///< In place of those two.
  int64_t num_samples = 1;
  std::optional<double> temperature, top_p;
  std::optional<int64_t> max_new_tokens, top_k, seed;
  double presence_penalty = 0;
  bool instruct = false, ignore_eos = false, pre_tokenized = false;

  void add_options(Options& options);
  /// Whether the prompt is a user's message, for the chat template.
  bool is_chat() const {
    return instruct || !system.empty() || (!chat_template.empty() && chat_template != "none");
  }
  /// Refuses a prompt that the model cannot take. Draws a seed if there is none.
  GenerationRequest request_for(const ModelSource& source) const;
};

/// A file's text, or for "-" standard input's. The first rank reads it for all, as only that one
/// may have the pipe.
std::string read_prompt_file(const std::string& name, TextRules rules = {});

/// Both refuse what the tokenizer lacks, naming it.
std::vector<int32_t> encode_prompt(const Tokenizer& tokenizer, std::string_view text,
                                   bool add_special);
std::string decode_ids(const Tokenizer& tokenizer, std::span<const int32_t> ids);

/// Ids separated by white space or commas.
std::vector<int32_t> parse_ids(std::string_view text);

/// A prompt as text, without its BOS. Without a tokenizer, the text is the ids.
std::string prompt_text(const Tokenizer* tokenizer, std::span<const int32_t> ids);

/// Streams each sample's text to the observer. When asked to stop, it returns what it has.
Completions generate(const LoadedModel& model, const GenerationRequest& request);

}  // namespace backspool
