#include "models/layout.h"

#include <fmt/format.h>

#include <cmath>

namespace backspool {

std::string layout_problem(const DecoderSpec& spec, int64_t tensor_parallel,
                           int64_t pipeline_parallel) {
  const AttentionShape& shape = spec.attention;
  if (pipeline_parallel > spec.layers) {
    return fmt::format("pipeline_parallel is {}, but the model has {} layers; lower it",
                       pipeline_parallel, spec.layers);
  }
  if (tensor_parallel > std::min({shape.heads, spec.hidden, spec.vocab_size})) {
    return fmt::format(
        "tensor_parallel is {}, but the model has {} heads, {} MLP columns and {} tokens; lower it",
        tensor_parallel, shape.heads, spec.hidden, spec.vocab_size);
  }
  if (tensor_parallel > shape.kv_heads && tensor_parallel % shape.kv_heads != 0) {
    return fmt::format(
        "tensor_parallel is {}; make it at most the model's {} key heads, or a multiple of them",
        tensor_parallel, shape.kv_heads);
  }
  return "";
}

Range stage_layers(const DecoderSpec& spec, const Group& stages) {
  const int64_t layer = spec.attention.qkv_width() + spec.attention.query_width() +
                        (inputs_per_output(spec.activation) + 1) * spec.hidden;
  const double table = static_cast<double>(spec.vocab_size) / static_cast<double>(layer);
  Range layers;
  double rest = static_cast<double>(spec.layers) + 2 * table;
  for (int stage = 0; stage <= stages.rank(); ++stage) {
    const int later = stages.size() - stage - 1;
    const double fixed = stage == 0 ? table : 0;
    const int64_t most = spec.layers - layers.end - later;
    const int64_t count =
        later == 0 ? most : std::clamp<int64_t>(std::llround(rest / (later + 1) - fixed), 1, most);
    layers = {layers.end, layers.end + count};
    rest -= static_cast<double>(count) + fixed;
  }
  return layers;
}

HeadShare::HeadShare(const AttentionShape& whole, const Group& ranks) {
  const int copies = static_cast<int>(std::max<int64_t>(ranks.size() / whole.kv_heads, 1));
  kv_holders = ranks.part(ranks.rank() / copies * copies, copies);
  kv_heads = Range{0, whole.kv_heads}.share(ranks.rank() / copies, ranks.size() / copies);
  query_heads = kv_holders.share(kv_heads.scaled(whole.group()));
}

AttentionShape HeadShare::of(AttentionShape whole) const {
  whole.heads = query_heads.count();
  whole.kv_heads = kv_heads.count();
  return whole;
}

Cut HeadShare::projection_rows(const AttentionShape& whole) const {
  const auto key_rows = [&](int64_t first_head) {
    return Piece{kv_heads.shifted(first_head).scaled(whole.head_size), !kv_holders.is_first(),
                 kv_holders};
  };
  return Cut::of_rows({{query_heads.scaled(whole.head_size)},
                       key_rows(whole.heads),
                       key_rows(whole.heads + whole.kv_heads)});
}

}  // namespace backspool
