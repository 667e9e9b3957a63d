// Kernels that pass over their arrays once.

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

void run(const kernel::Increment& k) { *k.counter += k.amount; }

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

HWY_INLINE V tanh(V x) {
  // Near 0, where the sigmoid's form cancels, the series takes over.
  const V square = x * x;
  const V series =
      fma(fma(splat(-17.0F / 315), square, splat(2.0F / 15)), square, splat(-1.0F / 3));
  return hn::IfThenElse(square < splat(0.02F), fma(series * square, x, x),
                        fma(sigmoid(x + x), splat(2), splat(-1)));
}

HWY_INLINE V apply(kernel::Map::Function function, V a, V b) {
  using enum kernel::Map::Function;
  const V zero = splat(0);
  switch (function) {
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
      break;
  }
  return hn::IfThenElseZero(b > zero, a);
}

void run(const kernel::Map& k) {
  const int64_t period = k.b ? k.b_count : k.count;
  const int64_t runs = ceil_div(period, kRun);
  parallel_for(k.count / period * runs, std::min(period, kRun), [&](int64_t task) {
    const int64_t within = task % runs * kRun;
    const int64_t first = task / runs * period + within;
    const float* a = k.a.as<float>() + first;
    const float* b = k.b ? k.b.as<float>() + within : a;
    each_vector(std::min(kRun, period - within), [&](auto i) {
      i.store(splat(k.scale) * apply(k.function, i.load(a), i.load(b)), k.out.as<float>() + first);
    });
  });
}

void run(const kernel::Sum& k) {
  const int64_t runs = ceil_div(k.count, kRun);
  const SharedFloats partial(runs);
  parallel_runs(k.count, [&](int64_t first, int64_t count) {
    // Several streams at once hide the latency of the additions, and of the memory.
    constexpr int kStreams = 4;
    const float* x = k.x.as<float>() + first;
    const int64_t each = count / kStreams / kLanes * kLanes;
    V sums[kStreams] = {splat(0), splat(0), splat(0), splat(0)};
    const auto add = [&](V& sum, V v) { sum = fma(v, k.squares ? v : splat(1), sum); };
    for (int64_t at = 0; at < each; at += kLanes) {
#pragma GCC unroll 4
      for (int s = 0; s < kStreams; ++s) {
        __builtin_prefetch(x + kRun + s * each + at, 0, 2);
        add(sums[s], widen(x + s * each + at));
      }
    }
    each_vector(count - kStreams * each,
                [&](auto i) { add(sums[0], i.load(x + kStreams * each)); });
    partial.data()[first / kRun] = sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
  });
  double total = 0;
  for (int64_t i = 0; i < runs; ++i) total += partial.data()[i];
  float& out = *k.out.as<float>();
  out = static_cast<float>(total * k.scale + (k.out.accumulate ? out : 0));
}

/// Sums over rows, gathered for fixed bands of rows so that their order ignores the threads.
class BandSums {
 public:
  BandSums(int64_t rows, int64_t columns, Target out)
      : rows_(rows),
        columns_(columns),
        height_(std::max<int64_t>(32, ceil_div(rows, 64))),
        out_(out),
        sums_(out ? bands() * columns : 0) {}

  int64_t bands() const { return ceil_div(rows_, height_); }
  int64_t first_row(int64_t band) const { return std::min(rows_, band * height_); }
  /// The band's sums, zeroed; null if they are not wanted.
  float* start(int64_t band) const {
    if (!out_) return nullptr;
    float* sums = sums_.data() + band * columns_;
    std::fill_n(sums, columns_, 0.0F);
    return sums;
  }
  void finish() const {
    if (!out_) return;
    parallel_runs(columns_, [&](int64_t first, int64_t count) {
      for (int64_t band = 0; band < bands(); ++band) {
        copy_run(sums_.data() + band * columns_ + first, out_.as<float>() + first, count,
                 band > 0 || out_.accumulate);
      }
    });
  }

 private:
  int64_t rows_, columns_, height_;
  Target out_;
  SharedFloats sums_;
};

void run(const kernel::ColumnSum& k) {
  const BandSums sums(k.rows, k.columns, k.out);
  parallel_for(sums.bands(), 32 * k.columns, [&](int64_t band) {
    float* sum = sums.start(band);
    for (int64_t r = sums.first_row(band); r < sums.first_row(band + 1); ++r) {
      copy_run(k.x.as<float>() + r * k.columns, sum, k.columns, true);
    }
  });
  sums.finish();
}

void run(const kernel::Embedding& k) {
  const int64_t start = k.start != nullptr ? *k.start : 0;
  visit_float_type(k.table.dtype, [&]<class T>(T) {
    parallel_for(k.batch * k.length, k.width, [&](int64_t row) {
      float* out = k.out.as<float>() + row * k.width;
      const int64_t id = k.ids[row] - k.first_id;
      if (id >= 0 && id < k.table_rows) {
        copy_run(k.table.as<T>() + id * k.width, out, k.width, false);
      } else {
        std::fill_n(out, k.width, 0.0F);
      }
      if (k.places) {
        copy_run(k.places.as<T>() + (start + row % k.length) * k.width, out, k.width, true);
      }
    });
  });
}

void run(const kernel::EmbeddingBackward& k) {
  constexpr int64_t kStrip = 64;  // Threads own columns, so repeated ids never collide.
  parallel_for(ceil_div(k.width, kStrip), k.rows * kStrip, [&](int64_t strip) {
    const int64_t first = strip * kStrip;
    for (int64_t r = 0; r < k.rows; ++r) {
      const int64_t id = k.ids[r] - k.first_id;
      if (id < 0 || id >= k.table_rows) continue;
      copy_run(k.dy.as<float>() + r * k.width + first, k.dtable + id * k.width + first,
               std::min(kStrip, k.width - first), true);
    }
  });
}

template <class Rule>
void update_run(const kernel::Update& k, int64_t first, int64_t count) {
  const UpdateScalars scalars = *k.scalars;
  const float clip = scalars.clip_scale(*k.squared_norm);
  const float decay = k.weight_decay;
  const float* grads = k.grads + first;
  float* weights = k.weights + first;
  float* state1 = k.state1 + first;
  float* state2 = Rule::kStates == 2 ? k.state2 + first : state1;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    Rule::apply(scalars, decay, grads[i] * clip, weights[i], state1[i], state2[i]);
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
