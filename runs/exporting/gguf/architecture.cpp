#include "runs/exporting/gguf/architecture.h"

#include <algorithm>

#include "framework/core/reporting.h"

namespace backspool::gguf {
namespace {

const LayerSpec& global_layer(const DecoderSpec& spec) {
  const auto found = std::ranges::find_if(
      spec.layers, [](const LayerSpec& layer) { return layer.mixer.shape.window == 0; });
  return found != spec.layers.end() ? *found : spec.layers[0];
}

/// One number if all layers have the same, and otherwise a list.
Value size_of_each(const DecoderSpec& spec, int64_t (*size_of_layer)(const LayerSpec&)) {
  std::vector<int32_t> sizes;
  sizes.reserve(spec.layers.size());
  for (const LayerSpec& layer : spec.layers)
    sizes.push_back(static_cast<int32_t>(size_of_layer(layer)));
  if (std::ranges::count(sizes, sizes[0]) < spec.depth()) return sizes;
  return static_cast<uint32_t>(sizes[0]);
}

std::vector<float> divisors_of(const RopeSpec& rope, int64_t head_size) {
  constexpr float kStandsStill = 1e30F;
  std::vector<float> divisors = rope_frequencies({rope.theta}, head_size);
  std::ranges::transform(
      divisors, rope_frequencies(rope, head_size), divisors.begin(),
      [](float plain, float own) { return own > 0 ? plain / own : kStandsStill; });
  return divisors;
}

/// A network that has no window agrees with ours until the window is full.
int64_t exact_context(const DecoderSpec& spec) {
  int64_t context = spec.context;
  for (const LayerSpec& layer : spec.layers) {
    if (layer.mixer.shape.window > 0) context = std::min(context, layer.mixer.shape.window);
  }
  if (context < spec.context) {
    note(
        "note: llama.cpp has no sliding window for this model, so the file's context is {}, not {}",
        context, spec.context);
  }
  return context;
}

/// Each head's rows go 0, size / 2, 1, size / 2 + 1, ...
std::vector<float> interleave(const std::vector<float>& values, int64_t head_size, int64_t width) {
  std::vector<float> result(values.size());
  for (int64_t row = 0; row < std::ssize(values) / width; ++row) {
    const int64_t place = row % head_size;
    const int64_t from = row - place + place / 2 + place % 2 * (head_size / 2);
    std::copy_n(&values[from * width], width, &result[row * width]);
  }
  return result;
}

}  // namespace

Architecture::Architecture(const DecoderSpec& spec)
    : network_(spec.family->gguf(spec)), layer_(global_layer(spec)) {
  const AttentionShape& shape = layer_.mixer.shape;
  keys["general.architecture"] = name();
  set_size("context_length", network_.has_window ? spec.context : exact_context(spec));
  set_size("block_count", spec.depth());
  set_size("embedding_length", spec.width);
  set("feed_forward_length",
      size_of_each(spec, [](const LayerSpec& layer) { return layer.feed_forward.hidden; }));
  set_size("attention.head_count", shape.heads);
  set("attention.head_count_kv",
      size_of_each(spec, [](const LayerSpec& layer) { return layer.mixer.shape.kv_heads; }));
  const bool is_rms = layer_.norm.kind == NormKind::rms;
  set(is_rms ? "attention.layer_norm_rms_epsilon" : "attention.layer_norm_epsilon",
      layer_.norm.eps);
  if (layer_.feed_forward.activation == Activation::gelu_erf)
    note("note: llama.cpp has GELU's tanh form, which differs from this model's by up to 0.0005");
  if (!spec.learned_positions) {
    for (const char* key :
         {"attention.key_length", "attention.value_length", "rope.dimension_count"})
      set_size(key, shape.head_size);
  }
  if (layer_.mixer.rope) set_rope(*layer_.mixer.rope);
  for (const auto& entry : network_.keys)
    std::visit([&](const auto& value) { set(entry.first, value); }, entry.second);
}

void Architecture::set_rope(const RopeSpec& rope) {
  set("rope.freq_base", static_cast<float>(rope.theta));
  if (network_.needs_rope_divisors || rope.scaling == RopeSpec::Scaling::llama3) {
    rope_divisors = divisors_of(rope, layer_.mixer.shape.head_size);
    return;
  }
  switch (rope.scaling) {
    case RopeSpec::Scaling::none:
    case RopeSpec::Scaling::llama3:
      break;
    case RopeSpec::Scaling::linear:
      set("rope.scaling.type", std::string("linear"));
      set("rope.scaling.factor", static_cast<float>(rope.factor));
      break;
    case RopeSpec::Scaling::yarn:
      if (!rope.truncates && network_.truncates_yarn)
        note("note: llama.cpp ignores YaRN's truncate, so far positions differ a little there");
      if (rope.fast_turns != 32 || rope.slow_turns != 1 ||
          !(rope.truncates || network_.truncates_yarn) || rope.factor < 1) {
        refuse(
            "llama.cpp's YaRN takes only the usual beta_fast, beta_slow and truncate, and a factor "
            "of at least 1; export this model as a folder");
      }
      set("rope.scaling.type", std::string("yarn"));
      set("rope.scaling.factor", static_cast<float>(rope.factor));
      set_size("rope.scaling.original_context_length", rope.original_context);
      set("rope.scaling.attn_factor",
          static_cast<float>(rope.attention_factor * rope.rotated_length /
                             yarn_attention_factor(rope.factor)));
  }
}

void Architecture::convert(const std::string& tensor, int64_t rows,
                           std::vector<float>& values) const {
  const auto is = [&](const char* module) { return tensor.find(module) != std::string::npos; };
  if (network_.rotates_neighbours && (is(".attn_q.") || is(".attn_k.")))
    values = interleave(values, layer_.mixer.shape.head_size, std::ssize(values) / rows);
  const GainForm form{layer_.norm.gain_offset, is(".attn_q_norm.") ? network_.query_scale : 1};
  if (network_.convert) network_.convert(tensor, values);
  if (tensor.ends_with("norm.weight") && !is(".ssm_norm.") &&
      (form.offset != 0 || form.scale != 1)) {
    for (float& gain : values) gain = form.of(gain);
  }
}

}  // namespace backspool::gguf
