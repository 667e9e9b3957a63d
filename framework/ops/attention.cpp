#include "framework/ops/support.h"
#include "framework/ops/whole_sequences.h"

namespace backspool {
namespace {

void check_attention(const Tensor& qkv, const AttentionShape& shape, const Tensor& frequencies) {
  ops::check_input("attention", qkv, {frequencies});
  require(shape.kv_heads > 0 && shape.heads > 0 && shape.heads % shape.kv_heads == 0 &&
              shape.window >= 0,
          "attention: {} heads cannot share {} key heads in a window of {}", shape.heads,
          shape.kv_heads, shape.window);
  require(qkv.shape().rank() == 3 && qkv.columns() == shape.qkv_width(),
          "attention: qkv is {}, not [batch, length, {}]", qkv.shape(), shape.qkv_width());
  require(!frequencies ||
              (frequencies.dtype() == DType::float32 && frequencies.count() * 2 == shape.head_size),
          "attention: heads of {} need half as many float32 frequencies, not {}", shape.head_size,
          frequencies.shape());
}

void attend_with_cache(kernel::Attention k, const Tensor& qkv, const LayerCache& cache) {
  const Shape& held = cache.keys.shape();
  ops::check_input("attention", qkv, {cache.keys, cache.values, cache.sequences.words});
  require(!k.dropout, "attention: there is no dropout with a cache");
  require(held.rank() == 4 && cache.sequences.words && held[2] % 64 == 0,
          "attention: a cache of {} needs sequences, and pages of whole tiles", held);
  for (const Tensor& part : {cache.keys, cache.values}) {
    ops::check_like("attention", "the cache", part, qkv,
                    {held[0], k.shape.kv_heads, held[2], k.shape.head_size});
  }
  const auto [words, count, singles, longest, context] = cache.sequences;
  k.key_cache = cache.keys;
  k.value_cache = cache.values;
  k.packing = {};
  k.sequences = {words.data<kernel::Sequences::Entry>(), count, singles, longest, context};
  k.batch = 1;
  k.length = qkv.rows();
  k.pages = held[0];
  k.page_size = held[2];
  k.page_gap = cache.page_gap;
  launch(qkv.device(), k);
}

void take_through_norm(const kernel::Attention& forward, const QueryKeyNorm& norm,
                       const Tensor& gradient, Target dbias) {
  const Float32Gradient dquery_gain{Grad(norm.query_gain)}, dkey_gain{Grad(norm.key_gain)};
  Device& device = gradient.device();
  launch(device, kernel::HeadNormBackward{.norm = forward.norm,
                                          .dqkv = gradient,
                                          .dquery_gain = dquery_gain.target(),
                                          .dkey_gain = dkey_gain.target(),
                                          .rows = gradient.rows(),
                                          .shape = forward.shape});
  dquery_gain.finish();
  dkey_gain.finish();
  if (!dbias) return;
  launch(device,
         kernel::ColumnSum{
             .x = gradient, .out = dbias, .rows = gradient.rows(), .columns = gradient.columns()});
}

void add_sinks_gradient(const kernel::Attention& forward, const Grad& grad, const Tensor& dout) {
  if (!grad) return;
  const Float32Gradient dsinks(grad);
  launch(dout.device(), kernel::SinksBackward{.sinks = forward.sinks,
                                              .out = forward.out,
                                              .dout = dout,
                                              .log_sum_exp = forward.log_sum_exp,
                                              .dsinks = dsinks.target(),
                                              .batch = forward.batch,
                                              .length = forward.length,
                                              .shape = forward.shape});
  dsinks.finish();
}

}  // namespace

Tensor attention(Tensor qkv, const AttentionShape& shape, const Tensor& frequencies,
                 const LayerCache* cache, const DropoutSite& dropout, const Tensor& added_bias,
                 const QueryKeyNorm& norm, const Packing& packing, const Tensor& sinks) {
  check_attention(qkv, shape, frequencies);
  if (packing.unshared.tokens) {
    qkv = ops::to_whole_sequences(qkv, packing);
    const Tensor out = attention(std::move(qkv), shape, frequencies, cache, dropout, added_bias,
                                 norm, {packing.unshared.positions, packing.following}, sinks);
    return ops::to_shared_row(out, packing);
  }
  if (packing.positions && cache == nullptr) {
    ops::check_ids("attention", packing.positions, qkv.rows());
    ops::check_ids("attention", packing.following, qkv.rows());
  }
  ops::check_like("attention", "the bias", added_bias, qkv, {qkv.columns()});
  ops::check_like("attention", "the sinks", sinks, qkv, {shape.heads});
  for (const Tensor& gain : {norm.query_gain, norm.key_gain}) {
    ops::check_like("attention", "a gain", gain, qkv, {shape.head_size});
    require(!gain == !norm.query_gain, "attention: queries and keys are normalised together");
  }
  require(norm.query_gain || !norm.has_values, "attention: values are not normalised alone");
  const bool tracked =
      cache == nullptr && needs_grad(qkv, added_bias, norm.query_gain, norm.key_gain, sinks);
  const Grad dqkv(qkv);
  if ((frequencies || norm.query_gain || cache != nullptr) && !qkv.is_unique()) qkv = qkv.clone();

  Tensor out = qkv.empty_like(qkv.shape().with(-1, shape.query_width()));
  kernel::Attention forward{
      .qkv = qkv,
      .out = out,
      .frequencies = frequencies.data<float>(),
      .batch = qkv.shape()[0],
      .length = qkv.shape()[1],
      .shape = shape,
      .dropout = ops::dropout_of("attention", dropout, qkv),
      .norm = {.query_gain = norm.query_gain,
               .key_gain = norm.key_gain,
               .eps = norm.eps,
               .gain_offset = norm.gain_offset,
               .has_values = norm.has_values},
      .packing = {packing.positions.data<int32_t>(), packing.following.data<int32_t>()},
      .sinks = sinks};
  if (cache != nullptr) {
    attend_with_cache(forward, qkv, *cache);
    return out;
  }
  const Tensor log_sum_exp =
      tracked ? Tensor::empty(out.device(), {forward.batch, shape.heads, forward.length})
              : Tensor();
  const Tensor unnormed = tracked && norm.query_gain
                              ? qkv.empty_like(qkv.shape().with(-1, forward.norm.width(shape)))
                              : Tensor();
  forward.log_sum_exp = log_sum_exp.data<float>();
  forward.norm.inputs = unnormed;
  launch(out.device(), forward);
  if (!tracked) return out;

  ops::on_gradient(out, [qkv, out, log_sum_exp, frequencies, dropout_keys = dropout.keys, forward,
                         dqkv, added_bias, norm, unnormed, packing, sinks](const Tensor& dout) {
    add_sinks_gradient(forward, Grad(sinks), dout);
    const Float32Gradient dbias{Grad(added_bias)};
    const Tensor gradient = qkv.empty_like();
    launch(qkv.device(), kernel::AttentionBackward{.qkv = qkv,
                                                   .out = out,
                                                   .log_sum_exp = forward.log_sum_exp,
                                                   .frequencies = forward.frequencies,
                                                   .dout = dout,
                                                   .dqkv = gradient,
                                                   .batch = forward.batch,
                                                   .length = forward.length,
                                                   .shape = forward.shape,
                                                   .dropout = forward.dropout,
                                                   .dbias = unnormed ? Target() : dbias.target(),
                                                   .packing = forward.packing});
    if (unnormed) take_through_norm(forward, norm, gradient, dbias.target());
    dbias.finish();
    dqkv.add(gradient);
  });
  return out;
}

}  // namespace backspool
