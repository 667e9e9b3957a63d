// Loading a language model, and what it can then do.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "framework/core/observer.h"
#include "runs/settings.h"

namespace backspool {

struct Completion {
  std::string text;  ///< Without the prompt or a stop token. Without a tokenizer, the ids.
  std::vector<int32_t> ids;
  std::vector<float> logprobs;           ///< At temperature 1.
  std::string finish_reason = "length";  ///< Or "stop", at a stop token or a stop string.
};

struct Completions {
  std::vector<int32_t> prompt_ids;
  uint64_t seed = 0;
  std::vector<Completion> samples;
  double prefill_seconds = 0, decode_seconds = 0;
  int64_t decoded_tokens = 0;  ///< Those after each sample's first.
};

struct LoadedModel;

/// A model on its device. Copies share the weights, and any thread may use one.
class Model {
 public:
  explicit Model(std::shared_ptr<const LoadedModel> loaded) : loaded_(std::move(loaded)) {}

  int64_t vocab_size() const;
  int64_t context_length() const;

  /// With `add_special`, inside the tokenizer's template, which often adds BOS.
  std::vector<int32_t> encode(std::string_view text, bool add_special = true) const;
  /// The tokens' bytes, which need not end on a whole character.
  std::string decode(const std::vector<int32_t>& ids) const;

  /// `settings` are the options of `sample`. The text streams to the observer, and a stop returns
  /// what there is so far.
  Completions generate(const std::string& prompt, const Settings& settings = {},
                       const Control& control = {}) const;
  Completions generate_from_ids(const std::vector<int32_t>& prompt, const Settings& settings = {},
                                const Control& control = {}) const;
  /// Row-major [ids.size(), vocab_size()]. Row i predicts the token after ids[i].
  std::vector<float> logits(const std::vector<int32_t>& ids) const;

  const LoadedModel& loaded() const { return *loaded_; }

 private:
  std::shared_ptr<const LoadedModel> loaded_;
};

/// `name` is a model folder, a run's out_dir or a name on the hub. `settings` may have `device`,
/// `dtype` and `threads`.
Model load(const std::string& name, const Settings& settings = {}, const Control& control = {});

}  // namespace backspool
