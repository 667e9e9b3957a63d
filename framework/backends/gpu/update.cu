// The optimizer step: one pass that reads each gradient, weight and state once. This file is
// compiled without fused multiply-adds, so that it agrees with the CPU to the bit.
#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {
namespace {

template <class Rule, int N>
__global__ void update(kernel::Update k) {
  using Floats = Pack<float, N>;
  pdl_wait();
  const int64_t i = thread_index() * N;
  if (i >= k.count) return;
  const Floats grads = Floats::at(k.grads, i);
  Floats weights = Floats::at(k.weights, i);
  Floats state1 = Floats::at(k.state1, i);
  Floats state2 = Rule::kStates == 2 ? Floats::at(k.state2, i) : Floats{};
  if (!isfinite(*k.squared_norm)) return;
  UpdateScalars scalars = *k.scalars;
  scalars.learning_rate *= k.rate_factor;
  const float clip = scalars.clip_scale(*k.squared_norm);
#pragma unroll
  for (int j = 0; j < N; ++j) {
    Rule::apply(scalars, k.weight_decay, grads[j] * clip, weights.words[j], state1.words[j],
                state2.words[j]);
  }
  weights.put(k.weights, i);
  state1.put(k.state1, i);
  if (Rule::kStates == 2) state2.put(k.state2, i);
  if (k.rounded) Pack<bf16, N>::of(weights.words).put(k.rounded.data, i);
}

}  // namespace

void run(Gpu& gpu, const kernel::Update& k) {
  visit_rule(k.rule, [&]<class Rule>(Rule) {
    if (k.count % 4 == 0 && is_aligned(k.grads, k.weights, k.state1, k.state2, k.rounded.data)) {
      return launch_kernel(gpu, update<Rule, 4>, grid_for(k.count / 4, 512), k);
    }
    launch_kernel(gpu, update<Rule, 1>, grid_for(k.count), k);
  });
}

}  // namespace backspool::gpu
