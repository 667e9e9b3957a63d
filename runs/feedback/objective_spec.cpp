#include "runs/feedback/objective_spec.h"

#include "framework/core/reporting.h"
#include "runs/feedback/pairs.h"
#include "runs/feedback/prompts.h"

namespace backspool {
namespace {

/// Those that do not have their defaults.
std::vector<std::string> changed_keys(ObjectiveSpec spec) {
  ObjectiveSpec usual;
  Options own, defaults;
  spec.add_options(own);
  usual.add_options(defaults);
  std::vector<std::string> keys;
  for (const Option& key : own.all()) {
    if (key.values() != defaults.at(key.name).values()) keys.push_back(key.name);
  }
  return keys;
}

}  // namespace

void ObjectiveSpec::add_options(Options& o) {
  const Heading heading(o, "Objective");
  o.on_resume(OnResume::fixed);
  o.add("objective", &name, "auto is grpo with a reward, distill with a teacher, dpo on pairs")
      .one_of({"auto", "next_token", "dpo", "distill", "grpo"});
  o.add("dpo_beta", &dpo_beta, "more keeps the model nearer its start").between(0, 1e6).above(0);
  o.add("sft_weight", &sft_weight, "dpo and distill add this much cross-entropy").between(0, 1e6);
  o.add("distill_temperature", &distill_temperature, "divides both models' logits")
      .between(1e-3, 1e3);
  o.add("num_generations", &num_generations, "replies to each prompt [8; for distill 1]")
      .between(1, 4096);
  o.add("max_new_tokens", &max_new_tokens, "tokens in a reply").between(1, DecoderSpec::kMaxSize);
  o.add("kl_beta", &kl_beta, "grpo adds this much divergence from kl_reference").between(0, 1e6);
  {
    const Heading drawing(o, "Sampling");
    o.add("temperature", &temperature, "at which replies are drawn; 0.8 in bench infer and serve")
        .between(0, 1e6);
  }
  o.on_resume(OnResume::inherited);
  o.add("kl_reference", &kl_reference, "a model [the one that the run starts from]");
  o.add("teacher", &teacher, "a model with the same tokenizer, to distill");
  o.add("teacher_weights", &teacher_weights, "their type; auto is as they are stored")
      .one_of({"auto", "float32", "bfloat16", "float16", "q8_0", "q4_0"});
  reward.add_options(o);
}

void ObjectiveSpec::choose(const DataSpec& data, bool starts_from_model) {
  reward.adopt_function();
  if (name != "auto") return;
  if (reward.is_set()) {
    name = "grpo";
  } else if (!teacher.empty()) {
    name = "distill";
  } else if (starts_from_model && data.data_rules.completion_field.empty()) {
    const std::optional<EditableRecord> first = first_record(data);
    if (first && is_pair(*first)) {
      name = "dpo";
    } else {
      refuse_unpaired(data);
    }
  }
}

void ObjectiveSpec::resolve(const DataSpec& data) {
  if (name == "distill") {
    const std::optional<EditableRecord> first = first_record(data);
    draws_replies = first && is_bare_prompt(*first, data.data_rules);
  }
  if (name == "grpo") draws_replies = true;
  if (draws_replies && !num_generations) num_generations = name == "grpo" ? 8 : 1;
}

void ObjectiveSpec::check() const {
  if (name == "distill" && teacher.empty())
    refuse("objective distill needs a teacher; name a model");
  if (name == "grpo" && !reward.is_set())
    refuse("objective grpo needs a reward; set reward to exact or number, or set reward_command");
  if (name == "grpo" && group_size() < 2)
    refuse("grpo compares the replies to a prompt, so num_generations must be at least 2");
  if (draws_replies && temperature < 1e-3)
    refuse("temperature is {:g}, so every reply to a prompt would be the same; raise it",
           temperature);
  if (name == "grpo") const Reward is_there(reward);

  for (const std::string& key : changed_keys(*this)) {
    if (uses(key) || key == "kl_reference") continue;
    note_once(fmt::format("note: {} is not used by the objective {}", key, description()));
  }
  if (!kl_reference.empty() && !has_kl_term())
    note_once("note: kl_reference is used only by grpo, with a kl_beta");
}

bool ObjectiveSpec::uses(std::string_view key) const {
  if (key == "dpo_beta") return name == "dpo";
  if (key == "sft_weight") return !is_next_token() && !draws_replies;
  if (key == "teacher" || key == "teacher_weights" || key == "distill_temperature")
    return name == "distill";
  if (key == "num_generations" || key == "max_new_tokens" || key == "temperature")
    return draws_replies;
  if (key == "kl_reference") return has_kl_term();
  if (key == "answer_field")
    return name == "grpo" && (reward.reward == "exact" || reward.reward == "number");
  return name == "grpo" || !(key == "kl_beta" || key.starts_with("reward"));
}

std::string ObjectiveSpec::description() const {
  if (name == "distill") return draws_replies ? "distill on prompts" : "distill on given text";
  return is_next_token() ? "next_token" : name;
}

}  // namespace backspool
