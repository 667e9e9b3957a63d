// Hopper's MLP products, with the activation f as their epilogue (see fused_gemm.cuh):
//
//   forward:   pre = x up^T + bias      out = f(pre)
//   backward:  dout = dy down           dpre = f'(pre) * dout      out = f(pre), if asked for
//
// For SwiGLU, a row of `pre` is gates and then values, and f = silu(gate) * value.
//
// These are a block's widest arrays. Forward never reads `pre` back, and without a gradient does
// not write it either. Backward neither writes nor reads `dout`, and sums the bias's gradient on
// its way.
#include "framework/backends/gpu/activation.cuh"
#include "framework/backends/gpu/cuda/fused_gemm.cuh"
#include "framework/backends/gpu/cuda/kernels.h"

namespace backspool::gpu {
namespace fused {

/// Forward. A gated tile holds 128 gates and their 128 values.
template <Activation kKind>
struct Up : kernel::MlpUp {
  using Inputs = ActivationInputs<kKind, bf16, 8>;
  static constexpr bool kNMajor = false;
  static constexpr int kOutputs = kColumns / Inputs::kParts;

  /// Where half of a tile's weights start.
  BACKSPOOL_DEVICE int first_weight(int tile, int half) const {
    return tile * kOutputs + half * (Inputs::kParts == 2 ? hidden : kColumns / 2);
  }

  BACKSPOOL_DEVICE void run(TileIndex at, ResultTile tile, int thread) const {
    constexpr int kAcross = kOutputs / 8, kDown = kEpilogueThreads / kAcross;
    const int within = thread % kAcross * 8, column = at.column * kOutputs + within;
    if (column >= hidden) return;
    const Inputs shift = bias ? Inputs::at(bias.data, at.group, column, hidden) : Inputs{};
    const int top = at.top, height = at.height, width = hidden;
    const auto take = [&](int r) {
      Inputs inputs;
#pragma unroll
      for (int i = 0; i < Inputs::kParts; ++i)
        inputs.parts[i] = load_shared(tile.chunk(r % kRows, i * kOutputs + within));
      return inputs;
    };
    bf16* pres = pre.as<bf16>() + int64_t{top} * Inputs::kParts * hidden + column;
    bf16* outs = out.as<bf16>() + int64_t{top} * hidden + column;
    Inputs next = take(thread / kAcross);
#pragma unroll 4
    for (int r = thread / kAcross; r < height; r += kDown) {
      Inputs inputs = next;
      next = take(r + kDown);
#pragma unroll
      for (int i = 0; i < Inputs::kParts; ++i) {
        inputs.parts[i] = add_pairs(inputs.parts[i], shift.parts[i]);
        if (pre) store_whole(pres + (r * Inputs::kParts + i) * width, inputs.parts[i]);
      }
      store_whole(outs + r * width, inputs.output());
    }
  }
};

/// Backward. A warp takes whole rows of the tile.
template <Activation kKind>
struct DownBackward : kernel::MlpDownBackward {
  using Inputs = ActivationInputs<kKind, bf16, 8>;
  static constexpr bool kNMajor = true;
  static constexpr int kParts = Inputs::kParts;
  float* partial;

  BACKSPOOL_DEVICE int first_weight(int tile, int half) const {
    return tile * kColumns + half * (kColumns / 2);
  }

  BACKSPOOL_DEVICE void run(TileIndex at, ResultTile tile, int thread) const {
    constexpr int kAhead = 11 / kParts;  // Rows that are on their way from memory.
    const int within = thread % kWarp * 8, column = at.column * kColumns + within;
    const int top = at.top, width = hidden;
    const int height = column < width ? at.height : 0;
    bf16* pres = pre.as<bf16>() + int64_t{top} * kParts * hidden + column;
    bf16* outs = out.as<bf16>() + int64_t{top} * hidden + column;
    float sums[kParts][8] = {};
    // A wait for one load is a wait for all that are in flight, so rows go in batches.
    Inputs coming[kAhead];
    const auto fetch = [&](int first) {
#pragma unroll
      for (int a = 0, r = first; a < kAhead; ++a, r += kEpilogueWarps) {
#pragma unroll
        for (int i = 0; i < kParts; ++i) {
          if (r < height) coming[a].parts[i] = Pack<bf16, 8>::at(pres, (r * kParts + i) * width);
        }
      }
    };
    fetch(thread / kWarp);
    for (int r = thread / kWarp; r < height;) {
      Inputs batch[kAhead];
#pragma unroll
      for (int a = 0; a < kAhead; ++a) batch[a] = coming[a];
      fetch(r + kAhead * kEpilogueWarps);
#pragma unroll
      for (int a = 0; a < kAhead; ++a, r += kEpilogueWarps) {
        if (r >= height) break;
        const auto y = batch[a].differentiate(load_shared(tile.chunk(r, within)), sums);
#pragma unroll
        for (int i = 0; i < kParts; ++i)
          store_whole(pres + (r * kParts + i) * width, batch[a].parts[i]);
        if (out) store_whole(outs + r * width, y);
      }
    }
    if (dbias) gather(at, sums, thread);
  }

  /// Adds up the warps' column sums.
  BACKSPOOL_DEVICE void gather(TileIndex at, const float (&sums)[kParts][8], int thread) const {
    extern __shared__ __align__(1024) char shared[];
    float* of_warp = reinterpret_cast<float*>(shared + kSumsOffset);
#pragma unroll
    for (int i = 0; i < kParts; ++i)
      Pack<float, 8>::of(sums[i]).put(of_warp, i * kEpilogueWarps * kColumns + thread * 8);
    asm volatile("bar.sync 1, %0;" ::"n"(kEpilogueThreads) : "memory");
    for (int i = thread; i < kParts * kColumns && at.height > 0; i += kEpilogueThreads) {
      const int part = i / kColumns, column = at.column * kColumns + i % kColumns;
      float total = 0;
#pragma unroll
      for (int w = 0; w < kEpilogueWarps; ++w)
        total += of_warp[(part * kEpilogueWarps + w) * kColumns + i % kColumns];
      if (column < hidden) partial[(at.top / kRows * kParts + part) * hidden + column] = total;
    }
  }
};

constexpr bool is_fusable(Activation kind) { return kind != Activation::gelu_erf; }

template <class Kernel>
bool fits(const Gpu& gpu, const Kernel& k, In inputs, In weights) {
  return is_worth_fusing(gpu, inputs, weights, k.rows, k.hidden, k.width) &&
         is_fusable(k.activation) && is_aligned(k.pre.data, k.out.data) && can_fuse(k.adapter) &&
         !(k.groups && k.adapter);
}

}  // namespace fused

using namespace fused;

bool try_fused(Gpu& gpu, const kernel::MlpUp& k) {
  if (!fits(gpu, k, k.x, k.weight) || !is_aligned(k.bias.data)) return false;
  const auto go = [&](const auto& epilogue) {
    launch_gemm(gpu, epilogue, k.x, k.weight, k.rows, k.hidden * inputs_per_output(k.activation),
                k.width, k.adapter, k.groups);
  };
  with_activation(k.activation, [&](auto kind) {
    if constexpr (is_fusable(kind)) go(Up<kind>{k});
  });
  return true;
}

bool try_fused(Gpu& gpu, const kernel::MlpDownBackward& k) {
  if (!fits(gpu, k, k.dy, k.down_weight)) return false;
  const int64_t bands = ceil_div(k.rows, kRows), wide = k.hidden * inputs_per_output(k.activation);
  const Scratch<float> partial(gpu, k.dbias ? bands * wide : 0);
  const auto go = [&](const auto& epilogue) {
    launch_gemm(gpu, epilogue, k.dy, k.down_weight, k.rows, k.hidden, k.width, k.adapter, k.groups);
  };
  with_activation(k.activation, [&](auto kind) {
    if constexpr (is_fusable(kind)) go(DownBackward<kind>{k, partial.data()});
  });
  if (k.dbias) finish_column_sums(gpu, partial.data(), bands, wide, {k.dbias});
  return true;
}

}  // namespace backspool::gpu
