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
// flash_single_pass.cu does it in five, where Hopper's registers and barriers allow.
#include "framework/backends/gpu/cuda/flash_backward.cuh"
#include "framework/backends/gpu/cuda/kernels.h"

namespace backspool::gpu {
namespace {

using namespace flash;

template <int D>
using DqPlan = Plan<D, 2, D == 128 ? 1 : 2, D == 64 ? 32 : 64>;
/// The widest heads' two gradients leave registers for few queries at a time.
template <int D, bool kHopper = BACKSPOOL_HOPPER>
using DkvPlan = std::conditional_t<
    D == 128, Plan<D, 2, 1, 16>,
    std::conditional_t<D == 64 && !kHopper, Plan<D, 1, 2, 64>, Plan<D, 1, D == 64 ? 3 : 4, 32>>>;

/// Dropout's scale is left to the end, so deltas are divided by it.
template <int D, bool kDrops>
__global__ void __launch_bounds__(DqPlan<D>::kThreads, DqPlan<D>::kBlocks)
    flash_dq(const __grid_constant__ Backward k, const __grid_constant__ Sources sources) {
  using P = DqPlan<D>;
  const AttentionProblem& p = k.p;
  const Assignment mine(P{}, p.queries.count, true);
  const int top = mine.own_first, kv_head = unsigned(mine.head) / p.gqa_ratio;
  pdl_wait();
  if (mine.sequence >= p.batch) return;
  const int oldest = p.keys_of(mine.sequence, mine.first).first / kTile * kTile;
  const int steps = (min(mine.first + P::kTeams * kTile, p.length) - 1 - oldest) / kTile + 1;
  const Mask<P, false> mask(p, mine.sequence, top);
  auto queries = Fragment<P>::load(p.queries, mine), douts = Fragment<P>::load(k.d.out, mine);
  auto outs = Fragment<P>::load(p.out, mine);
  float lse[P::kRows], delta[P::kRows] = {};
#pragma unroll
  for (int r = 0; r < P::kRows; ++r) {
    const int query = top + P::row_in(r);
    lse[r] =
        query < p.length ? p.log_sum_exp[p.statistic(mine.sequence, mine.head, query)] : INFINITY;
  }
  auto ring = make_ring<P>(sources, steps, [&](int step) {
    return Origin{mine.sequence, kv_head, oldest + step * kTile};
  });
  const DropoutMask dropout = dropout_of<kDrops>(p, mine.sequence, mine.head);
  const float scale = p.scale * kLog2e;
  Sums<P, D> sums = {};
#pragma unroll
  for (int i = 0; i < std::size(sums); ++i) delta[P::slot_of(i)] += douts[i] * outs[i];
#pragma unroll
  for (int r = 0; r < P::kRows; ++r) {
    lse[r] *= kLog2e;
    delta[r] = warp_reduce(delta[r], Add(), 4) * (1 - p.dropout.rate);
    const int row = P::row_in(r);
    float* pair = k.statistics_of(mine.sequence, mine.head, top + row / 2 * 2) + row % 2;
    if (top < p.length && threadIdx.x % 4 == 0) pair[0] = lse[r], pair[2] = delta[r];
  }
  queries.fence_registers(), douts.fence_registers();

  for (int step = 0; step < steps; ring.release(step++)) {
    ring.acquire(step);
#pragma unroll
    for (int part = 0; part < kTile; part += P::kStep) {
      const int key = oldest + step * kTile + part;
      if (mask.hides_all(key, P::kStep)) continue;
      Sums<P, P::kStep> scores, dweights;
      issue_scores(scores, queries, ring.first(), part);
      issue_scores(dweights, douts, ring.second(), part);
      finish<1>(scores);
#pragma unroll
      for (int i = 0; i < std::size(scores); ++i)
        scores[i] = fast_exp2(fmaf(scores[i], scale, -lse[P::slot_of(i)]));
      finish(dweights);
      mask.apply(scores, key, 0);
#pragma unroll
      for (int i = 0; i < std::size(scores); ++i) {
        const int r = P::slot_of(i);
        const bool is_kept = !kDrops || dropout.keeps(top + P::row_in(r), key + P::column_of(i));
        scores[i] *= (is_kept ? dweights[i] : 0) - delta[r];
      }
      issue_accumulate(sums, Fragment<P, P::kStep>::round(scores), ring.first(), part);
      finish(sums);
    }
  }
  k.store_unrotated<P>(sums, k.d.queries, mine);
}

/// Scores are transposed here: a row is a key. It meets the queries of all heads that share it.
template <int D, bool kDrops>
__global__ void __launch_bounds__(DkvPlan<D>::kThreads, DkvPlan<D>::kBlocks)
    flash_dkv(const __grid_constant__ Backward k, const __grid_constant__ Sources sources) {
  using P = DkvPlan<D>;
  const AttentionProblem& p = k.p;
  const Assignment mine(P{}, p.keys.count, false);
  const int top = mine.own_first, first_head = mine.head * p.gqa_ratio;
  pdl_wait();
  if (mine.sequence >= p.batch) return;
  const int last_key = min(mine.first + P::kTeams * kTile, p.length) - 1;
  const int tiles = (p.queries_of(mine.sequence, last_key).last - mine.first) / kTile + 1;
  const int steps = tiles * p.gqa_ratio;
  const Mask<P, true> mask(p, mine.sequence, top);
  auto keys = Fragment<P>::load(p.keys, mine), values = Fragment<P>::load(p.values, mine);
  auto ring = make_ring<P, kStatisticBytes>(sources, steps, [&](int step) {
    const int head = first_head + step / tiles, query = mine.first + step % tiles * kTile;
    return Origin{mine.sequence, head, query, k.statistics_of(mine.sequence, head, query)};
  });
  const float scale = p.scale * kLog2e;
  keys.fence_registers(), values.fence_registers();

  Sums<P, D> dkeys = {}, dvalues = {};
  for (int step = 0, head = first_head; step < steps; ++head) {
    const DropoutMask dropout = dropout_of<kDrops>(p, mine.sequence, head);
    for (int tile = 0; tile < tiles; ++tile, ring.release(step++)) {
      ring.acquire(step);
#pragma unroll
      for (int part = 0; part < kTile; part += P::kStep) {
        const int query = mine.first + tile * kTile + part;
        if (mask.hides_all(query, P::kStep)) continue;
        Sums<P, P::kStep> scores, dweights;
        issue_scores(scores, keys, ring.first(), part);
        issue_scores(dweights, values, ring.second(), part);
        finish<1>(scores);
        const auto statistics_of = [&](int i) -> const float4& {
          return ring.extra()[part / 2 + i / 4 * 4 + threadIdx.x % 4];
        };
#pragma unroll
        for (int i = 0; i < std::size(scores); ++i) {
          const float4& pair = statistics_of(i);
          scores[i] = fast_exp2(fmaf(scores[i], scale, i % 2 == 0 ? -pair.x : -pair.y));
        }
        finish(dweights);
        mask.apply(scores, query, 0);
#pragma unroll
        for (int i = 0; i < std::size(scores); ++i) {
          const float4& pair = statistics_of(i);
          const bool is_kept =
              !kDrops || dropout.keeps(query + P::column_of(i), top + P::row_in(P::slot_of(i)));
          dweights[i] = scores[i] * ((is_kept ? dweights[i] : 0) - (i % 2 == 0 ? pair.z : pair.w));
          if (!is_kept) scores[i] = 0;
        }
        using Weights = Fragment<P, P::kStep>;
        issue_accumulate(dvalues, Weights::round(scores), ring.second(), part);
        issue_accumulate(dkeys, Weights::round(dweights), ring.first(), part);
        finish(dvalues);
        finish(dkeys);
      }
    }
  }
  k.store_unrotated<P>(dkeys, k.d.keys, mine);
#pragma unroll
  for (float& sum : dvalues) sum *= kDrops ? p.dropout.scale() : 1;
  k.store<P>(dvalues, k.d.values, mine);
}

void run_two_passes(Gpu& gpu, const Backward& k) {
  const AttentionProblem& p = k.p;
  with_variant(p, [&](auto size, auto drops) {
    constexpr int D = size;
    constexpr bool kDrops = drops;
    const auto sources = [&](const Heads& first, const Heads& second) {
      return Sources{Source::of(gpu, first, p.batch, D), Source::of(gpu, second, p.batch, D)};
    };
    launch_kernel(gpu, flash_dq<D, kDrops>, grid_over<DqPlan<D>>(p, p.queries.count), k,
                  sources(p.keys, p.values));
    launch_kernel(gpu, flash_dkv<D, kDrops>,
                  gpu.is_hopper ? grid_over<DkvPlan<D, true>, kStatisticBytes>(p, p.keys.count)
                                : grid_over<DkvPlan<D, false>, kStatisticBytes>(p, p.keys.count),
                  k, sources(p.queries, k.d.out));
  });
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
  if (!try_single_pass(gpu, k)) run_two_passes(gpu, k);
  if (d.bias)
    run(gpu, kernel::ColumnSum{
                 .x = {column_sums.data()}, .out = d.bias, .rows = bands, .columns = width});
}

}  // namespace backspool::gpu
