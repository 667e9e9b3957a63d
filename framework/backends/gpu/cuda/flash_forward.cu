// Flash attention's forward pass (see flash_forward.cuh) by mma, for every card but Hopper. A team
// keeps its queries in its registers.
#include "framework/backends/gpu/cuda/flash_forward.cuh"
#include "framework/backends/gpu/cuda/kernels.h"

namespace backspool::gpu {
namespace {

using namespace flash;

/// Wide heads leave registers for few keys at a time, and the widest, for part of the output. The
/// ring fits the 99 KiB of the smaller cards.
template <int D>
struct ForwardPlan : std::conditional_t<D <= 64, Plan<D, 2, 2, kTile, 2>,
                                        std::conditional_t<D == 128, Plan<D, 1, 2, kTile>,
                                                           Plan<D == 256 ? 256 : 128, 2, 1, 32>>> {
  using Layout = RingLayout<(D < 64    ? 4
                             : D < 512 ? 3
                                       : 2),
                            SharedTile<ForwardPlan::kStep, D>,
                            SharedTile<ForwardPlan::kStep, ForwardPlan::kWidth>>;
};

template <int D, bool kDrops>
__global__ void __launch_bounds__(ForwardPlan<D>::kThreads, ForwardPlan<D>::kBlocks)
    flash_forward(const __grid_constant__ AttentionProblem p,
                  const __grid_constant__ Sources sources) {
#if !BACKSPOOL_HOPPER
  using P = ForwardPlan<D>;
  const Assignment mine(P{}, p.queries.count, true);
  if (mine.sequence >= p.batch) return;
  const auto entry = p.sequences ? p.entry(mine.sequence) : kernel::Sequences::Entry{0, p.length};
  if (mine.first >= entry.length) return;
  const auto own = [&](const Heads& all) {
    return p.sequences ? all.part(entry, sizeof(bf16)) : all;
  };
  const int oldest =
      p.keys_of(mine.sequence, entry.position + mine.first).first / P::kStep * P::kStep;
  const int newest = entry.position + min(mine.first + P::kTeams * kTile, entry.length) - 1;
  const int steps = (newest - oldest) / P::kStep + 1, kv_head = unsigned(mine.head) / p.gqa_ratio;
  const auto queries = Fragment<P, D>::load(own(p.queries), mine);
  KeyWalk walk(p, mine.sequence, entry, kv_head, oldest);
  auto ring = make_ring<P, typename P::Layout>(
      steps, [&](int /*step*/, auto stage) { stage.load(sources, walk.next(P::kStep)); });

  OnlineSoftmax<P, kDrops> softmax(p, mine, entry.position + mine.own_first);
  Sums<P, P::kWidth> sums = {};
  for (int key = oldest; key <= newest; key += P::kStep, ring.release()) {
    const auto stage = ring.acquire();
    if (softmax.mask().hides_all(key, P::kStep)) continue;
    Sums<P, P::kStep> scores;
    issue_scores(scores, queries, stage.first(), 0);
    softmax.weigh(scores, key);
    softmax.rescale(sums);
    issue_accumulate(sums, Fragment<P, P::kStep>::round(scores), stage.second(), 0);
  }
  softmax.store(sums, own(p.out), mine);
#endif
}

}  // namespace

void flash_attention(Gpu& gpu, const AttentionProblem& whole) {
  if (gpu.is_hopper) return forward_on_hopper(gpu, whole);
  with_size<16, kWidestHead>(whole, [&](auto size) {
    constexpr int D = size;
    using P = ForwardPlan<D>;
    each_part(whole, P::kWidth, [&](const AttentionProblem& p) {
      launch_kernel(gpu, p.dropout ? flash_forward<D, true> : flash_forward<D, false>,
                    grid_over<P>(gpu, p, p.queries.count, p.length, P::Layout::kBytes), p,
                    Sources{{.heads = p.keys}, {.heads = p.values}});
    });
  });
}

}  // namespace backspool::gpu
