// Softmax, and the kernel that is mostly one: the loss.

HWY_INLINE float row_max(const float* x, int64_t count) {
  V top = splat(-kInfinity);
  each_vector(count, [&](auto i) { top = hn::Max(top, i.inside(i.load(x), -kInfinity)); });
  return max_of(top);
}

/// The sum of exp((x - top) * scale). The terms go to `out`, unless that is null.
HWY_INLINE float exponentiate(const float* x, int64_t count, float top, float scale, float* out) {
  constexpr int64_t kPiece = 1024;  // In one long float32 sum, small terms would be lost.
  double total = 0;
  for (int64_t first = 0; first < count; first += kPiece) {
    V sums = splat(0);
    each_vector(std::min(kPiece, count - first), [&](auto i) {
      const V term = i.inside(exp((i.load(x + first) - splat(top)) * splat(scale)));
      sums += term;
      if (out != nullptr) i.store(term, out + first);
    });
    total += sum_of(sums);
  }
  return static_cast<float>(total);
}

HWY_INLINE void scale_row(float* x, int64_t count, float factor) {
  each_vector(count, [&](auto i) { i.store(i.load(x) * splat(factor), x); });
}

HWY_INLINE float dot(const float* a, const float* b, int64_t count) {
  V total = splat(0);
  each_vector(count, [&](auto i) { total = fma(i.load(a), i.load(b), total); });
  return sum_of(total);
}

void run(const kernel::Softmax& k) {
  parallel_for(k.rows, 8 * k.columns, [&](int64_t row) {
    const float* x = k.x.as<float>() + row * k.columns;
    float* y = k.y.as<float>() + row * k.columns;
    scale_row(y, k.columns, 1 / exponentiate(x, k.columns, row_max(x, k.columns), 1, y));
  });
}

void run(const kernel::SoftmaxBackward& k) {
  parallel_for(k.rows, 2 * k.columns, [&](int64_t row) {
    const float* y = k.y.as<float>() + row * k.columns;
    const float* dy = k.dy.as<float>() + row * k.columns;
    const V along = splat(dot(y, dy, k.columns));
    each_vector(k.columns, [&](auto i) {
      i.store(i.load(y) * (i.load(dy) - along), k.dx.as<float>() + row * k.columns);
    });
  });
}

void run(const kernel::CrossEntropy& k) {
  parallel_for(k.rows, 8 * k.columns, [&](int64_t row) {
    float* x = k.logits.as<float>() + row * k.columns;
    const int32_t target = k.targets[row];
    float* z = k.cap != 0 ? thread_buffer(k.classes) : x;
    if (k.cap != 0) each_vector(k.classes, [&](auto i) { i.store(capped(i.load(x), k.cap), z); });
    const float top = row_max(z, k.classes);
    if (k.argmax != nullptr) {
      k.argmax[row] = static_cast<int32_t>(std::find(x, x + k.classes - 1, top) - x);
    }
    if (target < 0 || target >= k.classes) {
      k.losses[row] = target < 0 ? 0 : std::numeric_limits<float>::quiet_NaN();
      if (k.write_gradient) std::fill_n(x, k.columns, 0.0F);
      return;
    }
    const float behind = top - z[target];
    const float total = exponentiate(z, k.classes, top, 1, k.write_gradient ? x : nullptr);
    k.losses[row] = std::log(total) + behind;
    if (!k.write_gradient) return;
    scale_row(x, k.classes, k.scale_of(row) / total);
    x[target] -= k.scale_of(row);
    std::fill(x + k.classes, x + k.columns, 0.0F);
    if (k.cap == 0) return;
    each_vector(k.classes, [&](auto i) { i.store(i.load(x) * cap_slope(i.load(z), k.cap), x); });
  });
}

void run(const kernel::HeadLoss& k) {
  k.in_steps([](const auto& step) { run(step); });
}

void run(const kernel::SummarizeLogits& k) {
  parallel_for(k.rows, 8 * k.columns, [&](int64_t row) {
    const float* x = k.logits.as<float>() + row * k.columns;
    const int64_t target = k.targets[row] - k.first_class;
    const float top = row_max(x, k.classes);
    k.summaries[row] = {
        top, exponentiate(x, k.classes, top, 1, nullptr),
        target >= 0 && target < k.classes ? x[target] : 0,
        static_cast<float>(std::find(x, x + k.classes - 1, top) - x + k.first_class)};
  });
}

void run(const kernel::SplitCrossEntropy& split) {
  const kernel::CrossEntropy& k = split.own;
  parallel_for(k.rows, 8 * k.columns, [&](int64_t row) {
    const auto all = LogitSummary::joined(split.summaries + row, split.parts, k.rows);
    const bool counts = k.targets[row] >= 0;
    k.losses[row] = counts ? std::log(all.sum_exp) + (all.max - all.target) : 0;
    if (k.argmax != nullptr) k.argmax[row] = static_cast<int32_t>(all.argmax);
    if (!k.write_gradient) return;
    float* x = k.logits.as<float>() + row * k.columns;
    const int64_t target = k.targets[row] - split.first_class;
    exponentiate(x, k.classes, all.max, 1, x);
    scale_row(x, k.classes, k.scale_of(row) / all.sum_exp);
    if (target >= 0 && target < k.classes) x[target] -= k.scale_of(row);
    std::fill(x + (counts ? k.classes : 0), x + k.columns, 0.0F);
  });
}

/// A row of logits, as a distribution at some temperature.
struct Tempered {
  Tempered(const float* logits, int64_t count, float temperature)
      : x(logits),
        top(row_max(x, count)),
        coldness(1 / temperature),
        log_total(std::log(exponentiate(x, count, top, coldness, nullptr))) {}

  HWY_INLINE V log_of(V logits) const {
    return (logits - splat(top)) * splat(coldness) - splat(log_total);
  }

  const float* x;
  float top, coldness, log_total;
};

/// KL(p || q).
HWY_INLINE float divergence(const Tempered& p, const Tempered& q, int64_t count) {
  constexpr int64_t kPiece = 1024;  // As in `exponentiate`.
  double total = 0;
  for (int64_t first = 0; first < count; first += kPiece) {
    V sums = splat(0);
    each_vector(std::min(kPiece, count - first), [&](auto i) {
      const V log_p = p.log_of(i.load(p.x + first));
      sums += i.inside(exp(log_p) * (log_p - q.log_of(i.load(q.x + first))));
    });
    total += sum_of(sums);
  }
  return static_cast<float>(total);
}

void run(const kernel::KlDivergence& kl) {
  const kernel::CrossEntropy& k = kl.own;
  parallel_for(k.rows, 32 * k.columns, [&](int64_t row) {
    float* x = k.logits.as<float>() + row * k.columns;
    const int32_t target = k.targets[row];
    k.losses[row] = 0;
    if (k.write_gradient) std::fill(x + (target < 0 ? 0 : k.classes), x + k.columns, 0.0F);
    if (target < 0) return;
    const float heat = kl.temperature, weight = target < k.classes ? kl.target_weight : 0;
    const Tempered student(x, k.classes, heat);
    const Tempered teacher(kl.teacher.as<float>() + row * kl.teacher_columns, k.classes, heat);
    const Tempered plain = weight == 0 || heat == 1 ? student : Tempered(x, k.classes, 1);
    const float gap = kl.is_reverse ? divergence(student, teacher, k.classes)
                                    : divergence(teacher, student, k.classes);
    k.losses[row] = heat * heat * gap;
    if (weight != 0) k.losses[row] += weight * (plain.top - x[target] + plain.log_total);
    if (!k.write_gradient) return;
    const float scale = k.scale_of(row);
    each_vector(k.classes, [&](auto i) {
      const V log_q = student.log_of(i.load(x)), log_p = teacher.log_of(i.load(teacher.x));
      V slope = kl.is_reverse ? exp(log_q) * (log_q - log_p - splat(gap)) : exp(log_q) - exp(log_p);
      slope *= splat(heat * scale);
      if (weight != 0) slope = fma(exp(plain.log_of(i.load(x))), splat(weight * scale), slope);
      i.store(slope, x);
    });
    if (weight != 0) x[target] -= weight * scale;
  });
}
