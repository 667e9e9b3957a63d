// What the contracts of the losses say, in plain loops.
#include <array>

#include "tests/kernels/reference.h"

namespace backspool {
namespace {

double scale_of(const kernel::CrossEntropy& k, int64_t row, const Arrays& m) {
  return ReferenceTools{m}.value_of(k.scale) * (k.weights != nullptr ? m.at(k.weights)[row] : 1);
}

}  // namespace

void run_reference(const kernel::KlDivergence& kl, const Arrays& m) {
  const kernel::CrossEntropy& k = kl.own;
  const auto log_softmax = [&](const double* logits, double temperature) {
    Doubles logs(logits, logits + k.classes);
    for (double& x : logs) x /= temperature;
    const double total = log_sum_exp(logs.data(), k.classes);
    for (double& x : logs) x -= total;
    return logs;
  };
  for (int64_t r = 0; r < k.rows; ++r) {
    double* row = m.at(k.logits) + r * k.columns;
    const int64_t target = std::lround(m.at(k.targets)[r]);
    const double heat = kl.temperature;
    const double weight = target >= 0 && target < k.classes ? kl.target_weight : 0;
    const Doubles q = log_softmax(row, heat), plain = log_softmax(row, 1);
    const Doubles p = log_softmax(m.at(kl.teacher) + r * kl.teacher_columns, heat);
    double gap = 0;
    for (int64_t c = 0; c < k.classes; ++c)
      gap += kl.is_reverse ? std::exp(q[c]) * (q[c] - p[c]) : std::exp(p[c]) * (p[c] - q[c]);
    m.at(k.losses)[r] =
        target < 0 ? 0 : heat * heat * gap - (weight != 0 ? weight * plain[target] : 0);
    if (k.write_gradient) std::fill_n(row, k.columns, 0);
    for (int64_t c = 0; k.write_gradient && target >= 0 && c < k.classes; ++c) {
      const double slope =
          kl.is_reverse ? std::exp(q[c]) * (q[c] - p[c] - gap) : std::exp(q[c]) - std::exp(p[c]);
      row[c] = scale_of(k, r, m) *
               (heat * slope + weight * (std::exp(plain[c]) - (c == target ? 1 : 0)));
    }
  }
}

void run_reference(const kernel::CrossEntropy& k, const Arrays& m) {
  for (int64_t r = 0; r < k.rows; ++r) {
    double* row = m.at(k.logits) + r * k.columns;
    const int64_t target = std::lround(m.at(k.targets)[r]);
    Doubles z(row, row + k.classes), slopes(k.classes, 1);
    for (int64_t c = 0; k.cap != 0 && c < k.classes; ++c) {
      z[c] = k.cap * std::tanh(row[c] / k.cap);
      slopes[c] = std::pow(std::cosh(row[c] / k.cap), -2);
    }
    const double total = log_sum_exp(z.data(), k.classes);
    m.at(k.losses)[r] = target < 0 ? 0 : total - z[target];
    if (k.argmax != nullptr) m.at(k.argmax)[r] = real(std::max_element(row, row + k.classes) - row);
    for (int64_t c = 0; k.write_gradient && c < k.columns; ++c) {
      row[c] = target < 0 || c >= k.classes ? 0
                                            : scale_of(k, r, m) * slopes[c] *
                                                  (std::exp(z[c] - total) - (c == target ? 1 : 0));
    }
  }
}

void run_reference(const kernel::HeadLoss& k, const Arrays& m) {
  const kernel::CrossEntropy& loss = k.loss;
  double* logits = m.at(loss.logits);
  run_reference(
      kernel::Matmul{k.x, k.head, {}, {loss.logits}, loss.rows, loss.columns, k.width, false, true},
      m);
  for (int64_t i = 0; i < loss.rows * loss.columns; ++i)
    logits[i] = rounded(logits[i], loss.logits.dtype);
  run_reference(loss, m);
  if (k.dhead)
    run_reference(
        kernel::Matmul{loss.logits, k.x, {}, k.dhead, loss.columns, k.width, loss.rows, true}, m);
  if (k.dx)
    run_reference(kernel::Matmul{loss.logits, k.head, {}, {k.dx}, loss.rows, k.width, loss.columns},
                  m);
  std::fill_n(logits, loss.rows * loss.columns, NAN);
}

void run_reference(const kernel::SummarizeLogits& k, const Arrays& m) {
  for (int64_t r = 0; r < k.rows; ++r) {
    const double* row = m.at(k.logits) + r * k.columns;
    const double* top = std::max_element(row, row + k.classes);
    const int64_t target = std::lround(m.at(k.targets)[r]) - k.first_class;
    std::ranges::copy(std::array{*top, std::exp(log_sum_exp(row, k.classes) - *top),
                                 target >= 0 && target < k.classes ? row[target] : 0,
                                 real(k.first_class + (top - row))},
                      m.at(k.summaries) + 4 * r);
  }
}

void run_reference(const kernel::SplitCrossEntropy& split, const Arrays& m) {
  const kernel::CrossEntropy& k = split.own;
  for (int64_t r = 0; r < k.rows; ++r) {
    Doubles totals;
    double right = 0;
    const double* best = m.at(split.summaries) + 4 * r;
    for (int64_t i = 0; i < split.parts; ++i) {
      const double* part = m.at(split.summaries) + 4 * (i * k.rows + r);
      totals.push_back(part[0] + std::log(part[1]));
      right += part[2];
      if (part[0] > best[0]) best = part;
    }
    const double total = log_sum_exp(totals.data(), split.parts);
    const int64_t target = std::lround(m.at(k.targets)[r]);
    m.at(k.losses)[r] = target < 0 ? 0 : total - right;
    m.at(k.argmax)[r] = std::trunc(best[3]);
    for (int64_t c = 0; c < k.columns; ++c) {
      double& x = m.at(k.logits)[r * k.columns + c];
      const double error = std::exp(x - total) - (split.first_class + c == target ? 1 : 0);
      x = target < 0 || c >= k.classes ? 0 : scale_of(k, r, m) * error;
    }
  }
}

}  // namespace backspool
