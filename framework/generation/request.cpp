#include "framework/generation/request.h"

#include "framework/core/error.h"

namespace backspool {

void GenerationRequest::check(int64_t vocab_size, int64_t context) const {
  constexpr int64_t kMostTokens = 1 << 26;
  if (prompt.empty()) refuse("the prompt has no tokens");
  if (std::ssize(prompt) > context) {
    refuse("the prompt has {} tokens, and the model's context is {}; shorten it", prompt.size(),
           context);
  }
  const auto check_id = [&](const char* holder, int32_t id) {
    if (id < 0 || id >= vocab_size)
      refuse("{} has token id {}, past the vocabulary of {}", holder, id, vocab_size);
  };
  for (const int32_t id : prompt) check_id("the prompt", id);
  for (const int32_t id : banned_tokens) check_id("the list of banned tokens", id);
  for (const auto& bias : logit_bias) check_id("logit_bias", bias.first);
  if (samples < 1 || max_new_tokens < 0 || max_new_tokens > kMostTokens / samples) {
    refuse("{} samples of {} tokens pass the limit of {} in all", samples, max_new_tokens,
           kMostTokens);
  }
  if (alternatives < 0 || alternatives > kMostAlternatives)
    refuse("at most {} alternatives to a token are listed, not {}", kMostAlternatives,
           alternatives);
  if (speculate < 0 || speculate > kLongestDraft)
    refuse("a draft has at most {} tokens, not {}", kLongestDraft, speculate);
}

}  // namespace backspool
