// The ring buffer in shared memory through which flash attention streams one side, a tile of one or
// two arrays at a time: by TMA on Hopper, and by cp.async before it. Heads are padded with zeros to
// D columns, a power of two.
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

/// Where a tile comes from.
struct Origin {
  int sequence, head, row, column = 0;
};

#if BACKSPOOL_HOPPER
/// One thread starts loading a box of each panel, into the rows from `top` on.
template <class To>
BACKSPOOL_DEVICE void load_panels(To tile, const Source& from, Origin at, Mbarrier done,
                                  int top = 0) {
#pragma unroll
  for (int i = 0; i < To::kPanels; ++i) {
    tma_load(tile.address + i * To::kPanelBytes + top * To::kRowBytes, from.map, done,
             at.column + i * 64, at.row, at.head, at.sequence);
  }
}

template <class To>
BACKSPOOL_DEVICE void prefetch_panels(const Source& from, Origin at) {
#pragma unroll
  for (int i = 0; i < To::kPanels; ++i)
    tma_prefetch(from.map, at.column + i * 64, at.row, at.head, at.sequence);
}
#endif

/// The block's kThreads start copying a tile, by cp.async.
template <int kThreads, class To>
BACKSPOOL_DEVICE void copy_tile(To tile, const Heads& from, Origin at) {
  constexpr int kAcross = To::kPanelWidth / 8, kDown = kThreads / kAcross;
  static_assert(kDown % 8 == 0, "a thread's rows must be swizzled alike");
  const int row = threadIdx.x / kAcross, own = threadIdx.x % kAcross * 8;
  if (kDown > To::kRows && row >= To::kRows) return;
#pragma unroll
  for (int panel = 0; panel < To::kPanels; ++panel) {
    const int column = at.column + panel * 64 + own;
    const int rows = column < from.size ? from.rows - at.row - row : 0;
    const bf16* next = from.row<bf16>(at.sequence, at.head, at.row + row) + column;
    const uint32_t to = tile.chunk(row, own) + panel * To::kPanelBytes;
#pragma unroll
    for (int r = 0; r < To::kRows; r += kDown, next += kDown * from.row_stride)
      cp_async(to + r * To::kRowBytes, next, r < rows);
  }
}

struct NoTile {
  static constexpr int kBytes = 0;
};

/// Shared memory for a few steps, each of which has one or two tiles and kExtraBytes.
template <int kStages_, class First_, class Second_ = NoTile, int kExtraBytes_ = 0>
struct RingLayout {
  using First = First_;
  using Second = Second_;
  static constexpr int kStages = kStages_, kExtraBytes = kExtraBytes_;
  static constexpr int kTileBytes = First::kBytes + Second::kBytes;
  static constexpr int kBytes = kStages * (kTileBytes + kExtraBytes + 16);
};

/// One step's part of a ring.
template <class Plan, class Layout>
struct Stage {
  char* ring;
  int index;

  BACKSPOOL_DEVICE Layout::First first() const {
    return {shared_address(ring) + index * Layout::kTileBytes};
  }
  BACKSPOOL_DEVICE Layout::Second second() const {
    return {first().address + Layout::First::kBytes};
  }
  BACKSPOOL_DEVICE char* extra() const {
    return ring + Layout::kStages * Layout::kTileBytes + index * Layout::kExtraBytes;
  }

  // A step fills the whole of its stage with these.
  template <class To>
  BACKSPOOL_DEVICE void load(To tile, const Source& from, Origin at) const {
#if BACKSPOOL_HOPPER
    load_panels(tile, from, at, full());
#else
    copy_tile<Plan::kThreads>(tile, from.heads, at);
#endif
  }
  BACKSPOOL_DEVICE void load(const Sources& from, Origin at) const {
    load(first(), from.first, at);
    load(second(), from.second, at);
  }
  BACKSPOOL_DEVICE void load_extra(const float* from) const {
#if BACKSPOOL_HOPPER
    tma_load_bytes(shared_address(extra()), from, Layout::kExtraBytes, full());
#else
    if (threadIdx.x < Layout::kExtraBytes / 16)
      cp_async(shared_address(extra()) + 16 * threadIdx.x, from + 4 * threadIdx.x, true);
#endif
  }

#if BACKSPOOL_HOPPER
  BACKSPOOL_DEVICE Mbarrier full() const { return {shared_address(releases() - 2)}; }
  BACKSPOOL_DEVICE unsigned* releases() const {
    return reinterpret_cast<unsigned*>(ring + Layout::kBytes - 16 * index - 8);
  }
#endif
};

BACKSPOOL_DEVICE char* dynamic_shared_memory() {
  extern __shared__ __align__(1024) char flash_memory[];
  return flash_memory;
}

/// Every warp of the block acquires and releases every step, in order. `fill(step, stage)` starts
/// a step's loads.
template <class Plan, class Layout, class Fill>
class Ring {
  static constexpr int kStages = Layout::kStages;

 public:
  BACKSPOOL_DEVICE Ring(char* memory, int steps, Fill fill)
      : memory_(memory), steps_(steps), fill_(fill) {
#if BACKSPOOL_HOPPER
    if (threadIdx.x < kStages) {
      stage(threadIdx.x).full().initialize(1);
      *stage(threadIdx.x).releases() = 0;
      Mbarrier::fence_initialization();
      fetch(threadIdx.x, threadIdx.x);
    }
    __syncthreads();
#else
    for (int step = 0; step < kStages - 1; ++step) fetch(step, step);
#endif
  }

  BACKSPOOL_DEVICE Stage<Plan, Layout> acquire() const {
#if BACKSPOOL_HOPPER
    stage(index_).full().wait(phase_);
#else
    cp_async_wait<kStages - 2>();
    __syncthreads();
    fetch(step_ + kStages - 1, (index_ + kStages - 1) % kStages);
#endif
    return stage(index_);
  }

  /// On Hopper, the last warp to leave a stage refills it.
  BACKSPOOL_DEVICE void release() {
#if BACKSPOOL_HOPPER
    constexpr unsigned kLast = Plan::kThreads / kWarp - 1;
    if (step_ + kStages < steps_ && threadIdx.x % kWarp == 0 &&
        atomicInc(stage(index_).releases(), kLast) == kLast) {
      fetch(step_ + kStages, index_);
    }
    __syncwarp();
#endif
    ++step_;
    if (++index_ == kStages) {
      index_ = 0;
      phase_ ^= 1;
    }
  }

 private:
  BACKSPOOL_DEVICE Stage<Plan, Layout> stage(int index) const { return {memory_, index}; }

  BACKSPOOL_DEVICE void fetch(int step, int index) const {
#if BACKSPOOL_HOPPER
    if (step >= steps_) return;
    stage(index).full().arrive_and_expect(Layout::kTileBytes + Layout::kExtraBytes);
    fill_(step, stage(index));
#else
    if (step < steps_) fill_(step, stage(index));
    cp_async_commit();
#endif
  }

  char* memory_;
  int steps_;
  Fill fill_;
  int step_ = 0, index_ = 0, phase_ = 0;
};

/// The ring lies `offset` bytes into the block's shared memory.
template <class Plan, class Layout, class Fill>
BACKSPOOL_DEVICE Ring<Plan, Layout, Fill> make_ring(int steps, Fill fill, int offset = 0) {
  return {dynamic_shared_memory() + offset, steps, fill};
}

}  // namespace backspool::gpu::flash
