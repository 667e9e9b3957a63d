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
// flash_single_pass.cu does it in five, where Hopper's registers and barriers allow, and
// flash_wide.cu takes heads of more than 128.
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

template <int D, int kExtraBytes>
using PairRing = RingLayout<(D < 64 ? 4 : 3), Tile<D>, Tile<D>, kExtraBytes>;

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
  auto ring = make_ring<P, PairRing<D, 0>>(steps, [&](int step, auto stage) {
    stage.load(sources, {mine.sequence, kv_head, oldest + step * kTile});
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
    if (top < p.length && threadIdx.x % 4 == 0) {
      pair[0] = lse[r];
      pair[2] = delta[r];
    }
  }
  queries.fence_registers();
  douts.fence_registers();

  for (int step = 0; step < steps; ++step, ring.release()) {
    const auto stage = ring.acquire();
#pragma unroll
    for (int part = 0; part < kTile; part += P::kStep) {
      const int key = oldest + step * kTile + part;
      if (mask.hides_all(key, P::kStep)) continue;
      Sums<P, P::kStep> scores, dweights;
      issue_scores(scores, queries, stage.first(), part);
      issue_scores(dweights, douts, stage.second(), part);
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
      issue_accumulate(sums, Fragment<P, P::kStep>::round(scores), stage.first(), part);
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
  auto ring = make_ring<P, PairRing<D, kStatisticBytes>>(steps, [&](int step, auto stage) {
    const int head = first_head + step / tiles, query = mine.first + step % tiles * kTile;
    stage.load(sources, {mine.sequence, head, query});
    stage.load_extra(k.statistics_of(mine.sequence, head, query));
  });
  const float scale = p.scale * kLog2e;
  keys.fence_registers();
  values.fence_registers();

  Sums<P, D> dkeys = {}, dvalues = {};
  for (int head = first_head; head < first_head + p.gqa_ratio; ++head) {
    const DropoutMask dropout = dropout_of<kDrops>(p, mine.sequence, head);
    for (int tile = 0; tile < tiles; ++tile, ring.release()) {
      const auto stage = ring.acquire();
#pragma unroll
      for (int part = 0; part < kTile; part += P::kStep) {
        const int query = mine.first + tile * kTile + part;
        if (mask.hides_all(query, P::kStep)) continue;
        Sums<P, P::kStep> scores, dweights;
        issue_scores(scores, keys, stage.first(), part);
        issue_scores(dweights, values, stage.second(), part);
        finish<1>(scores);
        const auto statistics_of = [&](int i) -> const float4& {
          return reinterpret_cast<const float4*>(
              stage.extra())[part / 2 + i / 4 * 4 + threadIdx.x % 4];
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
        issue_accumulate(dvalues, Weights::round(scores), stage.second(), part);
        issue_accumulate(dkeys, Weights::round(dweights), stage.first(), part);
        finish(dvalues);
        finish(dkeys);
      }
    }
  }
  k.store_unrotated<P>(dkeys, k.d.keys, mine);
#pragma unroll
  for (float& sum : dvalues) sum *= kDrops ? k.dropout_scale : 1;
  k.store<P>(dvalues, k.d.values, mine);
}

void run_two_passes(Gpu& gpu, const Backward& k) {
  const AttentionProblem& p = k.p;
  with_size<16, 128>(p, [&](auto size) {
    constexpr int D = size, kDkvBytes = PairRing<D, kStatisticBytes>::kBytes;
    const auto sources = [&](const Heads& first, const Heads& second) {
      return Sources{Source::of(gpu, first, p.batch, D), Source::of(gpu, second, p.batch, D)};
    };
    launch_kernel(gpu, p.dropout ? flash_dq<D, true> : flash_dq<D, false>,
                  grid_over<DqPlan<D>>(gpu, p, p.queries.count, p.length, PairRing<D, 0>::kBytes),
                  k, sources(p.keys, p.values));
    launch_kernel(gpu, p.dropout ? flash_dkv<D, true> : flash_dkv<D, false>,
                  gpu.is_hopper
                      ? grid_over<DkvPlan<D, true>>(gpu, p, p.keys.count, p.length, kDkvBytes)
                      : grid_over<DkvPlan<D, false>>(gpu, p, p.keys.count, p.length, kDkvBytes),
                  k, sources(p.queries, k.d.out));
  });
}

/// A block has a tile of queries, and eight lanes take four rows.
__global__ void __launch_bounds__(2 * kTile)
    flash_statistics(const __grid_constant__ Backward k, int* cleared) {
  using Eight = Pack<bf16, 8>;
  const AttentionProblem& p = k.p;
  const unsigned head = blockIdx.x % p.queries.count, rest = blockIdx.x / p.queries.count;
  const unsigned tiles = (p.length + kTile - 1) / kTile;
  const int sequence = rest / tiles, top = rest % tiles * kTile + threadIdx.x / 8 * 4;
  const int lane = threadIdx.x % 8, own = lane / 4 * 2 + lane % 2;
  pdl_wait();
  if (cleared != nullptr && threadIdx.x == 0) cleared[blockIdx.x] = 0;
  float value = top + own < p.length
                    ? p.log_sum_exp[p.statistic(sequence, head, top + own)] * kLog2e
                    : INFINITY;
  float deltas[4] = {};
#pragma unroll 2
  for (int column = lane * 8; column < p.out.size; column += 64) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const int query = min(top + r, p.length - 1);
      const Eight out = Eight::at(p.out.row<bf16>(sequence, head, query), column);
      const Eight dout = Eight::at(k.d.out.row<bf16>(sequence, head, query), column);
#pragma unroll
      for (int i = 0; i < 8; ++i) deltas[r] += out[i] * dout[i];
    }
  }
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const float delta = warp_reduce(deltas[r], Add(), 8) * (1 - p.dropout.rate);
    if (r == own && lane % 4 >= 2) value = delta;
  }
  k.statistics_of(sequence, head, top)[lane] = value;
}

}  // namespace

void flash::write_statistics(Gpu& gpu, const Backward& k, int* cleared) {
  const int64_t tiles = ceil_div(k.p.length, kTile) * k.p.batch * k.p.queries.count;
  launch_kernel(gpu, flash_statistics, {dim3(tiles), 2 * kTile}, k, cleared);
}

void flash_attention_backward(Gpu& gpu, const AttentionProblem& p, const AttentionGradients& d) {
  const Scratch<float> statistics(gpu, 2 * round_up(p.length, kTile) * p.batch * p.queries.count);
  const int64_t bands = p.batch * ceil_div(p.length, kTile) * 4, width = d.queries.row_stride;
  const Scratch<float> column_sums(gpu, d.bias ? bands * width : 0);
  const Backward k{.p = p,
                   .d = d,
                   .statistics = statistics.data(),
                   .column_sums = d.bias ? column_sums.data() : nullptr};
  if (p.keys.size > 128) {
    run_wide(gpu, k);
  } else if (gpu.is_hopper && p.keys.size > 32 && !p.dropout) {
    run_single_pass(gpu, k);
  } else {
    run_two_passes(gpu, k);
  }
  if (d.bias)
    run(gpu, kernel::ColumnSum{
                 .x = {column_sums.data()}, .out = d.bias, .rows = bands, .columns = width});
}

}  // namespace backspool::gpu
