// The ring buffer in shared memory through which flash attention streams one side, 64 rows of two
// arrays at a time: by TMA on Hopper, and by cp.async before it. Heads are padded with zeros to D
// columns: 16, 32, 64 or 128.
#pragma once

#include "framework/backends/gpu/attention.cuh"
#include "framework/backends/gpu/cuda/tma.cuh"

namespace backspool::gpu::flash {

constexpr int kTile = kKeyTile;

template <int D>
using Tile = SharedTile<kTile, D>;

/// An array that is streamed.
struct Source {
  CUtensorMap map;
  Heads heads;

  static Source of(const Gpu& gpu, const Heads& h, int batch, int padded_size, int rows = kTile) {
    if (!gpu.is_hopper) return {{}, h};
    return {make_tensor_map(h.array.data, {h.size, h.rows, h.count, batch},
                            {h.row_stride, h.head_stride, h.batch_stride}, rows,
                            std::min(padded_size, 64)),
            h};
  }
};

struct Sources {
  Source first, second;
};

/// Where one step's tiles come from.
struct Origin {
  int sequence, head, row;
  const float* extra = nullptr;
};

/// Shared memory for a few steps: two tiles and kExtraBytes each.
template <int D, int kExtraBytes>
struct RingLayout {
  static constexpr int kStages = D < 64 ? 4 : 3;
  static constexpr int kStageBytes = 2 * Tile<D>::kBytes + kExtraBytes;
  static constexpr int kBytes = kStages * (kStageBytes + 16);
};

/// Every warp of the block acquires and releases every step, in order.
template <class Plan, int kExtraBytes, class Locate>
class Ring {
  static constexpr int D = Plan::kWidth;
  static constexpr int kStages = RingLayout<D, kExtraBytes>::kStages;
  static constexpr int kStageBytes = RingLayout<D, kExtraBytes>::kStageBytes;

 public:
  BACKSPOOL_DEVICE Ring(const Sources& sources, int steps, Locate locate)
      : sources_(sources), steps_(steps), locate_(locate) {
#if BACKSPOOL_HOPPER
    if (threadIdx.x < kStages) {
      full(threadIdx.x).initialize(1);
      *releases(threadIdx.x) = 0;
      Mbarrier::fence_initialization();
      fetch(threadIdx.x, threadIdx.x);
    }
    __syncthreads();
#else
    for (int step = 0; step < kStages - 1; ++step) fetch(step, step);
#endif
  }

  BACKSPOOL_DEVICE Tile<D> first() const { return tile(stage_, 0); }
  BACKSPOOL_DEVICE Tile<D> second() const { return tile(stage_, 1); }
  BACKSPOOL_DEVICE const float4* extra() const { return reinterpret_cast<float4*>(extra(stage_)); }

  BACKSPOOL_DEVICE void acquire(int step) const {
#if BACKSPOOL_HOPPER
    full(stage_).wait(phase_);
#else
    cp_async_wait<kStages - 2>();
    __syncthreads();
    fetch(step + kStages - 1, (stage_ + kStages - 1) % kStages);
#endif
  }

  /// On Hopper, the last warp to leave a stage refills it.
  BACKSPOOL_DEVICE void release(int step) {
#if BACKSPOOL_HOPPER
    constexpr unsigned kLast = Plan::kThreads / kWarp - 1;
    if (step + kStages < steps_ && threadIdx.x % kWarp == 0 &&
        atomicInc(releases(stage_), kLast) == kLast) {
      fetch(step + kStages, stage_);
    }
    __syncwarp();
#endif
    if (++stage_ == kStages) stage_ = 0, phase_ ^= 1;
  }

 private:
  BACKSPOOL_DEVICE static char* memory() {
    extern __shared__ __align__(1024) char ring_memory[];
    return ring_memory;
  }
  BACKSPOOL_DEVICE static Tile<D> tile(int stage, int which) {
    return {shared_address(memory()) + (2 * stage + which) * Tile<D>::kBytes};
  }
  BACKSPOOL_DEVICE static char* extra(int stage) {
    return memory() + 2 * kStages * Tile<D>::kBytes + stage * kExtraBytes;
  }

#if BACKSPOOL_HOPPER
  BACKSPOOL_DEVICE static Mbarrier full(int stage) {
    return {shared_address(extra(kStages)) + 16 * stage};
  }
  BACKSPOOL_DEVICE static unsigned* releases(int stage) {
    return reinterpret_cast<unsigned*>(extra(kStages) + 16 * stage + 8);
  }

  BACKSPOOL_DEVICE void fetch(int step, int stage) const {
    if (step >= steps_) return;
    const Origin from = locate_(step);
    full(stage).arrive_and_expect(kStageBytes);
#pragma unroll
    for (int i = 0; i < 2 * Tile<D>::kPanels; ++i) {
      tma_load(tile(stage, i % 2).address + i / 2 * Tile<D>::kPanelBytes,
               (i % 2 == 0 ? sources_.first : sources_.second).map, full(stage), i / 2 * 64,
               from.row, from.head, from.sequence);
    }
    if (kExtraBytes > 0)
      tma_load_bytes(shared_address(extra(stage)), from.extra, kExtraBytes, full(stage));
  }
#else
  BACKSPOOL_DEVICE void fetch(int step, int stage) const {
    if (step < steps_) {
      const Origin from = locate_(step);
      constexpr int kDown = Plan::kThreads / (D / 8);  // Rows that the block copies at once.
      static_assert(kDown % 8 == 0, "a thread's rows must be swizzled alike");
      const int row = threadIdx.x / (D / 8), column = threadIdx.x % (D / 8) * 8;
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        const Heads& h = (which == 0 ? sources_.first : sources_.second).heads;
        const int rows = column < h.size ? h.rows - from.row - row : 0;
        const bf16* at = h.row<bf16>(from.sequence, from.head, from.row + row) + column;
        const uint32_t to = tile(stage, which).chunk(row, column);
#pragma unroll
        for (int r = 0; r < kTile; r += kDown, at += kDown * h.row_stride) {
          if (kDown <= kTile || row < kTile) cp_async(to + r * Tile<D>::kRowBytes, at, r < rows);
        }
      }
      if (int(threadIdx.x) < kExtraBytes / 16) {
        cp_async(shared_address(extra(stage)) + 16 * threadIdx.x, from.extra + 4 * threadIdx.x,
                 true);
      }
    }
    cp_async_commit();
  }
#endif

  const Sources& sources_;
  int steps_;
  Locate locate_;
  int stage_ = 0, phase_ = 0;
};

template <class Plan, int kExtraBytes = 0, class Locate>
BACKSPOOL_DEVICE Ring<Plan, kExtraBytes, Locate> make_ring(const Sources& sources, int steps,
                                                           Locate locate) {
  return {sources, steps, locate};
}

}  // namespace backspool::gpu::flash
