// The passes of Muon that are not products. optimizers/muon.cpp puts them together.

void run(const kernel::MuonMomentum& k) {
  const kernel::MuonPatch& patch = k.patch;
  const V clip = splat(patch.scalars->clip_scale(*patch.squared_norm));
  const bool is_finite = std::isfinite(*patch.squared_norm);
  parallel_for(patch.rows, patch.columns, [&](int64_t r) {
    float* direction = patch.direction.as<float>() + r * patch.stride;
    float* momentum = k.momentum + r * patch.columns;
    if (!is_finite) return void(std::fill_n(direction, patch.columns, 0.0F));
    each_vector(patch.columns, [&](auto i) {
      const V grad = i.load(k.grads + r * patch.columns) * clip, old = i.load(momentum);
      const V mean = fma(splat(1 - k.beta), grad - old, old);
      i.store(mean, momentum);
      i.store(fma(splat(k.beta), mean - grad, grad), direction);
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
    float* weights = k.weights + r * patch.columns;
    each_vector(patch.columns, [&](auto i) {
      i.store(fma(step, i.load(direction), kept * i.load(weights)), weights);
    });
    if (k.rounded)
      copy_run(weights, k.rounded.as<BFloat16>() + r * patch.columns, patch.columns, false);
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
