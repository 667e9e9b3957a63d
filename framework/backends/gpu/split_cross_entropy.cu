// The vocabulary-parallel loss, where ranks share the classes. A block takes a row.
#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {
namespace {

constexpr unsigned kThreads = 512;

__global__ void __launch_bounds__(kThreads) summarize(kernel::SummarizeLogits k) {
  pdl_wait();
  const auto logit = [&](int64_t c) { return load(k.logits, blockIdx.x * k.columns + c); };
  ArgMax best;
  for (int c = threadIdx.x; c < k.classes; c += kThreads) best.raise(ArgMax::of(logit(c), c));
  best = best.best_of_row();
  const float top = logit(best.index());
  float total = 0;
  for (int c = threadIdx.x; c < k.classes; c += kThreads) total += expf(logit(c) - top);
  total = row_reduce(total);
  const int64_t target = k.targets[blockIdx.x] - k.first_class;
  if (threadIdx.x != 0) return;
  k.summaries[blockIdx.x] = {top, total, target >= 0 && target < k.classes ? logit(target) : 0,
                             float(k.first_class + best.index())};
}

__global__ void __launch_bounds__(kThreads) finish_loss(kernel::SplitCrossEntropy split) {
  pdl_wait();
  const kernel::CrossEntropy& k = split.own;
  const auto all = LogitSummary::joined(split.summaries + blockIdx.x, split.parts, k.rows);
  const int target = k.targets[blockIdx.x];
  if (threadIdx.x == 0) {
    k.losses[blockIdx.x] = target < 0 ? 0 : logf(all.sum_exp) + (all.max - all.target);
    if (k.argmax != nullptr) k.argmax[blockIdx.x] = all.argmax;
  }
  for (int c = threadIdx.x; k.write_gradient && c < k.columns; c += kThreads) {
    const int64_t at = blockIdx.x * k.columns + c;
    const float error =
        expf(load(k.logits, at) - all.max) / all.sum_exp - (split.first_class + c == target);
    store(k.logits, at, target < 0 || c >= k.classes ? 0 : k.scale_of(blockIdx.x) * error);
  }
}

}  // namespace

void run(Gpu& gpu, const kernel::SummarizeLogits& k) {
  launch_kernel(gpu, summarize, {dim3(k.rows), kThreads}, k);
}

void run(Gpu& gpu, const kernel::SplitCrossEntropy& k) {
  launch_kernel(gpu, finish_loss, {dim3(k.own.rows), kThreads}, k);
}

}  // namespace backspool::gpu
