// The optimizer step: one pass that reads each gradient, weight and state once.

template <class Rule>
void update_run(const kernel::Update& k, int64_t first, int64_t count) {
  UpdateScalars scalars = *k.scalars;
  scalars.learning_rate *= k.rate_factor;
  const float clip = scalars.clip_scale(*k.squared_norm);
  const float decay = k.weight_decay;
  const float* grads = k.grads + first;
  float* weights = k.weights + first;
  float* state1 = k.state1 + first;
  float* state2 = Rule::kStates == 2 ? k.state2 + first : state1;
  constexpr int64_t kStep = 64, kAhead = 256;
  for (int64_t at = 0; at < count; at += kStep) {
    for (int64_t line = at + kAhead; line < at + kAhead + kStep; line += 16) {
      __builtin_prefetch(grads + line, 0, 2), __builtin_prefetch(weights + line, 0, 2);
      __builtin_prefetch(state1 + line, 0, 2), __builtin_prefetch(state2 + line, 0, 2);
    }
    const int64_t end = std::min(at + kStep, count);
#pragma omp simd
    for (int64_t i = at; i < end; ++i) {
      Rule::apply(scalars, decay, grads[i] * clip, weights[i], state1[i], state2[i]);
    }
  }
  if (k.rounded) copy_run(weights, k.rounded.as<BFloat16>() + first, count, false);
}

void run(const kernel::Update& k) {
  if (!std::isfinite(*k.squared_norm)) return;
  visit_rule(k.rule, [&]<class Rule>(Rule) {
    parallel_runs(k.count,
                  [&](int64_t first, int64_t count) { update_run<Rule>(k, first, count); });
  });
}
