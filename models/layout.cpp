#include "models/layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace backspool {
namespace {

std::string sharing_problem(const LayerSpec& layer, int64_t vocab_size, int64_t tensor_parallel) {
  const AttentionShape& shape = layer.mixer.shape;
  const int64_t hidden = layer.feed_forward.hidden;
  if (tensor_parallel > std::min({shape.heads, hidden, vocab_size})) {
    return fmt::format(
        "tensor_parallel is {}, but the model has {} heads, {} MLP columns and {} tokens; lower it",
        tensor_parallel, shape.heads, hidden, vocab_size);
  }
  if (layer.experts && tensor_parallel > layer.experts->count) {
    return fmt::format("tensor_parallel is {}, but the model has {} experts; lower it",
                       tensor_parallel, layer.experts->count);
  }
  if (layer.delta_net && tensor_parallel > layer.delta_net->key_heads) {
    return fmt::format("tensor_parallel is {}, but the model has {} linear key heads; lower it",
                       tensor_parallel, layer.delta_net->key_heads);
  }
  if (tensor_parallel > shape.kv_heads && tensor_parallel % shape.kv_heads != 0) {
    return fmt::format(
        "tensor_parallel is {}; make it at most the model's {} key heads, or a multiple of them",
        tensor_parallel, shape.kv_heads);
  }
  return "";
}

/// Of an average layer's matrices, in rows of the model's width.
double layer_rows(const DecoderSpec& spec) {
  int64_t rows = 0;
  for (const LayerSpec& layer : spec.layers) rows += layer.rows();
  return static_cast<double>(rows) / static_cast<double>(spec.depth());
}

/// A layer that borrows keys and values is on its lender's stage, which is then the last.
int64_t latest_start_of_last_stage(const DecoderSpec& spec) {
  int64_t latest = spec.depth() - 1;
  for (const LayerSpec& layer : spec.layers)
    latest = std::min(latest, layer.mixer.lender.value_or(latest));
  return latest;
}

}  // namespace

std::string layout_problem(const DecoderSpec& spec, int64_t tensor_parallel,
                           int64_t pipeline_parallel) {
  if (pipeline_parallel > spec.depth()) {
    return fmt::format("pipeline_parallel is {}, but the model has {} layers; lower it",
                       pipeline_parallel, spec.depth());
  }
  if (const int64_t start = latest_start_of_last_stage(spec); pipeline_parallel > start + 1) {
    return fmt::format(
        "pipeline_parallel is {}, but the model's last {} layers share keys and values, and so a "
        "stage; lower it to {}",
        pipeline_parallel, spec.depth() - start, start + 1);
  }
  for (const LayerSpec& layer : spec.layers) {
    std::string problem = sharing_problem(layer, spec.vocab_size, tensor_parallel);
    if (!problem.empty()) return problem;
  }
  return "";
}

Range stage_layers(const DecoderSpec& spec, const Group& stages) {
  const double table = static_cast<double>(spec.vocab_size) / layer_rows(spec);
  const double first_tables =
      table * (1 + static_cast<double>(spec.depth() * spec.layer_embedding_width) /
                       static_cast<double>(spec.width));
  Range layers;
  double rest = static_cast<double>(spec.depth()) + (first_tables + table);
  for (int stage = 0; stage <= stages.rank(); ++stage) {
    const int later = stages.size() - stage - 1;
    const double fixed = stage == 0 ? first_tables : 0;
    const int64_t most =
        (later == 0 ? spec.depth() : latest_start_of_last_stage(spec) + 1 - later) - layers.end;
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

Cut HeadShare::projection_rows(const AttentionSpec& mixer) const {
  const AttentionShape& whole = mixer.shape;
  std::vector<Piece> pieces = {{query_heads.scaled(whole.head_size)}};
  if (mixer.has_output_gate) pieces.push_back({pieces[0].rows.shifted(mixer.gate_width())});
  for (int64_t part = 0; part < mixer.kv_projections(); ++part) {
    const Range heads = kv_heads.shifted(whole.heads + part * whole.kv_heads);
    pieces.push_back({heads.scaled(whole.head_size).shifted(mixer.gate_width()),
                      !kv_holders.is_first(), kv_holders});
  }
  return Cut::of_rows(pieces);
}

}  // namespace backspool
