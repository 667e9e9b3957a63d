// A grouped product with a few rows in each group, as when experts decode. Only the weights of the
// groups that have rows are read, and each of them once.
//
// Which those are is known only when the router has ended, so nothing can be fetched early, as in
// gemv.cu. Instead the blocks are small and many. Each takes one tile of two strips (see
// block_products.cuh) against up to 16 rows, and loads its weights straight into registers. Its
// warps take turns along the depth. Where blocks would be plenty, each warp takes a whole tile
// instead, so that four tiles share the rows of x: those would otherwise load the L2 cache as much
// as the weights do.
#include "framework/backends/gpu/cuda/block_products.cuh"
#include "framework/backends/gpu/cuda/kernels.h"
#include "framework/backends/gpu/groups.cuh"

namespace backspool::gpu {
namespace blocks {
namespace {

constexpr int kOwnWarps = 4, kGroupRows = 2 * kInputRows;

/// As `Levels`, for weights of bfloat16.
class Plain {
 public:
  BACKSPOOL_DEVICE Plain(const Pack<bf16, 8>& first, const Pack<bf16, 8>& second)
      : words_{{first.words[0], second.words[0], first.words[1], second.words[1]},
               {first.words[2], second.words[2], first.words[3], second.words[3]}} {}

  BACKSPOOL_DEVICE void multiply(float (&sums)[4], const Pack<bf16, 8>& x) const {
    mma(sums, words_[0], x.words[0], x.words[1]);
    mma(sums, words_[1], x.words[2], x.words[3]);
  }

 private:
  uint32_t words_[2][4];
};

/// A lane's part of kBrickWidth columns of both strips, on its way from memory.
template <class Block>
struct Loaded {
  static constexpr int kAhead = 6;
  static constexpr float kUnit = 1;
  typename Brick<Block>::Share shares[2];
  uint32_t scales[2];

  BACKSPOOL_DEVICE void read(const Product& k, int tile, int brick) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int index = (tile + r * k.tiles()) * (k.depth / kBrickWidth) + brick;
      const Brick<Block>& from = k.weights.as<Brick<Block>>()[index];
      shares[r] = from.shares[threadIdx.x % kWarp / 4][threadIdx.x % 4];
      scales[r] = from.scales[threadIdx.x % kWarp / 4];
    }
  }
  BACKSPOOL_DEVICE Levels operator[](int which) const { return {Block{}, shares, scales, which}; }
};

template <>
struct Loaded<bf16> {
  static constexpr int kAhead = 4;
  static constexpr float kUnit = 1 / kLevelUnit;
  Pack<bf16, 8> halves[2][2];

  BACKSPOOL_DEVICE void read(const Product& k, int tile, int brick) {
    const int row = tile * kBrickRows + threadIdx.x % kWarp / 4;
    const bf16* from = k.weights.as<bf16>() + brick * kBrickWidth + threadIdx.x % 4 * 8;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      halves[i / 2][i % 2] =
          Pack<bf16, 8>::at(from, int64_t{row + i / 2 * k.pairs} * k.depth + i % 2 * kBlockWidth);
    }
  }
  BACKSPOOL_DEVICE Plain operator[](int which) const {
    return {halves[0][which], halves[1][which]};
  }
};

/// `k` has the first group's weights, and all the groups' rows. `turns` warps share a tile.
template <class Block>
__global__ void __launch_bounds__(kOwnWarps* kWarp)
    grouped_gemv(Product k, kernel::Groups groups, int turns) {
  constexpr int kAhead = Loaded<Block>::kAhead;
  __shared__ float2 of_warp[kOwnWarps][kGroupRows][kBrickRows];
  pdl_wait();
  const GroupTile own = GroupTile::find(groups, blockIdx.y, kGroupRows);
  if (own.group < 0) return;
  const int64_t top = groups.offsets[own.group] + own.top;
  const int outputs = k.weight_rows / (k.is_activated ? inputs_per_output(k.activation) : 1);
  k.rows = min(kGroupRows, int(groups.offsets[own.group + 1] - top));
  k.weights.skip(int64_t{own.group} * k.weight_rows * k.depth);
  k.out.skip(top * outputs);
  if (k.bias != nullptr) k.bias += own.group * k.weight_rows;

  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, c = threadIdx.x % 4;
  const int bricks = k.depth / kBrickWidth, first_warp = blockIdx.x * kOwnWarps;
  const int tile = min((first_warp + warp) / turns, k.tiles() - 1);
  // Rows that do not exist repeat the last one.
  const bf16* inputs[2] = {k.x + (top + min(g, k.rows - 1)) * k.depth + 8 * c,
                           k.x + (top + min(g + kInputRows, k.rows - 1)) * k.depth + 8 * c};
  float sums[2][4] = {};
  for (int first = warp % turns; first < bricks; first += kAhead * turns) {
    Loaded<Block> loaded[kAhead];
    Pack<bf16, 8> x[2 * kAhead];
    const auto load_inputs = [&](const bf16* row) {
#pragma unroll
      for (int i = 0; i < 2 * kAhead; ++i) {
        const int brick = min(first + i / 2 * turns, bricks - 1);
        x[i] = Pack<bf16, 8>::at(row, brick * kBrickWidth + i % 2 * kBlockWidth);
      }
    };
    const auto multiply = [&](float(&into)[4]) {
#pragma unroll
      for (int i = 0; i < 2 * kAhead; ++i) {
        if (first + i / 2 * turns < bricks) loaded[i / 2][i % 2].multiply(into, x[i]);
      }
    };
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i * turns < bricks) loaded[i].read(k, tile, first + i * turns);
    }
    load_inputs(inputs[0]);
    multiply(sums[0]);
    if (k.rows <= kInputRows) continue;
    load_inputs(inputs[1]);
    multiply(sums[1]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i)
    of_warp[warp][i / 2 * kInputRows + 2 * c + i % 2][g] = {sums[i / 2][i % 2],
                                                            sums[i / 2][2 + i % 2]};
  __syncthreads();
  const int row = threadIdx.x / kBrickRows, within = threadIdx.x % kBrickRows;
#pragma unroll 1
  for (int first = 0; first < kOwnWarps; first += turns) {
    float2 all = {};
    for (int w = first; w < first + turns; ++w) {
      all.x += of_warp[w][row][within].x * Loaded<Block>::kUnit;
      all.y += of_warp[w][row][within].y * Loaded<Block>::kUnit;
    }
    k.finish(row, (first_warp + first) / turns * kBrickRows + within, all);
  }
}

}  // namespace
}  // namespace blocks

bool try_grouped_gemv(Gpu& gpu, const kernel::Matmul& k, const Activation* activation) {
  using namespace blocks;
  const bool has_blocks = is_quantized(k.b.dtype);
  if (!has_thin_groups(k) || k.a.dtype != DType::bfloat16 ||
      (has_blocks ? !k.b.is_interleaved : k.b.dtype != DType::bfloat16) || k.k % kBrickWidth != 0 ||
      k.n % (2 * kBrickRows) != 0 || k.n * k.k > INT32_MAX || !is_aligned(k.a.data, k.b.data)) {
    return false;
  }
  const Product product = Product::of(k, activation);
  const int64_t down = most_tiles(k, kGroupRows);
  const int turns = product.tiles() * down >= 64 * gpu.multiprocessors ? 1 : kOwnWarps;
  const Grid grid{dim3(ceil_div(product.tiles() * turns, kOwnWarps), down), kOwnWarps * kWarp};
  const auto go = [&]<class Block>(Block) {
    launch_kernel(gpu, grouped_gemv<Block>, grid, product, k.groups, turns);
  };
  has_blocks ? with_block_type(k.b.dtype, go) : go(bf16{});
  return true;
}

}  // namespace backspool::gpu
