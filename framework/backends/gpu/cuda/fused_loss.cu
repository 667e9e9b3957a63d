// Hopper's head and loss, with no pass over the logits between the products.
//
// With logits z = x head^T and target t, a row's loss is log(sum exp(z)) - z[t], and its gradient
// is softmax(z) - onehot(t). A softmax usually subtracts the row's maximum, which is known only
// once the whole row exists, so the logits, a step's largest array, would be read and written
// again.
//
// But any shift gives the same softmax, and z[t] is one dot product. So:
//
// 1. FindTarget computes z[t], a warp for each row.
// 2. The product's epilogue (see fused_gemm.cuh) writes each class's odds, exp(z - z[t]), and each
//    tile's sum of them.
// 3. FinishLoss adds those up to s, the odds of all other classes. The loss is log(1 + s). Once -s
//    stands in the target's place, the row times scale / (1 + s) is its gradient.
// 4. Two plain products give dhead and dx. The row's factor goes on x before the one, and on dx
//    after the other, since both are far narrower than the logits.
//
// A row whose odds come near overflow is done again, against its maximum.
//
// Under a cap, z is the capped logit, and what is written of each class also has the cap's slope.
#include "framework/backends/gpu/activation.cuh"
#include "framework/backends/gpu/cuda/fused_gemm.cuh"
#include "framework/backends/gpu/cuda/kernels.h"

namespace backspool::gpu {
namespace fused {
using Eight = Pack<bf16, 8>;

/// Past this, the products that follow could overflow.
constexpr float kMostOdds = 1e20F;

template <bool kCaps>
struct Odds : kernel::HeadLoss {
  static constexpr bool kNMajor = false;
  float* of_row;   ///< The target's logit, and later the factor.
  float* partial;  ///< [rows, tiles]: sums of odds.
  int tiles;

  BACKSPOOL_DEVICE int first_weight(int tile, int half) const {
    return tile * kColumns + half * (kColumns / 2);
  }

  BACKSPOOL_DEVICE float under_cap(float product) const {
    return kCaps ? capped<bf16>(product, loss.cap) : product;
  }
  BACKSPOOL_DEVICE float slope(float z) const { return kCaps ? cap_slope(z, loss.cap) : 1; }

  /// A thread takes an eighth of a row at a time, so few shuffles add up the row.
  BACKSPOOL_DEVICE void run(TileIndex at, ResultTile tile, int thread) const {
    constexpr int kLanes = 8, kDown = kEpilogueThreads / kLanes;
    const int top = at.top, height = at.height;
    const int columns = loss.columns, classes = loss.classes, within = thread % kLanes * 8;
    const auto numbers_of = [&](int r) {
      return r < height ? std::pair(of_row[top + r], loss.targets[top + r]) : std::pair(0.0F, 0);
    };
    auto next = numbers_of(thread / kLanes);
    for (int r = thread / kLanes; r - thread % kWarp / kLanes < height; r += kDown) {
      const float shift = -next.first * kLog2e;
      const int target = next.second;
      next = numbers_of(r + kDown);
      bf16* out = loss.logits.as<bf16>() + int64_t{top + r} * columns;
      Eight logits[kColumns / kLanes / 8];
#pragma unroll
      for (int i = 0; i < std::size(logits); ++i)
        logits[i] = load_shared(tile.chunk(r, within + i * kLanes * 8));
      float sum = 0;
#pragma unroll
      for (int i = 0; i < std::size(logits); ++i) {
        const int column = at.column * kColumns + within + i * kLanes * 8;
        float odds[8], written[8];
#pragma unroll
        for (int j = 0; j < 8; ++j) {
          const float z = under_cap(logits[i][j]);
          odds[j] = fast_exp2(fmaf(z, kLog2e, shift));
          written[j] = slope(z);
        }
        if (column + 8 > classes || unsigned(target - column) < 8) {
#pragma unroll
          for (int j = 0; j < 8; ++j)
            odds[j] = column + j < classes && column + j != target ? odds[j] : 0;
        }
#pragma unroll
        for (int j = 0; j < 8; ++j) written[j] *= odds[j];
        if (r < height && column < columns) store_whole(out + column, Eight::of(written));
        sum +=
            (odds[0] + odds[1]) + (odds[2] + odds[3]) + ((odds[4] + odds[5]) + (odds[6] + odds[7]));
      }
      sum = warp_reduce(sum, Add(), kLanes);
      if (r < height && within == 0) partial[int64_t{top + r} * tiles + at.column] = sum;
    }
  }

  // The rest are for a warp that has a row to itself.

  /// A logit before any cap. It is rounded, as the product's are.
  BACKSPOOL_DEVICE float product(int64_t row, int64_t column) const {
    float sum = 0;
    for (int i = threadIdx.x * 8; i < width; i += kWarp * 8) {
      const Eight a = Eight::at(x.data, row * width + i),
                  b = Eight::at(head.data, column * width + i);
#pragma unroll
      for (int j = 0; j < 8; ++j) sum += a[j] * b[j];
    }
    return float(bf16(warp_reduce(sum)));
  }

  /// The slow way, for a target that the model all but rules out: odds against the likeliest class.
  /// Returns its logit, and the sum of the odds of all but the target.
  BACKSPOOL_DEVICE float2 redo_against_max(int64_t row, int target) const {
    bf16* odds = loss.logits.as<bf16>() + row * loss.columns;
    float max_logit = -INFINITY, sum = 0;
    for (int c = 0; c < loss.classes; ++c) {
      const float value = product(row, c);
      max_logit = fmaxf(max_logit, under_cap(value));
      if (c % kWarp == threadIdx.x) odds[c] = bf16(value);
    }
    for (int c = threadIdx.x; c < loss.classes; c += kWarp) {
      const float z = under_cap(float(odds[c])), value = c == target ? 0 : expf(z - max_logit);
      odds[c] = bf16(value * slope(z));
      sum += value;
    }
    __syncwarp();
    return {max_logit, warp_reduce(sum)};
  }

  BACKSPOOL_DEVICE void scale_into_dx(In from, int64_t row, float factor) const {
    for (int i = threadIdx.x * 8; i < width; i += kWarp * 8) {
      const Eight pack = Eight::at(from.data, row * width + i);
      float values[8];
#pragma unroll
      for (int j = 0; j < 8; ++j) values[j] = pack[j] * factor;
      Eight::of(values).put(dx.data, row * width + i);
    }
  }
};

struct FindTarget {
  template <bool kCaps>
  BACKSPOOL_DEVICE static void run(const Odds<kCaps>& k, int64_t row) {
    const int target = k.loss.targets[row];
    // An ignored row's odds are all 0.
    k.of_row[row] = target < 0                ? INFINITY
                    : target < k.loss.classes ? k.under_cap(k.product(row, target))
                                              : NAN;
  }
};

struct FinishLoss {
  template <bool kCaps>
  BACKSPOOL_DEVICE static void run(const Odds<kCaps>& k, int64_t row) {
    const int target = k.loss.targets[row];
    const float target_logit = k.of_row[row];
    float others = 0, own = 1;
    for (int i = threadIdx.x; i < k.tiles; i += kWarp) others += k.partial[row * k.tiles + i];
    others = warp_reduce(others);
    float loss = log1pf(others);
    if (others > kMostOdds) {
      const float2 again = k.redo_against_max(row, target);
      others = again.y;
      own = expf(target_logit - again.x);
      loss = logf(others + own) + (again.x - target_logit);
    }
    const float factor = target < 0 ? 0 : k.loss.scale_of(row) / (others + own);
    if (k.dhead) k.scale_into_dx(k.x, row, factor);
    __syncwarp();
    if (threadIdx.x != 0) return;
    k.loss.losses[row] = loss;
    k.of_row[row] = factor;
    if (target >= 0 && target < k.loss.classes)
      k.loss.logits.template as<bf16>()[row * k.loss.columns + target] =
          bf16(-others * k.slope(target_logit));
  }
};

struct ScaleGradient {
  template <bool kCaps>
  BACKSPOOL_DEVICE static void run(const Odds<kCaps>& k, int64_t row) {
    k.scale_into_dx(k.dx, row, k.of_row[row]);
  }
};

template <class Step, bool kCaps>
__global__ void for_each_row(const __grid_constant__ Odds<kCaps> k) {
  pdl_wait();
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row < k.loss.rows) Step::run(k, row);
}

template <bool kCaps>
void launch_head_loss(Gpu& gpu, const kernel::HeadLoss& k) {
  const int64_t rows = k.loss.rows, columns = k.loss.columns;
  const int tiles = ceil_div(columns, kColumns);
  const Scratch<float> numbers(gpu, rows * (1 + tiles));
  const Odds<kCaps> odds{k, numbers.data(), numbers.data() + rows, tiles};
  const Grid warps{dim3(ceil_div(rows, 4)), dim3(kWarp, 4)};
  launch_kernel(gpu, for_each_row<FindTarget, kCaps>, warps, odds);
  launch_gemm(gpu, odds, k.x, k.head, rows, columns, k.width);
  launch_kernel(gpu, for_each_row<FinishLoss, kCaps>, warps, odds);
  if (k.dhead) run(gpu, k.head_gradient(k.dx));
  run(gpu, k.input_gradient());
  launch_kernel(gpu, for_each_row<ScaleGradient, kCaps>, warps, odds);
}

}  // namespace fused

using namespace fused;

bool try_fused(Gpu& gpu, const kernel::HeadLoss& k) {
  const int64_t rows = k.loss.rows, columns = k.loss.columns;
  if (!k.dx || !is_worth_fusing(gpu, k.x, k.head, rows, columns, k.width) ||
      columns < 4 * k.width || !is_aligned(k.loss.logits.data, k.dx.data)) {
    return false;
  }
  k.loss.cap != 0 ? launch_head_loss<true>(gpu, k) : launch_head_loss<false>(gpu, k);
  return true;
}

}  // namespace backspool::gpu
