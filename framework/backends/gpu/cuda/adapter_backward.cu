// Both gradients through an adapter's B, du = dy B and dB = dy^T u, in one reading of dy. The rank
// is so small that reading dy is all their cost.
//
// A block takes a band of the rows, and a slab: 256 outputs and 16 ranks of one part. Four of its
// warps find the slab's share of du, and four the band's share of dB. A second kernel adds up the
// shares, in one order.
#include "framework/backends/gpu/cuda/kernels.h"
#include "framework/backends/gpu/cuda/tensor_cores.cuh"

namespace backspool::gpu {
namespace {

constexpr int kStepRows = 64, kSlabOutputs = 256, kSlabRanks = 16, kStages = 3, kThreads = 256;
/// Each further 16 ranks read dy again.
constexpr int kMostRank = 32, kLeastBandRows = 128;
using GradientTile = SharedTile<kStepRows, kSlabOutputs>;
using InputTile = SharedTile<kStepRows, kSlabRanks>;
using UpTile = SharedTile<kSlabOutputs, kSlabRanks>;
constexpr int kStageBytes = GradientTile::kBytes + InputTile::kBytes;
constexpr int kSharedBytes = UpTile::kBytes + kStages * kStageBytes;

struct Shares {
  float* du;     ///< [slabs, rows, kSlabRanks]
  float* dpart;  ///< [bands, slabs, kSlabOutputs, kSlabRanks]
  int band_rows, bands;
  /// Where each part's slabs start, and their end. A part's go by outputs, and then by ranks.
  int first_slab[kernel::Diagonal::kMostParts + 1];
  int slabs;

  BACKSPOOL_DEVICE int part_of(int slab) const {
    int part = 0;
    while (slab >= first_slab[part + 1]) ++part;
    return part;
  }
};

BACKSPOOL_PORTABLE int slabs_across(const kernel::Diagonal::Part& part) {
  return (part.outputs + kSlabOutputs - 1) / kSlabOutputs;
}

/// A slab's corner in its part.
struct Slab {
  int index, output, rank;

  BACKSPOOL_DEVICE Slab(const kernel::Diagonal& up, const Shares& shares, int slab)
      : index(shares.part_of(slab)) {
    const int within = slab - shares.first_slab[index], across = slabs_across(up.parts[index]);
    output = within % across * kSlabOutputs;
    rank = within / across * kSlabRanks;
  }
};

/// Stores a 16 x 8 accumulator fragment in an array of kSlabRanks columns, down to row `rows`.
BACKSPOOL_DEVICE void store_fragment(float* corner, const float* sums, int rows = 16) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = lane / 4 + 8 * half;
    if (row < rows)
      *reinterpret_cast<float2*>(corner + row * kSlabRanks + lane % 4 * 2) = {sums[2 * half],
                                                                              sums[2 * half + 1]};
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    find_shares(const __grid_constant__ kernel::AdapterUpBackward k,
                const __grid_constant__ Shares shares) {
  extern __shared__ __align__(1024) char shared[];
  const UpTile up{shared_address(shared)};
  const auto dy_at = [&](int step) {
    return GradientTile{up.address + UpTile::kBytes + step % kStages * kStageBytes};
  };
  const auto u_at = [&](int step) { return InputTile{dy_at(step).address + GradientTile::kBytes}; };
  const Slab slab(k.up, shares, blockIdx.x);
  const kernel::Diagonal::Part& part = k.up.parts[slab.index];
  const int outputs = part.outputs - slab.output, ranks = part.rank - slab.rank;
  const int64_t top = int64_t{blockIdx.y} * shares.band_rows;
  const int rows = min(int64_t{shares.band_rows}, k.rows - top);
  const int steps = (rows + kStepRows - 1) / kStepRows;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;

  const auto fetch = [&]<class Tile>(Tile tile, const bf16* corner, int stride, int height,
                                     int width) {
    constexpr int kAcross = Tile::kWidth / 8;
#pragma unroll
    for (int first = 0; first < Tile::kRows; first += kThreads / kAcross) {
      const int row = first + threadIdx.x / kAcross, column = threadIdx.x % kAcross * 8;
      const bool exists = row < height && column < width;
      if (row < Tile::kRows)
        cp_async(tile.chunk(row, column), corner + (exists ? row * stride + column : 0), exists);
    }
  };
  const auto fetch_step = [&](int step) {
    if (step < steps) {
      const int64_t row = top + step * kStepRows;
      const int height = rows - step * kStepRows;
      fetch(dy_at(step), k.dy.as<bf16>() + row * k.outputs + part.first_output + slab.output,
            k.outputs, height, outputs);
      fetch(u_at(step), k.u.as<bf16>() + row * k.up.rank + part.first_rank + slab.rank, k.up.rank,
            height, ranks);
    }
    cp_async_commit();
  };
  pdl_wait();
  fetch(up, part.matrix.as<bf16>() + slab.output * part.rank + slab.rank, part.rank, outputs,
        ranks);
  for (int step = 0; step < kStages - 1; ++step) fetch_step(step);

  const auto each_step = [&](auto body) {
    for (int step = 0; step < steps; ++step) {
      cp_async_wait<kStages - 2>();
      asm volatile("barrier.sync 1, %0;" ::"n"(kThreads) : "memory");  // Both kinds of warp.
      fetch_step(step + kStages - 1);
      body(step, dy_at(step));
    }
  };
  if (warp < 4) {
    uint32_t b[kSlabOutputs / 32][2][4];
    each_step([&](int step, GradientTile dy) {
      float du[2][4] = {};
#pragma unroll
      for (int i = 0; i < kSlabOutputs / 16; ++i) {
        uint32_t a[4];
        ldmatrix(a, dy.chunk(16 * warp + lane % 16, 16 * i + lane / 16 * 8));
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          if (step == 0 && i % 2 == 0) ldmatrix<true>(b[i / 2][n], up.chunk(16 * i + lane, 8 * n));
          mma(du[n], a, b[i / 2][n][i % 2 * 2], b[i / 2][n][i % 2 * 2 + 1]);
        }
      }
      const int first = step * kStepRows + 16 * warp;
      float* corner = shares.du + (blockIdx.x * k.rows + top + first) * kSlabRanks;
#pragma unroll
      for (int n = 0; n < 2; ++n) store_fragment(corner + 8 * n, du[n], rows - first);
    });
    return;
  }

  float dpart[4][2][4] = {};
  each_step([&](int step, GradientTile dy) {
#pragma unroll
    for (int row = 0; row < kStepRows; row += 16) {
      uint32_t u[4];
      ldmatrix<true>(u, u_at(step).chunk(row + lane % 16, lane / 16 * 8));
#pragma unroll
      for (int m = 0; m < 4; ++m) {
        uint32_t a[4];
        ldmatrix<true>(a, dy.chunk(row + lane / 16 * 8 + lane % 8,
                                   (warp - 4) * 64 + 16 * m + lane / 8 % 2 * 8));
#pragma unroll
        for (int n = 0; n < 2; ++n) mma(dpart[m][n], a, u[2 * n], u[2 * n + 1]);
      }
    }
  });
  float* corner = shares.dpart + ((int64_t{blockIdx.y} * shares.slabs + blockIdx.x) * kSlabOutputs +
                                  (warp - 4) * 64) *
                                     kSlabRanks;
#pragma unroll
  for (int i = 0; i < 8; ++i)
    store_fragment(corner + i / 2 * 16 * kSlabRanks + i % 2 * 8, dpart[i / 2][i % 2]);
}

BACKSPOOL_DEVICE void add_up(float (&sums)[4], const float* first, int count, int64_t stride) {
#pragma unroll 8
  for (int i = 0; i < count; ++i) {
    const auto share = Pack<float, 4>::at(first, i * stride);
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[j] += share[j];
  }
}

/// A thread takes four ranks: of an output in the slabs, or after those, of a row of du.
__global__ void add_shares(const __grid_constant__ kernel::AdapterUpBackward k,
                           const __grid_constant__ Shares shares) {
  constexpr int kSlabSize = kSlabOutputs * kSlabRanks;
  pdl_wait();
  const int64_t of_parts = int64_t{shares.slabs} * kSlabSize, i = 4 * thread_index();
  float sums[4] = {};
  if (i < of_parts) {
    const Slab slab(k.up, shares, i / kSlabSize);
    const kernel::Diagonal::Part& part = k.up.parts[slab.index];
    const int output = slab.output + i % kSlabSize / kSlabRanks, rank = slab.rank + i % kSlabRanks;
    const Target& to = k.dparts[slab.index];
    if (!to || output >= part.outputs || rank >= part.rank) return;
    add_up(sums, shares.dpart + i, shares.bands, of_parts);
    float* place = to.as<float>() + output * part.rank + rank;
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[j] += to.accumulate ? place[j] : 0;
    Pack<float, 4>::of(sums).put(place, 0);
  } else if (const int64_t element = i - of_parts; element < k.rows * k.up.rank) {
    const int row = element / k.up.rank, column = element % k.up.rank;
    int index = 0;
    while (column >= k.up.parts[index].first_rank + k.up.parts[index].rank) ++index;
    const kernel::Diagonal::Part& part = k.up.parts[index];
    const int rank = column - part.first_rank, across = slabs_across(part);
    const int slab = shares.first_slab[index] + rank / kSlabRanks * across;
    add_up(sums, shares.du + (slab * k.rows + row) * kSlabRanks + rank % kSlabRanks, across,
           k.rows * kSlabRanks);
#pragma unroll
    for (float& sum : sums) sum *= part.scale;
    Pack<bf16, 4>::of(sums).put(k.du.data, element);
  }
}

}  // namespace

bool try_adapter_backward(Gpu& gpu, const kernel::AdapterUpBackward& k) {
  if (k.dy.dtype != DType::bfloat16 || k.outputs % 8 != 0 || k.rows >= 1 << 24 ||
      k.outputs >= 1 << 24 || gpu.shared_bytes < kSharedBytes ||
      !is_aligned(k.dy.data, k.u.data, k.du.data)) {
    return false;
  }
  Shares shares{};
  for (int i = 0; i < k.up.count; ++i) {
    const kernel::Diagonal::Part& part = k.up.parts[i];
    if (part.rank > kMostRank || part.rank % 8 != 0 || part.outputs % 8 != 0 ||
        part.first_output % 8 != 0 || !is_aligned(part.matrix.data, k.dparts[i].data)) {
      return false;
    }
    shares.slabs += slabs_across(part) * ceil_div(part.rank, kSlabRanks);
    shares.first_slab[i + 1] = shares.slabs;
  }
  if (shares.slabs == 0 || k.rows == 0) return false;
  // The fewest waves of blocks, two on each multiprocessor, of which the last is nearly full.
  int room = 2 * gpu.multiprocessors;
  while (room % shares.slabs > room / 8) room += 2 * gpu.multiprocessors;
  const int wanted_bands = room / shares.slabs;
  shares.band_rows =
      std::max<int>(round_up(ceil_div(k.rows, wanted_bands), kStepRows), kLeastBandRows);
  shares.bands = ceil_div(k.rows, shares.band_rows);
  const int64_t of_parts = int64_t{shares.slabs} * kSlabOutputs * kSlabRanks;
  const Scratch<float> du(gpu, shares.slabs * k.rows * kSlabRanks);
  const Scratch<float> dpart(gpu, shares.bands * of_parts);
  shares.du = du.data();
  shares.dpart = dpart.data();
  launch_kernel(gpu, find_shares, {dim3(shares.slabs, shares.bands), kThreads, kSharedBytes}, k,
                shares);
  launch_kernel(gpu, add_shares, grid_for((of_parts + k.rows * k.up.rank) / 4, 128), k, shares);
  return true;
}

}  // namespace backspool::gpu
