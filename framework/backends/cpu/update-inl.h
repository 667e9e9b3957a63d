// The optimizer step: one pass that reads each gradient, weight and state once.

template <class Rule>
HWY_INLINE void update_narrow(const UpdateScalars& scalars, float decay, float grad,
                              uint32_t counter, BFloat16& weight, BFloat16& state1,
                              BFloat16& state2) {
  auto wide = static_cast<float>(weight);
  auto first = static_cast<float>(state1), second = static_cast<float>(state2);
  Rule::apply(scalars, decay, grad, wide, first, second);
  const Rounding rounding(counter);
  weight.bits = high_half(rounding.of_weight(wide));
  state1.bits = high_half(rounding.of_state(first));
  if (Rule::kStates == 2) state2.bits = high_half(rounding.of_state(second));
}

template <class Rule, class T>
void update_run(const kernel::Update& k, int64_t first, int64_t count) {
  UpdateScalars scalars = *k.scalars;
  scalars.learning_rate *= k.rate_factor;
  const float clip = scalars.clip_scale(*k.squared_norm);
  const float decay = k.weight_decay;
  const uint32_t counter = scalars.rounding_key + k.rounding_key + static_cast<uint32_t>(first);
  const T* grads = k.grads.as<T>() + first;
  T* weights = k.weights.as<T>() + first;
  T* state1 = k.state1.as<T>() + first;
  T* state2 = Rule::kStates == 2 ? k.state2.as<T>() + first : state1;
  constexpr int kLine = 64 / sizeof(T), kStep = 4 * kLine, kAhead = 16 * kLine;
  for (int at = 0; at < count; at += kStep) {
    for (int line = at + kAhead; line < at + kAhead + kStep; line += kLine) {
      __builtin_prefetch(grads + line, 0, 2);
      __builtin_prefetch(weights + line, 0, 2);
      __builtin_prefetch(state1 + line, 0, 2);
      __builtin_prefetch(state2 + line, 0, 2);
    }
    const int end = std::min(at + kStep, static_cast<int>(count));
#pragma omp simd
    for (int i = at; i < end; ++i) {
      if constexpr (std::is_same_v<T, float>) {
        Rule::apply(scalars, decay, grads[i] * clip, weights[i], state1[i], state2[i]);
      } else {
        update_narrow<Rule>(scalars, decay, static_cast<float>(grads[i]) * clip, counter + i,
                            weights[i], state1[i], state2[i]);
      }
    }
  }
  if (k.rounded) copy_run(weights, k.rounded.as<BFloat16>() + first, count, false);
}

void run(const kernel::Update& k) {
  if (!std::isfinite(*k.squared_norm)) return;
  visit_rule(k.rule, [&]<class Rule>(Rule) {
    const bool is_narrow = k.weights.dtype == DType::bfloat16;
    const auto update = is_narrow ? update_run<Rule, BFloat16> : update_run<Rule, float>;
    parallel_runs(k.count, [&](int64_t first, int64_t count) { update(k, first, count); });
  });
}
