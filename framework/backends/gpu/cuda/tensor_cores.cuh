// The instructions behind our own tensor-core kernels: Ampere's mma, for one warp, and Hopper's
// wgmma, for a warpgroup of four. All multiply bfloat16 and sum in float32.
//
// A matrix that is spread over a warp's registers is a fragment. A 16 x 8 accumulator fragment has
// four registers a thread. With g = lane / 4 and c = lane % 4 * 2, they are (g, c), (g, c + 1),
// (g + 8, c) and (g + 8, c + 1). Two of them side by side, rounded and paired, are exactly the
// fragment of a 16 x 16 left operand, so one product feeds the next without leaving the registers.
#pragma once

#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {

BACKSPOOL_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// Rows of kWidth bfloat16 elements in shared memory, laid out as TMA and wgmma expect: in panels
/// of at most 64 columns, and swizzled. That is, a row's 16-byte chunks are permuted so that eight
/// rows of a column never share a bank. It starts at a multiple of 1024 bytes.
template <int kRows_, int kWidth_>
struct SharedTile {
  static constexpr int kRows = kRows_, kWidth = kWidth_;
  static constexpr int kPanelWidth = kWidth < 64 ? kWidth : 64, kPanels = kWidth / kPanelWidth;
  static constexpr int kRowBytes = 2 * kPanelWidth, kPanelBytes = kRows * kRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;

  uint32_t address;

  /// Where the chunk that starts at `column`, a multiple of 8, lies.
  BACKSPOOL_DEVICE uint32_t chunk(int row, int column) const {
    const uint32_t plain = row * kRowBytes + column % kPanelWidth * 2;
    return address + column / kPanelWidth * kPanelBytes +
           (plain ^ (plain >> 7 & (kRowBytes / 16 - 1)) << 4);
  }

  /// wgmma's matrix descriptor for the part from (row, column) on. Rows go by eights.
  BACKSPOOL_DEVICE uint64_t descriptor(int row, int column) const {
    constexpr uint64_t kSwizzle = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : 3;
    constexpr uint64_t kHigh = kSwizzle << 30 | 8 * kRowBytes / 16;
    const int offset =
        column / kPanelWidth * kPanelBytes + row * kRowBytes + column % kPanelWidth * 2;
    return kHigh << 32 | ((address & 0x3ffff) / 16 + (kPanelBytes / 16 << 16) + offset / 16);
  }
};

BACKSPOOL_DEVICE Pack<bf16, 8> load_shared(uint32_t address) {
  Pack<bf16, 8> pack;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]), "=r"(pack.words[3])
               : "r"(address));
  return pack;
}

/// Starts copying 16 bytes into shared memory, or zeros unless they exist.
BACKSPOOL_DEVICE void cp_async(uint32_t to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(exists ? 16 : 0)
               : "memory");
}
BACKSPOOL_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
/// Waits until at most kPending of this thread's commits are unfinished.
template <int kPending>
BACKSPOOL_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

/// Loads four 8 x 8 matrices. Each lane gives the address of one row.
template <bool kTransposed = false>
BACKSPOOL_DEVICE void ldmatrix(uint32_t (&to)[4], uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address));
  }
}

/// Transposes an 8 x 8 matrix, of which each lane has a pair.
BACKSPOOL_DEVICE uint32_t movmatrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// Stores a warp's 16 x 16 left operand at (row, column) of a tile.
template <class Tile>
BACKSPOOL_DEVICE void stmatrix(const uint32_t (&from)[4], Tile tile, int row, int column) {
  const int lane = threadIdx.x % kWarp;
#if BACKSPOOL_HOPPER
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   tile.chunk(row + lane % 16, column + lane / 16 * 8)),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t address = tile.chunk(row + lane / 4 + i % 2 * 8, column + i / 2 * 8);
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address + lane % 4 * 4), "r"(from[i]));
  }
#endif
}

/// sums[16, 8] += a[16, 16] b[16, 8], for one warp.
BACKSPOOL_DEVICE void mma(float* sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#if BACKSPOOL_HOPPER

// wgmma is asynchronous: fence, issue any number, commit them as one batch, and later wait for it.
// In rs the left operand is in registers, and in ss in shared memory.

BACKSPOOL_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
BACKSPOOL_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
/// Waits until at most kPending commits are unfinished.
template <int kPending>
BACKSPOOL_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/// Shows this thread's stores in shared memory to wgmma and TMA.
BACKSPOOL_DEVICE void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// A warpgroup gives up registers, or takes those that others gave up, until each thread has
/// kCount.
template <int kCount>
BACKSPOOL_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
BACKSPOOL_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// clang-format off
#define SUMS8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                 "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define SUMS32(i) SUMS8(i), SUMS8(i + 8), SUMS8(i + 16), SUMS8(i + 24)
#define TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, " \
               "%" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "
#define FROM_REGISTERS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdd}), \
                       "n"(int{kNMajor})
#define FROM_SHARED "l"(a), "l"(b), "r"(int{add}), "n"(int{kMMajor}), "n"(int{kNMajor})

/// d[64, N] (+)= a[64, 16] b, with `a` in registers. The tile `b` is [N, 16], or if kNMajor,
/// [16, N].
template <int N, bool kNMajor, bool kAdd>
BACKSPOOL_DEVICE void wgmma_rs(float* d, const uint32_t (&a)[4], uint64_t b) {
  if constexpr (N == 16) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, %13, 1, 1, %14;"
                 : SUMS8(0) : FROM_REGISTERS);
  } else if constexpr (N == 32) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {" TEN()
                 "%10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, %21, 1, 1, %22;"
                 : SUMS8(0), SUMS8(8) : FROM_REGISTERS);
  } else if constexpr (N == 64) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" TEN() TEN(1) TEN(2)
                 "%30, %31}, {%32, %33, %34, %35}, %36, %37, 1, 1, %38;"
                 : SUMS32(0) : FROM_REGISTERS);
  } else {
    static_assert(N == 128);
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
                 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5)
                 "%60, %61, %62, %63}, {%64, %65, %66, %67}, %68, %69, 1, 1, %70;"
                 : SUMS32(0), SUMS32(32) : FROM_REGISTERS);
  }
}

/// The same with both in shared memory. The tile `a` is [64, 16], or if kMMajor, [16, 64].
template <int N, bool kMMajor, bool kNMajor>
BACKSPOOL_DEVICE void wgmma_ss(float* d, uint64_t a, uint64_t b, bool add) {
  if constexpr (N == 32) {
    asm volatile("{.reg .pred add; setp.ne.b32 add, %18, 0;"
                 "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {" TEN()
                 "%10, %11, %12, %13, %14, %15}, %16, %17, add, 1, 1, %19, %20;}"
                 : SUMS8(0), SUMS8(8) : FROM_SHARED);
  } else if constexpr (N == 64) {
    asm volatile("{.reg .pred add; setp.ne.b32 add, %34, 0;"
                 "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" TEN() TEN(1) TEN(2)
                 "%30, %31}, %32, %33, add, 1, 1, %35, %36;}"
                 : SUMS32(0) : FROM_SHARED);
  } else if constexpr (N == 128) {
    asm volatile("{.reg .pred add; setp.ne.b32 add, %66, 0;"
                 "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
                 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5)
                 "%60, %61, %62, %63}, %64, %65, add, 1, 1, %67, %68;}"
                 : SUMS32(0), SUMS32(32) : FROM_SHARED);
  } else {
    static_assert(N == 256);
    asm volatile("{.reg .pred add; setp.ne.b32 add, %130, 0;"
                 "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {"
                 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9)
                 TEN(10) TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}, "
                 "%128, %129, add, 1, 1, %131, %132;}"
                 : SUMS32(0), SUMS32(32), SUMS32(64), SUMS32(96) : FROM_SHARED);
  }
}

#undef SUMS8
#undef SUMS32
#undef TEN
#undef FROM_REGISTERS
#undef FROM_SHARED
// clang-format on

#else

BACKSPOOL_DEVICE void wgmma_fence() {}
BACKSPOOL_DEVICE void wgmma_commit() {}
template <int kPending>
BACKSPOOL_DEVICE void wgmma_wait() {}
BACKSPOOL_DEVICE void fence_async_proxy() {}

#endif

/// Keeps the compiler from moving uses of registers across the issue of a wgmma or the wait for it.
template <int N>
BACKSPOOL_DEVICE void fence_registers(float (&registers)[N]) {
#pragma unroll
  for (int i = 0; i < N && BACKSPOOL_HOPPER; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

}  // namespace backspool::gpu
