// The MLP's activations.

template <Activation kKind>
HWY_INLINE Gate gate_of(V x) {
  const V one = splat(1);
  if constexpr (kKind == Activation::swiglu) {
    const V s = sigmoid(x);
    return {s, s * (one - s)};
  } else if constexpr (kKind == Activation::gelu_tanh || kKind == Activation::geglu) {
    return gelu_tanh_gate(x);
  } else {
    static_assert(kKind == Activation::gelu_erf);
    // The normal distribution's tail by Abramowitz and Stegun 26.2.17, within 7.5e-8.
    const V density = splat(0.3989422804F) * exp(splat(-0.5F) * x * x);
    const V t = one / fma(hn::Abs(x), splat(0.2316419F), one);
    V series = fma(splat(1.330274429F), t, splat(-1.821255978F));
    series = fma(series, t, splat(1.781477937F));
    series = fma(series, t, splat(-0.356563782F));
    const V tail = density * t * fma(series, t, splat(0.319381530F));
    return {hn::IfThenElse(x < splat(0), tail, one - tail), density};
  }
}

/// A factor of an activation's output, and its derivative.
struct Factor {
  V value, slope;
};

/// The only one, or that of a gate.
template <Activation kKind>
HWY_INLINE Factor first_factor(V x) {
  if constexpr (kKind == Activation::clamped_swiglu) {
    const auto is_past = x > splat(kSwigluLimit);
    const V steep = hn::IfThenElse(is_past, splat(kSwigluLimit), x) * splat(kSwigluSteepness);
    const Factor silu = first_factor<Activation::swiglu>(steep);
    return {silu.value * splat(1 / kSwigluSteepness), hn::IfThenZeroElse(is_past, silu.slope)};
  } else {
    const Gate gate = gate_of<kKind>(x);
    return {x * gate.value, fma(x, gate.slope, gate.value)};
  }
}

/// That of a gated activation's value.
template <Activation kKind>
HWY_INLINE Factor second_factor(V x) {
  if constexpr (kKind != Activation::clamped_swiglu) return {x, splat(1)};
  const auto is_past = hn::Abs(x) > splat(kSwigluLimit);
  return {hn::IfThenElse(is_past, hn::CopySign(splat(kSwigluLimit), x), x) + splat(1),
          hn::IfThenZeroElse(is_past, splat(1))};
}

template <class Body>
void with_activation(Activation kind, Body body) {
  using enum Activation;
  switch (kind) {
    case swiglu:
      return body(std::integral_constant<Activation, swiglu>());
    case geglu:
      return body(std::integral_constant<Activation, geglu>());
    case clamped_swiglu:
      return body(std::integral_constant<Activation, clamped_swiglu>());
    case gelu_tanh:
      return body(std::integral_constant<Activation, gelu_tanh>());
    case gelu_erf:
      return body(std::integral_constant<Activation, gelu_erf>());
  }
}

template <Activation kKind>
void activate_row(const float* pre, float* out, int64_t hidden) {
  each_vector(hidden, [&](auto i) {
    V y = first_factor<kKind>(i.load(pre)).value;
    if constexpr (inputs_per_output(kKind) == 2)
      y *= second_factor<kKind>(i.load(pre + hidden)).value;
    i.store(y, out);
  });
}

/// `out` holds the output's gradient on entry, and the output on return.
template <Activation kKind>
void activate_row_backward(float* pre, float* out, int64_t hidden) {
  each_vector(hidden, [&](auto i) {
    const V dout = i.load(out);
    const Factor first = first_factor<kKind>(i.load(pre));
    V y = first.value;
    V dx = dout * first.slope;
    if constexpr (inputs_per_output(kKind) == 2) {
      const Factor second = second_factor<kKind>(i.load(pre + hidden));
      i.store(dout * y * second.slope, pre + hidden);
      dx *= second.value;
      y *= second.value;
    }
    i.store(dx, pre);
    i.store(y, out);
  });
}

void run(const kernel::MlpUp& k) {
  const int64_t wide = k.hidden * inputs_per_output(k.activation);
  const bool in_place = !k.pre && wide == k.hidden;
  const SharedFloats temporary(k.pre || in_place ? 0 : k.rows * wide);
  float* pre = k.pre ? k.pre.as<float>() : in_place ? k.out.as<float>() : temporary.data();
  run(k.product({pre}), [&](Range rows) {
    with_activation(k.activation, [&](auto kind) {
      for (int64_t r = rows.first; r < rows.end; ++r) {
        activate_row<kind>(pre + r * wide, k.out.as<float>() + r * k.hidden, k.hidden);
      }
    });
  });
}

void run(const kernel::MlpDownBackward& k) {
  const int64_t wide = k.hidden * inputs_per_output(k.activation);
  const SharedFloats temporary(k.out ? 0 : k.rows * k.hidden);
  float* out = k.out ? k.out.as<float>() : temporary.data();
  run(k.product({out}), [&](Range rows) {
    with_activation(k.activation, [&](auto kind) {
      for (int64_t r = rows.first; r < rows.end; ++r) {
        activate_row_backward<kind>(k.pre.as<float>() + r * wide, out + r * k.hidden, k.hidden);
      }
    });
  });
  if (k.dbias)
    run(kernel::ColumnSum{
        .x = k.pre, .out = k.dbias, .rows = k.rows, .columns = wide, .groups = k.groups});
}
