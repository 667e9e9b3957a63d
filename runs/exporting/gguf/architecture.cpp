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
  set_size("feed_forward_length", layer_.feed_forward.hidden);
  set_size("attention.head_count", shape.heads);
  set_size("attention.head_count_kv", shape.kv_heads);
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
    std::visit([&](auto value) { set(entry.first, value); }, entry.second);
}

void Architecture::set_rope(const RopeSpec& rope) {
  const int64_t head_size = layer_.mixer.shape.head_size;
  set("rope.freq_base", static_cast<float>(rope.theta));
  switch (rope.scaling) {
    case RopeSpec::Scaling::none:
      break;
    case RopeSpec::Scaling::linear:
      set("rope.scaling.type", std::string("linear"));
      set("rope.scaling.factor", static_cast<float>(rope.factor));
      break;
    case RopeSpec::Scaling::llama3:
      rope_divisors = rope_frequencies({rope.theta}, head_size);
      std::ranges::transform(rope_divisors, rope_frequencies(rope, head_size),
                             rope_divisors.begin(), std::divides());
      break;
    case RopeSpec::Scaling::yarn:
      if (rope.fast_turns != 32 || rope.slow_turns != 1 || !rope.truncates || rope.factor < 1) {
        refuse(
            "llama.cpp's YaRN takes only the usual beta_fast, beta_slow and truncate, and a factor "
            "of at least 1; export this model as a folder");
      }
      set("rope.scaling.type", std::string("yarn"));
      set("rope.scaling.factor", static_cast<float>(rope.factor));
      set_size("rope.scaling.original_context_length", rope.original_context);
      set("rope.scaling.attn_factor",
          static_cast<float>(rope.attention_factor / yarn_attention_factor(rope.factor)));
  }
}

void Architecture::convert(const std::string& tensor, int64_t rows,
                           std::vector<float>& values) const {
  const auto is = [&](const char* module) { return tensor.find(module) != std::string::npos; };
  if (network_.rotates_neighbours && (is(".attn_q.") || is(".attn_k.")))
    values = interleave(values, layer_.mixer.shape.head_size, std::ssize(values) / rows);
  const GainForm form{layer_.norm.gain_offset, is(".attn_q_norm.") ? network_.query_scale : 1};
  if (tensor.ends_with("norm.weight") && (form.offset != 0 || form.scale != 1)) {
    for (float& gain : values) gain = form.of(gain);
  }
}

}  // namespace backspool::gguf
