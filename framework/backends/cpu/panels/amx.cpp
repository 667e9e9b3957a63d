// Products in bfloat16 on Intel's matrix unit. One instruction adds a 16 x 32 tile of x times a
// 32 x 16 tile of W to a 16 x 16 tile of float32 sums. The eight tile registers hold 2 x 2 tiles of
// sums for the whole depth, and two of each operand, so a step loads four tiles and makes four
// products. Both layouts of layout.h are already tiles.
//
// The panel is read again for every 32 rows and should stay in the L1 cache, so x is loaded with
// the hint that keeps it out.
#include "framework/backends/cpu/panels/bfloat16.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <hwy/base.h>
#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

namespace backspool::cpu::panels {

bool can_use_amx() {
  constexpr unsigned kBFloat16AndTiles = 1 << 22 | 1 << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned edx = 0, unused = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &edx) != 0 &&
         (edx & kBFloat16AndTiles) == kBFloat16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

HWY_PUSH_ATTRIBUTES("avx2,avx512f,amx-tile,amx-bf16")
namespace {

constexpr int64_t kTile = 16, kRowBytes = 64, kStepBytes = step_bytes(DType::bfloat16);

/// As ldtilecfg reads it. Every tile is whole.
struct alignas(64) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};
constexpr TileShapes kShapes;

/// GCC does not know that its tile intrinsics touch memory.
HWY_INLINE void fence() { std::atomic_signal_fence(std::memory_order_seq_cst); }

/// Up to 32 rows. Tiles 0 to 3 are the sums, 4 and 5 are x, and 6 and 7 are W. With each step, it
/// fetches `lines` cache lines from `ahead` on.
template <bool kIsTall>
HWY_INLINE void multiply_tiles(const char* left, int64_t left_step, const Job& job,
                               const char* ahead, int64_t lines, const float* start,
                               int64_t start_row, float* c, int64_t c_row) {
  fence();
  if (start != nullptr) {
    _tile_loadd(0, start, start_row * 4);
    _tile_loadd(1, start + kTile, start_row * 4);
    if (kIsTall) _tile_loadd(2, start + kTile * start_row, start_row * 4);
    if (kIsTall) _tile_loadd(3, start + kTile * start_row + kTile, start_row * 4);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  const char* right = job.right;
  for (int64_t step = 0; step < job.steps; ++step, left += left_step, right += kStepBytes) {
    _tile_stream_loadd(4, left, kRowBytes);
    _tile_loadd(6, right, kWidth * 4);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, right + kRowBytes, kWidth * 4);
    _tile_dpbf16ps(1, 4, 7);
    if (kIsTall) {
      _tile_stream_loadd(5, left + kTile * kRowBytes, kRowBytes);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    for (int64_t line = 0; line < lines; ++line, ahead += 64) __builtin_prefetch(ahead, 0, 2);
  }
  _tile_stored(0, c, c_row * 4);
  _tile_stored(1, c + kTile, c_row * 4);
  if (kIsTall) _tile_stored(2, c + kTile * c_row, c_row * 4);
  if (kIsTall) _tile_stored(3, c + kTile * c_row + kTile, c_row * 4);
  fence();
}

}  // namespace

void multiply_with_amx(const Job& job) {
  _tile_loadconfig(&kShapes);
  // The passes share the work of fetching the next job's weights. A lone pass stays just ahead.
  const int64_t passes = ceil_div(job.rows, 2 * kTile);
  const int64_t lines = job.next != nullptr ? ceil_div(kStepBytes / 64, passes) : 0;
  for (int64_t pass = 0; pass < passes; ++pass) {
    const int64_t i = pass * 2 * kTile, left_over = job.rows - i / kBand * kBand;
    const int64_t height = left_over < kBand ? left_over : kBand;
    const int64_t rows = pass + 1 < passes ? 2 * kTile : job.rows - i;
    const char* left =
        job.left + i / kBand * job.band_bytes + (job.first_step * height + i % kBand) * kRowBytes;
    const char* ahead =
        passes == 1 || lines == 0 ? job.right + 4096 : job.next + pass * lines * 64 * job.steps;
    const float* start = job.start != nullptr ? job.start + i * job.start_row : nullptr;
    float* c = job.c + i * job.c_row;
    if (rows == 2 * kTile && job.columns == kWidth) {
      for (int64_t at = 0; at < 2 * rows; ++at)
        __builtin_prefetch(c + at / 2 * job.c_row + at % 2 * kTile, 1, 2);
      multiply_tiles<true>(left, height * kRowBytes, job, ahead, lines, start, job.start_row, c,
                           job.c_row);
      continue;
    }
    // At an edge the tiles are still whole, and what is outside is dropped.
    alignas(64) float sums[2 * kTile][kWidth] = {};
    for (int64_t r = 0; r < rows && start != nullptr; ++r)
      std::memcpy(sums[r], start + r * job.start_row, job.columns * 4);
    rows > kTile ? multiply_tiles<true>(left, height * kRowBytes, job, ahead, lines, sums[0],
                                        kWidth, sums[0], kWidth)
                 : multiply_tiles<false>(left, height * kRowBytes, job, ahead, lines, sums[0],
                                         kWidth, sums[0], kWidth);
    for (int64_t r = 0; r < rows; ++r) std::memcpy(c + r * job.c_row, sums[r], job.columns * 4);
  }
  _tile_release();
}
HWY_POP_ATTRIBUTES

}  // namespace backspool::cpu::panels
#endif
