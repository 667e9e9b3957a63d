// What is asked of the scheduler, and what it gives back.
#pragma once

#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "framework/core/layer_kinds.h"

namespace backspool {

class Constraint;
struct ReplyRules;

struct GenerationRequest {
  static constexpr int64_t kMostAlternatives = 20, kLongestDraft = 32;

  std::vector<int32_t> prompt;
  int64_t max_new_tokens = 256;
  int64_t samples = 1;
  Sampling sampling;
  std::vector<int32_t> stop_tokens;    ///< A sample ends with the first of these that it draws.
  std::vector<int32_t> banned_tokens;  ///< Never drawn, though they count in the logprobs.
  /// A sample that fills the context goes on from its latest half, after this many tokens of the
  /// prompt's start, such as BOS.
  int64_t kept_tokens = 0;
  std::map<int32_t, float> logit_bias;
  std::vector<std::string> stop_strings;  ///< For whoever turns the tokens into text.
  int64_t speculate = 0;                  ///< The longest draft, in speculative decoding.
  int64_t alternatives = 0;               ///< How many of the likeliest tokens to list each time.
  bool scores_prompt = false;             ///< Whether the prompt's own tokens get logprobs.
  bool starts_text = false;  ///< As a reply does. Otherwise the text goes on from the prompt's.
  bool skips_special_tokens = false;  ///< Whether they are left out of the text.
  std::vector<int32_t> shown_tokens;  ///< Special tokens that stay in the text all the same.
  std::string grammar;                ///< In EBNF, for whoever compiles it into the constraint.
  std::shared_ptr<const Constraint> constraint;  ///< What each sample must be; null if anything.
  std::shared_ptr<const ReplyRules> reply;       ///< For whoever reads reasoning and tool calls.
  int32_t adapter = 0;                           ///< Among the model's `adapter_choices()`.

  /// Refuses a prompt that is empty or longer than the context, an id past the vocabulary, and a
  /// number past its limit.
  void check(int64_t vocab_size, int64_t context) const;
};

/// Logprobs are the model's own: at temperature 1, with no bias or penalty.
struct ScoredToken {
  struct Alternative {
    int32_t id;
    float logprob;
  };
  int32_t id = 0;
  float logprob = 0;
  std::vector<Alternative> alternatives;  ///< The likeliest first.
};

enum class Finish : uint8_t {
  not_yet,
  stop,    ///< At a stop token or a stop string.
  length,  ///< At `max_new_tokens`.
  failed,  ///< Its pass failed, or its logits were not finite.
};

/// What one step did for one sample.
struct SampleUpdate {
  int64_t request = 0, sample = 0;
  std::vector<ScoredToken> prompt_scores;  ///< The next ones, from the prompt's second token on.
  std::vector<ScoredToken> tokens;         ///< A stop token is among them.
  Finish finish = Finish::not_yet;         ///< After a finish, the sample has no more updates.
  int64_t cached_tokens = 0;               ///< How many of the prompt's were found in the cache.
  std::exception_ptr failure;              ///< Why it failed.
};

}  // namespace backspool
