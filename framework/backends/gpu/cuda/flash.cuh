// The parts that flash attention's kernels share. A warpgroup keeps 64 rows of one side in
// registers, and the block streams the other side through a ring buffer in shared memory, 64 rows
// of two arrays at a time: by TMA on Hopper, and by cp.async before it. Heads are padded with zeros
// to D columns: 16, 32, 64 or 128.
#pragma once

#include "framework/backends/gpu/attention.cuh"
#include "framework/backends/gpu/cuda/tma.cuh"

namespace backspool::gpu::flash {

constexpr int kTile = kKeyTile, kWarpgroup = 4 * kWarp;

template <int D>
using Tile = SharedTile<kTile, D>;

/// Calls `body` with the padded head size, and whether there is dropout, as constants.
template <class Body>
void with_variant(const AttentionProblem& p, Body body) {
  const auto with_size = [&](auto drops) {
    if (p.keys.size <= 16) return body(Constant<16>(), drops);
    if (p.keys.size <= 32) return body(Constant<32>(), drops);
    if (p.keys.size <= 64) return body(Constant<64>(), drops);
    body(Constant<128>(), drops);
  };
  if (p.dropout) return with_size(std::true_type());
  with_size(std::false_type());
}

/// The row, within its warpgroup's 64, and the column of a thread's `i`th sum.
BACKSPOOL_DEVICE int row_of(int i) {
  return threadIdx.x % kWarpgroup / kWarp * 16 + threadIdx.x % kWarp / 4 + i / 2 % 2 * 8;
}
BACKSPOOL_DEVICE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

/// Which rows a block owns. Heads go in sections that fit the L2 cache, and within a section the
/// blocks with the most work go first.
struct Assignment {
  int sequence, head;
  int first;      ///< The block's first row,
  int own_first;  ///< and this warpgroup's.

  BACKSPOOL_DEVICE Assignment(int heads, int warpgroups, bool last_is_heaviest) {
    const unsigned index = blockIdx.z * gridDim.x + blockIdx.x;
    sequence = index / heads;
    head = index - sequence * heads;
    first = (last_is_heaviest ? gridDim.y - 1 - blockIdx.y : blockIdx.y) * warpgroups * kTile;
    own_first = first + __shfl_sync(~0U, threadIdx.x / kWarpgroup, 0) * kTile;
  }
};

/// The last section may have blocks to spare, whose sequence is past the batch.
inline Grid grid_over(const AttentionProblem& p, int heads, int warpgroups, int shared_bytes) {
  const int64_t all = int64_t{p.batch} * heads;
  const int64_t fitting = std::max<int64_t>(1, (int64_t{4} << 20) / p.keys.size / p.length * heads /
                                                   std::min(p.queries.count, 2 * p.keys.count));
  const int64_t sections = std::min<int64_t>(ceil_div(all, fitting), 65535);
  check_limit(p.length, 65535 * kTile, "a sequence's length in bfloat16");
  return {dim3(ceil_div(all, sections), ceil_div(p.length, warpgroups * kTile), sections),
          dim3(warpgroups * kWarpgroup), shared_bytes};
}

/// A warpgroup's [64, N] left operand.
template <int N>
struct Fragment {
  uint32_t words[N / 16][4];

  BACKSPOOL_DEVICE static Fragment load(const Heads& from, const Assignment& mine) {
    Fragment a;
    const int top = mine.own_first + row_of(0);
    const bf16* at = from.row<bf16>(mine.sequence, mine.head, top) + column_of(0);
#pragma unroll
    for (int r = 0; r < 2; ++r, at += 8 * from.row_stride) {
      const int size = top + 8 * r < from.rows ? from.size : 0;
#pragma unroll
      for (int c = 0; c < N; c += 8) {
        a.words[c / 16][c / 8 % 2 * 2 + r] =
            c < size ? *reinterpret_cast<const uint32_t*>(at + c) : 0;
      }
    }
    return a;
  }
  BACKSPOOL_DEVICE static Fragment round(const float (&sums)[N / 2]) {
    Fragment a;
#pragma unroll
    for (int i = 0; i < N / 2; i += 2) a.words[i / 8][i / 2 % 4] = pack_pair(sums[i], sums[i + 1]);
    a.fence_registers();
    return a;
  }
  BACKSPOOL_DEVICE float operator[](int i) const {
    return from_pair(words[i / 8][i / 2 % 4], i % 2);
  }

  /// Neighbouring lanes swap a word, so that each row gets whole 32-byte sectors.
  BACKSPOOL_DEVICE void store(const Heads& to, const Assignment& mine) const {
    const bool is_odd = threadIdx.x % 2;
    const int top = mine.own_first + row_of(0), column = is_odd * 8 + (threadIdx.x & 2) * 2;
    bf16* at = to.row<bf16>(mine.sequence, mine.head, top) + column;
#pragma unroll
    for (int r = 0; r < 2; ++r, at += 8 * to.row_stride) {
      const int size = top + 8 * r < to.rows ? to.size - column : 0;
#pragma unroll
      for (int c = 0; c < N; c += 16) {
        const uint32_t left = words[c / 16][r], right = words[c / 16][r + 2];
        const uint32_t got = __shfl_xor_sync(~0U, is_odd ? left : right, 1);
        if (c < size)
          *reinterpret_cast<uint2*>(at + c) = is_odd ? uint2{got, right} : uint2{left, got};
      }
    }
  }

  BACKSPOOL_DEVICE void fence_registers() {
#pragma unroll
    for (int i = 0; i < N / 4; ++i) asm volatile("" : "+r"(words[i / 4][i % 4])::"memory");
  }
};

/// Starts dots[64, N] = a b[first : first + N]^T.
template <int N, int D>
BACKSPOOL_DEVICE void issue_scores(float (&dots)[N / 2], const Fragment<D>& a, Tile<D> b,
                                   int first) {
#if BACKSPOOL_HOPPER
  wgmma_fence();
  wgmma_rs<N, false, false>(dots, a.words[0], b.descriptor(first, 0));
#pragma unroll
  for (int k = 1; k < D / 16; ++k) {
    wgmma_rs<N, false, true>(dots, a.words[k], b.descriptor(first, 16 * k));
  }
  wgmma_commit();
#else
  const int lane = threadIdx.x % kWarp;
  for (float& dot : dots) dot = 0;
#pragma unroll
  for (int k = 0; k < D / 16; ++k) {
#pragma unroll
    for (int n = 0; n < N; n += 16) {
      uint32_t m[4];
      ldmatrix(m, b.chunk(first + n + lane / 16 * 8 + lane % 8, 16 * k + (lane & 8)));
      mma(dots + n / 2, a.words[k], m[0], m[1]);
      mma(dots + n / 2 + 4, a.words[k], m[2], m[3]);
    }
  }
#endif
}

/// Starts sums[64, D] += weights b[first : first + N].
template <int N, int D>
BACKSPOOL_DEVICE void issue_accumulate(float (&sums)[D / 2], const Fragment<N>& weights, Tile<D> b,
                                       int first) {
  fence_registers(sums);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < N / 16; ++k) {
#if BACKSPOOL_HOPPER
    constexpr int kPanel = Tile<D>::kPanelWidth;
#pragma unroll
    for (int n = 0; n < D; n += kPanel) {
      wgmma_rs<kPanel, true, true>(sums + n / 2, weights.words[k], b.descriptor(first + 16 * k, n));
    }
#else
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int n = 0; n < D; n += 16) {
      uint32_t m[4];
      ldmatrix<true>(m, b.chunk(first + 16 * k + lane % 16, n + lane / 16 * 8));
      mma(sums + n / 2, weights.words[k], m[0], m[1]);
      mma(sums + n / 2 + 4, weights.words[k], m[2], m[3]);
    }
#endif
  }
  wgmma_commit();
}

/// Waits until `sums`, and all but the last kPending products, are done.
template <int kPending = 0, int N>
BACKSPOOL_DEVICE void finish(float (&sums)[N]) {
  wgmma_wait<kPending>();
  fence_registers(sums);
}

/// An array that is streamed.
struct Source {
  CUtensorMap map;
  Heads heads;

  static Source of(const Gpu& gpu, const Heads& h, int batch, int padded_size) {
    if (!gpu.is_hopper) return {{}, h};
    return {make_tensor_map(h.array.data, {h.size, h.rows, h.count, batch},
                            {h.row_stride, h.head_stride, h.batch_stride}, kTile,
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
template <int D, int kExtraBytes, class Locate>
class Ring : RingLayout<D, kExtraBytes> {
  using RingLayout<D, kExtraBytes>::kStages;
  using RingLayout<D, kExtraBytes>::kStageBytes;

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
    const unsigned last = blockDim.x / kWarp - 1;
    if (step + kStages < steps_ && threadIdx.x % kWarp == 0 &&
        atomicInc(releases(stage_), last) == last) {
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
      for (int i = threadIdx.x; i < kTile * D / 8; i += blockDim.x) {
        const int row = i / (D / 8), column = i % (D / 8) * 8;
#pragma unroll
        for (int which = 0; which < 2; ++which) {
          const Heads& h = (which == 0 ? sources_.first : sources_.second).heads;
          const bool exists = from.row + row < h.rows && column < h.size;
          cp_async(tile(stage, which).chunk(row, column),
                   exists ? h.row<bf16>(from.sequence, from.head, from.row + row) + column
                          : h.array.data,
                   exists);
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

template <int D, int kExtraBytes = 0, class Locate>
BACKSPOOL_DEVICE Ring<D, kExtraBytes, Locate> make_ring(const Sources& sources, int steps,
                                                        Locate locate) {
  return {sources, steps, locate};
}

/// Which columns a warpgroup's rows meet: keys, or if kOwnsKeys, queries. Most tiles lie wholly
/// inside or outside, which the first and the last row tell.
template <bool kOwnsKeys>
class Mask {
 public:
  BACKSPOOL_DEVICE Mask(const AttentionProblem& p, int sequence, int top)
      : p_(p),
        sequence_(sequence),
        top_(top),
        upper_(uniform(top)),
        lower_(uniform(top + kTile - 1)) {}

  BACKSPOOL_DEVICE bool hides_all(int first, int count) const {
    return first > lower_.last || first + count <= upper_.first;
  }
  /// Replaces what is hidden, in a tile whose columns start at `first`.
  template <int N>
  BACKSPOOL_DEVICE void apply(float (&tile)[N], int first, float hidden) const {
    if (first >= lower_.first && first + 2 * N - 1 <= upper_.last) return;
    const Interval seen[2] = {of(top_ + row_of(0)), of(top_ + row_of(2))};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (!seen[i / 2 % 2].contains(first + column_of(i))) tile[i] = hidden;
    }
  }

 private:
  BACKSPOOL_DEVICE Interval of(int row) const {
    return kOwnsKeys ? p_.queries_of(sequence_, row) : p_.keys_of(sequence_, row);
  }
  /// The shuffle tells the compiler that a warp never diverges on it.
  BACKSPOOL_DEVICE Interval uniform(int row) const {
    const int far = __shfl_sync(~0U, kOwnsKeys ? of(row).last : of(row).first, 0);
    return kOwnsKeys ? Interval{row, far} : Interval{far, row};
  }

  const AttentionProblem& p_;
  int sequence_, top_;
  Interval upper_, lower_;
};

/// One head's dropout mask.
struct DropoutMask {
  uint32_t stream, threshold, length;

  BACKSPOOL_DEVICE bool keeps(int query, int key) const {
    return Dropout::keeps(stream, query * length + key, threshold);
  }
};

template <bool kDrops>
BACKSPOOL_DEVICE DropoutMask dropout_of(const AttentionProblem& p, int sequence, int head) {
  return kDrops ? DropoutMask{p.dropout.stream(sequence, head), p.dropout.threshold(),
                              uint32_t(p.length)}
                : DropoutMask{};
}

}  // namespace backspool::gpu::flash
