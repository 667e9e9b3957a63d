// The search for a block's scale. Plain rounding maps the weight of largest size to the last level.
// Mapping it a little short of that level, or past it, moves all the other weights against the
// grid, and some such move nearly always fits better. For each move we round to levels q, and then
// least squares gives the scale, x.q / q.q, whose error is x.x - (x.q)^2 / q.q.
//
// In those sums, weight i counts by x[i]^2 plus the block's mean square. If all counted alike, the
// search would clip the large weights, which a model misses most, and it would predict no better
// than after plain rounding.
//
// Each lane of a vector searches its own block and nothing is fused, so the result does not depend
// on the vectors' width.
#include "framework/core/quantize.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "framework/core/blocks.h"
#include "framework/core/error.h"
#include "framework/core/half.h"

#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "framework/core/quantize.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace backspool::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using V = hn::Vec<hn::ScalableTag<float>>;
constexpr hn::ScalableTag<float> kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);

struct Grid {
  float lowest, highest;
  std::span<const float> aims;  ///< Where the largest weight may land. Plain rounding's is first.
};
constexpr float kAims8[] = {127, 126.4F, 125.8F, 125.2F, 124.6F, 124, 123.4F, 122.8F};
constexpr float kAims4[] = {-8, -7, -7.25F, -7.5F, -7.75F, -8.25F, -8.5F, -8.75F, -9};

HWY_INLINE V splat(float value) { return hn::Set(kFloats, value); }

/// a / b, or 0 where b is too small to matter.
HWY_INLINE V ratio(V a, V b) { return hn::IfThenZeroElse(hn::Abs(b) < splat(1e-30F), a / b); }

HWY_INLINE V level_of(V x, V inverse_scale, const Grid& grid) {
  const V rounder = splat(12582912);  // 1.5 * 2^23 leaves no bits for a fraction.
  return hn::Min(hn::Max(x * inverse_scale, splat(grid.lowest)), splat(grid.highest)) + rounder -
         rounder;
}

HWY_INLINE V rounded_to_float16(V v) {
  float lanes[kLanes];
  hn::StoreU(v, kFloats, lanes);
  for (float& lane : lanes) lane = static_cast<float>(Float16(lane));
  return hn::LoadU(kFloats, lanes);
}

HWY_INLINE V error_of(const V* x, const V* importance, V scale, const Grid& grid) {
  const V inverse = ratio(splat(1), scale);
  V error = splat(0);
  for (int i = 0; i < kBlockWidth; ++i) {
    const V miss = x[i] - scale * level_of(x[i], inverse, grid);
    error += importance[i] * miss * miss;
  }
  return error;
}

HWY_INLINE V best_scale(const V* x, const Grid& grid) {
  V largest = splat(0), poison = splat(0);
  for (int i = 0; i < kBlockWidth; ++i) {
    largest = hn::IfThenElse(hn::Abs(x[i]) > hn::Abs(largest), x[i], largest);
    poison += x[i] * splat(0);
  }
  const V unit = ratio(splat(1), largest);
  V importance[kBlockWidth], squares = splat(0);
  for (int i = 0; i < kBlockWidth; ++i) squares += importance[i] = (x[i] * unit) * (x[i] * unit);
  for (V& one : importance) one += squares * splat(1.0F / kBlockWidth);
  V best = splat(0), most_explained = splat(0);
  for (const float aim : grid.aims) {
    const V inverse = ratio(splat(aim), largest);
    V xq = splat(0), qq = splat(0);
    for (int i = 0; i < kBlockWidth; ++i) {
      const V q = level_of(x[i], inverse, grid);
      xq += importance[i] * q * x[i];
      qq += importance[i] * q * q;
    }
    const V scale = ratio(xq, qq);
    best = hn::IfThenElse(scale * xq > most_explained, scale, best);
    most_explained = hn::Max(scale * xq, most_explained);
  }
  // Rounding the scale may spoil a narrow win.
  best = rounded_to_float16(best);
  const V plain = rounded_to_float16(largest / splat(grid.aims[0]));
  return hn::IfThenElse(error_of(x, importance, best, grid) < error_of(x, importance, plain, grid),
                        best, plain) +
         poison;
}

/// At most kLanes blocks.
void quantize_lanes(In from, Out to, int64_t blocks) {
  const bool has_8_bits = to.dtype == DType::q8_0;
  const Grid grid = has_8_bits ? Grid{-127, 127, kAims8} : Grid{-8, 7, kAims4};
  float columns[kBlockWidth][kLanes] = {};
  visit_float_type(from.dtype, [&]<class T>(T value) {
    for (int64_t b = 0; b < blocks; ++b) {
      for (int i = 0; i < kBlockWidth; ++i) {
        std::memcpy(&value, from.as<char>() + (b * kBlockWidth + i) * sizeof(T), sizeof(T));
        columns[i][b] = static_cast<float>(value);
      }
    }
  });
  V x[kBlockWidth];
  for (int i = 0; i < kBlockWidth; ++i) x[i] = hn::LoadU(kFloats, columns[i]);
  const V scale = best_scale(x, grid), inverse = ratio(splat(1), scale);
  float scales[kLanes];
  int32_t levels[kBlockWidth][kLanes];
  const hn::RebindToSigned<decltype(kFloats)> ints;
  hn::StoreU(scale, kFloats, scales);
  for (int i = 0; i < kBlockWidth; ++i) {
    const V level = hn::IfThenElseZero(hn::IsFinite(scale), level_of(x[i], inverse, grid));
    hn::StoreU(hn::ConvertTo(ints, level), ints, levels[i]);
  }
  for (int64_t b = 0; b < blocks; ++b) {
    if (has_8_bits) {
      BlockQ8& block = to.as<BlockQ8>()[b];
      block.scale = Float16(scales[b]).bits;
      for (int i = 0; i < kBlockWidth; ++i) block.levels[i] = static_cast<int8_t>(levels[i][b]);
    } else {
      BlockQ4& block = to.as<BlockQ4>()[b];
      block.scale = Float16(scales[b]).bits;
      for (int i = 0; i < kBlockWidth / 2; ++i)
        block.nibbles[i] = (levels[i][b] + 8) | (levels[i + kBlockWidth / 2][b] + 8) << 4;
    }
  }
}

void quantize_run(In from, Out to, int64_t count) {
  for (int64_t at = 0; at < count; at += kLanes * kBlockWidth) {
    quantize_lanes({from.as<char>() + bytes_of(from.dtype, at), from.dtype},
                   {to.as<char>() + bytes_of(to.dtype, at), to.dtype},
                   std::min(kLanes, (count - at) / kBlockWidth));
  }
}

}  // namespace backspool::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backspool {
namespace {

void check_conversion(DType floats, DType blocks, int64_t count) {
  visit_float_type(floats, [](auto /*type*/) {});
  require(is_quantized(blocks) && count % kBlockWidth == 0, "{} weights are not blocks of {}",
          count, name_of(blocks));
}

template <class Block, class T>
void expand_blocks(const Block* blocks, T* to, int64_t count) {
  for (int64_t b = 0; b < count / kBlockWidth; ++b) {
    using Scale = std::conditional_t<std::is_same_v<Block, BlockMx>, BFloat16, Float16>;
    const auto scale = static_cast<float>(std::bit_cast<Scale>(blocks[b].scale));
    for (int i = 0; i < kBlockWidth; ++i)
      to[b * kBlockWidth + i] = T(scale * static_cast<float>(blocks[b].level(i)));
  }
}

/// The scale is the OCP's: the one that puts the largest weight between 4 and 8. So weights that
/// came from such blocks are kept exactly.
void quantize_mx_run(In from, Out to, int64_t count) {
  for (int64_t b = 0; b < count / kBlockWidth; ++b, from.skip(kBlockWidth)) {
    alignas(float) char raw[kBlockWidth * sizeof(float)];
    float x[kBlockWidth];
    std::memcpy(raw, from.data, bytes_of(from.dtype, kBlockWidth));
    convert_on_host({raw, from.dtype}, {x}, kBlockWidth);
    uint32_t largest = 0;
    for (const float weight : x) largest = std::max(largest, std::bit_cast<uint32_t>(weight) << 1);
    const uint32_t exponent = largest >> 24 == 255 ? 255 : std::max(largest >> 24, 3U) - 2;
    const float inverse = 1 / std::bit_cast<float>(exponent << 23);
    uint8_t codes[kBlockWidth];
    for (int i = 0; i < kBlockWidth; ++i) {
      const float size = std::abs(x[i]) * inverse;
      codes[i] = x[i] < 0 ? 8 : 0;
      for (const float midpoint : {0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5.0F})
        codes[i] += size > midpoint ? 1 : 0;
    }
    BlockMx& block = to.as<BlockMx>()[b];
    block.scale = exponent << 7;
    for (int i = 0; i < kBlockWidth / 2; ++i)
      block.nibbles[i] = codes[i] | codes[i + kBlockWidth / 2] << 4;
  }
}

}  // namespace

HWY_EXPORT(quantize_run);

void quantize(In from, Out to, int64_t count) {
  check_conversion(from.dtype, to.dtype, count);
  constexpr int64_t kRun = 1 << 14;
  HWY_DYNAMIC_DISPATCH(quantize_run)(from, to, 0);  // The first call chooses the instructions.
#pragma omp parallel for schedule(dynamic) if (count > kRun)
  for (int64_t at = 0; at < count; at += kRun) {
    const In run{from.as<char>() + bytes_of(from.dtype, at), from.dtype};
    const Out blocks{to.as<char>() + bytes_of(to.dtype, at), to.dtype};
    const auto fill =
        to.dtype == DType::mxfp4 ? quantize_mx_run : HWY_DYNAMIC_DISPATCH(quantize_run);
    fill(run, blocks, std::min(kRun, count - at));
  }
}

void dequantize(In from, Out to, int64_t count) {
  check_conversion(to.dtype, from.dtype, count);
  visit_float_type(to.dtype, [&]<class T>(T) {
    if (from.dtype == DType::q8_0) return expand_blocks(from.as<BlockQ8>(), to.as<T>(), count);
    if (from.dtype == DType::mxfp4) return expand_blocks(from.as<BlockMx>(), to.as<T>(), count);
    expand_blocks(from.as<BlockQ4>(), to.as<T>(), count);
  });
}

DType weight_type(DType wanted, int64_t width, bool is_table, DType stored) {
  if (!is_quantized(wanted)) return wanted;
  if (width % kBlockWidth != 0) return stored == DType::float16 ? stored : DType::bfloat16;
  return is_table ? DType::q8_0 : wanted;
}

}  // namespace backspool
#endif
