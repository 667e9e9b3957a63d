#include "models/families/experts.h"

#include <fmt/format.h>

#include "framework/backends/expert_kernels.h"
#include "framework/core/error.h"

namespace backspool {
namespace {

/// `stack` as a tensor for each expert and each of the `matrices` that it fuses.
std::vector<StoredTensor> one_for_each(const StoredTensor& stack,
                                       const std::vector<const char*>& matrices) {
  const int64_t height = stack.shape[1] / std::ssize(matrices);
  std::vector<StoredTensor> parts;
  for (int64_t expert = 0; expert < stack.shape[0]; ++expert) {
    for (const char* matrix : matrices) {
      const auto renamed = [&](const std::string& name) {
        return fmt::format("{}.{}.{}.weight", name.substr(0, name.rfind('.')), expert, matrix);
      };
      StoredTensor part{renamed(stack.name),
                        {height, stack.width()},
                        stack.parameter,
                        std::ssize(parts) * height};
      for (const std::string& alias : stack.aliases) part.aliases.push_back(renamed(alias));
      parts.push_back(std::move(part));
    }
  }
  return parts;
}

}  // namespace

ExpertsSpec experts_in(const Json& count, const Json& used, ExpertsSpec own) {
  const auto unless_zero = [](int64_t usual) {
    return usual > 0 ? std::optional(usual) : std::nullopt;
  };
  own.count = count.integer(1, kernel::Route::kMostExperts, unless_zero(own.count));
  own.used = used.integer(1, kernel::Route::kMostUsed, unless_zero(own.used));
  if (own.used > own.count) used.refuse_value("a token cannot use more experts than there are");
  return own;
}

Json expert_count_in(const Json& config) {
  return config[config["num_experts"] ? "num_experts" : "num_local_experts"];
}

void name_experts(const ExpertsSpec& experts, const std::string& theirs, TensorNames& names) {
  const auto add = [&](const TensorNames::Names& stack, const std::vector<const char*>& matrices) {
    StoredTensor& stored = *names.tensor(stack);
    stored.shape = {experts.count, stored.height() / experts.count, stored.width()};
    stored.other_form = [stored, matrices] { return one_for_each(stored, matrices); };
  };
  add({"experts.up.weight",
       theirs + ".gate_up_proj",
       {"ffn_gate_exps.weight", "ffn_up_exps.weight"}},
      {"gate_proj", "up_proj"});
  add({"experts.down.weight", theirs + ".down_proj", {"ffn_down_exps.weight"}}, {"down_proj"});
}

GgufNetwork with_experts(GgufNetwork network, const DecoderSpec& spec) {
  for (const LayerSpec& layer : spec.layers) {
    if (!layer.experts || !layer.experts->normalizes) {
      refuse("llama.cpp's {} cannot have {}; export this model as a folder", network.name,
             layer.experts ? "norm_topk_prob false" : "dense layers");
    }
    network.keys["expert_count"] = static_cast<uint32_t>(layer.experts->count);
    network.keys["expert_used_count"] = static_cast<uint32_t>(layer.experts->used);
    network.keys["expert_feed_forward_length"] = static_cast<uint32_t>(layer.experts->each.hidden);
  }
  return network;
}

}  // namespace backspool
