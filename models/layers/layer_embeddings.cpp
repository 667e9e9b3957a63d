#include "models/layers/layer_embeddings.h"

#include <cmath>

namespace backspool {
namespace {

constexpr float kEachPart = 0.70710678F;  // The sum of the two keeps their variance.

/// The projection is divided by sqrt(width) before its norm, which comes to a larger eps.
NormSpec for_projection(const DecoderSpec& spec) {
  NormSpec norm = spec.final_norm;
  norm.eps *= static_cast<float>(spec.width);
  return norm;
}

}  // namespace

LayerEmbeddings::LayerEmbeddings(const Module& root, const DecoderSpec& spec, Range held,
                                 bool is_held)
    : Module(root, "layer_embeddings", is_held),
      held_(held),
      padding_row_(padding_row(spec)),
      width_(spec.layer_embedding_width),
      table_(parameter("table", {spec.vocab_size, spec.depth() * width_},
                       {.deviation = WeightStart::of(spec).embedding}, Cut::of_rows({{held}}), 1,
                       {Role::embedding})),
      projection_(*this, "projection", spec.width, spec.depth() * width_, false,
                  WeightStart::of(spec).reader),
      norm_(make_norm(*this, "rms", width_, for_projection(spec), {}, 1, kEachPart)) {}

Tensor LayerEmbeddings::operator()(const Tensor& ids, const Tensor& embedded,
                                   const Pass& pass) const {
  const Tensor projected = projection_.delta(embedded, pass).value;
  const Tensor normed = norm_(projected.reshape({projected.count() / width_, width_}), pass);
  Tensor found = embedding(ids, table_, embedded.dtype(), {}, held_, padding_row_,
                           std::sqrt(static_cast<float>(width_)) * kEachPart);
  return add(sum_over(std::move(found), tensor_ranks()), normed.reshape(projected.shape()));
}

LayerEmbeddingGate::LayerEmbeddingGate(const Module& block, const DecoderSpec& spec, int64_t index)
    : Module(block, "embedding"),
      index_(index),
      width_(spec.layer_embedding_width),
      gate_(*this, "gate", spec.width, width_, false, WeightStart::of(spec).reader),
      out_(*this, "out", width_, spec.width, false, WeightStart::of(spec).writer),
      norm_(make_norm(*this, "post_norm", spec.width, spec.layers[index].norm)) {}

Tensor LayerEmbeddingGate::operator()(const Tensor& stream, const Tensor& layer_embeddings,
                                      const Pass& pass) const {
  const Tensor own = picked_rows(slice(layer_embeddings, index_ * width_, width_), pass);
  return norm_(out_.delta(geglu(gate_.delta(stream, pass).value, own), pass).value, pass);
}

}  // namespace backspool
