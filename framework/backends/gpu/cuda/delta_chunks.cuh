// The gated delta rule on tensor cores, in chunks of 64 tokens. cpu/delta_rule-inl.h has the
// mathematics. Here T = (I + A)^-1 beta, so that U = T (V - e K S).
//
// T and P do not depend on the state, so one kernel finds them for all chunks at once. Then a scan
// goes through each sequence's chunks. It works on transposes. A warp has 16 rows of S^T as its
// float32 sums, and each product's result is the next one's left operand. So nothing passes between
// warps, or through shared memory, but the chunk's inputs.
//
// Heads have up to 128 elements, and are padded to that with zeros.
#pragma once

#include "framework/backends/gpu/cuda/warp_products.cuh"

namespace backspool::gpu::delta {

constexpr int kChunk = 64, kSize = 128, kWarps = 4, kThreads = kWarps * kWarp;
using Wide = SharedTile<kChunk, kSize>;
using Square = SharedTile<kChunk, kChunk>;

/// What one chunk of one value head has, whatever the state.
struct alignas(16) Chunk {
  bf16 t[kChunk][kChunk], p[kChunk][kChunk];
  float e[kChunk], f[kChunk];
  float decays[kChunk];  ///< The sum of their logarithms from the chunk's start.
  int starts[kChunk];    ///< Of each token's sequence. Negative if it is before the chunk.
};

/// D[i, j].
BACKSPOOL_DEVICE float decay_between(const float* decays, const int* starts, int i, int j) {
  return j <= i && j >= starts[i] ? __expf(decays[i] - decays[j]) : 0;
}

/// One chunk's S^T, or its gradient.
struct alignas(16) State {
  bf16 rows[kSize][kSize];
};

struct Problem : kernel::DeltaRule {
  Chunk* chunks;
  State* states;  ///< Optional: as each chunk begins. `out` then receives U.

  /// The others have one token each.
  BACKSPOOL_PORTABLE int first_run() const { return rows.sequences.singles; }
  int64_t long_runs() const { return rows.runs() - first_run(); }
  int64_t most_chunks() const {
    return ceil_div(rows.sequences ? rows.sequences.longest : rows.length, kChunk);
  }
  /// Of `chunks` and `states`.
  int64_t room() const { return (rows.tokens() / kChunk + long_runs()) * shape.value_heads; }
  static bool takes(const Gpu& gpu, const kernel::DeltaRule& k);
};

/// The value head that blockIdx.y picks, in the run that blockIdx.z does.
struct Head {
  const Problem& k;
  kernel::DeltaRows::Run run;

  BACKSPOOL_DEVICE explicit Head(const Problem& p)
      : k(p), run(p.rows.run(p.first_run() + blockIdx.z)) {}

  /// A cache's short sequences are left to the kernel for decoding.
  BACKSPOOL_DEVICE int chunks() const {
    const bool is_short = k.rows.sequences && run.length <= kernel::DeltaRows::kMostDrafted;
    return is_short ? 0 : (int(run.length) + kChunk - 1) / kChunk;
  }
  BACKSPOOL_DEVICE int tokens(int chunk) const {
    return min(kChunk, int(run.length) - chunk * kChunk);
  }
  BACKSPOOL_DEVICE int64_t token(int chunk) const { return run.first + chunk * kChunk; }
  BACKSPOOL_DEVICE int64_t item(int chunk, int i = 0) const {
    return (token(chunk) + i) * k.shape.value_heads + blockIdx.y;
  }
  BACKSPOOL_DEVICE int64_t place(int chunk) const {
    return (run.first / kChunk + blockIdx.z + chunk) * k.shape.value_heads + blockIdx.y;
  }
  BACKSPOOL_DEVICE const bf16* channels(int chunk) const {
    return k.qkv.as<bf16>() + token(chunk) * k.shape.channels();
  }
  template <int kBlock>
  BACKSPOOL_DEVICE void fetch_queries_and_keys(int chunk, Wide queries, Wide keys) const {
    const bf16* from = channels(chunk) + blockIdx.y / int(k.shape.group()) * k.shape.key_size;
    fetch_tile<kBlock>(queries, from, k.shape.channels(), tokens(chunk), k.shape.key_size);
    fetch_tile<kBlock>(keys, from + k.shape.key_width(), k.shape.channels(), tokens(chunk),
                       k.shape.key_size);
  }
};

/// One chunk's inputs to a scan, whose block has the 64 value columns that blockIdx.x picks.
struct Stage {
  static constexpr int kBytes = 2 * Wide::kBytes + 3 * Square::kBytes;
  uint32_t address;

  BACKSPOOL_DEVICE Wide queries() const { return {address}; }
  BACKSPOOL_DEVICE Wide keys() const { return {address + Wide::kBytes}; }
  BACKSPOOL_DEVICE Square t() const { return {address + 2 * Wide::kBytes}; }
  BACKSPOOL_DEVICE Square p() const { return {t().address + Square::kBytes}; }
  /// V, or dO.
  BACKSPOOL_DEVICE Square values() const { return {p().address + Square::kBytes}; }

  BACKSPOOL_DEVICE void fetch(const Head& head, int chunk, const bf16* from, int64_t stride) const {
    const Chunk& own = head.k.chunks[head.place(chunk)];
    const int first = blockIdx.x * kChunk;
    head.fetch_queries_and_keys<kThreads>(chunk, queries(), keys());
    prefetch_to_l2(own.e + threadIdx.x % kChunk);
    prefetch_to_l2(own.f + threadIdx.x % kChunk);
    fetch_tile<kThreads>(t(), own.t[0], kChunk, kChunk);
    fetch_tile<kThreads>(p(), own.p[0], kChunk, kChunk);
    fetch_tile<kThreads>(values(), from + first, stride, head.tokens(chunk),
                         head.k.shape.value_size - first);
  }
};

/// Calls `body(step, stage)` for each step, once `fetch(step, stage)` has filled that stage. With
/// two stages, the next is on its way meanwhile. The block's first kThreads run the body, and its
/// last kThreads fetch.
template <class Fetch, class Body>
BACKSPOOL_DEVICE void each_stage(int steps, int stages, Fetch fetch, Body body) {
  extern __shared__ __align__(1024) char shared[];
  const auto stage = [&](int step) {
    return Stage{shared_address(shared) + (step & (stages - 1)) * Stage::kBytes};
  };
  for (int step = 1 - stages; step < steps; ++step) {
    cp_async_wait<0>();
    __syncthreads();
    const int next = step + stages - 1;
    if (next < steps && threadIdx.x + kThreads >= blockDim.x) fetch(next, stage(next));
    cp_async_commit();
    if (stages == 1) {
      cp_async_wait<0>();
      __syncthreads();
    }
    if (step >= 0 && threadIdx.x < kThreads) body(step, stage(step));
  }
}

/// A number for each of a chunk's tokens, as a thread's sums over them want it.
struct TokenFactors {
  float2 pairs[kChunk / 8];

  BACKSPOOL_DEVICE explicit TokenFactors(const float* from) {
#pragma unroll
    for (int i = 0; i < kChunk / 8; ++i)
      pairs[i] = *reinterpret_cast<const float2*>(from + column_of(4 * i));
  }
  BACKSPOOL_DEVICE float operator[](int i) const {
    return i % 2 == 0 ? pairs[i / 4].x : pairs[i / 4].y;
  }
  /// The left operand of those tokens from `first_sum` on, each times its number.
  template <class Values>
  BACKSPOOL_DEVICE LeftFragment times(const Values& x, int first_sum, float sign = 1) const {
    float products[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) products[i] = sign * (*this)[first_sum + i] * x[i];
    return LeftFragment::of(products);
  }
};

/// A scan's warp has this value column first.
BACKSPOOL_DEVICE int first_value() { return blockIdx.x * kChunk + threadIdx.x / kWarp * 16; }

/// Stores a warp's transposed sums into [tokens, value_heads, value_size].
BACKSPOOL_DEVICE void store_tokens(const float (&sums)[kChunk / 2], const Head& head, int chunk,
                                   Out to) {
  const int size = head.k.shape.value_size;
#pragma unroll
  for (int i = 0; i < kChunk / 2; i += 2) {
    const uint32_t pair = movmatrix(pack_pair(sums[i], sums[i + 1]));
    const int token = i / 4 * 8 + row_of(0), column = first_value() + i / 2 % 2 * 8 + column_of(0);
    if (token < head.tokens(chunk) && column < size)
      *reinterpret_cast<uint32_t*>(to.as<bf16>() + head.item(chunk, token) * size + column) = pair;
  }
}

BACKSPOOL_DEVICE void store_state(const LeftFragment& part, int p, State& to) {
#pragma unroll
  for (int i = 0; i < 8; i += 2)
    *reinterpret_cast<uint32_t*>(&to.rows[first_value() + row_of(i)][p + column_of(i)]) =
        part.pairs[i / 2];
}

inline int stages_of(const Gpu& gpu) { return 2 * Stage::kBytes <= gpu.shared_bytes ? 2 : 1; }

/// A block that has a multiprocessor to itself gets more warps, which only fetch.
inline Grid scan_grid(const Gpu& gpu, const Problem& k) {
  const dim3 blocks(ceil_div(k.shape.value_size, kChunk), k.shape.value_heads, k.long_runs());
  const bool is_alone = int64_t{blocks.x} * blocks.y * blocks.z <= gpu.multiprocessors;
  return {blocks, dim3(is_alone ? 2 * kThreads : kThreads), stages_of(gpu) * Stage::kBytes};
}

/// Fills `chunks`, and scans them.
void forward(Gpu& gpu, const Problem& k);

}  // namespace backspool::gpu::delta
