// What surrounds the delta rule: the convolution and the gates before it, and the norm after it.

HWY_INLINE Factor silu(V x) { return first_factor<Activation::swiglu>(x); }

/// A channel's inputs, `back` tokens before one. Null before its sequence.
const float* earlier_channels(const kernel::DeltaInputs& k, const kernel::DeltaRows::Run& run,
                              int64_t token, int64_t back) {
  const DeltaShape& shape = k.shape;
  if (back > k.rows.position_of(run, token)) return nullptr;
  const int64_t within = token - back - run.first;
  if (within >= 0) return k.x.as<float>() + (token - back) * shape.width();
  return run.state + shape.matrix_floats() + (shape.taps - 1 + within) * shape.channels();
}

void convolve(const kernel::DeltaInputs& k, int64_t token, float* out) {
  const int64_t channels = k.shape.channels();
  const kernel::DeltaRows::Run run = k.rows.run_of(token);
  std::fill_n(out, channels, 0.0F);
  for (int64_t tap = 0; tap < k.shape.taps; ++tap) {
    const float* x = earlier_channels(k, run, token, k.shape.taps - 1 - tap);
    const float* weights = k.taps.as<float>() + tap * channels;
    if (x == nullptr) continue;
    each_vector(channels,
                [&](auto i) { i.store(fma(i.load(weights), i.load(x), i.load(out)), out); });
  }
}

float inverse_length(const float* head, int64_t size) {
  return 1 / std::sqrt(dot(head, head, size) + kernel::DeltaInputs::kEps);
}

/// Heads are counted across queries and keys.
float query_scale(const DeltaShape& shape, int64_t head) {
  return head < shape.key_heads ? 1 / std::sqrt(static_cast<float>(shape.key_size)) : 1;
}

kernel::DeltaGates gates_of(const kernel::DeltaInputs& k, int64_t token, int64_t head) {
  const float* b = k.x.as<float>() + token * k.shape.width() + k.shape.gates_at() + head;
  return kernel::DeltaGates::of(*b, b[k.shape.value_heads], k.log_rate.as<float>()[head],
                                k.step_bias.as<float>()[head]);
}

void keep_latest_channels(const kernel::DeltaInputs& k, const kernel::DeltaRows::Run& run) {
  const int64_t channels = k.shape.channels(), count = k.shape.taps - 1;
  for (int64_t i = 0; i < count && run.kept > 0; ++i) {
    const float* from = earlier_channels(k, run, run.first + run.kept - 1, count - 1 - i);
    float* to = run.state + k.shape.matrix_floats() + i * channels;
    from != nullptr ? std::copy_n(from, channels, to) : std::fill_n(to, channels, 0.0F);
  }
}

void run(const kernel::DeltaInputs& k) {
  const DeltaShape& shape = k.shape;
  parallel_for(k.rows.tokens(), 8 * shape.channels(), [&](int64_t token) {
    float* out = k.qkv.as<float>() + token * shape.channels();
    convolve(k, token, out);
    each_vector(shape.channels(), [&](auto i) { i.store(silu(i.load(out)).value, out); });
    for (int64_t head = 0; head < 2 * shape.key_heads; ++head) {
      float* own = out + head * shape.key_size;
      scale_row(own, shape.key_size,
                inverse_length(own, shape.key_size) * query_scale(shape, head));
    }
    for (int64_t head = 0; head < shape.value_heads; ++head) {
      const kernel::DeltaGates gates = gates_of(k, token, head);
      float* own = k.gates + 2 * (token * shape.value_heads + head);
      own[0] = gates.log_decay;
      own[1] = gates.beta;
    }
  });
  parallel_for(k.rows.sequences.count, shape.channels(),
               [&](int64_t i) { keep_latest_channels(k, k.rows.run(i)); });
}

/// Writes the gradient of one token's convolution.
void differentiate_channels(const kernel::DeltaInputsBackward& k, int64_t token, float* d) {
  const DeltaShape& shape = k.forward.shape;
  const int64_t size = shape.key_size;
  const auto buffers = thread_floats(shape.channels(), size);
  float* pre = buffers[0];
  float* y = buffers[1];
  convolve(k.forward, token, pre);
  for (int64_t head = 0; head < 2 * shape.key_heads; ++head) {
    float* dy = d + head * size;
    const int64_t first = token * shape.value_heads + head % shape.key_heads * shape.group();
    for (int64_t g = 0; g < shape.group(); ++g)
      copy_run(k.d.dqk.as<float>() + (2 * (first + g) + head / shape.key_heads) * size, dy, size,
               g > 0);
    each_vector(size, [&](auto i) { i.store(silu(i.load(pre + head * size)).value, y); });
    const float inverse = inverse_length(y, size), along = dot(y, dy, size) * inverse * inverse;
    const V scale = splat(inverse * query_scale(shape, head));
    each_vector(size,
                [&](auto i) { i.store((i.load(dy) - i.load(y) * splat(along)) * scale, dy); });
  }
  std::copy_n(k.d.dv.as<float>() + token * shape.value_width(), shape.value_width(),
              d + 2 * shape.key_width());
  each_vector(shape.channels(), [&](auto i) { i.store(i.load(d) * silu(i.load(pre)).slope, d); });
}

void differentiate_gates(const kernel::DeltaInputsBackward& k, int64_t token) {
  const DeltaShape& shape = k.forward.shape;
  const int64_t heads = shape.value_heads;
  float* db = k.dx.as<float>() + token * shape.width() + shape.gates_at();
  for (int64_t head = 0, at = token * heads; head < heads; ++head, ++at) {
    const kernel::DeltaGates gates = gates_of(k.forward, token, head);
    const float* d = k.d.dgates + 2 * at;
    db[head] = d[1] * (1 - gates.beta);
    db[heads + head] = d[0] * gates.slope;
    k.terms[at] = d[0] * gates.log_decay;
    k.terms[k.forward.rows.tokens() * heads + at] = d[0] * gates.slope;
  }
}

void run(const kernel::DeltaInputsBackward& k) {
  const kernel::DeltaRows& rows = k.forward.rows;
  const DeltaShape& shape = k.forward.shape;
  const int64_t channels = shape.channels(), tokens = rows.tokens();
  const SharedFloats dpre(tokens * channels);
  parallel_for(tokens, 16 * channels, [&](int64_t token) {
    differentiate_channels(k, token, dpre.data() + token * channels);
    differentiate_gates(k, token);
  });
  const BandSums sums(tokens, shape.taps * channels, k.dtaps);
  parallel_for(sums.bands(), 32 * channels, [&](int64_t band) {
    float* dtaps = k.dtaps ? sums.start(band) : nullptr;
    for (int64_t token = sums.first_row(band); token < sums.first_row(band + 1); ++token) {
      const float* x = k.forward.x.as<float>() + token * shape.width();
      float* dx = k.dx.as<float>() + token * shape.width();
      std::fill_n(dx, channels, 0.0F);
      for (int64_t ahead = 0, later = token; ahead < shape.taps && later < tokens;
           ++ahead, ++later) {
        if (rows.position_of(rows.run_of(later), later) < ahead) break;
        const int64_t tap = (shape.taps - 1 - ahead) * channels;
        const float* weights = k.forward.taps.as<float>() + tap;
        const float* d = dpre.data() + later * channels;
        each_vector(channels, [&](auto i) {
          i.store(fma(i.load(weights), i.load(d), i.load(dx)), dx);
          if (dtaps != nullptr)
            i.store(fma(i.load(x), i.load(d), i.load(dtaps + tap)), dtaps + tap);
        });
      }
    }
  });
  if (k.dtaps) sums.finish();
}

/// Calls `body(its first element in x, the same in z, 1 / its root mean square)` for each head.
template <class Body>
void each_gated_head(const kernel::GatedNorm& k, Body body) {
  const int64_t size = k.shape.value_size, heads = k.shape.value_heads;
  parallel_for(k.tokens * heads, 8 * size, [&](int64_t item) {
    const float* x = k.x.as<float>() + item * size;
    body(item * size, item / heads * k.shape.width() + item % heads * size,
         1 / std::sqrt(dot(x, x, size) / static_cast<float>(size) + k.eps));
  });
}

void run(const kernel::GatedNorm& k) {
  each_gated_head(k, [&](int64_t at, int64_t gate_at, float inverse) {
    each_vector(k.shape.value_size, [&](auto i) {
      const V normed = i.load(k.x.as<float>() + at) * splat(inverse) * i.load(k.gain.as<float>());
      i.store(normed * silu(i.load(k.z.as<float>() + gate_at)).value, k.y.as<float>() + at);
    });
  });
}

void run(const kernel::GatedNormBackward& k) {
  const kernel::GatedNorm& f = k.forward;
  const int64_t size = f.shape.value_size;
  each_gated_head(f, [&](int64_t at, int64_t gate_at, float inverse) {
    const float* x = f.x.as<float>() + at;
    float* dx = k.dx.as<float>() + at;
    each_vector(size, [&](auto i) {
      const V normed = i.load(x) * splat(inverse), gain = i.load(f.gain.as<float>());
      const V dy = i.load(k.dy.as<float>() + at);
      const Factor gate = silu(i.load(f.z.as<float>() + gate_at));
      i.store(dy * normed * gain * gate.slope, k.dz.as<float>() + gate_at);
      if (k.gain_terms) i.store(dy * normed * gate.value, k.gain_terms.as<float>() + at);
      i.store(dy * gain * gate.value * splat(inverse), dx);
    });
    const V along = splat(dot(dx, x, size) * inverse * inverse / static_cast<float>(size));
    each_vector(size, [&](auto i) { i.store(i.load(dx) - i.load(x) * along, dx); });
  });
}
