// peft's settings that treat an adapter's modules differently: which it leaves out, the rank and
// scale of each, and which it holds whole. Modules go by their names in transformers.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "framework/io/json.h"
#include "framework/tokenizer/pattern.h"

namespace backspool {

/// Whether `target` is the module's name or its end, from a dot on.
bool names_module(std::string_view target, std::string_view module);

class LoraRules {
 public:
  static constexpr int64_t kMostRank = 4096;

  /// Those of plain LoRA.
  LoraRules() = default;
  /// From an adapter_config.json.
  explicit LoraRules(const Json& config);
  static bool reads(std::string_view key);

  /// Whether `target_modules` is a regular expression, which then stands in for the list.
  bool has_target_pattern() const { return target_pattern_.has_value(); }
  bool adapts(const std::vector<std::string>& targets, const std::string& module) const;
  /// `rank` and `alpha` are for the modules that no pattern names.
  int64_t rank_of(const std::string& module, int64_t rank) const;
  float scale_of(const std::string& module, int64_t rank, double alpha) const;

  /// Whether `modules_to_save` has it, or a module that it is a part of.
  bool saves(const std::string& module) const;
  /// Before 0.22, peft took a name in `modules_to_save` for any ending, so that `norm` also meant
  /// `input_layernorm`. Given a tensor that the adapter holds, this adds the full name if need be.
  void account_for(std::string_view tensor);
  /// Whether a tied embedding and head are saved as one table. Otherwise each is on its own.
  bool saves_tied_tables() const;

  /// The settings as a JSON object, to be written back. Empty for plain LoRA.
  const std::string& json() const { return json_; }

 private:
  using Overrides = std::vector<std::pair<Pattern, double>>;  ///< The first that matches counts.

  bool is_in_chosen_layer(const std::string& module) const;

  std::optional<Pattern> target_pattern_, excluded_pattern_;
  std::vector<std::string> excluded_, layer_lists_, saved_;
  std::vector<int64_t> layers_;
  Overrides ranks_, alphas_;
  bool is_rank_stabilized_ = false, keeps_ties_ = false;
  std::string json_;
};

}  // namespace backspool
