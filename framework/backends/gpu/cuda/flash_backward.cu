// Flash attention, backward. The weights are rebuilt from the saved log-sum-exp, a tile at a time:
//
//   P = exp(scale Q K^T - lse)      dP = dO V^T      dS = P * (dP - delta)
//   dQ = scale dS K                 dK = scale dS^T Q      dV = P^T dO
//
// The softmax's gradient needs delta, each row's sum of P * dP. That equals dO . O, which takes no
// pass over the keys.
//
// dQ sums over keys, and dK and dV over queries. So one kernel owns queries and streams keys, and
// another owns keys and streams queries. Both rebuild S and dP, which makes seven products where
// five would do. In return no two blocks add to the same gradient: there are no atomics, and every
// run gives the same bits. As in forward, nothing of size length^2 reaches memory.
#include "framework/backends/gpu/cuda/flash.cuh"
#include "framework/backends/gpu/cuda/kernels.h"

namespace backspool::gpu {
namespace {

using namespace flash;

/// The first kernel leaves the second, for each pair of queries, both log-sum-exps (base 2) and
/// both deltas, in whole tiles.
constexpr int kStatisticBytes = kTile * 2 * sizeof(float);

struct Backward {
  AttentionProblem p;
  AttentionGradients d;
  float* statistics;
  float* column_sums;  ///< Of each warp's rows, for the bias. Optional.

  BACKSPOOL_DEVICE float* statistics_of(int sequence, int head, int query) const {
    const int padded = (p.length + kTile - 1) / kTile * kTile;
    return statistics + 2 * ((int64_t{sequence} * p.queries.count + head) * padded + query);
  }

  template <int D>
  BACKSPOOL_DEVICE void store(const float (&sums)[D / 2], const Heads& to,
                              const Assignment& mine) const {
    Fragment<D>::round(sums).store(to, mine);
    if (column_sums == nullptr || mine.own_first >= p.length) return;
    float own[D / 4];  // Element j is in the column of sum j / 2 * 4 + j % 2.
#pragma unroll
    for (int j = 0; j < D / 4; ++j) own[j] = sums[j / 2 * 4 + j % 2] + sums[j / 2 * 4 + j % 2 + 2];
    // Eight lanes share each column. At every exchange, a lane gives away half of what it has.
    int first = 0;
#pragma unroll
    for (int turn = 0; turn < 3; ++turn) {
      const int lanes = 4 << turn, half = D / 8 >> turn;
      const bool is_upper = threadIdx.x & lanes;
      if (half == 0) own[0] += __shfl_xor_sync(~0U, own[0], lanes);
#pragma unroll
      for (int j = 0; j < D / 8; ++j) {
        if (j >= half) continue;
        const float low = own[j], high = own[j + half];
        own[j] = (is_upper ? high : low) + __shfl_xor_sync(~0U, is_upper ? low : high, lanes);
      }
      first += is_upper ? half : 0;
    }
    const int tiles = (p.length + kTile - 1) / kTile;
    const int64_t band =
        (int64_t{mine.sequence} * tiles + mine.own_first / kTile) * 4 + row_of(0) / 16;
    float* head = column_sums + band * to.row_stride +
                  (to.row<bf16>(0, mine.head, 0) - d.queries.array.as<bf16>());
#pragma unroll
    for (int j = 0; j < (D + 31) / 32; ++j) {
      const int column = column_of((first + j) / 2 * 4 + (first + j) % 2);
      if (column < to.size) head[column] = own[j];
    }
  }

  /// Scales the gradient of queries or keys, and rotates it back.
  template <int D>
  BACKSPOOL_DEVICE void store_unrotated(float (&sums)[D / 2], const Heads& to,
                                        const Assignment& mine) const {
    const float factor = p.scale * (p.dropout ? p.dropout.scale() : 1);
#pragma unroll
    for (float& sum : sums) sum *= factor;
    if (d.frequencies != nullptr) {
      const int positions[2] = {p.position_of(mine.sequence, mine.own_first + row_of(0)),
                                p.position_of(mine.sequence, mine.own_first + row_of(2))};
#pragma unroll
      for (int i = 0; i < D / 4; ++i)
        rotate(sums[i], sums[i + D / 4], -positions[i / 2 % 2] * d.frequencies[column_of(i)]);
    }
    store<D>(sums, to, mine);
  }
};

/// Takes kStep keys at a time. Dropout's scale is left to the end, so deltas are divided by it.
template <int D, bool kDrops, int kWarpgroups, int kBlocks, int kStep>
__global__ void __launch_bounds__(kWarpgroups* kWarpgroup, kBlocks)
    flash_dq(const __grid_constant__ Backward k, const __grid_constant__ Sources sources) {
  const AttentionProblem& p = k.p;
  const Assignment mine(p.queries.count, kWarpgroups, true);
  const int top = mine.own_first, kv_head = unsigned(mine.head) / p.gqa_ratio;
  pdl_wait();
  if (mine.sequence >= p.batch) return;
  const int oldest = p.keys_of(mine.sequence, mine.first).first / kTile * kTile;
  const int steps = (min(mine.first + kWarpgroups * kTile, p.length) - 1 - oldest) / kTile + 1;
  const Mask<false> mask(p, mine.sequence, top);
  Fragment<D> queries = Fragment<D>::load(p.queries, mine),
              douts = Fragment<D>::load(k.d.out, mine);
  const Fragment<D> outs = Fragment<D>::load(p.out, mine);
  float lse[2], delta[2] = {};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int query = top + row_of(2 * r);
    lse[r] =
        query < p.length ? p.log_sum_exp[p.statistic(mine.sequence, mine.head, query)] : INFINITY;
  }
  auto ring = make_ring<D>(sources, steps, [&](int step) {
    return Origin{mine.sequence, kv_head, oldest + step * kTile};
  });
  const DropoutMask dropout = dropout_of<kDrops>(p, mine.sequence, mine.head);
  const float scale = p.scale * kLog2e;
#pragma unroll
  for (int i = 0; i < D / 2; ++i) delta[i / 2 % 2] += douts[i] * outs[i];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    lse[r] *= kLog2e;
    delta[r] = warp_reduce(delta[r], Add(), 4) * (1 - p.dropout.rate);
    const int row = row_of(2 * r);
    float* pair = k.statistics_of(mine.sequence, mine.head, top + row / 2 * 2) + row % 2;
    if (top < p.length && threadIdx.x % 4 == 0) pair[0] = lse[r], pair[2] = delta[r];
  }
  queries.fence_registers(), douts.fence_registers();

  float sums[D / 2] = {};
  for (int step = 0; step < steps; ring.release(step++)) {
    ring.acquire(step);
#pragma unroll
    for (int part = 0; part < kTile; part += kStep) {
      const int key = oldest + step * kTile + part;
      if (mask.hides_all(key, kStep)) continue;
      float scores[kStep / 2], dweights[kStep / 2];
      issue_scores<kStep>(scores, queries, ring.first(), part);
      issue_scores<kStep>(dweights, douts, ring.second(), part);
      finish<1>(scores);
#pragma unroll
      for (int i = 0; i < kStep / 2; ++i)
        scores[i] = fast_exp2(fmaf(scores[i], scale, -lse[i / 2 % 2]));
      finish(dweights);
      mask.apply(scores, key, 0);
#pragma unroll
      for (int i = 0; i < kStep / 2; ++i) {
        const bool is_kept = !kDrops || dropout.keeps(top + row_of(i), key + column_of(i));
        scores[i] *= (is_kept ? dweights[i] : 0) - delta[i / 2 % 2];
      }
      issue_accumulate(sums, Fragment<kStep>::round(scores), ring.first(), part);
      finish(sums);
    }
  }
  k.store_unrotated<D>(sums, k.d.queries, mine);
}

/// The widest heads have too few registers for both gradients, and take them in turn.
enum Wanted { kDk = 1, kDv = 2, kBoth = 3 };

/// Scores are transposed here: a row is a key. It meets the queries of all heads that share it.
template <int D, bool kDrops, int kWarpgroups, int kBlocks, int kStep, int kWanted>
__global__ void __launch_bounds__(kWarpgroups* kWarpgroup, kBlocks)
    flash_dkv(const __grid_constant__ Backward k, const __grid_constant__ Sources sources) {
  const AttentionProblem& p = k.p;
  const Assignment mine(p.keys.count, kWarpgroups, false);
  const int top = mine.own_first, first_head = mine.head * p.gqa_ratio;
  pdl_wait();
  if (mine.sequence >= p.batch) return;
  const int last_key = min(mine.first + kWarpgroups * kTile, p.length) - 1;
  const int tiles = (p.queries_of(mine.sequence, last_key).last - mine.first) / kTile + 1;
  const int steps = tiles * p.gqa_ratio;
  const Mask<true> mask(p, mine.sequence, top);
  Fragment<D> keys = Fragment<D>::load(p.keys, mine), values = Fragment<D>::load(p.values, mine);
  auto ring = make_ring<D, kStatisticBytes>(sources, steps, [&](int step) {
    const int head = first_head + step / tiles, query = mine.first + step % tiles * kTile;
    return Origin{mine.sequence, head, query, k.statistics_of(mine.sequence, head, query)};
  });
  const float scale = p.scale * kLog2e;
  keys.fence_registers();
  if (kWanted & kDk) values.fence_registers();

  float dkeys[D / 2] = {}, dvalues[D / 2] = {};
  for (int step = 0, head = first_head; step < steps; ++head) {
    const DropoutMask dropout = dropout_of<kDrops>(p, mine.sequence, head);
    for (int tile = 0; tile < tiles; ++tile, ring.release(step++)) {
      ring.acquire(step);
#pragma unroll
      for (int part = 0; part < kTile; part += kStep) {
        const int query = mine.first + tile * kTile + part;
        if (mask.hides_all(query, kStep)) continue;
        float scores[kStep / 2], dweights[kStep / 2];
        issue_scores<kStep>(scores, keys, ring.first(), part);
        if (kWanted & kDk) issue_scores<kStep>(dweights, values, ring.second(), part);
        finish<kWanted & kDk>(scores);
        const float4* statistics = ring.extra() + part / 2 + threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < kStep / 2; ++i) {
          const float4& pair = statistics[i / 4 * 4];
          scores[i] = fast_exp2(fmaf(scores[i], scale, i % 2 == 0 ? -pair.x : -pair.y));
        }
        if (kWanted & kDk) finish(dweights);
        mask.apply(scores, query, 0);
#pragma unroll
        for (int i = 0; i < kStep / 2; ++i) {
          const float4& pair = statistics[i / 4 * 4];
          const bool is_kept = !kDrops || dropout.keeps(query + column_of(i), top + row_of(i));
          if (kWanted & kDk) {
            dweights[i] =
                scores[i] * ((is_kept ? dweights[i] : 0) - (i % 2 == 0 ? pair.z : pair.w));
          }
          if (!is_kept) scores[i] = 0;
        }
        if (kWanted & kDv)
          issue_accumulate(dvalues, Fragment<kStep>::round(scores), ring.second(), part);
        if (kWanted & kDk)
          issue_accumulate(dkeys, Fragment<kStep>::round(dweights), ring.first(), part);
        if (kWanted & kDv) finish(dvalues);
        if (kWanted & kDk) finish(dkeys);
      }
    }
  }
  if (kWanted & kDk) k.store_unrotated<D>(dkeys, k.d.keys, mine);
  if (kWanted & kDv) {
#pragma unroll
    for (float& sum : dvalues) sum *= kDrops ? p.dropout.scale() : 1;
    k.store<D>(dvalues, k.d.values, mine);
  }
}

}  // namespace

void flash_attention_backward(Gpu& gpu, const AttentionProblem& p, const AttentionGradients& d) {
  const Scratch<float> statistics(gpu, 2 * round_up(p.length, kTile) * p.batch * p.queries.count);
  const int64_t bands = p.batch * ceil_div(p.length, kTile) * 4, width = d.queries.row_stride;
  const Scratch<float> column_sums(gpu, d.bias ? bands * width : 0);
  const Backward k{.p = p,
                   .d = d,
                   .statistics = statistics.data(),
                   .column_sums = d.bias ? column_sums.data() : nullptr};
  with_variant(p, [&](auto size, auto drops) {
    constexpr int D = size;
    constexpr bool kDrops = drops;
    const auto sources = [&](const Heads& first, const Heads& second) {
      return Sources{Source::of(gpu, first, p.batch, D), Source::of(gpu, second, p.batch, D)};
    };
    const auto queries = [&]<int kWarpgroups, int kBlocks, int kStep>() {
      launch_kernel(gpu, flash_dq<D, kDrops, kWarpgroups, kBlocks, kStep>,
                    grid_over(p, p.queries.count, kWarpgroups, RingLayout<D, 0>::kBytes), k,
                    sources(p.keys, p.values));
    };
    const auto keys = [&]<int kWarpgroups, int kBlocks, int kStep, int kWanted = kBoth>() {
      launch_kernel(gpu, flash_dkv<D, kDrops, kWarpgroups, kBlocks, kStep, kWanted>,
                    grid_over(p, p.keys.count, kWarpgroups, RingLayout<D, kStatisticBytes>::kBytes),
                    k, sources(p.queries, d.out));
    };
    if constexpr (D == 128) {
      queries.template operator()<2, 1, 64>();
      keys.template operator()<2, 1, 64, kDk>();
      keys.template operator()<2, 1, 64, kDv>();
    } else {
      queries.template operator()<2, 2, D == 64 ? 32 : 64>();
      keys.template operator()<1, D == 64 ? 3 : 4, 32>();
    }
  });
  if (d.bias)
    run(gpu, kernel::ColumnSum{
                 .x = {column_sums.data()}, .out = d.bias, .rows = bands, .columns = width});
}

}  // namespace backspool::gpu
