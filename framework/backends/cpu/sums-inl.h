// Sums over everything and over rows, in an order that ignores the threads.

template <class T>
void sum_all(const kernel::Sum& k) {
  const int64_t runs = ceil_div(k.count, kRun);
  const SharedFloats partial(runs);
  parallel_runs(k.count, [&](int64_t first, int64_t count) {
    // Several streams at once hide the latency of the additions, and of the memory.
    constexpr int kStreams = 4;
    const T* x = k.x.as<T>() + first;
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
  out = static_cast<float>(total * k.scale.get() + (k.out.accumulate ? out : 0));
}

void run(const kernel::Sum& k) {
  k.x.dtype == DType::bfloat16 ? sum_all<BFloat16>(k) : sum_all<float>(k);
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
  if (k.groups) {
    return parallel_tasks(k.groups.count, [&](int64_t group) {
      float* sum = k.out.as<float>() + group * k.columns;
      if (!k.out.accumulate) std::fill_n(sum, k.columns, 0.0F);
      for (int64_t r = k.groups.offsets[group]; r < k.groups.offsets[group + 1]; ++r)
        copy_run(k.x.as<float>() + r * k.columns, sum, k.columns, true);
    });
  }
  const BandSums sums(k.rows, k.columns, k.out);
  parallel_for(sums.bands(), 32 * k.columns, [&](int64_t band) {
    float* sum = sums.start(band);
    for (int64_t r = sums.first_row(band); r < sums.first_row(band + 1); ++r) {
      copy_run(k.x.as<float>() + r * k.columns, sum, k.columns, true);
    }
  });
  sums.finish();
}
