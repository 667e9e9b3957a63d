// LoRA's thin products, for any GPU. With many rows they are ordinary products, by a dense copy of
// B. With few, as in decoding, their cost is latency, so each is one kernel that reads the parts
// where they lie, and of a stack only each row's own slot.
#include "framework/backends/gpu/adapter.cuh"
#include "framework/backends/gpu/vendor.h"

namespace backspool::gpu {
namespace {

constexpr int kMostRows = 128, kRanksEach = 4, kDownThreads = 256;

/// The part that has this column. With a stack's `slots`, columns are counted as in one slot.
BACKSPOOL_DEVICE int part_of_column(const kernel::Diagonal& up, int column, int slots = 1) {
  int part = 0;
  while (part + 1 < up.count && column * slots >= up.parts[part + 1].first_rank) ++part;
  return part;
}

/// The index in a part of element `i` of the dense matrix, or -1 where that is a zero.
BACKSPOOL_DEVICE int64_t place_in(const kernel::Diagonal::Part& part, int64_t i, int rank) {
  const int64_t row = i / rank - part.first_output;
  return row >= 0 && row < part.outputs ? row * part.rank + (i % rank - part.first_rank) : -1;
}

__global__ void assemble(const __grid_constant__ kernel::Diagonal up, Out dense, int64_t count) {
  pdl_wait();
  const int64_t i = thread_index();
  if (i >= count) return;
  const auto& part = up.parts[part_of_column(up, i % up.rank)];
  const int64_t place = place_in(part, i, up.rank);
  store(dense, i, place < 0 ? 0 : load(part.matrix, place));
}

__global__ void take_parts(const __grid_constant__ kernel::AdapterUpBackward k,
                           const float* dense) {
  pdl_wait();
  const int64_t i = thread_index();
  if (i >= k.outputs * k.up.rank) return;
  const int part = part_of_column(k.up, i % k.up.rank);
  const int64_t place = place_in(k.up.parts[part], i, k.up.rank);
  if (place >= 0 && k.dparts[part]) write(k.dparts[part], place, dense[i]);
}

__global__ void scale_ranks(const __grid_constant__ kernel::Diagonal up, Out u, int64_t count) {
  pdl_wait();
  const int64_t i = thread_index();
  if (i >= count) return;
  const int column = i % up.rank, part = part_of_column(up, column), slot = up.slot_of(i / up.rank);
  const bool is_own = (column - up.parts[part].first_rank) * up.slots / up.parts[part].rank == slot;
  store(u, i, is_own ? load(u, i) * up.scale_of(part, slot) : 0);
}

/// A block finds a few of one row's own columns of u, and zeroes the same ones of the other slots.
template <class T, int N>
__global__ void __launch_bounds__(kDownThreads)
    project_down(const __grid_constant__ kernel::AdapterDown k) {
  __shared__ float of_warp[kRanksEach][kDownThreads / kWarp];
  const kernel::Diagonal& up = k.up;
  const int row = blockIdx.y, last = up.rank / up.slots - 1;
  const auto column_of = [&](int own, int slot) {
    const auto& part = up.parts[part_of_column(up, own, up.slots)];
    return part.first_rank + own + (slot * part.rank - part.first_rank) / up.slots;
  };
  pdl_launch_dependents();
#if BACKSPOOL_HOPPER
  // While the kernels before it end, the grid brings all the weights into the L2 cache.
  const int64_t line = ((row * gridDim.x + blockIdx.x) * kDownThreads + threadIdx.x) * int64_t{128};
  if (line < up.rank * k.inputs * size_of(k.down.dtype))
    asm volatile("prefetch.global.L2 [%0];" ::"l"(k.down.as<char>() + line));
#endif
  pdl_wait_alone();

  const int slot = up.slot_of(row);
  float sums[kRanksEach] = {};
  int64_t starts[kRanksEach];
#pragma unroll
  for (int r = 0; r < kRanksEach; ++r)
    starts[r] = column_of(min(int(blockIdx.x) * kRanksEach + r, last), slot) * k.inputs;
#pragma unroll 4
  for (int p = threadIdx.x * N; p < k.inputs && slot >= 0; p += kDownThreads * N) {
    const auto x = Pack<T, N>::at(k.x.data, row * k.inputs + p);
#pragma unroll
    for (int r = 0; r < kRanksEach; ++r) {
      if constexpr (N == 1) {
        sums[r] += x[0] * load(k.down, starts[r] + p);
      } else {
        const auto weights = Pack<T, N>::at(k.down.data, starts[r] + p);
#pragma unroll
        for (int i = 0; i < N; ++i) sums[r] += x[i] * weights[i];
      }
    }
  }
#pragma unroll
  for (int r = 0; r < kRanksEach; ++r) of_warp[r][threadIdx.x / kWarp] = warp_reduce(sums[r]);
  __syncthreads();
  for (int i = threadIdx.x; i < kRanksEach * up.slots; i += kDownThreads) {
    const int own = blockIdx.x * kRanksEach + i % kRanksEach;
    if (own > last) continue;
    float sum = 0;
    if (i / kRanksEach == slot) {
      for (const float part : of_warp[i % kRanksEach]) sum += part;
      sum *= up.scale_of(part_of_column(up, own, up.slots), slot);
    }
    k.u.as<T>()[row * up.rank + column_of(own, i / kRanksEach)] = T(sum);
  }
}

/// A thread writes one element of the term, on top of the product's bias or old value.
template <class T, int N>
__global__ void write_term(const __grid_constant__ kernel::Matmul k) {
  pdl_wait();
  const int64_t output = thread_index(), row = blockIdx.y;
  if (output >= k.n) return;
  const kernel::Diagonal& up = k.adapter.right;
  const kernel::Diagonal::Part part = up.part_at(output);
  const int slot = up.slot_of(row), each = slot < 0 ? 0 : part.rank / up.slots;
  const int64_t left = row * up.rank + part.first_rank + slot * each;
  const int64_t right = (output - part.first_output) * part.rank + slot * each;
  float sum = k.bias ? load(k.bias, output) : 0;
  for (int p = 0; p < each; p += N) {
    const auto u = Pack<T, N>::at(k.adapter.left.data, left + p);
    if constexpr (N == 1) {
      sum += u[0] * load(part.matrix, right + p);
    } else {
      const auto weights = Pack<T, N>::at(part.matrix.data, right + p);
#pragma unroll
      for (int i = 0; i < N; ++i) sum += u[i] * weights[i];
    }
  }
  write(k.c, row * k.n + output, sum);
}

/// u = product, with the scales and zeros that `up` asks for.
void run_scaled(Gpu& gpu, const kernel::Matmul& product, const kernel::Diagonal& up) {
  const auto is_as_first = [&](const auto& part) { return part.scale == up.parts[0].scale; };
  if (up.ids == nullptr && std::all_of(up.parts, up.parts + up.count, is_as_first) &&
      product.a.dtype == product.b.dtype) {
    return run(gpu, kernel::BatchedMatmul{.first = product, .scale = up.parts[0].scale});
  }
  run(gpu, product);
  const int64_t count = product.m * product.n;
  launch_kernel(gpu, scale_ranks, grid_for(count), up, Out(product.c), count);
}

}  // namespace

Assembled::Assembled(Gpu& gpu, const kernel::Diagonal& up, int64_t outputs, DType dtype)
    : copies_(up.count > 0 && (!up.is_whole(outputs) || up.parts[0].matrix.dtype != dtype)),
      memory_(gpu, copies_ ? bytes_of(dtype, outputs * up.rank) : 0),
      array_(copies_ ? In{memory_.data(), dtype} : up.parts[0].matrix) {
  const int64_t count = copies_ ? outputs * up.rank : 0;
  launch_kernel(gpu, assemble, grid_for(count), up, Out{memory_.data(), dtype}, count);
}

kernel::Matmul after_term(Gpu& gpu, const kernel::Matmul& k) {
  const kernel::LowRank& term = k.adapter;
  const kernel::Diagonal& up = term.right;
  if (k.m <= kMostRows && !term.is_backward) {
    const auto is_packable = [&](const auto& part) {
      return part.rank / up.slots % 8 == 0 && part.matrix.dtype == term.left.dtype &&
             is_aligned(part.matrix.data, term.left.data);
    };
    with_packs(term.left.dtype, std::all_of(up.parts, up.parts + up.count, is_packable),
               [&]<class T>(T, auto n) {
                 launch_kernel(gpu, write_term<T, n>, {dim3(ceil_div(k.n, 128), k.m), 128}, k);
               });
  } else {
    const Assembled right(gpu, up, k.n, term.left.dtype);
    run(gpu, kernel::Matmul{.a = term.left,
                            .b = right.array(),
                            .bias = k.bias,
                            .c = k.c,
                            .m = k.m,
                            .n = k.n,
                            .k = up.rank,
                            .b_transposed = !term.is_backward});
  }
  kernel::Drop in_place = term.drop;
  in_place.x = in_place.out = k.c;
  if (in_place.dropout) run(gpu, in_place);
  kernel::Matmul rest = k;
  rest.adapter = {};
  rest.bias = {};
  rest.c.accumulate = true;
  return rest;
}

void run(Gpu& gpu, const kernel::AdapterDown& k) {
  if (k.rows > kMostRows) {
    const kernel::Matmul product{.a = k.x,
                                 .b = k.down,
                                 .c = {k.u},
                                 .m = k.rows,
                                 .n = k.up.rank,
                                 .k = k.inputs,
                                 .b_transposed = true};
    return run_scaled(gpu, product, k.up);
  }
  const bool is_packable =
      k.inputs % 8 == 0 && k.x.dtype == k.down.dtype && is_aligned(k.x.data, k.down.data);
  const Grid grid{dim3(ceil_div(k.up.rank / k.up.slots, kRanksEach), k.rows), kDownThreads};
  with_packs(k.x.dtype, is_packable,
             [&]<class T>(T, auto n) { launch_kernel(gpu, project_down<T, n>, grid, k); });
}

void run(Gpu& gpu, const kernel::AdapterUpBackward& k) {
  if (gpu.vendor->run(gpu, k)) return;
  const int64_t rank = k.up.rank;
  const Assembled up(gpu, k.up, k.outputs, k.dy.dtype);
  run_scaled(gpu, {.a = k.dy, .b = up.array(), .c = {k.du}, .m = k.rows, .n = rank, .k = k.outputs},
             k.up);
  const bool is_direct = k.up.is_whole(k.outputs) && k.dparts[0];
  const Scratch<float> dense(gpu, is_direct ? 0 : k.outputs * rank);
  run(gpu, kernel::Matmul{.a = k.dy,
                          .b = k.u,
                          .c = is_direct ? k.dparts[0] : Target{{dense.data()}},
                          .m = k.outputs,
                          .n = rank,
                          .k = k.rows,
                          .a_transposed = true});
  if (!is_direct) launch_kernel(gpu, take_parts, grid_for(k.outputs * rank), k, dense.data());
}

}  // namespace backspool::gpu
