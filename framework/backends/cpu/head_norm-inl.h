// QK-norm: y = gain * x / rms(x) for each query head and each key head, and with no gain for
// any value heads. With n = x / rms(x),
//
//   dgain = the sum of dy * n      dx = (gain * dy - n * mean(gain * dy * n)) / rms(x)

float inverse_rms(const float* x, int64_t size, float eps) {
  return 1 / std::sqrt(dot(x, x, size) / static_cast<float>(size) + eps);
}

template <class Index>
HWY_INLINE V head_gain(Index i, const float* gain, V offset) {
  return gain != nullptr ? i.load(gain) + offset : splat(1);
}

void normalize_heads(const kernel::Attention& k) {
  const V offset = splat(k.norm.gain_offset);
  const int64_t size = k.shape.head_size, width = k.norm.width(k.shape);
  const int64_t values = k.shape.query_width() + k.shape.kv_width();
  parallel_for(k.batch * k.length, width, [&](int64_t row) {
    float* heads = k.qkv.as<float>() + row * k.shape.qkv_width();
    if (k.norm.inputs) copy_run(heads, k.norm.inputs.as<float>() + row * width, width, false);
    for (int64_t at = 0; at < width; at += size) {
      const In gain = at < k.shape.query_width() ? k.norm.query_gain
                      : at < values              ? k.norm.key_gain
                                                 : In();
      float* x = heads + at;
      const V scale = splat(inverse_rms(x, size, k.norm.eps));
      each_vector(size, [&](auto i) {
        i.store(i.load(x) * scale * head_gain(i, gain.as<float>(), offset), x);
      });
    }
  });
}

void run(const kernel::HeadNormBackward& k) {
  const V offset = splat(k.norm.gain_offset);
  const int64_t size = k.shape.head_size, width = k.norm.width(k.shape);
  const int64_t values = k.shape.query_width() + k.shape.kv_width();
  const auto take_back = [&](Range columns, const float* gain, Target dgain) {
    const BandSums sums(k.rows, size, dgain);
    parallel_for(sums.bands(), 32 * columns.count(), [&](int64_t band) {
      float* sum = sums.start(band);
      for (int64_t row = sums.first_row(band); row < sums.first_row(band + 1); ++row) {
        for (int64_t at = columns.first; at < columns.end; at += size) {
          const float* x = k.norm.inputs.as<float>() + row * width + at;
          float* d = k.dqkv.as<float>() + row * k.shape.qkv_width() + at;
          const V scale = splat(inverse_rms(x, size, k.norm.eps));
          V along = splat(0);
          each_vector(size, [&](auto i) {
            const V product = i.load(d) * i.load(x) * scale;
            along = fma(product, head_gain(i, gain, offset), along);
            if (sum != nullptr) i.store(i.load(sum) + product, sum);
          });
          const V mean = splat(sum_of(along) / static_cast<float>(size)) * scale;
          each_vector(size, [&](auto i) {
            i.store((i.load(d) * head_gain(i, gain, offset) - i.load(x) * mean) * scale, d);
          });
        }
      }
    });
    sums.finish();
  };
  take_back({0, k.shape.query_width()}, k.norm.query_gain.as<float>(), k.dquery_gain);
  take_back({k.shape.query_width(), values}, k.norm.key_gain.as<float>(), k.dkey_gain);
  if (k.norm.has_values) take_back({values, width}, nullptr, {});
}
