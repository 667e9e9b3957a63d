// The chunked delta rule's forward pass. See delta_chunks.cuh.
#include "framework/backends/gpu/cuda/delta_chunks.cuh"
#include "framework/backends/gpu/cuda/kernels.h"

namespace backspool::gpu {
namespace delta {
namespace {

/// A block takes chunk blockIdx.x. Past a run's end, tokens neither decay the state nor write it.
__global__ void __launch_bounds__(kThreads) prepare(const __grid_constant__ Problem k) {
  constexpr int kStride = kChunk + 4;
  __shared__ __align__(1024) char tiles[2 * Wide::kBytes];
  __shared__ float logs[kChunk], decays[kChunk], betas[kChunk];
  __shared__ int starts[kChunk];
  pdl_wait();
  const Head head(k);
  const int chunk = blockIdx.x, thread = threadIdx.x, top = thread / kWarp * 16;
  if (chunk >= head.chunks()) return;
  const Wide queries{shared_address(tiles)}, keys{queries.address + Wide::kBytes};
  head.fetch_queries_and_keys<kThreads>(chunk, queries, keys);
  cp_async_commit();
  if (thread < kChunk) {
    const int last = min(thread, head.tokens(chunk) - 1);
    const float* gates = k.gates + 2 * head.item(chunk, last);
    logs[thread] = last == thread ? gates[0] : 0;
    betas[thread] = last == thread ? gates[1] : 0;
    starts[thread] = last - k.rows.position_of(head.run, head.token(chunk) + last);
  }
  __syncthreads();
  if (thread < kChunk) {
    float sum = 0;
    for (int i = max(starts[thread], 0); i <= thread; ++i) sum += logs[i];
    decays[thread] = sum;
  }
  cp_async_wait<0>();
  __syncthreads();

  Chunk& out = k.chunks[head.place(chunk)];
  float p[kChunk / 2] = {}, a[kChunk / 2] = {};
#pragma unroll 2
  for (int step = 0; step < kSize; step += 16) {
    const LeftFragment q = LeftFragment::at(queries, top, step),
                       own = LeftFragment::at(keys, top, step);
#pragma unroll
    for (int i = 0; i < kChunk / 2; i += 8) {
      const RightFragment others = RightFragment::at<false>(keys, 2 * i, step);
      others.add_to(p + i, q);
      others.add_to(a + i, own);
    }
  }
  __syncthreads();
  auto* below = reinterpret_cast<float(*)[kStride]>(tiles);
#pragma unroll
  for (int i = 0; i < kChunk / 2; ++i) {
    const int row = top + row_of(i), column = column_of(i);
    const float decay = decay_between(decays, starts, row, column);
    p[i] *= decay;
    below[row][column] = a[i] * decay * betas[row];
    if (i % 2 == 1)
      *reinterpret_cast<uint32_t*>(&out.p[row][column - 1]) = pack_pair(p[i - 1], p[i]);
  }
  __syncthreads();
  if (const int i = thread - kChunk; i >= 0) {
    out.e[i] = starts[i] < 0 ? __expf(decays[i]) : 0;
    out.f[i] = decay_between(decays, starts, kChunk - 1, i);
    out.decays[i] = decays[i];
    out.starts[i] = starts[i];
    return;
  }
  // Forward substitution, with a column of T in each thread's registers.
  float column[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    float sums[4] = {i == thread ? betas[i] : 0};
#pragma unroll
    for (int j = 0; j < i; ++j) sums[j % 4] -= below[i][j] * column[j];
    column[i] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    out.t[i][thread] = bf16(column[i]);
  }
}

/// With kIsAgain, it keeps U and the states for backward, and finds no output.
template <bool kIsAgain>
__global__ void __launch_bounds__(2 * kThreads)
    scan(const __grid_constant__ Problem k, int stages) {
  pdl_wait();
  const Head head(k);
  if (head.chunks() == 0) return;
  const int keys = k.shape.key_size, values = k.shape.value_size, warp = threadIdx.x / kWarp;
  const auto kept = [&](int i) -> float* {
    const int row = first_value() + row_of(i), column = column_of(i);
    const bool exists = head.run.state != nullptr && warp < kWarps && row < values && column < keys;
    return exists ? head.run.state + (blockIdx.y * values + row) * keys + column : nullptr;
  };
  float state[kSize / 2];
#pragma unroll
  for (int i = 0; i < kSize / 2; ++i)
    state[i] = head.run.position > 0 && kept(i) != nullptr ? *kept(i) : 0;

  const auto fetch = [&](int chunk, Stage stage) {
    stage.fetch(head, chunk, head.channels(chunk) + 2 * k.shape.key_width() + blockIdx.y * values,
                k.shape.channels());
  };
  each_stage(head.chunks(), stages, fetch, [&](int chunk, Stage stage) {
    const Chunk& own = k.chunks[head.place(chunk)];
    const TokenFactors e(own.e);
    const float through = own.e[kChunk - 1];
    float read[kChunk / 2] = {}, out[kChunk / 2] = {}, u[kChunk / 2] = {};
#pragma unroll
    for (int p = 0; p < kSize; p += 16) {
      const LeftFragment part = LeftFragment::of(state + p / 2);
      add_product<false>(read, part, stage.keys(), 0, p);
      if constexpr (kIsAgain) {
        store_state(part, p, k.states[head.place(chunk)]);
      } else {
        add_product<false>(out, part, stage.queries(), 0, p);
      }
    }
    const TokenFactors f(own.f);
#pragma unroll
    for (int p = 0; p < kChunk; p += 16) {
      const LeftFragment v = LeftFragment::at<true>(stage.values(), warp * 16, p);
#pragma unroll
      for (int i = p / 2; i < p / 2 + 8; ++i) {
        read[i] = v[i % 8] - e[i] * read[i];
        out[i] *= e[i];
      }
      const LeftFragment rest = LeftFragment::of(read + p / 2);
#pragma unroll
      for (int i = p; i < kChunk; i += 16)
        RightFragment::at<false>(stage.t(), i, p).add_to(u + i / 2, rest);
    }
#pragma unroll
    for (float& sum : state) sum *= through;
#pragma unroll
    for (int p = 0; p < kChunk; p += 16) {
      add_product<true>(state, f.times(u + p / 2, p / 2), stage.keys(), 0, p);
      const LeftFragment part = LeftFragment::of(u + p / 2);
#pragma unroll
      for (int i = p; i < kChunk && !kIsAgain; i += 16)
        RightFragment::at<false>(stage.p(), i, p).add_to(out + i / 2, part);
    }
    store_tokens(kIsAgain ? u : out, head, chunk, k.out);
  });
#pragma unroll
  for (int i = 0; i < kSize / 2; ++i) {
    if (kept(i) != nullptr) *kept(i) = state[i];
  }
}

}  // namespace

bool Problem::takes(const Gpu& gpu, const kernel::DeltaRule& k) {
  const auto fits = [](int64_t size) { return size % 8 == 0 && size <= kSize; };
  return k.qkv.dtype == DType::bfloat16 && fits(k.shape.key_size) && fits(k.shape.value_size) &&
         is_aligned(k.qkv.data, k.out.data) && k.rows.runs() <= UINT16_MAX &&
         Stage::kBytes <= gpu.shared_bytes;
}

void forward(Gpu& gpu, const Problem& k) {
  const dim3 chunks(k.most_chunks(), k.shape.value_heads, k.long_runs());
  launch_kernel(gpu, prepare, {chunks, kThreads}, k);
  launch_kernel(gpu, k.states != nullptr ? scan<true> : scan<false>, scan_grid(gpu, k), k,
                stages_of(gpu));
}

}  // namespace delta

bool try_chunks(Gpu& gpu, const kernel::DeltaRule& k) {
  const bool are_all_short =
      k.rows.sequences && k.rows.sequences.longest <= kernel::DeltaRows::kMostDrafted;
  if (are_all_short || !delta::Problem::takes(gpu, k)) return false;
  delta::Problem problem{k};
  const Scratch<delta::Chunk> chunks(gpu, problem.room());
  problem.chunks = chunks.data();
  delta::forward(gpu, problem);
  return true;
}

}  // namespace backspool::gpu
