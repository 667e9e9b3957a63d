// Causal self-attention, as a mixer.
//
// The op takes each token's queries, keys and values side by side, as they are before any norm or
// rotation. Usually one projection makes just that. Where keys serve as values, or where both are
// an earlier layer's, the missing parts are copied in. A layer that borrows also has its lender's
// pages in the cache, and writes to them what they hold already. In a prefill its input may have
// only the picked rows, as nothing reads its results for the others.
#include <algorithm>

#include "framework/backends/backend.h"
#include "models/layers/mixer.h"
#include "models/layout.h"

namespace backspool {
namespace {

/// YaRN lengthens both the queries and the keys, which comes to a larger scale for the scores.
AttentionShape with_final_scale(const AttentionSpec& mixer) {
  AttentionShape shape = mixer.shape;
  const double length = mixer.rope ? mixer.rope->attention_factor : 1;
  shape.scale = shape.score_scale() * static_cast<float>(length * length);
  return shape;
}

std::vector<int64_t> projected_heights(const AttentionSpec& mixer) {
  std::vector<int64_t> heights(1 + mixer.kv_projections(), mixer.shape.kv_width());
  heights[0] = mixer.shape.query_width();
  if (mixer.has_output_gate) heights.insert(heights.begin(), mixer.gate_width());
  return heights;
}

/// Puts the picked rows, which are distinct, back among those of `whole`. The others are zeros.
Tensor in_their_places(const Tensor& picked, const Tensor& whole, const Pass& pass) {
  Tensor all =
      Tensor::full(picked.device(), whole.shape().with(-1, picked.columns()), 0, picked.dtype());
  launch(all.device(), kernel::EmbeddingBackward{.ids = pass.picked.data<int32_t>(),
                                                 .dy = picked,
                                                 .dtable = all,
                                                 .rows = picked.rows(),
                                                 .width = picked.columns(),
                                                 .table_rows = all.rows()});
  return all;
}

class SelfAttention final : public Mixer, Module {
 public:
  SelfAttention(const Module& block, const DecoderSpec& spec, int64_t index)
      : Module(block, "attention"),
        own_(spec.layers[index].mixer),
        norm_(spec.layers[index].norm),
        index_(index),
        context_(spec.context),
        lends_(spec.lends_keys(index)),
        heads_(own_.shape, tensor_ranks()),
        shape_(heads_.of(with_final_scale(own_))),
        dropout_(spec.dropout),
        frequencies_(constant(own_.rope ? rope_frequencies(*own_.rope, shape_.head_size)
                                        : std::vector<float>())),
        lengths_(constant(own_.rope ? rope_lengths(*own_.rope, shape_.head_size)
                                    : std::vector<float>())),
        qkv_(*this, "qkv", spec.width, own_.projected_width(), own_.qkv_bias,
             WeightStart::of(spec).reader, heads_.projection_rows(own_),
             {.heights = projected_heights(own_)}),
        out_(*this, "out", own_.shape.query_width(), spec.width, own_.out_bias,
             WeightStart::of(spec).writer,
             Cut::of_columns(heads_.query_heads.scaled(shape_.head_size))),
        query_gain_(head_gain("query_norm.gain")),
        key_gain_(own_.lender && own_.qk_norm
                      ? declared(fmt::format("blocks.{}.attention.key_norm.gain", *own_.lender))
                      : head_gain("key_norm.gain")),
        sinks_(parameter_if(own_.has_sinks, "sinks", {own_.shape.heads}, {},
                            Cut::of_rows({{heads_.query_heads}}))) {}

  Delta operator()(const Tensor& x, const Pass& pass, LentKeys& lent) const override {
    if (own_.has_output_gate) {
      const Tensor all = qkv_(x, pass);
      const Tensor mixed = attended(slice(all, shape_.query_width(), shape_.qkv_width()), {}, pass);
      const Tensor gates = picked_rows(slice(all, 0, shape_.query_width()), pass);
      return out_.delta(sigmoid_gate(mixed, gates), pass);
    }
    const bool is_plain = own_.kv_projections() == 2 && !lends_;
    return out_.delta(is_plain ? attended(qkv_.with_untracked_bias(x, pass), qkv_.bias(), pass)
                               : attended(assembled(x, pass, lent), {}, pass),
                      pass);
  }

  CacheShape::Need cache_need() const override {
    return {.window = shape_.window < context_ ? shape_.window : 0,
            .kv_heads = shape_.kv_heads,
            .head_size = shape_.head_size,
            .most_kv_heads = ceil_div(own_.shape.kv_heads, tensor_ranks().size()),
            .lender = own_.lender};
  }

  double mixing_flops_per_token(int64_t length) const override {
    const int64_t seen = shape_.window > 0 ? std::min(shape_.window, length) : length;
    return 12.0 * static_cast<double>(own_.shape.query_width()) * static_cast<double>(seen);
  }

 private:
  /// Only the picked rows of the result.
  Tensor attended(Tensor qkv, const Tensor& added_bias, const Pass& pass) const {
    DropoutSite site = dropout(dropout_, pass.dropout_keys);
    site.first_head = heads_.query_heads.first;
    const LayerCache cache =
        pass.cache != nullptr ? pass.cache->layer(index_, pass.sequences) : LayerCache();
    const Adaptation& adapter = pass.adapters.shared();
    const QueryKeyNorm norm{lengthened(adapter.value_of(query_gain_)),
                            lengthened(adapter.value_of(key_gain_)), norm_.eps, norm_.gain_offset,
                            own_.value_norm};
    return picked_rows(
        attention(std::move(qkv), shape_, frequencies_, cache.keys ? &cache : nullptr, site,
                  added_bias, norm, pass.packing, sinks_),
        pass);
  }

  /// Where YaRN lengthens only the rotated part of each head, the norm's gain does that.
  Tensor lengthened(const Tensor& gain) const {
    if (!lengths_) return gain;
    const Tensor offset =
        Tensor::full(gain.device(), gain.shape(), norm_.gain_offset, gain.dtype());
    return subtract(multiply(add(gain, offset), lengths_.to(gain.dtype())), offset);
  }

  Tensor assembled(const Tensor& x, const Pass& pass, LentKeys& lent) const {
    Tensor qkv = qkv_.delta(x, pass).sum();
    if (own_.lender) {
      const Tensor& borrowed = lent.at(*own_.lender);
      if (qkv.rows() < borrowed.rows()) qkv = in_their_places(qkv, borrowed, pass);
      return concatenate({qkv, borrowed});
    }
    if (own_.keys_are_values)
      qkv = concatenate({qkv, slice(qkv, shape_.query_width(), shape_.kv_width())});
    if (lends_) lent[index_] = slice(qkv, shape_.query_width(), 2 * shape_.kv_width());
    return qkv;
  }

  /// Of QK-norm. Every rank has it, and finds its own heads' part of the gradient.
  const Tensor& head_gain(std::string_view name) const {
    const Piece shared{.is_copy = !tensor_ranks().is_first(), .sharers = tensor_ranks()};
    return parameter_if(own_.qk_norm, name, {shape_.head_size}, {.value = 1 - norm_.gain_offset},
                        Cut::of_rows({shared}));
  }

  AttentionSpec own_;
  NormSpec norm_;
  int64_t index_, context_;
  bool lends_;
  HeadShare heads_;
  AttentionShape shape_;  ///< Of this rank's heads.
  float dropout_;
  const Tensor& frequencies_;
  const Tensor& lengths_;
  Linear qkv_, out_;
  const Tensor& query_gain_;
  const Tensor& key_gain_;
  const Tensor& sinks_;
};

}  // namespace

std::unique_ptr<Mixer> make_attention(const Module& block, const DecoderSpec& spec, int64_t index) {
  return std::make_unique<SelfAttention>(block, spec, index);
}

}  // namespace backspool
