// The keys of a run that decide its objective.
#pragma once

#include "models/decoder_spec.h"
#include "runs/datasets/data_spec.h"
#include "runs/feedback/reward.h"

namespace backspool {

struct ObjectiveSpec {
  std::string name = "auto";  ///< Once it is settled, `auto` is `next_token`.
  double dpo_beta = 0.1, sft_weight = 0;
  std::string teacher, teacher_weights = "auto";
  double distill_temperature = 1;
  std::optional<int64_t> num_generations;
  int64_t max_new_tokens = 512;
  double temperature = 1, kl_beta = 0;
  std::string kl_reference;
  RewardSpec reward;

  // No keys.
  bool draws_replies = false;
  std::optional<DecoderSpec> frozen_spec;  ///< Of the model that `frozen_name` names.

  void add_options(Options& options);
  /// Settles `auto` for a new run, by the other keys and the first record.
  void choose(const DataSpec& data, bool starts_from_model);
  /// Settles what follows from the name.
  void resolve(const DataSpec& data);
  /// Refuses keys that contradict the objective, and notes those that it does not use.
  void check() const;
  /// False for a key of training that only other objectives have a use for.
  bool uses(std::string_view key) const;
  /// For messages.
  std::string description() const;

  bool is_next_token() const { return name == "auto" || name == "next_token"; }
  /// Whether its data is pairs or prompts, and not rows of text.
  bool takes_groups() const { return name == "dpo" || draws_replies; }
  /// The sequences of a pair, a prompt or a conversation.
  int64_t group_size() const {
    return name == "dpo" ? 2 : draws_replies ? num_generations.value_or(1) : 1;
  }
  bool has_kl_term() const { return name == "grpo" && kl_beta > 0; }
  const char* frozen_key() const { return name == "distill" ? "teacher" : "kl_reference"; }
  /// The second model in memory; empty if there is none.
  std::string frozen_name() const {
    return name == "distill" ? teacher : has_kl_term() ? kl_reference : "";
  }
};

}  // namespace backspool
