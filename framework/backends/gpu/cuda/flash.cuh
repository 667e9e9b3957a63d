// The parts that flash attention's kernels share. A team of warps keeps 64 rows of one side in its
// registers, and its block streams the other side past them (see flash_ring.cuh).
#pragma once

#include <functional>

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
  /// how many columns after its first,
  BACKSPOOL_DEVICE static int offset_of(int i) { return i / (2 * kRows) * 8 + i % 2; }
  /// and in which column.
  BACKSPOOL_DEVICE static int column_of(int i) { return threadIdx.x % 4 * 2 + offset_of(i); }
  /// Within the team's 64.
  BACKSPOOL_DEVICE static int row_in(int slot) {
    return threadIdx.x % kTeamThreads / kWarp * 16 * kBands + threadIdx.x % kWarp / 4 + slot * 8;
  }
};

/// A thread's part of a team's [64, N] result.
template <class P, int N>
using Sums = float[N / 2 * P::kBands];

/// Which rows a block owns. Heads go in sections that fit the L2 cache, and within a section the
/// blocks with the most work go first.
struct Assignment {
  int sequence, head;
  int first;      ///< The block's first row,
  int own_first;  ///< and this team's.

  BACKSPOOL_DEVICE Assignment(int sequence, int head, int top)
      : sequence(sequence), head(head), first(top), own_first(top) {}
  template <class P>
  BACKSPOOL_DEVICE Assignment(P /*plan*/, int heads, bool last_is_heaviest, int from = 0) {
    const unsigned index = blockIdx.z * gridDim.x + blockIdx.x;
    sequence = index / heads;
    head = index - sequence * heads;
    first = from + (last_is_heaviest ? gridDim.y - 1 - blockIdx.y : blockIdx.y) * P::kTeams * kTile;
    own_first = first + __shfl_sync(~0U, threadIdx.x / P::kTeamThreads, 0) * kTile;
  }
};

/// How many sections the `heads` of `sequences` make, when each has `blocks` blocks. One that had
/// under two waves of blocks would end with its first still running.
inline int64_t count_sections(const AttentionProblem& p, int sequences, int heads, int64_t blocks,
                              int wave) {
  const int64_t all = int64_t{sequences} * heads;
  const int64_t keys = p.sequences ? p.sequences.context : p.length;
  const int64_t fitting =
      (int64_t{4} << 20) / p.keys.size / keys * heads / std::min(p.queries.count, 2 * p.keys.count);
  return std::max<int64_t>(1, all / std::max<int64_t>({1, fitting, 2 * wave / blocks}));
}

/// For `rows` of each head. The last section may have blocks to spare, whose sequence is past the
/// batch.
template <class P>
Grid grid_over(const Gpu& gpu, const AttentionProblem& p, int heads, int rows, int shared_bytes) {
  check_limit(p.length, 65535 * kTile, "a sequence's length in bfloat16");
  const int64_t blocks = ceil_div(rows, P::kTeams * kTile);
  const int64_t sections = std::min<int64_t>(
      count_sections(p, p.batch, heads, blocks, P::kBlocks * gpu.multiprocessors), 65535);
  return {dim3(ceil_div(int64_t{p.batch} * heads, sections), blocks, sections), dim3(P::kThreads),
          shared_bytes};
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
  /// The first N columns of a tile's rows from `top` on.
  template <class From>
  BACKSPOOL_DEVICE static Fragment load(From tile, int top) {
    static_assert(P::kBands == 1);
    const int lane = threadIdx.x % kWarp, row = top + P::row_in(0) / 16 * 16 + lane % 16;
    Fragment a;
#pragma unroll
    for (int c = 0; c < N; c += 16)
      ldmatrix(a.words[c / 16][0], tile.chunk(row, c + lane / 16 * 8));
    a.fence_registers();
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

/// dots[64, kStep] (+)= a b[first : first + kStep, column : column + N]^T. On Hopper it comes
/// between a fence and a commit.
template <bool kAdd, class P, int N, class B>
BACKSPOOL_DEVICE void add_scores(Sums<P, P::kStep>& dots, const Fragment<P, N>& a, B b, int first,
                                 int column) {
#if BACKSPOOL_HOPPER
  wgmma_rs<P::kStep, false, kAdd>(dots, a.words[0][0], b.descriptor(first, column));
#pragma unroll
  for (int k = 1; k < N / 16; ++k)
    wgmma_rs<P::kStep, false, true>(dots, a.words[k][0], b.descriptor(first, column + 16 * k));
#else
  const int lane = threadIdx.x % kWarp;
  for (float& dot : dots) dot = kAdd ? dot : 0;
#pragma unroll
  for (int k = 0; k < N / 16; ++k) {
    const uint32_t own = b.chunk(lane / 16 * 8 + lane % 8, column + 16 * k + (lane & 8));
#pragma unroll
    for (int n = 0; n < P::kStep; n += 16) {
      uint32_t m[4];
      ldmatrix(m, own + (first + n) * B::kRowBytes);
      multiply_bands(dots + n / 2 * P::kBands, a, k, m);
    }
  }
#endif
}

/// Starts dots[64, kStep] = a b[first : first + kStep]^T.
template <class P, int N, class B>
BACKSPOOL_DEVICE void issue_scores(Sums<P, P::kStep>& dots, const Fragment<P, N>& a, B b,
                                   int first) {
  wgmma_fence();
  add_scores<false>(dots, a, b, first, 0);
  wgmma_commit();
}

/// A team's left operand that is too wide for its registers: 64 rows of a tile, of which it holds
/// the first kHeld columns.
template <class P, class A, int kHeld = 0>
class Resident {
 public:
  BACKSPOOL_DEVICE Resident(A tile, int top) : tile_(tile), top_(top) {
    if constexpr (kHeld > 0) held_ = Fragment<P, kHeld>::load(tile, top);
  }

  /// Starts dots[64, kStep] (+)= these rows b^T.
  template <bool kAdd = false, class B>
  BACKSPOOL_DEVICE void issue_scores(Sums<P, P::kStep>& dots, B b) const {
    wgmma_fence();
    if constexpr (kHeld > 0) add_scores<kAdd>(dots, held_, b, 0, 0);
#if BACKSPOOL_HOPPER
#pragma unroll
    for (int c = kHeld; c < A::kWidth; c += 16)
      wgmma_ss<P::kStep, false, false>(dots, tile_.descriptor(top_, c), b.descriptor(0, c),
                                       kAdd || c > 0);
#else
    static_assert(kHeld == 0);
    add_scores<kAdd>(dots, Fragment<P, A::kWidth>::load(tile_, top_), b, 0, 0);
#endif
    wgmma_commit();
  }

 private:
  A tile_;
  int top_;
  Fragment<P, std::max(kHeld, 16)> held_;
};

/// Starts sums[:, column : column + B::kWidth] += weights b[first : first + kStep].
template <class P, class B>
BACKSPOOL_DEVICE void issue_accumulate(Sums<P, P::kWidth>& sums,
                                       const Fragment<P, P::kStep>& weights, B b, int first,
                                       int column = 0) {
  fence_registers(sums);
  wgmma_fence();
#pragma unroll
  for (int k = 0; k < P::kStep / 16; ++k) {
#if BACKSPOOL_HOPPER
    constexpr int N = std::min(B::kWidth, 128);
#pragma unroll
    for (int n = 0; n < B::kWidth; n += N)
      wgmma_rs<N, true, true>(sums + (column + n) / 2, weights.words[k][0],
                              b.descriptor(first + 16 * k, n));
#else
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int n = 0; n < B::kWidth; n += 16) {
      uint32_t m[4];
      ldmatrix<true>(m, b.chunk(lane % 16, n + lane / 16 * 8) + (first + 16 * k) * B::kRowBytes);
      multiply_bands(sums + (column + n) / 2 * P::kBands, weights, k, m);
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
    // Each edge costs a comparison with a constant, and most tiles that meet one meet only one.
    const auto hide = [&](auto edge_of, auto is_outside) {
      int edges[P::kRows];
#pragma unroll
      for (int r = 0; r < P::kRows; ++r)
        edges[r] = edge_of(of(top_ + P::row_in(r))) - first - P::column_of(0);
#pragma unroll
      for (int i = 0; i < std::size(tile); ++i) {
        if (is_outside(P::offset_of(i), edges[P::slot_of(i)])) tile[i] = hidden;
      }
    };
    if (first < lower_.first) hide([](Interval seen) { return seen.first; }, std::less());
    if (first + P::kStep - 1 > upper_.last)
      hide([](Interval seen) { return seen.last; }, std::greater());
  }
  /// The first column that any row meets.
  BACKSPOOL_DEVICE int first() const { return upper_.first; }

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
