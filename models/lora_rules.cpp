#include "models/lora_rules.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/io/json_writer.h"

namespace backspool {
namespace {

constexpr std::array kRuleKeys = {"target_modules", "exclude_modules",     "layers_to_transform",
                                  "layers_pattern", "rank_pattern",        "alpha_pattern",
                                  "use_rslora",     "ensure_weight_tying", "modules_to_save"};

/// One that matches whole names. `place` is the setting to blame.
Pattern module_pattern(const std::string& expression, const Json& place) try {
  return Pattern("\\A(?:" + expression + ")\\z");
} catch (const InputError&) {
  place.refuse_value("its regular expression does not compile");
}

bool matches_module(const Pattern& pattern, const std::string& module) try {
  bool found = false;
  pattern.split(module, [&](std::string_view, bool is_match) { found = found || is_match; });
  return found;
} catch (const InputError&) {
  refuse("a regular expression in adapter_config.json takes too long on {}; list the modules",
         module);
}

/// peft takes one value in place of a list of one.
std::vector<Json> one_or_many(const Json& value) {
  return value && !value.is_array() ? std::vector{value} : value.items();
}

std::vector<std::string> module_list(const Json& value) {
  std::vector<std::string> names;
  for (const Json& name : one_or_many(value)) names.push_back(name.string());
  return names;
}

bool any_names(const std::vector<std::string>& targets, const std::string& module) {
  return std::ranges::any_of(targets, [&](const auto& one) { return names_module(one, module); });
}

double overridden(const std::vector<std::pair<Pattern, double>>& overrides,
                  const std::string& module, double usual) {
  for (const auto& [pattern, value] : overrides) {
    if (matches_module(pattern, module)) return value;
  }
  return usual;
}

}  // namespace

bool names_module(std::string_view target, std::string_view module) {
  return module == target ||
         (module.ends_with(target) && module[module.size() - target.size() - 1] == '.');
}

bool LoraRules::reads(std::string_view key) { return std::ranges::count(kRuleKeys, key) > 0; }

LoraRules::LoraRules(const Json& config)
    : layer_lists_(module_list(config["layers_pattern"])),
      saved_(module_list(config["modules_to_save"])),
      is_rank_stabilized_(config["use_rslora"].boolean(false)),
      keeps_ties_(config["ensure_weight_tying"].boolean(false)) {
  const Json targets = config["target_modules"];
  if (targets.is_string() && targets.string() != "all-linear")
    target_pattern_ = module_pattern(targets.string(), targets);
  if (const Json excluded = config["exclude_modules"]; excluded.is_string()) {
    excluded_pattern_ = module_pattern(excluded.string(), excluded);
  } else {
    excluded_ = module_list(excluded);
  }
  for (const Json& layer : one_or_many(config["layers_to_transform"]))
    layers_.push_back(layer.integer(0, INT32_MAX));

  // The order of the patterns matters, and `Json` has lost it.
  const JsonValue ordered = JsonValue::parse(config.source(), nullptr, false);
  if (!ordered.is_object()) refuse("{} is not plain JSON; save it with peft", config.place());
  const auto read_overrides = [&](const char* key, Overrides& overrides, const auto& read) {
    if (config[key].members().empty()) return;
    for (const auto& item : ordered[key].items()) {
      const Json value = config[key][item.key()];
      overrides.emplace_back(module_pattern("(.*\\.)?(" + item.key() + ")", value), read(value));
    }
  };
  read_overrides("rank_pattern", ranks_,
                 [](const Json& rank) { return static_cast<double>(rank.integer(1, kMostRank)); });
  read_overrides("alpha_pattern", alphas_, [](const Json& alpha) { return alpha.number(); });

  JsonValue kept;
  const auto keep = [&](const char* key, bool matters) {
    if (matters && config[key]) kept[key] = ordered[key];
  };
  keep("target_modules", has_target_pattern());
  keep("exclude_modules", excluded_pattern_ || !excluded_.empty());
  keep("layers_to_transform", !layers_.empty());
  keep("layers_pattern", !layers_.empty());
  keep("rank_pattern", !ranks_.empty());
  keep("alpha_pattern", !alphas_.empty());
  keep("use_rslora", is_rank_stabilized_);
  keep("modules_to_save", !saved_.empty());
  keep("ensure_weight_tying", keeps_ties_ && !saved_.empty());
  if (!kept.is_null()) json_ = kept.dump();
}

bool LoraRules::adapts(const std::vector<std::string>& targets, const std::string& module) const {
  if (saves(module) || any_names(excluded_, module)) return false;
  if (excluded_pattern_ && matches_module(*excluded_pattern_, module)) return false;
  if (target_pattern_) return matches_module(*target_pattern_, module);
  // As in peft, a module that is named in full need not be in one of the layers.
  return std::ranges::count(targets, module) > 0 ||
         (any_names(targets, module) && is_in_chosen_layer(module));
}

bool LoraRules::is_in_chosen_layer(const std::string& module) const {
  if (layers_.empty()) return true;
  // Its layer is the first part of its name that is a number.
  size_t at = 0;
  do {
    at = module.find_first_of("0123456789", at + 1);
  } while (at != std::string::npos && module[at - 1] != '.');
  if (at == std::string::npos) return false;
  return (layer_lists_.empty() || any_names(layer_lists_, module.substr(0, at - 1))) &&
         std::ranges::count(layers_, std::stoll(module.substr(at))) > 0;
}

int64_t LoraRules::rank_of(const std::string& module, int64_t rank) const {
  return static_cast<int64_t>(overridden(ranks_, module, static_cast<double>(rank)));
}

float LoraRules::scale_of(const std::string& module, int64_t rank, double alpha) const {
  const auto own_rank = static_cast<double>(rank_of(module, rank));
  const double divisor = is_rank_stabilized_ ? std::sqrt(own_rank) : own_rank;
  return static_cast<float>(overridden(alphas_, module, alpha) / divisor);
}

bool LoraRules::saves(const std::string& module) const {
  const std::string dotted = "." + module + ".";
  return std::ranges::any_of(saved_, [&](const std::string& name) {
    return dotted.find("." + name + ".") != std::string::npos;
  });
}

void LoraRules::account_for(std::string_view tensor) {
  const std::string module(tensor.substr(0, tensor.rfind('.')));
  const auto ending =
      std::ranges::find_if(saved_, [&](const std::string& name) { return module.ends_with(name); });
  if (ending == saved_.end() || saves(module)) return;
  saved_.push_back(module.substr(module.rfind('.', module.size() - ending->size()) + 1));
  JsonValue kept = JsonValue::parse(json_);
  kept["modules_to_save"] = saved_;
  json_ = kept.dump();
}

bool LoraRules::saves_tied_tables() const {
  return keeps_ties_ && std::ranges::any_of(saved_, [](const std::string& name) {
           return names_module("embed_tokens", name) || names_module("lm_head", name);
         });
}

}  // namespace backspool
