// The chunked delta rule's gradient. cpu/delta_backward-inl.h has the mathematics. Forward runs
// again, and keeps each chunk's S and U. A scan from the last chunk back then finds dV and each
// chunk's dS'. With those, the other gradients of all chunks are found at once.
#include "framework/backends/gpu/cuda/delta_chunks.cuh"
#include "framework/backends/gpu/cuda/kernels.h"

namespace backspool::gpu {
namespace delta {
namespace {

struct Backward {
  Problem forward;  ///< Its `out` has U.
  const bf16* dout;
  kernel::DeltaGradients d;
  State* dstates;
};

__global__ void __launch_bounds__(2 * kThreads)
    scan_back(const __grid_constant__ Backward k, int stages) {
  pdl_wait();
  const Head head(k.forward);
  const DeltaShape& shape = k.forward.shape;
  const int last = head.chunks() - 1, warp = threadIdx.x / kWarp;
  float dstate[kSize / 2] = {};
  const auto fetch = [&](int step, Stage stage) {
    stage.fetch(head, last - step, k.dout + head.item(last - step) * shape.value_size,
                shape.value_width());
  };
  each_stage(last + 1, stages, fetch, [&](int step, Stage stage) {
    const int chunk = last - step;
    const Chunk& own = k.forward.chunks[head.place(chunk)];
    const TokenFactors f(own.f);
    const float through = own.e[kChunk - 1];
    float du[kChunk / 2] = {}, dv[kChunk / 2] = {};
#pragma unroll
    for (int p = 0; p < kSize; p += 16) {
      const LeftFragment part = LeftFragment::of(dstate + p / 2);
      add_product<false>(du, part, stage.keys(), 0, p);
      store_state(part, p, k.dstates[head.place(chunk)]);
    }
#pragma unroll
    for (int i = 0; i < kChunk / 2; ++i) du[i] *= f[i];
    const TokenFactors e(own.e);
#pragma unroll
    for (float& sum : dstate) sum *= through;
    const auto dout = [&](int p) { return LeftFragment::at<true>(stage.values(), warp * 16, p); };
#pragma unroll
    for (int p = 0; p < kChunk; p += 16) {
      const LeftFragment part = dout(p);
#pragma unroll
      for (int j = 0; j <= p; j += 16)
        RightFragment::at<true>(stage.p(), j, p).add_to(du + j / 2, part);
    }
#pragma unroll
    for (int p = 0; p < kChunk; p += 16) {
      const LeftFragment part = LeftFragment::of(du + p / 2);
#pragma unroll
      for (int j = 0; j <= p; j += 16)
        RightFragment::at<true>(stage.t(), j, p).add_to(dv + j / 2, part);
    }
#pragma unroll
    for (int p = 0; p < kChunk; p += 16) {
      add_product<true>(dstate, e.times(dout(p), p / 2), stage.queries(), 0, p);
      add_product<true>(dstate, e.times(dv + p / 2, p / 2, -1), stage.keys(), 0, p);
    }
    store_tokens(dv, head, chunk, k.d.dv);
  });
}

constexpr int kGradientThreads = 2 * kThreads;

/// The sums over the values go through shared memory 64 columns at a time.
struct GradientTiles {
  static constexpr int kBytes = 4 * Wide::kBytes + 3 * Square::kBytes;
  uint32_t address;

  BACKSPOOL_DEVICE Wide wide(int i) const { return {address + i * Wide::kBytes}; }
  BACKSPOOL_DEVICE Square square(int i) const { return {wide(4).address + i * Square::kBytes}; }
};

/// A block takes chunk blockIdx.x. A warp takes 16 of its tokens, and half of each result's
/// columns.
__global__ void __launch_bounds__(kGradientThreads)
    other_gradients(const __grid_constant__ Backward k) {
  extern __shared__ __align__(1024) char shared[];
  __shared__ float terms[2][kChunk], at_end[kGradientThreads / kWarp], decays[kChunk];
  __shared__ int starts[kChunk];
  pdl_wait();
  const Head head(k.forward);
  const DeltaShape& shape = k.forward.shape;
  const int chunk = blockIdx.x, thread = threadIdx.x, tokens = head.tokens(chunk);
  const int top = thread / kWarp % kWarps * 16, half = thread / kThreads, side = half * kSize / 2;
  const GradientTiles tiles{shared_address(shared)};
  const Wide queries = tiles.wide(0), keys = tiles.wide(1), state = tiles.wide(2),
             dstate = tiles.wide(3);
  const Square u = tiles.square(0), dout = tiles.square(1), dv = tiles.square(2);
  const Chunk& own = k.forward.chunks[head.place(chunk)];
  if (thread < kChunk) {
    decays[thread] = own.decays[thread];
    starts[thread] = own.starts[thread];
  }
  head.fetch_queries_and_keys<kGradientThreads>(chunk, queries, keys);

  float n[kChunk / 4] = {}, m[kChunk / 4] = {};
  float dq[kSize / 4] = {}, reading[kSize / 4] = {}, writing[kSize / 4] = {}, later = 0;
  for (int first = 0; first < shape.value_size; first += kChunk) {
    const auto fetch = [&](Square tile, const bf16* array) {
      fetch_tile<kGradientThreads>(tile, array + head.item(chunk) * shape.value_size + first,
                                   shape.value_width(), tokens, shape.value_size - first);
    };
    fetch(u, k.forward.out.as<bf16>());
    fetch(dout, k.dout);
    fetch(dv, k.d.dv.as<bf16>());
    fetch_tile<kGradientThreads>(state, k.forward.states[head.place(chunk)].rows[first], kSize,
                                 kChunk);
    fetch_tile<kGradientThreads>(dstate, k.dstates[head.place(chunk)].rows[first], kSize, kChunk);
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
    for (int at = 16 * thread; at < Wide::kBytes; at += 16 * kGradientThreads) {
      const Pack<bf16, 8> a = load_shared(state.address + at), b = load_shared(dstate.address + at);
#pragma unroll
      for (int i = 0; i < 8; ++i) later += a[i] * b[i];
    }
#pragma unroll 2
    for (int p = 0; p < kChunk; p += 16) {
      const LeftFragment of_out = LeftFragment::at(dout, top, p),
                         of_v = LeftFragment::at(dv, top, p);
#pragma unroll
      for (int i = 0; i < kChunk / 4; i += 8) {
        const RightFragment others = RightFragment::at<false>(u, half * kChunk / 2 + 2 * i, p);
        others.add_to(n + i, of_out);
        others.add_to(m + i, of_v);
      }
#pragma unroll
      for (int i = 0; i < kSize / 4; i += 8) {
        const RightFragment columns = RightFragment::at<true>(state, side + 2 * i, p);
        columns.add_to(dq + i, of_out);
        columns.add_to(reading + i, of_v);
      }
      add_product<true>(writing, LeftFragment::at(u, top, p), dstate, side, p);
    }
    __syncthreads();
  }

  // N and M take the places of dO and dV. On its diagonal, dV U^T is beta times log(beta)'s
  // gradient.
#pragma unroll
  for (int i = 0; i < kChunk / 4; ++i) {
    const int row = top + row_of(i), column = half * kChunk / 2 + column_of(i);
    const float decay = decay_between(decays, starts, row, column);
    if (row == column && row < tokens) {
      const int64_t at = 2 * head.item(chunk, row) + 1;
      k.d.dgates[at] = m[i] / fmaxf(k.forward.gates[at], 1e-30F);
    }
    n[i] *= decay;
    m[i] *= row == column ? 0 : -decay;
    if (i % 8 != 7) continue;
    stmatrix(LeftFragment::of(n + i - 7).pairs, dout, top, half * kChunk / 2 + 2 * (i - 7));
    stmatrix(LeftFragment::of(m + i - 7).pairs, dv, top, half * kChunk / 2 + 2 * (i - 7));
  }
  const float e[2] = {own.e[top + row_of(0)], own.e[top + row_of(2)]};
  const float f[2] = {own.f[top + row_of(0)], own.f[top + row_of(2)]};
  later *= own.e[kChunk - 1];
#pragma unroll
  for (int first = 0; first < kSize / 4; first += 8) {
    const LeftFragment key = LeftFragment::at(keys, top, side + 2 * first);
#pragma unroll
    for (int i = first; i < first + 8; ++i) {
      dq[i] *= e[i / 2 % 2];
      reading[i] *= -e[i / 2 % 2];
      writing[i] *= f[i / 2 % 2];
      later += writing[i] * key[i % 8];
    }
  }
  later = warp_reduce(later);
  if (thread % kWarp == 0) at_end[thread / kWarp] = later;
  __syncthreads();

#pragma unroll 1
  for (int p = 0; p < kChunk; p += 16) {
    if (p <= top) {
      add_product<true>(dq, LeftFragment::at(dout, top, p), keys, side, p);
      add_product<true>(reading, LeftFragment::at(dv, top, p), keys, side, p);
    }
    if (p >= top) {
      add_product<true>(writing, LeftFragment::at<true>(dout, top, p), queries, side, p);
      add_product<true>(writing, LeftFragment::at<true>(dv, top, p), keys, side, p);
    }
  }
  float of_row[2] = {};
#pragma unroll
  for (int first = 0; first < kSize / 4; first += 8) {
    const LeftFragment q = LeftFragment::at(queries, top, side + 2 * first);
    const LeftFragment key = LeftFragment::at(keys, top, side + 2 * first);
#pragma unroll
    for (int i = first; i < first + 8; ++i) {
      of_row[i / 2 % 2] += q[i % 8] * dq[i] + key[i % 8] * (reading[i] - writing[i]);
      const int row = top + row_of(i), column = side + column_of(i) - 1;
      if (i % 2 == 0 || row >= tokens || column >= shape.key_size) continue;
      bf16* to = k.d.dqk.as<bf16>() + 2 * head.item(chunk, row) * shape.key_size + column;
      *reinterpret_cast<uint32_t*>(to) = pack_pair(dq[i - 1], dq[i]);
      *reinterpret_cast<uint32_t*>(to + shape.key_size) =
          pack_pair(reading[i - 1] + writing[i - 1], reading[i] + writing[i]);
    }
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) terms[half][top + row_of(2 * r)] = warp_reduce(of_row[r], Add(), 4);
  __syncthreads();
  if (thread >= tokens) return;
  float sum = 0;
  for (const float part : at_end) sum += starts[kChunk - 1] == starts[thread] ? part : 0;
  for (int i = thread; i < kChunk && starts[i] == starts[thread]; ++i)
    sum += terms[0][i] + terms[1][i];
  k.d.dgates[2 * head.item(chunk, thread)] = starts[thread] == thread ? 0 : sum;
}

}  // namespace
}  // namespace delta

bool try_chunks(Gpu& gpu, const kernel::DeltaRuleBackward& k) {
  using namespace delta;
  if (!Problem::takes(gpu, k.forward) || !is_aligned(k.dout.data, k.d.dqk.data, k.d.dv.data) ||
      GradientTiles::kBytes + 2048 > gpu.shared_bytes) {
    return false;
  }
  Problem problem{k.forward};
  const Scratch<Chunk> chunks(gpu, problem.room());
  const Scratch<State> states(gpu, problem.room()), dstates(gpu, problem.room());
  const Scratch<bf16> u(gpu, problem.rows.tokens() * problem.shape.value_width());
  problem.chunks = chunks.data();
  problem.states = states.data();
  problem.out = {u.data(), DType::bfloat16};
  forward(gpu, problem);
  const Backward backward{problem, k.dout.as<bf16>(), k.d, dstates.data()};
  launch_kernel(gpu, scan_back, scan_grid(gpu, problem), backward, stages_of(gpu));
  const dim3 blocks(problem.most_chunks(), problem.shape.value_heads, problem.long_runs());
  launch_kernel(gpu, other_gradients, {blocks, kGradientThreads, GradientTiles::kBytes}, backward);
  return true;
}

}  // namespace backspool::gpu
