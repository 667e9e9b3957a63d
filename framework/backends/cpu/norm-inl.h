// The residual addition and the norm after it. A row stays in the L1 cache between passes.

template <class Kernel>
DropoutStream row_dropout(const Kernel& k, int64_t row) {
  return {k.dropout, row / k.length, 0, row % k.length * k.width};
}

HWY_INLINE V gain_of(V stored, GainForm form) {
  return (stored + splat(form.offset)) * splat(form.scale);
}

template <class Kernel>
HWY_INLINE V sum_scale_of(const Kernel& k) {
  return splat(k.sum_scale ? *k.sum_scale.template as<float>() : 1);
}

/// Returns the row's mean, and 1 over its deviation.
HWY_INLINE std::pair<float, float> normalise(const float* x, float* y, int64_t width, NormKind kind,
                                             float eps, In gain, GainForm form, In bias = {}) {
  V total = splat(0), squares = splat(0);
  if (kind == NormKind::layer) each_vector(width, [&](auto i) { total += i.load(x); });
  const float mean = sum_of(total) / static_cast<float>(width);
  each_vector(width, [&](auto i) {
    const V centred = i.inside(i.load(x) - splat(mean));
    squares = fma(centred, centred, squares);
  });
  const float scale = 1 / std::sqrt(sum_of(squares) / static_cast<float>(width) + eps);
  each_vector(width, [&](auto i) {
    const V shift = bias ? i.load(bias.as<float>()) : splat(0);
    i.store(fma((i.load(x) - splat(mean)) * splat(scale), gain_of(i.load(gain.as<float>()), form),
                shift),
            y);
  });
  return {mean, scale};
}

/// Returns the row of the sum.
const float* add_row(const kernel::AddNorm& k, int64_t row) {
  const float* delta = k.delta.as<float>() + row * k.width;
  if (!k.sum) return delta;
  float* sum = k.sum.as<float>() + row * k.width;
  if (const auto& post = k.post_norm; post.gain) {
    normalise(delta, sum, k.width, NormKind::rms, post.eps, post.gain, post.gain_form);
    delta = sum;
  }
  if (k.delta_bias) {
    const auto* bias = k.delta_bias.as<float>();
    each_vector(k.width, [&](auto i) { i.store(i.load(delta) + i.load(bias), sum); });
    delta = sum;
  }
  if (k.dropout) {
    const DropoutStream dropout = row_dropout(k, row);
    each_vector(k.width, [&](auto i) { i.store(dropout.apply(i.load(delta), i.at), sum); });
    delta = sum;
  }
  if (k.residual) {
    const float* residual = k.residual.as<float>() + row * k.width;
    const V factor = sum_scale_of(k);
    each_vector(k.width,
                [&](auto i) { i.store((i.load(residual) + i.load(delta)) * factor, sum); });
  }
  return sum;
}

void run(const kernel::AddNorm& k) {
  parallel_for(k.rows, 4 * k.width, [&](int64_t row) {
    const auto [mean, scale] = normalise(add_row(k, row), k.y.as<float>() + row * k.width, k.width,
                                         k.kind, k.eps, k.gain, k.gain_form, k.bias);
    if (k.stats == nullptr) return;
    k.stats[2 * row] = mean;
    k.stats[2 * row + 1] = scale;
  });
}

/// With n the normalised row and g = dy * gain: dx = (g - mean(g) - n * mean(g * n)) / deviation.
void add_norm_row_backward(const kernel::AddNormBackward& k, int64_t row, float* dgain,
                           float* dbias) {
  const int64_t first = row * k.width;
  const float* x = k.sum.as<float>() + first;
  const float* dy = k.dy.as<float>() + first;
  const auto* gain = k.gain.as<float>();
  const GainForm form = k.gain_form;
  float* dx = k.dx.as<float>() + first;
  const V mean = splat(k.stats[2 * row]), scale = splat(k.stats[2 * row + 1]);
  V total = splat(0), along = splat(0);
  each_vector(k.width, [&](auto i) {
    const V normed = (i.load(x) - mean) * scale;
    const V d = i.load(dy);
    const V g = d * gain_of(i.load(gain), form);
    total += g;
    along = fma(g, normed, along);
    if (dgain != nullptr) i.store(fma(d * splat(form.scale), normed, i.load(dgain)), dgain);
    if (dbias != nullptr) i.store(d + i.load(dbias), dbias);
  });
  const auto width = static_cast<float>(k.width);
  const V shift = splat(k.kind == NormKind::layer ? sum_of(total) / width : 0);
  const V slope = splat(sum_of(along) / width) * scale;
  const V factor = sum_scale_of(k);
  each_vector(k.width, [&](auto i) {
    const V g = i.load(dy) * gain_of(i.load(gain), form) - shift - (i.load(x) - mean) * slope;
    i.store(fma(g, scale, k.dsum ? i.load(k.dsum.as<float>() + first) : splat(0)) * factor, dx);
  });
  if (!k.dropout) return;
  const DropoutStream dropout = row_dropout(k, row);
  each_vector(k.width, [&](auto i) {
    i.store(dropout.apply(i.load(dx), i.at), k.ddelta.as<float>() + first);
  });
}

void run(const kernel::AddNormBackward& k) {
  const BandSums dgain(k.rows, k.width, k.dgain), dbias(k.rows, k.width, k.dbias);
  const BandSums ddelta_bias(k.rows, k.width, k.ddelta_bias);
  const float* ddelta = (k.dropout ? k.ddelta : k.dx).as<float>();
  parallel_for(dgain.bands(), 128 * k.width, [&](int64_t band) {
    float* gains = dgain.start(band);
    float* biases = dbias.start(band);
    float* delta_biases = ddelta_bias.start(band);
    for (int64_t row = dgain.first_row(band); row < dgain.first_row(band + 1); ++row) {
      add_norm_row_backward(k, row, gains, biases);
      if (delta_biases != nullptr) copy_run(ddelta + row * k.width, delta_biases, k.width, true);
    }
  });
  dgain.finish();
  dbias.finish();
  ddelta_bias.finish();
}
