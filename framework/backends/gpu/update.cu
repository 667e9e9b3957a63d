// The optimizer step: one pass that reads each gradient, weight and state once. Also the sums
// of bfloat16 gradients, which round in the same way. This file is
// compiled without fused multiply-adds, so that it agrees with the CPU to the bit.
#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {
namespace {

template <class Rule, class T, int N>
__global__ void update(kernel::Update k) {
  using Numbers = Pack<T, N>;
  pdl_wait();
  const int64_t i = thread_index() * N;
  if (i >= k.count) return;
  const Numbers grads = Numbers::at(k.grads.data, i);
  const Numbers old_weights = Numbers::at(k.weights.data, i);
  const Numbers old_state1 = Numbers::at(k.state1.data, i);
  const Numbers old_state2 = Rule::kStates == 2 ? Numbers::at(k.state2.data, i) : Numbers{};
  if (!isfinite(*k.squared_norm)) return;
  UpdateScalars scalars = *k.scalars;
  scalars.learning_rate *= k.rate_factor;
  const float clip = scalars.clip_scale(*k.squared_norm);
  float weights[N], state1[N], state2[N];
#pragma unroll
  for (int j = 0; j < N; ++j) {
    weights[j] = old_weights[j];
    state1[j] = old_state1[j];
    state2[j] = old_state2[j];
    Rule::apply(scalars, k.weight_decay, grads[j] * clip, weights[j], state1[j], state2[j]);
    if constexpr (std::is_same_v<T, bf16>) {
      const Rounding rounding(scalars.rounding_key + k.rounding_key + static_cast<uint32_t>(i) + j);
      weights[j] = rounding.of_weight(weights[j]);
      state1[j] = rounding.of_state(state1[j]);
      state2[j] = rounding.of_state(state2[j]);
    }
  }
  Numbers::of(weights).put(k.weights.data, i);
  Numbers::of(state1).put(k.state1.data, i);
  if (Rule::kStates == 2) Numbers::of(state2).put(k.state2.data, i);
  if (k.rounded) Pack<bf16, N>::of(weights).put(k.rounded.data, i);
}

template <class T, int N>
__global__ void accumulate(kernel::Accumulate k) {
  pdl_wait();
  const int64_t i = thread_index() * N;
  if (i >= k.count) return;
  const auto terms = Pack<T, N>::at(k.terms.data, i);
  const auto old = Pack<bf16, N>::at(k.sums.data, i);
  float sums[N];
#pragma unroll
  for (int j = 0; j < N; ++j) sums[j] = add_stochastically(old[j], terms[j], i + j);
  Pack<bf16, N>::of(sums).put(k.sums.data, i);
}

}  // namespace

void run(Gpu& gpu, const kernel::Update& k) {
  const bool are_aligned =
      is_aligned(k.grads.data, k.weights.data, k.state1.data, k.state2.data, k.rounded.data);
  visit_rule(k.rule, [&]<class Rule>(Rule) {
    with_type(k.weights.dtype, [&]<class T>(T) {
      constexpr int kEach = 16 / sizeof(T);
      if (k.count % kEach == 0 && are_aligned)
        return launch_kernel(gpu, update<Rule, T, kEach>, grid_for(k.count / kEach, 2048 / kEach),
                             k);
      launch_kernel(gpu, update<Rule, T, 1>, grid_for(k.count), k);
    });
  });
}

void run(Gpu& gpu, const kernel::Accumulate& k) {
  with_packs(
      k.terms.dtype, k.count % 8 == 0 && is_aligned(k.terms.data, k.sums.data),
      [&]<class T>(T, auto n) { launch_kernel(gpu, accumulate<T, n>, grid_for(k.count / n), k); });
}

}  // namespace backspool::gpu
