// Rounds the operands of a product to bfloat16, in the layouts of layout.h. A step of 16 lines is a
// square of 16 x 16 pairs. A band wants it a line to a vector and a panel a pair to a vector, and
// the source may have it either way, so half of the four cases transpose it in registers.
#include "framework/backends/cpu/panels/bfloat16.h"

#if defined(__x86_64__)
#include <hwy/base.h>
#include <immintrin.h>

#include <cstring>

HWY_PUSH_ATTRIBUTES("avx2,fma,f16c,avx512f,avx512vl,avx512bw,avx512dq,avx512bf16")
namespace backspool::cpu::panels {
namespace {

using Words = int32_t __attribute__((vector_size(64)));
using Shorts = int16_t __attribute__((vector_size(64)));
using Singles = float __attribute__((vector_size(64)));
using Square = Words[16];

/// Element i of each half, side by side.
HWY_INLINE Words zipped(Words halves) {
  const Shorts order = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                        8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  return (Words)_mm512_permutexvar_epi16((__m512i)order, (__m512i)halves);
}

HWY_INLINE Words narrowed(Singles low, Singles high) {
  return (Words)_mm512_cvtne2ps_pbh(high, low);
}

HWY_INLINE __mmask16 first_lanes(int64_t count) {
  return count >= 16 ? 0xffff : count > 0 ? (1 << count) - 1 : 0;
}

/// Two runs of up to 16 elements, from `low` and `high`.
HWY_INLINE Words load_runs(In from, int64_t low, __mmask16 lows, int64_t high, __mmask16 highs) {
  if (from.dtype == DType::float32) {
    const auto* floats = static_cast<const float*>(from.data);
    return narrowed(_mm512_maskz_loadu_ps(lows, floats + low),
                    _mm512_maskz_loadu_ps(highs, floats + high));
  }
  const auto* halves = static_cast<const uint16_t*>(from.data);
  return (Words)_mm512_mask_loadu_epi16(_mm512_maskz_loadu_epi16(lows, halves + low),
                                        __mmask32{highs} << 16, halves + high - 16);
}

/// Four perfect shuffles.
HWY_INLINE void transpose(Square& square) {
  const Words low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    Square next;
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) {
      next[i] = (Words)_mm512_permutex2var_epi32((__m512i)square[i / 2], (__m512i)(low + i % 2 * 8),
                                                 (__m512i)square[i / 2 + 8]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; ++i) square[i] = next[i];
  }
}

/// The square whose corner is element `p` of line `i`.
HWY_INLINE void load_square(const Lines& from, int64_t i, int64_t p, bool by_lines,
                            Square& square) {
  const int64_t corner = i * from.line + p * from.element;
  const int64_t lines = from.count - i, depth = from.depth - p, size = size_of(from.data.dtype);
  const char* bytes = static_cast<const char*>(from.data.data);
  if (from.element == 1) {
    const __mmask16 lows = first_lanes(depth), highs = first_lanes(depth - 16);
#pragma GCC unroll 16
    for (int r = 0; r < 16; ++r) {
      const int64_t at = corner + r * from.line;
      for (int64_t ahead = 0; ahead < kDepth * size; ahead += 64)
        __builtin_prefetch(bytes + (at + kWidth * from.line) * size + ahead, 0, 2);
      square[r] = r < lines ? load_runs(from.data, at, lows, at + 16, highs) : Words{};
    }
  } else {
    const __mmask16 lanes = first_lanes(lines);
#pragma GCC unroll 16
    for (int r = 0; r < 16; ++r) {
      // No hardware prefetcher follows a stride of pages.
      const int64_t at = corner + 2 * r * from.element, next = at + from.element;
      __builtin_prefetch(bytes + (at + 2 * kDepth * from.element) * size, 0, 2);
      __builtin_prefetch(bytes + (next + 2 * kDepth * from.element) * size, 0, 2);
      square[r] = zipped(
          load_runs(from.data, at, 2 * r < depth ? lanes : 0, next, 2 * r + 1 < depth ? lanes : 0));
    }
  }
  if (by_lines != (from.element == 1)) transpose(square);
}

/// One byte of each word, less the level's zero, times the scale.
HWY_INLINE Singles weights_of(Words levels, int byte, int zero, Singles scales) {
  return __builtin_convertvector((levels >> 8 * byte & 0xff) - zero, Singles) * scales;
}

}  // namespace

void round_band(const Lines& x, char* to) {
  for (int64_t p = 0; p < x.depth; p += kDepth) {
    for (int64_t i = 0; i < x.count; i += 16) {
      Square square;
      load_square(x, i, p, true, square);
#pragma GCC unroll 16
      for (int r = 0; r < 16; ++r) {
        if (i + r < x.count) std::memcpy(to + (i + r) * sizeof(Words), &square[r], sizeof(Words));
      }
    }
    to += x.count * sizeof(Words);
  }
}

void round_panel(const Lines& weights, char* to) {
  for (int64_t p = 0; p < weights.depth; p += kDepth, to += step_bytes(DType::bfloat16)) {
    for (int64_t i = 0; i < kWidth; i += 16) {
      Square square;
      load_square(weights, i, p, false, square);
#pragma GCC unroll 16
      for (int r = 0; r < 16; ++r)
        std::memcpy(to + (r * kWidth + i) * 4, &square[r], sizeof(Words));
    }
  }
}

void expand_blocks(In panel, int64_t steps, char* to) {
  const bool has_8_bits = panel.dtype == DType::q8_0;
  const int zero = has_8_bits ? 128 : 8;
  const int64_t size = step_bytes(panel.dtype);
  const char* step = static_cast<const char*>(panel.data);
  for (; steps > 0; --steps, step += size, to += step_bytes(DType::bfloat16)) {
    for (int64_t at = 0; at < size; at += 64) __builtin_prefetch(step + 4096 + at, 0, 2);
    for (int64_t i = 0; i < kWidth; i += 16) {
      const Singles scales = _mm512_maskz_cvtph_ps(
          0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(step + i * 2)));
#pragma GCC unroll 8
      for (int p = 0; p < 8; ++p) {
        Words levels;
        std::memcpy(&levels, step + kWidth * 2 + ((has_8_bits ? p : p % 4) * kWidth + i) * 4, 64);
        if (!has_8_bits) levels = levels >> p / 4 * 4 & 0x0f0f0f0f;
#pragma GCC unroll 2
        for (int byte = 0; byte < 4; byte += 2) {
          const Words pairs = zipped(narrowed(weights_of(levels, byte, zero, scales),
                                              weights_of(levels, byte + 1, zero, scales)));
          std::memcpy(to + ((2 * p + byte / 2) * kWidth + i) * 4, &pairs, sizeof pairs);
        }
      }
    }
  }
}

}  // namespace backspool::cpu::panels
HWY_POP_ATTRIBUTES
#endif
