// The gradient of attention's sinks. Their forward pass is a term in each softmax's sum.
#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {
namespace {

/// A warp takes one head of one token.
__global__ void sink_terms(kernel::SinksBackward k, float* terms) {
  pdl_wait();
  const int64_t heads = k.shape.heads, size = k.shape.head_size, item = thread_index() / kWarp;
  const int64_t token = item / heads, head = item % heads;
  if (token >= k.batch * k.length) return;
  float sum = 0;
  for (int64_t i = item * size + threadIdx.x % kWarp; i < (item + 1) * size; i += kWarp)
    sum += load(k.out, i) * load(k.dout, i);
  sum = warp_reduce(sum);
  const float all = k.log_sum_exp[(token / k.length * heads + head) * k.length + token % k.length];
  if (threadIdx.x % kWarp == 0) terms[item] = -expf(load(k.sinks, head) - all) * sum;
}

}  // namespace

void run(Gpu& gpu, const kernel::SinksBackward& k) {
  const int64_t tokens = k.batch * k.length;
  const Scratch<float> terms(gpu, tokens * k.shape.heads);
  launch_kernel(gpu, sink_terms, grid_for(tokens * k.shape.heads * kWarp), k, terms.data());
  run(gpu, kernel::ColumnSum{
               .x = {terms.data()}, .out = k.dsinks, .rows = tokens, .columns = k.shape.heads});
}

}  // namespace backspool::gpu
