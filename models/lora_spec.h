// A LoRA adapter's settings, and peft's adapter_config.json.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "models/lora_rules.h"

namespace backspool {

struct LoraSpec {
  static constexpr const char* kConfigFile = "adapter_config.json";
  static constexpr const char* kWeightsStem = "adapter_model";
  static constexpr const char* kPrefix = "base_model.model.";  ///< Of its tensors' names.
  static constexpr const char* kHead = "lm_head";
  static constexpr int64_t kMostRank = LoraRules::kMostRank, kMostTokens = 512;

  int64_t rank = 0;  ///< 0: there is no adapter.
  double alpha = 0, dropout = 0;
  /// Ends of modules' names in transformers, such as q_proj. None: all of the blocks' matrices, or
  /// only attention's in a model with experts. Experts are named as `expert_targets` says.
  std::vector<std::string> targets;
  std::string base;  ///< The model that it changes.
  /// The tokens whose rows it replaces. A tied head has the embedding's, and none of its own.
  std::vector<int32_t> embedding_tokens, head_tokens;
  LoraRules rules;

  /// The ends of the names of the experts' stacks that a target stands for, as in peft's
  /// `target_parameters`. Empty for the target of a module.
  static std::vector<std::string> expert_targets(const std::string& target);

  /// Refuses, by name, any other setting that would change the output or the training.
  static LoraSpec from_config(const Json& config);
  /// `is_transposed`: the base's files hold their matrices as [inputs, outputs].
  /// `embedding` is that module's name.
  std::string config_json(bool is_transposed, const std::string& embedding,
                          std::string_view text_module) const;
};

}  // namespace backspool
