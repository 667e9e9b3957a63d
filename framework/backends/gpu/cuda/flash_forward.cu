// Flash attention, forward. For each head,
//
//   S = scale Q K^T, masked      P = softmax(S), row by row      O = P V.
//
// S has length^2 elements, and writing it out would take far longer than computing it. The online
// softmax avoids that. Each query keeps a running maximum m, a sum l and an unnormalised output o,
// and meets the keys a tile at a time:
//
//   m' = max(m, the tile's scores)      p = exp(scores - m')      r = exp(m - m')
//   l' = r l + sum(p)                   o' = r o + p V
//
// At the end O = o / l. Backward needs only the log-sum-exp, m + log l, to rebuild P. Any m would
// give the same O, as long as nothing overflows. So m rises only when a score is far above it, and
// most tiles skip the rescaling.
//
// A block owns queries of one head, 64 for each of its teams, and streams the keys and values that
// they can see. S and P never leave the registers, so device memory sees Q and O once, and K and V
// once for each block, mostly from the L2 cache. With a KV cache, each tile is one of its pages.
#include "framework/backends/gpu/cuda/flash.cuh"
#include "framework/backends/gpu/cuda/kernels.h"

namespace backspool::gpu {
namespace {

using namespace flash;

/// How far a score may be above m, in powers of two.
constexpr float kSlack = 8;

template <int D, bool kHopper = BACKSPOOL_HOPPER>
using ForwardPlan = std::conditional_t<D == 128, Plan<D, kHopper ? 2 : 1, kHopper ? 1 : 2, kTile>,
                                       Plan<D, 2, 2, kTile, kHopper ? 1 : 2>>;

template <int D, bool kDrops, bool kCached>
__global__ void __launch_bounds__(ForwardPlan<D>::kThreads, ForwardPlan<D>::kBlocks)
    flash_forward(const __grid_constant__ AttentionProblem p,
                  const __grid_constant__ Sources sources) {
  using P = ForwardPlan<D>;
  const Assignment mine(P{}, p.queries.count, true);
  pdl_wait();
  if (mine.sequence >= p.batch) return;
  const auto entry = kCached ? p.entry(mine.sequence) : kernel::Sequences::Entry{0, p.length};
  if (kCached && mine.first >= entry.length) return;
  const auto own = [&](const Heads& all) { return kCached ? all.part(entry, sizeof(bf16)) : all; };
  const int offset = entry.position, top = offset + mine.own_first;
  const int oldest = p.keys_of(mine.sequence, offset + mine.first).first / kTile * kTile;
  const int newest = offset + min(mine.first + P::kTeams * kTile, entry.length) - 1;
  const int steps = (newest - oldest) / kTile + 1, kv_head = unsigned(mine.head) / p.gqa_ratio;
  auto queries = Fragment<P>::load(own(p.queries), mine);
  auto ring = make_ring<P>(sources, steps, [&](int step) {
    const int key = oldest + step * kTile;
    if (!kCached) return Origin{mine.sequence, kv_head, key};
    return Origin{p.sequences.pages_of(entry)[key / p.keys.rows], kv_head, key % p.keys.rows};
  });
  const DropoutMask dropout = dropout_of<kDrops>(p, mine.sequence, mine.head);
  // The hardware has 2^x, so log2(e) rides along with the scale.
  const float scale = p.scale * kLog2e;
  const Mask<P, false> mask(p, mine.sequence, top);
  queries.fence_registers();

  Sums<P, D> sums = {};
  float row_max[P::kRows], row_sum[P::kRows] = {};  // The maxima include `scale`.
  for (float& m : row_max) m = kLowestScore;
  for (int step = 0; step < steps; ring.release(step++)) {
    ring.acquire(step);
    const int key = oldest + step * kTile;
    if (mask.hides_all(key, kTile)) continue;
    Sums<P, kTile> scores;
    issue_scores(scores, queries, ring.first(), 0);
    finish(scores);
    mask.apply(scores, key, -INFINITY);
    float own_max[P::kRows];
    for (float& m : own_max) m = -INFINITY;
#pragma unroll
    for (int i = 0; i < std::size(scores); ++i)
      own_max[P::slot_of(i)] = fmaxf(own_max[P::slot_of(i)], scores[i]);
    bool is_far_above = false;
#pragma unroll
    for (int r = 0; r < P::kRows; ++r) is_far_above |= own_max[r] * scale > row_max[r] + kSlack;
    if (__any_sync(~0U, is_far_above)) {
      float rescale[P::kRows];
#pragma unroll
      for (int r = 0; r < P::kRows; ++r) {  // Four neighbouring threads share each row.
        const float new_max = fmaxf(row_max[r], warp_reduce(own_max[r], Max(), 4) * scale);
        rescale[r] = fast_exp2(row_max[r] - new_max);
        row_max[r] = new_max;
        row_sum[r] *= rescale[r];
      }
#pragma unroll
      for (int i = 0; i < std::size(sums); ++i) sums[i] *= rescale[P::slot_of(i)];
    }
#pragma unroll
    for (int i = 0; i < std::size(scores); ++i) {
      const int r = P::slot_of(i);
      scores[i] = fast_exp2(fmaf(scores[i], scale, -row_max[r]));
      row_sum[r] += scores[i];
      // Dropout comes after the softmax, so the sum above includes what is dropped.
      if (kDrops && !dropout.keeps(top + P::row_in(r), key + P::column_of(i))) scores[i] = 0;
    }
    issue_accumulate(sums, Fragment<P, kTile>::round(scores), ring.second(), 0);
    finish(sums);
  }

#pragma unroll
  for (int r = 0; r < P::kRows; ++r) {
    row_sum[r] = warp_reduce(row_sum[r], Add(), 4);
    const int query = mine.own_first + P::row_in(r);
    if (p.log_sum_exp != nullptr && query < p.length && threadIdx.x % 4 == 0) {
      p.log_sum_exp[p.statistic(mine.sequence, mine.head, query)] =
          (row_max[r] + __log2f(row_sum[r])) * (1 / kLog2e);
    }
    row_sum[r] = __fdividef(kDrops ? p.dropout.scale() : 1, row_sum[r]);
  }
#pragma unroll
  for (int i = 0; i < std::size(sums); ++i) sums[i] *= row_sum[P::slot_of(i)];
  Fragment<P>::round(sums).store(own(p.out), mine);
}

}  // namespace

void flash_attention(Gpu& gpu, const AttentionProblem& p) {
  with_variant(p, [&](auto size, auto drops) {
    constexpr int D = size;
    const int arrays = p.sequences ? p.pages : p.batch;
    const Sources sources{Source::of(gpu, p.keys, arrays, D), Source::of(gpu, p.values, arrays, D)};
    launch_kernel(gpu,
                  p.sequences ? flash_forward<D, false, true>
                              : flash_forward<D, decltype(drops)::value, false>,
                  gpu.is_hopper ? grid_over<ForwardPlan<D, true>>(p, p.queries.count)
                                : grid_over<ForwardPlan<D, false>>(p, p.queries.count),
                  p, sources);
  });
}

}  // namespace backspool::gpu
