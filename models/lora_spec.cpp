#include "models/lora_spec.h"

#include <algorithm>
#include <map>
#include <set>

#include "framework/io/hub.h"
#include "framework/io/json_writer.h"

namespace backspool {
namespace {

/// peft gains settings often, and each is off when it is empty. So any other is refused unless it
/// is.
void refuse_other_settings(const Json& config) {
  static const std::set<std::string_view> kReadOrHarmless = {
      "r", "lora_alpha", "lora_dropout", "base_model_name_or_path", "trainable_token_indices",
      "revision", "target_parameters",
      // These change neither the output nor the training.
      "auto_mapping", "eva_config", "fan_in_fan_out", "inference_mode", "megatron_core",
      "peft_version", "qalora_group_size", "runtime_config"};
  static const std::set<std::string> kEmpty = {"null", "false", "{}", "[]"};
  // The other ways to start an adapter also change its base.
  static const std::map<std::string_view, std::set<std::string>> kAllowed = {
      {"peft_type", {R"("LORA")"}},
      {"task_type", {R"("CAUSAL_LM")"}},
      {"bias", {R"("none")"}},
      {"init_lora_weights", {"true", R"("gaussian")", R"("eva")", R"("orthogonal")"}}};
  const auto check = [&](std::string_view key, const Json& value) {
    if (!value || kReadOrHarmless.contains(key) || kEmpty.contains(value.dump())) return;
    if (LoraRules::reads(key)) return;
    if (key.starts_with("unsloth_")) return;  // That trainer's remarks.
    if (kAllowed.contains(key) && kAllowed.at(key).contains(value.dump())) return;
    value.refuse_value("that is not supported, so merge it with peft's merge_and_unload");
  };
  check("peft_type", config["peft_type"]);
  for (const auto& [key, value] : config.members()) check(key, value);
}

std::vector<int32_t> token_ids(const Json& list) {
  std::vector<int32_t> ids;
  for (const Json& id : list.items()) ids.push_back(static_cast<int32_t>(id.integer(0, INT32_MAX)));
  if (std::ssize(ids) > LoraSpec::kMostTokens)
    list.refuse_value(fmt::format("the limit is {} tokens", LoraSpec::kMostTokens));
  if (std::set(ids.begin(), ids.end()).size() < ids.size())
    list.refuse_value("list each token once");
  return ids;
}

/// A list is the embedding's, and a map names its modules.
void read_tokens(const Json& tokens, LoraSpec& spec) {
  if (!tokens.is_object()) {
    spec.embedding_tokens = token_ids(tokens);
    return;
  }
  for (const auto& [module, list] : tokens.members()) {
    const bool is_head = names_module("lm_head", module);
    if (!is_head && !names_module("embed_tokens", module) && !names_module("wte", module))
      list.refuse_value("only the embedding and the head may have trained tokens");
    (is_head ? spec.head_tokens : spec.embedding_tokens) = token_ids(list);
  }
}

}  // namespace

std::vector<std::string> LoraSpec::expert_targets(const std::string& target) {
  if (names_module("experts", target)) return {target + ".gate_up_proj", target + ".down_proj"};
  if (target == "gate_up_proj") return {"experts." + target};
  if (names_module("experts.gate_up_proj", target) || names_module("experts.down_proj", target))
    return {target};
  return {};
}

LoraSpec LoraSpec::from_config(const Json& config) {
  refuse_other_settings(config);
  LoraSpec spec{.rank = config["r"].integer(1, kMostRank, 8),
                .alpha = config["lora_alpha"].number(8),
                .dropout = config["lora_dropout"].number(0),
                .base = config["base_model_name_or_path"].string(""),
                .rules = LoraRules(config)};
  // As in peft, a folder has no revisions.
  const std::string revision = config["revision"].string("main");
  if (revision != "main" && is_hub_name(spec.base) && !is_present(spec.base)) {
    spec.base += "@" + revision;
    if (!is_hub_name(spec.base))
      config["revision"].refuse_value("name a branch, a tag or a commit");
  }
  if (spec.dropout < 0 || spec.dropout >= 1)
    config["lora_dropout"].refuse_value("it must be at least 0 and below 1");
  read_tokens(config["trainable_token_indices"], spec);
  const Json targets = config["target_modules"];
  for (const Json& stack : config["target_parameters"].items()) {
    const std::string name = stack.string();
    spec.targets.push_back(name.find('.') == std::string::npos ? "experts." + name : name);
    if (expert_targets(spec.targets.back()).size() != 1)
      stack.refuse_value("only the experts' matrices are supported, so merge it with peft");
  }
  if (targets.is_string()) return spec;
  if (spec.targets.empty() && (!targets.is_array() || targets.items().empty()))
    targets.refuse_value("list the modules by name");
  for (const Json& target : targets.items()) spec.targets.push_back(target.string());
  return spec;
}

std::string LoraSpec::config_json(bool is_transposed, const std::string& embedding,
                                  std::string_view text_module) const {
  const bool is_whole = alpha == static_cast<double>(static_cast<int64_t>(alpha));
  const size_t at = is_hub_name(base) ? base.find('@') : std::string::npos;
  std::vector<std::string> modules, stacks;
  for (const std::string& target : targets) {
    const std::vector<std::string> own = expert_targets(target);
    stacks.insert(stacks.end(), own.begin(), own.end());
    if (own.empty()) modules.push_back(target);
  }
  JsonValue config(
      {{"peft_type", "LORA"},
       {"task_type", "CAUSAL_LM"},
       {"base_model_name_or_path", base.substr(0, at)},
       {"revision", at == std::string::npos ? JsonValue() : JsonValue(base.substr(at + 1))},
       {"r", rank},
       {"lora_alpha", is_whole ? JsonValue(static_cast<int64_t>(alpha)) : JsonValue(alpha)},
       {"lora_dropout", dropout},
       {"target_modules", modules},
       {"fan_in_fan_out", is_transposed},
       {"bias", "none"},
       {"inference_mode", true}});
  // A vision tower has modules of the same names.
  if (!text_module.empty())
    config["exclude_modules"] = fmt::format("(?!.*{}|lm_head).*", text_module);
  // Releases of peft that have no such settings can load an adapter that does not name them.
  if (!stacks.empty()) config["target_parameters"] = stacks;
  if (!rules.json().empty()) config.update(JsonValue::parse(rules.json()));
  if (!embedding_tokens.empty() && head_tokens.empty())
    config["trainable_token_indices"] = embedding_tokens;
  if (!embedding_tokens.empty() && !head_tokens.empty())
    config["trainable_token_indices"][embedding] = embedding_tokens;
  if (!head_tokens.empty()) config["trainable_token_indices"]["lm_head"] = head_tokens;
  return json_file(config);
}

}  // namespace backspool
