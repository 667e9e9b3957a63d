// The parts that flash attention's kernels share. A team of warps keeps 64 rows of one side in its
// registers, and its block streams the other side past them (see flash_ring.cuh).
#pragma once

#include "framework/backends/gpu/cuda/flash_ring.cuh"

namespace backspool::gpu::flash {

/// How a kernel divides its work. A block has kTeams teams, kBlocks blocks fit on a multiprocessor,
/// and a team meets kStep streamed rows at a time.
///
/// A warp has kBands bands of 16 rows. With one, a team is a warpgroup, as wgmma needs. Before
/// Hopper, each warp loads the streamed tile for itself, so two bands halve those loads.
template <int D, int kTeams_, int kBlocks_, int kStep_, int kBands_ = 1>
struct Plan {
  static constexpr int kWidth = D, kTeams = kTeams_, kBlocks = kBlocks_, kStep = kStep_;
  static constexpr int kBands = kBands_;
  static constexpr int kTeamThreads = 4 / kBands * kWarp, kThreads = kTeams * kTeamThreads;
  static constexpr int kRows = 2 * kBands;  ///< A thread has parts of so many, 8 apart.

  /// Which of its rows a thread's `i`th sum is in,
  BACKSPOOL_DEVICE static int slot_of(int i) { return i / 2 % kRows; }
  /// and in which column.
  BACKSPOOL_DEVICE static int column_of(int i) {
    return i / (2 * kRows) * 8 + threadIdx.x % 4 * 2 + i % 2;
  }
  /// Within the team's 64.
  BACKSPOOL_DEVICE static int row_in(int slot) {
    return threadIdx.x % kTeamThreads / kWarp * 16 * kBands + threadIdx.x % kWarp / 4 + slot * 8;
  }
};

/// A thread's part of a team's [64, N] result.
template <class P, int N>
using Sums = float[N / 2 * P::kBands];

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

/// Which rows a block owns. Heads go in sections that fit the L2 cache, and within a section the
/// blocks with the most work go first.
struct Assignment {
  int sequence, head;
  int first;      ///< The block's first row,
  int own_first;  ///< and this team's.

  BACKSPOOL_DEVICE Assignment(int sequence, int head, int top)
      : sequence(sequence), head(head), first(top), own_first(top) {}
  template <class P>
  BACKSPOOL_DEVICE Assignment(P /*plan*/, int heads, bool last_is_heaviest) {
    const unsigned index = blockIdx.z * gridDim.x + blockIdx.x;
    sequence = index / heads;
    head = index - sequence * heads;
    first = (last_is_heaviest ? gridDim.y - 1 - blockIdx.y : blockIdx.y) * P::kTeams * kTile;
    own_first = first + __shfl_sync(~0U, threadIdx.x / P::kTeamThreads, 0) * kTile;
  }
};

/// The last section may have blocks to spare, whose sequence is past the batch.
template <class P, int kExtraBytes = 0>
Grid grid_over(const AttentionProblem& p, int heads) {
  const int64_t all = int64_t{p.batch} * heads;
  const int64_t fitting = std::max<int64_t>(1, (int64_t{4} << 20) / p.keys.size / p.length * heads /
                                                   std::min(p.queries.count, 2 * p.keys.count));
  const int64_t sections = std::min<int64_t>(ceil_div(all, fitting), 65535);
  check_limit(p.length, 65535 * kTile, "a sequence's length in bfloat16");
  return {dim3(ceil_div(all, sections), ceil_div(p.length, P::kTeams * kTile), sections),
          dim3(P::kThreads), RingLayout<P::kWidth, kExtraBytes>::kBytes};
}

/// A team's [64, N] left operand.
template <class P, int N = P::kWidth>
struct Fragment {
  uint32_t words[N / 16][P::kBands][4];

  /// The pair that sums `i` and `i + 1` round to.
  BACKSPOOL_DEVICE uint32_t& word(int i) {
    const int eighth = i / (2 * P::kRows), slot = P::slot_of(i);
    return words[eighth / 2][slot / 2][eighth % 2 * 2 + slot % 2];
  }
  BACKSPOOL_DEVICE float operator[](int i) { return from_pair(word(i), i % 2); }

  BACKSPOOL_DEVICE static Fragment load(const Heads& from, const Assignment& mine) {
    Fragment a;
    const int top = mine.own_first + P::row_in(0);
    const bf16* at = from.row<bf16>(mine.sequence, mine.head, top) + P::column_of(0);
#pragma unroll
    for (int r = 0; r < P::kRows; ++r, at += 8 * from.row_stride) {
      const int size = top + 8 * r < from.rows ? from.size : 0;
#pragma unroll
      for (int c = 0; c < N; c += 8)
        a.word(c / 4 * P::kRows + 2 * r) =
            c < size ? *reinterpret_cast<const uint32_t*>(at + c) : 0;
    }
    return a;
  }
  BACKSPOOL_DEVICE static Fragment round(const Sums<P, N>& sums) {
    Fragment a;
#pragma unroll
    for (int i = 0; i < N / 2 * P::kBands; i += 2) a.word(i) = pack_pair(sums[i], sums[i + 1]);
    a.fence_registers();
    return a;
  }

  /// Neighbouring lanes swap a word, so that each row gets whole 32-byte sectors.
  BACKSPOOL_DEVICE void store(const Heads& to, const Assignment& mine) const {
    const bool is_odd = threadIdx.x % 2;
    const int top = mine.own_first + P::row_in(0), column = is_odd * 8 + (threadIdx.x & 2) * 2;
    bf16* at = to.row<bf16>(mine.sequence, mine.head, top) + column;
#pragma unroll
    for (int r = 0; r < P::kRows; ++r, at += 8 * to.row_stride) {
      const int size = top + 8 * r < to.rows ? to.size - column : 0;
#pragma unroll
      for (int c = 0; c < N; c += 16) {
        const uint32_t left = words[c / 16][r / 2][r % 2], right = words[c / 16][r / 2][r % 2 + 2];
        const uint32_t got = __shfl_xor_sync(~0U, is_odd ? left : right, 1);
        if (c < size)
          *reinterpret_cast<uint2*>(at + c) = is_odd ? uint2{got, right} : uint2{left, got};
      }
    }
  }

  BACKSPOOL_DEVICE void fence_registers() {
#pragma unroll
    for (int i = 0; i < N / 2 * P::kBands && BACKSPOOL_HOPPER; i += 2)
      asm volatile("" : "+r"(word(i))::"memory");
  }
};

/// sums[64, 16] += a[:, 16 k : 16 k + 16] b, by mma, for a `b` from ldmatrix.
template <class P, int N>
BACKSPOOL_DEVICE void multiply_bands(float* sums, const Fragment<P, N>& a, int k,
                                     const uint32_t (&b)[4]) {
#pragma unroll
  for (int i = 0; i < 2 * P::kBands; ++i)
    mma(sums + 4 * i, a.words[k][i % P::kBands], b[i / P::kBands * 2], b[i / P::kBands * 2 + 1]);
}

/// Starts dots[64, kStep] = a b[first : first + kStep]^T.
template <class P, int D>
BACKSPOOL_DEVICE void issue_scores(Sums<P, P::kStep>& dots, const Fragment<P, D>& a, Tile<D> b,
                                   int first) {
#if BACKSPOOL_HOPPER
  wgmma_fence();
  wgmma_rs<P::kStep, false, false>(dots, a.words[0][0], b.descriptor(first, 0));
#pragma unroll
  for (int k = 1; k < D / 16; ++k)
    wgmma_rs<P::kStep, false, true>(dots, a.words[k][0], b.descriptor(first, 16 * k));
  wgmma_commit();
#else
  const int lane = threadIdx.x % kWarp;
  for (float& dot : dots) dot = 0;
#pragma unroll
  for (int k = 0; k < D / 16; ++k) {
    const uint32_t own = b.chunk(lane / 16 * 8 + lane % 8, 16 * k + (lane & 8));
#pragma unroll
    for (int n = 0; n < P::kStep; n += 16) {
      uint32_t m[4];
      ldmatrix(m, own + (first + n) * Tile<D>::kRowBytes);
      multiply_bands(dots + n / 2 * P::kBands, a, k, m);
    }
  }
#endif
}

/// Starts sums[64, D] += weights b[first : first + kStep].
template <class P, int D>
BACKSPOOL_DEVICE void issue_accumulate(Sums<P, D>& sums, const Fragment<P, P::kStep>& weights,
                                       Tile<D> b, int first) {
  fence_registers(sums);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < P::kStep / 16; ++k) {
#if BACKSPOOL_HOPPER
    constexpr int kPanel = Tile<D>::kPanelWidth;
#pragma unroll
    for (int n = 0; n < D; n += kPanel) {
      wgmma_rs<kPanel, true, true>(sums + n / 2, weights.words[k][0],
                                   b.descriptor(first + 16 * k, n));
    }
#else
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int n = 0; n < D; n += 16) {
      uint32_t m[4];
      ldmatrix<true>(m,
                     b.chunk(lane % 16, n + lane / 16 * 8) + (first + 16 * k) * Tile<D>::kRowBytes);
      multiply_bands(sums + n / 2 * P::kBands, weights, k, m);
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

/// Which columns a team's rows meet: keys, or if kOwnsKeys, queries. Most tiles lie wholly
/// inside or outside, which the first and the last row tell.
template <class P, bool kOwnsKeys>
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
  BACKSPOOL_DEVICE void apply(Sums<P, P::kStep>& tile, int first, float hidden) const {
    if (first >= lower_.first && first + P::kStep - 1 <= upper_.last) return;
    Interval seen[P::kRows];
#pragma unroll
    for (int r = 0; r < P::kRows; ++r) seen[r] = of(top_ + P::row_in(r));
#pragma unroll
    for (int i = 0; i < std::size(tile); ++i) {
      if (!seen[P::slot_of(i)].contains(first + P::column_of(i))) tile[i] = hidden;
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
