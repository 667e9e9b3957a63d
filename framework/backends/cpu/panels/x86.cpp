// The engines of x86-64.
#include "framework/backends/cpu/panels/engine.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <hwy/base.h>
#include <immintrin.h>

#include <cstddef>
#include <cstring>

#include "framework/backends/cpu/panels/bfloat16.h"

namespace backspool::cpu::panels {
namespace {

HWY_PUSH_ATTRIBUTES("avx2,fma,f16c")
namespace ymm {

using F = float __attribute__((vector_size(32)));
using I = int32_t __attribute__((vector_size(32)));
constexpr int kLanes = 8, kGroup = 1, kRowsAtOnce = 4;

HWY_INLINE F fma(F a, F b, F c) { return _mm256_fmadd_ps(a, b, c); }
HWY_INLINE F widen_halves(const char* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}
/// Of each lane's lowest four bits.
HWY_INLINE F widen_e2m1(I bits) {
  const F sizes = _mm256_permutevar8x32_ps(F{0, 0.5, 1, 1.5, 2, 3, 4, 6}, (__m256i)bits);
  return (F)((I)sizes | (bits & 8) << 28);
}

namespace plain {

HWY_INLINE I add_pairs(__m256i shorts) {
  return (I)_mm256_madd_epi16(shorts, _mm256_set1_epi16(1));
}

/// vpmaddubsw adds two products into 16 bits. All of a q4_0 block's still fit there.
template <DType kType>
struct Dot {
  static HWY_INLINE I weights(I raised) { return raised; }
  static HWY_INLINE I begin(I /*offset*/) { return I{}; }
  static HWY_INLINE I add(I sums, I weights, I x) {
    sums = (I)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)weights, (__m256i)x));
    asm("" : "+x"(sums));  // Or GCC makes all the products first, and spills them.
    return sums;
  }
  static HWY_INLINE I end(I sums, I offset) { return add_pairs((__m256i)sums) + offset; }
};

/// With raised 8-bit levels even two would overflow, so the weights hand their signs to x. Their
/// sizes are then found once for all the rows.
template <>
struct Dot<DType::q8_0> {
  static HWY_INLINE I weights(I raised) { return raised ^ static_cast<int32_t>(0x80808080); }
  static HWY_INLINE I begin(I /*offset*/) { return I{}; }
  static HWY_INLINE I add(I sums, I weights, I x) {
    sums += add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights),
                                           _mm256_sign_epi8((__m256i)x, (__m256i)weights)));
    asm("" : "+x"(sums));
    return sums;
  }
  static HWY_INLINE I end(I sums, I /*offset*/) { return sums; }
};

#include "framework/backends/cpu/panels/multiply-inl.h"

}  // namespace plain

namespace vnni {

template <DType kType>
struct Dot {
  static HWY_INLINE I weights(I raised) { return raised; }
  static HWY_INLINE I begin(I offset) { return offset; }
  static HWY_INLINE I add(I sums, I weights, I x) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(x));
    return sums;
  }
  static HWY_INLINE I end(I sums, I /*offset*/) { return sums; }
};

#include "framework/backends/cpu/panels/multiply-inl.h"  // NOLINT(readability-duplicate-include)

}  // namespace vnni
}  // namespace ymm
HWY_POP_ATTRIBUTES

// The two dot products are spelt in assembly, so that nothing else here can come to need them.
HWY_PUSH_ATTRIBUTES("avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq")
namespace zmm {

using F = float __attribute__((vector_size(64)));
using I = int32_t __attribute__((vector_size(64)));
constexpr int kLanes = 16, kGroup = 2, kRowsAtOnce = 4;

HWY_INLINE F fma(F a, F b, F c) { return _mm512_fmadd_ps(a, b, c); }
HWY_INLINE F widen_halves(const char* from) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}
HWY_INLINE F widen_e2m1(I bits) {
  return _mm512_maskz_permutexvar_ps(
      0xffff, (__m512i)bits, F{0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6});
}

template <DType kType>
struct Dot {
  static HWY_INLINE I weights(I raised) { return raised; }
  static HWY_INLINE I begin(I offset) { return offset; }
  static HWY_INLINE I add(I sums, I weights, I x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }
  static HWY_INLINE I end(I sums, I /*offset*/) { return sums; }
};

#include "framework/backends/cpu/panels/multiply-inl.h"  // NOLINT(readability-duplicate-include)

/// Both operands in bfloat16, a pair to a unit.
struct Pairs {
  static constexpr DType kWeights = DType::bfloat16;
  static constexpr int64_t kLeftBytes = kDepth * 2, kParts = kDepth / 2 / kUnits;
  using Unit = F;

  static HWY_INLINE F weights(const char* step, int64_t part, int64_t p, int64_t column) {
    return load<F>(step + ((part * kUnits + p) * kWidth + column) * 4);
  }
  static HWY_INLINE F scales(const char* /*step*/, int64_t /*column*/) { return F{}; }
  static HWY_INLINE F input(const char* unit) { return (F)splat(load<int32_t>(unit)); }
  static HWY_INLINE F begin(const char* /*row*/, F sums) { return sums; }
  static HWY_INLINE F add(F sums, F weights, F input) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(input));
    return sums;
  }
  static HWY_INLINE F end(const char* /*row*/, F /*sums*/, F part, F /*scales*/) { return part; }
};

}  // namespace zmm
HWY_POP_ATTRIBUTES

/// Tiles cost the same for 1 row as for 16, and a few rows only wait for memory anyway.
void multiply_pairs_with_amx(const Job& job) {
  job.rows <= 2 ? zmm::multiply<zmm::Pairs>(job) : multiply_with_amx(job);
}

bool has_avx_vnni() {
  unsigned eax = 0, unused = 0;
  return __get_cpuid_count(7, 1, &eax, &unused, &unused, &unused) != 0 && (eax >> 4 & 1) != 0;
}

}  // namespace

std::vector<Engine> native_engines() {
  using enum DType;
  namespace plain = ymm::plain;
  namespace vnni = ymm::vnni;
  const Engine avx2{.name = "avx2",
                    .is_supported = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"),
                    .float32 = plain::multiply<plain::WidenedFloats<float32>>,
                    .bfloat16 = plain::multiply<plain::WidenedFloats<bfloat16>>,
                    .float16 = plain::multiply<plain::WidenedFloats<float16>>,
                    .mxfp4 = plain::multiply<plain::TinyFloats>,
                    .q8_0 = plain::multiply<plain::Integers<q8_0>>,
                    .q4_0 = plain::multiply<plain::Integers<q4_0>>};
  const auto extended = [](Engine base, std::string_view name, std::string_view extra, bool has) {
    base.name = name;
    base.extra = extra;
    base.is_supported = base.is_supported && has;
    return base;
  };

  Engine avx_vnni = extended(avx2, "avx-vnni", "VNNI", has_avx_vnni());
  avx_vnni.q8_0 = vnni::multiply<vnni::Integers<q8_0>>;
  avx_vnni.q4_0 = vnni::multiply<vnni::Integers<q4_0>>;

  Engine avx512 =
      extended(avx2, "avx512", "",
               __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw") &&
                   __builtin_cpu_supports("avx512dq"));
  avx512.float32 = zmm::multiply<zmm::WidenedFloats<float32>>;
  avx512.bfloat16 = zmm::multiply<zmm::WidenedFloats<bfloat16>>;
  avx512.float16 = zmm::multiply<zmm::WidenedFloats<float16>>;
  avx512.mxfp4 = zmm::multiply<zmm::TinyFloats>;

  Engine avx512_vnni =
      extended(avx512, "avx512-vnni", "VNNI", __builtin_cpu_supports("avx512vnni"));
  avx512_vnni.q8_0 = zmm::multiply<zmm::Integers<q8_0>>;
  avx512_vnni.q4_0 = zmm::multiply<zmm::Integers<q4_0>>;

  Engine avx512_bf16 =
      extended(avx512_vnni, "avx512-bf16", "VNNI and BF16", __builtin_cpu_supports("avx512bf16"));
  avx512_bf16.all_bfloat16 = zmm::multiply<zmm::Pairs>;
  avx512_bf16.round_band = round_band;
  avx512_bf16.round_panel = round_panel;

  Engine amx = extended(avx512_bf16, "amx", "VNNI, BF16 and AMX", can_use_amx());
  amx.all_bfloat16 = multiply_pairs_with_amx;
  amx.expand_blocks = expand_blocks;
  amx.most_steps = 16;
  return {amx, avx512_bf16, avx512_vnni, avx512, avx_vnni, avx2};
}

}  // namespace backspool::cpu::panels
#endif
