// Hopper's Tensor Memory Accelerator (TMA). One thread asks for a whole tile, which the TMA unit
// then copies into shared memory, swizzled, while every thread does other work. It counts the bytes
// that have arrived on an mbarrier, for which the tile's readers wait.
#pragma once

#include <cuda.h>

#include <array>

#include "framework/backends/gpu/cuda/tensor_cores.cuh"

namespace backspool::gpu {

/// Describes a bfloat16 array of four axes, innermost first, to be copied in boxes of
/// `rows` x `columns` into a panel of a SharedTile. What lies outside the array arrives as zeros.
inline CUtensorMap make_tensor_map(const void* data, std::array<int64_t, 4> sizes,
                                   std::array<int64_t, 3> strides, int rows, int columns) {
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "finding the TMA driver function");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  cuuint64_t extents[4], stride_bytes[3];
  std::copy(sizes.begin(), sizes.end(), extents);
  std::transform(strides.begin(), strides.end(), stride_bytes, [](int64_t s) { return 2 * s; });
  const cuuint32_t box[4] = {static_cast<cuuint32_t>(columns), static_cast<cuuint32_t>(rows), 1, 1};
  const cuuint32_t steps[4] = {1, 1, 1, 1};
  const CUtensorMapSwizzle swizzle = columns == 64   ? CU_TENSOR_MAP_SWIZZLE_128B
                                     : columns == 32 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                     : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 4, const_cast<void*>(data), extents,
             stride_bytes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue, "making a tensor map");
  return map;
}

#if BACKSPOOL_HOPPER

/// A barrier in shared memory. A phase ends when all have arrived and all expected bytes are in.
struct Mbarrier {
  uint32_t address;

  BACKSPOOL_DEVICE void initialize(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }
  /// Shows initialised barriers to TMA and to other blocks.
  BACKSPOOL_DEVICE static void fence_initialization() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  BACKSPOOL_DEVICE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  /// Once for a whole warp.
  BACKSPOOL_DEVICE void arrive_as_warp() const {
    __syncwarp();
    if (threadIdx.x % kWarp == 0) arrive();
  }
  /// Arrives at the same barrier of a block in this cluster.
  BACKSPOOL_DEVICE void arrive_in(int block) const {
    asm volatile(
        "{.reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(address),
        "r"(block)
        : "memory");
  }
  BACKSPOOL_DEVICE void arrive_and_expect(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  /// Waits for the end of a phase, counted from 0. Phase -1 has always ended.
  BACKSPOOL_DEVICE void wait(int phase) const {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again;}" ::"r"(address),
        "r"(phase & 1)
        : "memory");
  }
};

BACKSPOOL_DEVICE Mbarrier mbarrier(uint64_t& word) { return {shared_address(&word)}; }

/// Starts copying the box at these coordinates.
BACKSPOOL_DEVICE void tma_load(uint32_t to, const CUtensorMap& from, Mbarrier done, int column,
                               int row, int third = 0, int fourth = 0) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
      "l"(&from), "r"(done.address), "r"(column), "r"(row), "r"(third), "r"(fourth)
      : "memory");
}

/// The same, for a matrix that is read once: the L2 cache evicts it first, so activations and code
/// stay. `cp.async` takes such a hint too, but the ptxas of CUDA 13.1 and 13.3 can miscompile it.
BACKSPOOL_DEVICE void tma_load_once(uint32_t to, const CUtensorMap& from, Mbarrier done, int column,
                                    int row) {
  constexpr uint64_t kEvictFirst = 0x12f0'0000'0000'0000;  // As `createpolicy` encodes it.
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %5}], [%2], %6;" ::"r"(to),
      "l"(&from), "r"(done.address), "r"(column), "r"(row), "r"(0), "l"(kEvictFirst)
      : "memory");
}

/// A multicast load: one read of the L2 cache fills both blocks of a cluster of two.
BACKSPOOL_DEVICE void tma_load_multicast(uint32_t to, const CUtensorMap& from, Mbarrier done,
                                         int column, int row, int third) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%3, %4, %7, %5}], [%2], %6;" ::"r"(to),
      "l"(&from), "r"(done.address), "r"(column), "r"(row), "r"(0), "h"(uint16_t{3}), "r"(third)
      : "memory");
}

/// Starts moving a box into the L2 cache.
BACKSPOOL_DEVICE void tma_prefetch(const CUtensorMap& from, int column, int row, int third,
                                   int fourth) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&from),
               "r"(column), "r"(row), "r"(third), "r"(fourth));
}

BACKSPOOL_DEVICE void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

BACKSPOOL_DEVICE void tma_load_bytes(uint32_t to, const void* from, int bytes, Mbarrier done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(done.address)
      : "memory");
}

/// Starts storing floats from shared memory, or adding them to those in device memory.
BACKSPOOL_DEVICE void tma_store_floats(void* to, uint32_t from, int bytes, bool add) {
  if (add) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
        "r"(from), "r"(bytes)
        : "memory");
  } else {
    asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
                 "r"(bytes)
                 : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
/// Waits until this thread's stores have read their shared memory,
BACKSPOOL_DEVICE void tma_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}
/// and until they are done.
BACKSPOOL_DEVICE void tma_wait_written() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

#endif

}  // namespace backspool::gpu
