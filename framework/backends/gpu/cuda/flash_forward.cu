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
// At the end O = o / l. Backward needs only the log-sum-exp, m + log l, to rebuild P.
//
// A block owns 128 queries of one head, 64 for each warpgroup, and streams the keys and values that
// they can see. S and P never leave the registers, so device memory sees Q and O once, and K and V
// once for each block, mostly from the L2 cache. With a KV cache, each tile is one of its pages.
#include "framework/backends/gpu/cuda/flash.cuh"
#include "framework/backends/gpu/cuda/kernels.h"

namespace backspool::gpu {
namespace {

using namespace flash;

template <int D, bool kDrops, bool kCached, int kWarpgroups, int kBlocks>
__global__ void __launch_bounds__(kWarpgroups* kWarpgroup, kBlocks)
    flash_forward(const __grid_constant__ AttentionProblem p,
                  const __grid_constant__ Sources sources) {
  const Assignment mine(p.queries.count, kWarpgroups, true);
  pdl_wait();
  if (mine.sequence >= p.batch) return;
  const auto entry = kCached ? p.entry(mine.sequence) : kernel::Sequences::Entry{0, p.length};
  if (kCached && mine.first >= entry.length) return;
  const auto own = [&](const Heads& all) { return kCached ? all.part(entry, sizeof(bf16)) : all; };
  const int offset = entry.position, top = offset + mine.own_first;
  const int oldest = p.keys_of(mine.sequence, offset + mine.first).first / kTile * kTile;
  const int newest = offset + min(mine.first + kWarpgroups * kTile, entry.length) - 1;
  const int steps = (newest - oldest) / kTile + 1, kv_head = unsigned(mine.head) / p.gqa_ratio;
  Fragment<D> queries = Fragment<D>::load(own(p.queries), mine);
  auto ring = make_ring<D>(sources, steps, [&](int step) {
    const int key = oldest + step * kTile;
    if (!kCached) return Origin{mine.sequence, kv_head, key};
    return Origin{p.sequences.pages_of(entry)[key / p.keys.rows], kv_head, key % p.keys.rows};
  });
  const DropoutMask dropout = dropout_of<kDrops>(p, mine.sequence, mine.head);
  // The hardware has 2^x, so log2(e) rides along with the scale.
  const float scale = p.scale * kLog2e;
  const Mask<false> mask(p, mine.sequence, top);
  queries.fence_registers();

  float sums[D / 2] = {}, row_max[2] = {kLowestScore, kLowestScore}, row_sum[2] = {};
  for (int step = 0; step < steps; ring.release(step++)) {
    ring.acquire(step);
    const int key = oldest + step * kTile;
    if (mask.hides_all(key, kTile)) continue;
    float scores[kTile / 2];
    issue_scores<kTile>(scores, queries, ring.first(), 0);
    finish(scores);
    mask.apply(scores, key, -INFINITY);
    // A thread has parts of two rows, and shares each row with its three neighbours.
    float new_max[2] = {row_max[0], row_max[1]}, rescale[2];
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i) new_max[i / 2 % 2] = fmaxf(new_max[i / 2 % 2], scores[i]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      new_max[r] = warp_reduce(new_max[r], Max(), 4);
      rescale[r] = fast_exp2((row_max[r] - new_max[r]) * scale);
      row_max[r] = new_max[r];
      row_sum[r] *= rescale[r];
    }
#pragma unroll
    for (int i = 0; i < kTile / 2; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -row_max[i / 2 % 2] * scale));
      row_sum[i / 2 % 2] += scores[i];
      // Dropout comes after the softmax, so the sum above includes what is dropped.
      if (kDrops && !dropout.keeps(top + row_of(i), key + column_of(i))) scores[i] = 0;
    }
#pragma unroll
    for (int i = 0; i < D / 2; ++i) sums[i] *= rescale[i / 2 % 2];
    issue_accumulate(sums, Fragment<kTile>::round(scores), ring.second(), 0);
    finish(sums);
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    row_sum[r] = warp_reduce(row_sum[r], Add(), 4);
    const int query = mine.own_first + row_of(2 * r);
    if (p.log_sum_exp != nullptr && query < p.length && threadIdx.x % 4 == 0) {
      p.log_sum_exp[p.statistic(mine.sequence, mine.head, query)] =
          row_max[r] * p.scale + __logf(row_sum[r]);
    }
    row_sum[r] = __fdividef(kDrops ? p.dropout.scale() : 1, row_sum[r]);
  }
#pragma unroll
  for (int i = 0; i < D / 2; ++i) sums[i] *= row_sum[i / 2 % 2];
  Fragment<D>::round(sums).store(own(p.out), mine);
}

}  // namespace

void flash_attention(Gpu& gpu, const AttentionProblem& p) {
  with_variant(p, [&](auto size, auto drops) {
    constexpr int D = size;
    const int arrays = p.sequences ? p.pages : p.batch;
    const Sources sources{Source::of(gpu, p.keys, arrays, D), Source::of(gpu, p.values, arrays, D)};
    constexpr int kWarpgroups = 2, kBlocks = D == 128 ? 1 : 2;
    launch_kernel(gpu,
                  p.sequences
                      ? flash_forward<D, false, true, kWarpgroups, kBlocks>
                      : flash_forward<D, decltype(drops)::value, false, kWarpgroups, kBlocks>,
                  grid_over(p, p.queries.count, kWarpgroups, RingLayout<D, 0>::kBytes), p, sources);
  });
}

}  // namespace backspool::gpu
