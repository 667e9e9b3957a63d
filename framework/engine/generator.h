#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "framework/core/replay.h"
#include "framework/nn/language_model.h"

namespace backspool {

struct GenerationRequest {
  std::vector<int32_t> prompt;
  int64_t max_new_tokens = 256;
  int64_t samples = 1;
  Sampling sampling;
  std::vector<int32_t> stop_tokens;    ///< A sample ends with the first of these that it draws.
  std::vector<int32_t> banned_tokens;  ///< Never drawn, though they count in the logprobs.
  int64_t kept_tokens = 0;  ///< Of the prompt's start, such as BOS: a full context keeps them.

  /// Refuses a prompt that is empty, longer than the context, or has an id past the vocabulary.
  void check(int64_t vocab_size, int64_t context) const;
};

struct Continuation {
  std::vector<int32_t> ids;
  std::vector<float> logprobs;  ///< At temperature 1.
};

struct Generation {
  std::vector<Continuation> samples;
  double prefill_seconds = 0;  ///< Until each sample's first token is read back.
  double decode_seconds = 0;
  int64_t decoded_tokens = 0;  ///< Those after each sample's first.
};

/// Continues a prompt. The prompt is read once, and then all samples are decoded as one batch.
class Generator {
 public:
  /// Hears of each token as it arrives, and returns whether generation should go on.
  using Listener = std::function<bool(int64_t sample, int32_t token)>;

  Generator(const LanguageModel& model, GenerationRequest request);

  /// Every run gives the same tokens.
  Generation run(const Listener& listener = {});

 private:
  /// Empties the cache, reads `rows` sequences of equal length into it, and draws a token.
  void prefill(std::span<const int32_t> ids, int64_t rows);
  /// The same, with the kept tokens and the latest half of each sample's context, after `drawn`
  /// tokens. Returns their number.
  int64_t refill(int64_t drawn);
  void draw(const Tensor& hidden);
  /// Hands on the tokens of one draw, and returns whether any sample goes on.
  bool deliver(int64_t index, Generation& result, const Listener& listener) const;

  const LanguageModel& model_;
  GenerationRequest request_;
  Device& device_;
  KvCache cache_;
  Tensor tokens_, draws_, seen_, banned_;
  Memory history_, logprobs_;  ///< Pinned [max_new_tokens, samples].
  Replay decode_;
};

}  // namespace backspool
