// The passes of Muon that are not products. optimizers/muon.cpp puts them together.

/// Calls `change` with row `r` of one of a patch's arrays, as floats. A bfloat16 row is widened
/// before, and rounded after by that member of `Rounding`.
template <float (Rounding::*kRound)(float) const, class Change>
void change_row(const kernel::MuonPatch& patch, Out array, int64_t r, Change change) {
  const int64_t count = patch.columns;
  if (array.dtype == DType::float32) return change(array.as<float>() + r * count);
  BFloat16* narrow = array.as<BFloat16>() + r * count;
  float* wide = thread_buffer(count);
  copy_run(narrow, wide, count, false);
  change(wide);
  const uint32_t counter = patch.counter(r * count);
#pragma omp simd
  for (int64_t i = 0; i < count; ++i)
    narrow[i].bits = high_half((Rounding(counter + static_cast<uint32_t>(i)).*kRound)(wide[i]));
}

void run(const kernel::MuonMomentum& k) {
  const kernel::MuonPatch& patch = k.patch;
  const V clip = splat(patch.scalars->clip_scale(*patch.squared_norm));
  const bool is_finite = std::isfinite(*patch.squared_norm);
  const bool is_narrow = k.grads.dtype == DType::bfloat16;
  parallel_for(patch.rows, patch.columns, [&](int64_t r) {
    float* direction = patch.direction.as<float>() + r * patch.stride;
    if (!is_finite) return void(std::fill_n(direction, patch.columns, 0.0F));
    const int64_t first = r * patch.columns;
    change_row<&Rounding::of_state>(patch, k.momentum, r, [&](float* momentum) {
      each_vector(patch.columns, [&](auto i) {
        const V grad = clip * (is_narrow ? i.load(k.grads.as<BFloat16>() + first)
                                         : i.load(k.grads.as<float>() + first));
        const V old = i.load(momentum);
        const V mean = fma(splat(1 - k.beta), grad - old, old);
        i.store(mean, momentum);
        i.store(fma(splat(k.beta), mean - grad, grad), direction);
      });
    });
  });
}

void run(const kernel::MuonStep& k) {
  const kernel::MuonPatch& patch = k.patch;
  if (!std::isfinite(*patch.squared_norm)) return;
  const float rate = patch.scalars->learning_rate * k.rate_factor;
  const V kept = splat(1 - rate * k.weight_decay), step = splat(-rate * k.step_factor);
  parallel_for(patch.rows, patch.columns, [&](int64_t r) {
    const float* direction = patch.direction.as<float>() + r * patch.stride;
    change_row<&Rounding::of_weight>(patch, k.weights, r, [&](float* weights) {
      each_vector(patch.columns, [&](auto i) {
        i.store(fma(step, i.load(direction), kept * i.load(weights)), weights);
      });
      if (k.rounded)
        copy_run(weights, k.rounded.as<BFloat16>() + r * patch.columns, patch.columns, false);
    });
  });
}

void run(const kernel::NormalizeRows& k) {
  for (int64_t r = 0; r < k.rows; ++r) {
    const Out row{k.x.as<float>() + r * k.columns};
    float squares = 0;
    run(kernel::Sum{.x = row, .out = {{&squares}}, .count = k.columns, .squares = true});
    const float scale = 1 / std::max(std::sqrt(squares), k.least);
    run(kernel::Map{.a = row, .out = row, .count = k.columns, .scale = scale});
  }
}
