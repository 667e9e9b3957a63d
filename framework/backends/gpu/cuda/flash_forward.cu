// Flash attention, forward. Each query keeps its highest score so far and its sums relative to that
// score, and fades them whenever a new tile of keys raises it.
#include "framework/backends/gpu/cuda/flash.cuh"
#include "framework/backends/gpu/cuda/kernels.h"

namespace backspool::gpu {
namespace {

using namespace flash;

template <int D, bool kDrops, int kGroups, int kBlocks>
__global__ void __launch_bounds__(kGroups* kGroup, kBlocks)
    flash_forward(const __grid_constant__ AttentionProblem p,
                  const __grid_constant__ Sources sources) {
  const Assignment mine(p.queries.count, kGroups, true);
  wait_for_inputs();
  if (mine.sequence >= p.batch) return;
  const int offset = p.first_position(), top = offset + mine.own_first;
  const int oldest = p.first_key(offset + mine.first) / kTile * kTile;
  const int newest = offset + min(mine.first + kGroups * kTile, p.length) - 1;
  const int steps = (newest - oldest) / kTile + 1, kv_head = unsigned(mine.head) / p.group;
  Operand<D> queries = Operand<D>::load(p.queries, mine);
  auto ring = make_ring<D>(sources, steps, [&](int step) {
    return Origin{mine.sequence, kv_head, oldest + step * kTile};
  });
  const Mask mask = mask_of<kDrops>(p, mine.sequence, mine.head);
  const float scale = p.scale * kLog2e;
  queries.pin();

  float sums[D / 2] = {}, highest[2] = {kLowestScore, kLowestScore}, total[2] = {};
  for (int step = 0; step < steps; ring.release(step++)) {
    ring.acquire(step);
    const int key = oldest + step * kTile;
    const Overlap overlap(p, top, kTile, key, kTile);
    if (overlap.is_empty) continue;
    float scores[kTile / 2];
    start_dots<kTile>(scores, queries, ring.first(), 0);
    finish(scores);
    if (overlap.is_partial) {
#pragma unroll
      for (int i = 0; i < kTile / 2; ++i) {
        if (!p.sees(top + row_of(i), key + column_of(i))) scores[i] = -INFINITY;
      }
    }
    float raised[2] = {highest[0], highest[1]}, fade[2];
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i) raised[i / 2 % 2] = fmaxf(raised[i / 2 % 2], scores[i]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      raised[r] = warp_reduce(raised[r], Max(), 4);
      fade[r] = fast_exp2((highest[r] - raised[r]) * scale);
      highest[r] = raised[r];
      total[r] *= fade[r];
    }
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -highest[i / 2 % 2] * scale));
      total[i / 2 % 2] += scores[i];
      if (kDrops && !mask.keeps(top + row_of(i), key + column_of(i))) scores[i] = 0;
    }
#pragma unroll
    for (int i = 0; i < D / 2; ++i) sums[i] *= fade[i / 2 % 2];
    start_sums(sums, Operand<kTile>::round(scores), ring.second(), 0);
    finish(sums);
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    total[r] = warp_reduce(total[r], Add(), 4);
    const int query = mine.own_first + row_of(2 * r);
    if (p.log_sums != nullptr && query < p.length && threadIdx.x % 4 == 0) {
      p.log_sums[p.statistic(mine.sequence, mine.head, query)] =
          highest[r] * p.scale + __logf(total[r]);
    }
    total[r] = __fdividef(kDrops ? p.dropout.scale() : 1, total[r]);
  }
#pragma unroll
  for (int i = 0; i < D / 2; ++i) sums[i] *= total[i / 2 % 2];
  Operand<D>::round(sums).store(p.out, mine);
}

}  // namespace

void attend_on_tensor_cores(Gpu& gpu, const AttentionProblem& p) {
  with_variant(p, [&](auto size, auto drops) {
    constexpr int D = size;
    const Sources sources{Source::of(gpu, p.keys, p.batch, D),
                          Source::of(gpu, p.values, p.batch, D)};
    const auto go = [&](auto groups, auto blocks) {
      start(gpu, flash_forward<D, decltype(drops)::value, groups, blocks>,
            grid_over(p, p.queries.count, groups, RingLayout<D, 0>::kBytes), p, sources);
    };
    if constexpr (D == 128) {
      go(Constant<2>(), Constant<1>());
    } else {
      go(Constant<2>(), Constant<2>());
    }
  });
}

}  // namespace backspool::gpu
