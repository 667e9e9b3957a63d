// Fills, copies, and functions of one element at a time.

void run(const kernel::Fill& k) {
  const auto fill = [&]<class T>(T value) {
    parallel_runs(k.count, [&](int64_t first, int64_t count) {
      std::fill_n(k.out.as<T>() + first, count, value);
    });
  };
  if (k.out.dtype == DType::int32) return fill(static_cast<int32_t>(k.value));
  visit_float_type(k.out.dtype, [&]<class T>(T) { fill(T(k.value)); });
}

void run(const kernel::FillNormal& k) {
  visit_float_type(k.out.dtype, [&]<class T>(T) {
    parallel_for(k.count, 16,
                 [&](int64_t i) { k.out.as<T>()[i] = T(k.deviation * random_normal(k.key, i)); });
  });
}

template <class From, class To>
void copy_run(const From* from, To* to, int64_t count, bool accumulate) {
  if constexpr (std::is_same_v<To, float>) {
    each_vector(
        count, [&](auto i) { i.store(accumulate ? i.load(from) + i.load(to) : i.load(from), to); });
  } else if (accumulate) {
    for (int64_t i = 0; i < count; ++i)
      to[i] = To(static_cast<float>(from[i]) + static_cast<float>(to[i]));
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) to[i].bits = To(static_cast<float>(from[i])).bits;
  }
}

void run(const kernel::Copy& k) {
  const int64_t runs = ceil_div(k.columns, kRun);
  visit_float_type(k.from.dtype, [&]<class From>(From) {
    visit_float_type(k.to.dtype, [&]<class To>(To) {
      parallel_for(k.rows * runs, std::min(k.columns, kRun), [&](int64_t i) {
        const int64_t row = i / runs;
        const int64_t first = i % runs * kRun;
        copy_run(k.from.as<From>() + row * k.from_stride + first,
                 k.to.as<To>() + row * k.to_stride + first, std::min(kRun, k.columns - first),
                 k.to.accumulate);
      });
    });
  });
}

/// Of a number that bfloat16 holds exactly.
HWY_INLINE uint16_t high_half(float value) { return std::bit_cast<uint32_t>(value) >> 16; }

/// As kernel::Accumulate, for the elements from `first` on. `terms` starts at that element.
void accumulate_run(const float* terms, BFloat16* sums, int64_t first, int64_t count) {
#pragma omp simd
  for (int64_t i = first; i < first + count; ++i)
    sums[i].bits = high_half(add_stochastically(static_cast<float>(sums[i]), terms[i - first], i));
}

void run(const kernel::Accumulate& k) {
  parallel_runs(k.count, [&](int64_t first, int64_t count) {
    accumulate_run(k.terms.as<float>() + first, k.sums.as<BFloat16>(), first, count);
  });
}

HWY_INLINE V tanh(V x) {
  // Near 0, where the sigmoid's form cancels, the series takes over.
  const V square = x * x;
  const V series =
      fma(fma(splat(-17.0F / 315), square, splat(2.0F / 15)), square, splat(-1.0F / 3));
  return hn::IfThenElse(square < splat(0.02F), fma(series * square, x, x),
                        fma(sigmoid(x + x), splat(2), splat(-1)));
}

HWY_INLINE V capped(V x, float cap) { return splat(cap) * tanh(x * splat(1 / cap)); }

/// The derivative of `capped`, from its output.
HWY_INLINE V cap_slope(V y, float cap) { return fma(y * y, splat(-1 / (cap * cap)), splat(1)); }

/// An activation is x * gate(x), for a gate that rises from 0 to 1.
struct Gate {
  V value, slope;
};

/// (1 + tanh(u)) / 2 is sigmoid(2u).
HWY_INLINE Gate gelu_tanh_gate(V x) {
  constexpr float kLinear = 1.5957691216F, kCubic = kLinear * 0.044715F;
  const V s = sigmoid(x * fma(x * x, splat(kCubic), splat(kLinear)));
  return {s, s * (splat(1) - s) * fma(x * x, splat(3 * kCubic), splat(kLinear))};
}

HWY_INLINE V apply(const kernel::Map& k, V a, V b) {
  using enum kernel::Map::Function;
  const V zero = splat(0);
  switch (k.function) {
    case identity:
      return a;
    case sigmoid:
      return HWY_NAMESPACE::sigmoid(a);
    case tanh:
      return HWY_NAMESPACE::tanh(a);
    case relu:
      return hn::IfThenZeroElse(a < zero, a);
    case add:
      return a + b;
    case subtract:
      return a - b;
    case multiply:
      return a * b;
    case sigmoid_backward:
      return a * b * (splat(1) - b);
    case tanh_backward:
      return a * (splat(1) - b * b);
    case relu_backward:
      return hn::IfThenElseZero(b > zero, a);
    case geglu:
      return a * gelu_tanh_gate(a).value * b;
    case gelu_backward: {
      const Gate gate = gelu_tanh_gate(b);
      return a * fma(b, gate.slope, gate.value);
    }
    case soft_cap:
      return capped(a, k.cap);
    case soft_cap_backward:
      return a * cap_slope(b, k.cap);
  }
  __builtin_unreachable();
}

void run(const kernel::Map& k) {
  const bool is_scalar = k.b && k.b_count == 1;
  const int64_t period = k.b && !is_scalar ? k.b_count : k.count;
  const int64_t runs = ceil_div(period, kRun);
  parallel_for(k.count / period * runs, std::min(period, kRun), [&](int64_t task) {
    const int64_t within = task % runs * kRun;
    const int64_t first = task / runs * period + within;
    const float* a = k.a.as<float>() + first;
    const float* b = k.b ? k.b.as<float>() + (is_scalar ? 0 : within) : a;
    each_vector(std::min(kRun, period - within), [&](auto i) {
      const V value = apply(k, i.load(a), is_scalar ? splat(*b) : i.load(b));
      i.store(splat(k.scale) * value, k.out.as<float>() + first);
    });
  });
}

void run(const kernel::Drop& k) {
  parallel_for(k.rows, k.columns, [&](int64_t r) {
    const DropoutStream mask(k.dropout, r / k.length, 0, r % k.length * k.width + k.first_column);
    float* out = k.out.as<float>() + r * k.columns;
    each_vector(k.columns, [&](auto i) {
      const V kept = mask.apply(i.load(k.x.as<float>() + r * k.columns), i.at);
      i.store(k.out.accumulate ? kept + i.load(out) : kept, out);
    });
  });
}
