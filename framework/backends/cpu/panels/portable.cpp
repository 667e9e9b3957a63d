// The engine for any processor, and those of 64-bit Arm. All have vectors of 16 bytes.
#include <hwy/base.h>

#include <bit>
#include <cstddef>
#include <cstring>

#include "framework/backends/cpu/panels/engine.h"
#include "framework/core/half.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#include <sys/auxv.h>
#endif

namespace backspool::cpu::panels {
namespace {

using F = float __attribute__((vector_size(16)));
using I = int32_t __attribute__((vector_size(16)));
using Bytes = int8_t __attribute__((vector_size(16)));
constexpr int kLanes = 4;

/// Of each lane's lowest four bits. As a float32's exponent and fraction, three of them are right
/// but for the two smallest sizes.
HWY_INLINE F widen_e2m1(I bits) {
  const auto size = (F)(((bits & 7) << 22) + (126 << 23));
  const I is_small = (bits & 6) == 0;
  return (F)(((I)(size + size - 1) & is_small) | ((I)size & ~is_small) | (bits & 8) << 28);
}

/// For instructions that take two signed operands.
template <DType kType>
struct SignedDot {
  static HWY_INLINE I weights(I raised) {
    return kType == DType::q8_0 ? raised ^ static_cast<int32_t>(0x80808080)
                                : (I)((Bytes)raised - 8);
  }
  static HWY_INLINE I begin(I /*offset*/) { return I{}; }
  static HWY_INLINE I end(I sums, I /*offset*/) { return sums; }
};

namespace any {

constexpr int kGroup = 1, kRowsAtOnce = 2;

HWY_INLINE F fma(F a, F b, F c) { return a * b + c; }
HWY_INLINE F widen_halves(const char* from) {
  Float16 halves[kLanes];
  std::memcpy(halves, from, sizeof halves);
  F wide{};
  for (int i = 0; i < kLanes; ++i) wide[i] = static_cast<float>(halves[i]);
  return wide;
}

template <DType kType>
struct Dot : SignedDot<kType> {
  static HWY_INLINE I add(I sums, I weights, I x) {
    using Shorts = int16_t __attribute__((vector_size(16)));
    const auto a = (Shorts)weights, b = (Shorts)x;
    const I pairs = (I)((a >> 8) * (b >> 8) + (a << 8 >> 8) * (b << 8 >> 8));
    return sums + (pairs >> 16) + (pairs << 16 >> 16);
  }
};

#include "framework/backends/cpu/panels/multiply-inl.h"

}  // namespace any

#if defined(__aarch64__)
namespace neon {

constexpr int kGroup = 2, kRowsAtOnce = 4;

HWY_INLINE F fma(F a, F b, F c) { return vfmaq_f32(c, a, b); }
HWY_INLINE F widen_halves(const char* from) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(reinterpret_cast<const uint8_t*>(from))));
}

namespace plain {

template <DType kType>
struct Dot : SignedDot<kType> {
  static HWY_INLINE I add(I sums, I weights, I x) {
    const auto a = (int8x16_t)weights, b = (int8x16_t)x;
    return vpadalq_s16(sums,
                       vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
  }
};

#include "framework/backends/cpu/panels/multiply-inl.h"

}  // namespace plain

HWY_PUSH_ATTRIBUTES("arch=armv8.2-a+dotprod")
namespace dot {

template <DType kType>
struct Dot : SignedDot<kType> {
  static HWY_INLINE I add(I sums, I weights, I x) {
    return vdotq_s32(sums, (int8x16_t)weights, (int8x16_t)x);
  }
};

#include "framework/backends/cpu/panels/multiply-inl.h"

}  // namespace dot
HWY_POP_ATTRIBUTES

}  // namespace neon
#endif

}  // namespace

Engine portable_engine() {
  using namespace any;
  return {.name = "none",
          .is_supported = true,
          .float32 = multiply<WidenedFloats<DType::float32>>,
          .bfloat16 = multiply<WidenedFloats<DType::bfloat16>>,
          .float16 = multiply<WidenedFloats<DType::float16>>,
          .mxfp4 = multiply<TinyFloats>,
          .q8_0 = multiply<Integers<DType::q8_0>>,
          .q4_0 = multiply<Integers<DType::q4_0>>};
}

#if defined(__aarch64__)
std::vector<Engine> native_engines() {
  using namespace neon::plain;
  const Engine plain{.name = "neon",
                     .is_supported = true,
                     .float32 = multiply<WidenedFloats<DType::float32>>,
                     .bfloat16 = multiply<WidenedFloats<DType::bfloat16>>,
                     .float16 = multiply<WidenedFloats<DType::float16>>,
                     .mxfp4 = multiply<TinyFloats>,
                     .q8_0 = multiply<Integers<DType::q8_0>>,
                     .q4_0 = multiply<Integers<DType::q4_0>>};
  Engine dot = plain;
  dot.name = "neon-dot";
  dot.extra = "dot products";
  dot.is_supported = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  dot.q8_0 = neon::dot::multiply<neon::dot::Integers<DType::q8_0>>;
  dot.q4_0 = neon::dot::multiply<neon::dot::Integers<DType::q4_0>>;
  return {dot, plain};
}
#elif !defined(__x86_64__)
std::vector<Engine> native_engines() { return {}; }
#endif

}  // namespace backspool::cpu::panels
