#include "models/layers/block.h"

#include <fmt/format.h>

#include <utility>

#include "framework/autograd/recompute.h"

namespace backspool {
namespace {

std::unique_ptr<Mixer> make_mixer(const Module& block, const DecoderSpec& spec, int64_t index) {
  const std::optional<DeltaShape>& delta_net = spec.layers[index].delta_net;
  return delta_net ? make_delta_net(block, spec, index, *delta_net)
                   : make_attention(block, spec, index);
}

std::unique_ptr<FeedForward> make_feed_forward(const Module& block, const DecoderSpec& spec,
                                               int64_t index) {
  const std::optional<ExpertsSpec>& experts = spec.layers[index].experts;
  return experts ? make_experts(block, spec, index, *experts) : make_mlp(block, spec, index);
}

Norm stream_norm(const Module& block, std::string_view name, const DecoderSpec& spec,
                 int64_t index) {
  return make_norm(block, name, spec.width, for_stream(spec.layers[index].norm, spec));
}

Delta through(const std::optional<Norm>& norm, const Delta& delta, const Pass& pass) {
  return norm ? norm->after(delta, pass) : delta;
}

}  // namespace

Block::Block(const Module& root, const DecoderSpec& spec, int64_t index, bool is_held)
    : Module(root, fmt::format("blocks.{}", index), is_held),
      index_(index),
      dropout_(spec.dropout),
      mixer_norm_(stream_norm(*this, "attention_norm", spec, index)),
      mixer_(make_mixer(*this, spec, index)),
      mixer_post_norm_(post_norm("attention_post_norm", spec)),
      feed_forward_norm_(stream_norm(*this, "mlp_norm", spec, index)),
      feed_forward_(make_feed_forward(*this, spec, index)),
      feed_forward_post_norm_(post_norm("mlp_post_norm", spec)),
      embedding_gate_(spec.layer_embedding_width > 0
                          ? std::make_optional<LayerEmbeddingGate>(*this, spec, index)
                          : std::nullopt),
      output_scale_(parameter_if(spec.layers[index].scales_output, "output_scale", {1},
                                 {.value = 1}, {}, {.is_buffer = true})) {}

Stream Block::operator()(const Stream& in, SideInputs& side, const Pass& pass, Drops drops) const {
  return after_first_norm(add_into(mixer_norm_, in, pass, drops.norms), side, pass, drops);
}

Stream Block::recomputed(const Stream& in, SideInputs& side, const Pass& pass) const {
  const SumAndNorm first = add_into(mixer_norm_, in, pass, true);
  const bool ends_in_product = !feed_forward_post_norm_ && !embedding_gate_;
  const std::vector<Tensor> out = recompute([this, side, pass, ends_in_product, sum = first.sum,
                                             fresh = first.normed,
                                             saved = Saved(first.normed)]() mutable {
    const bool is_again = !fresh;
    const Tensor normed = is_again ? saved.get() : std::exchange(fresh, {});
    SideInputs own = side;
    const Stream stream =
        after_first_norm({sum, normed}, own, pass, {.result = is_again && ends_in_product});
    std::vector results{stream.residual, ends_in_product ? stream.delta.value : stream.delta.sum()};
    if (own.lent.contains(index_)) results.push_back(own.lent.at(index_));
    return results;
  });
  if (out.size() > 2) side.lent[index_] = out[2];
  return {
      out[0], {out[1], ends_in_product ? feed_forward_->output_bias() : Tensor()}, output_scale()};
}

SumAndNorm Block::add_into(const Norm& norm, const Stream& in, const Pass& pass,
                           bool drops_output) const {
  SumAndNorm out = norm.add(in.residual, in.delta, dropout_, pass, in.scale);
  if (drops_output)
    remake_in_backward(out.normed, [&norm, sum = out.sum, pass] { return norm(sum, pass); });
  return out;
}

// Positions do not mix after the mixer, so those that are not picked are dropped there.
Stream Block::after_first_norm(const SumAndNorm& first, SideInputs& side, const Pass& pass,
                               Drops drops) const {
  const Delta mixed = through(mixer_post_norm_, (*mixer_)(first.normed, pass, side.lent), pass);
  const Tensor residual = side.has_only_picked ? first.sum : picked_rows(first.sum, pass);
  const SumAndNorm second = add_into(feed_forward_norm_, {residual, mixed}, pass, drops.norms);
  const Delta fed = through(feed_forward_post_norm_, (*feed_forward_)(second, pass, drops), pass);
  if (!embedding_gate_) return {second.sum, fed, output_scale()};
  const Tensor third = add(second.sum, fed.sum());
  return {third, {(*embedding_gate_)(third, side.layer_embeddings, pass)}, output_scale()};
}

std::optional<Norm> Block::post_norm(std::string_view name, const DecoderSpec& spec) const {
  const LayerSpec& layer = spec.layers[index_];
  if (!layer.post_norms) return std::nullopt;
  return make_norm(*this, name, spec.width, layer.norm);
}

// A view has no gradient.
Tensor Block::output_scale() const { return output_scale_ ? output_scale_.view(0, {1}) : Tensor(); }

}  // namespace backspool
