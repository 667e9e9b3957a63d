// What the files of references share.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/kernels/arrays.h"

namespace backspool {

using Doubles = std::vector<double>;

inline double real(int64_t n) { return static_cast<double>(n); }

inline double log_sum_exp(const double* x, int64_t count) {
  const double top = *std::max_element(x, x + count);
  return top + std::log(std::accumulate(x, x + count, 0.0, [&](double sum, double v) {
           return sum + std::exp(v - top);
         }));
}

inline double dot(const double* a, const double* b, int64_t count) {
  return std::inner_product(a, a + count, b, 0.0);
}

struct ReferenceTools {
  const Arrays& m;

  void put(Target to, const Doubles& values) const {
    double* out = m.at(to);
    for (size_t i = 0; out != nullptr && i < values.size(); ++i)
      out[i] = values[i] + (to.accumulate ? out[i] : 0);
  }
  double optional(In array, int64_t i) const { return array ? m.at(array)[i] : 0; }
  double value_of(kernel::Scale scale) const {
    return scale.value * (scale.factor != nullptr ? *m.at(scale.factor) : 1);
  }
  double kept(Dropout dropout, int64_t sequence, int64_t head, int64_t index) const {
    if (!dropout) return 1;
    const auto key = static_cast<uint32_t>(m.at(dropout.keys)[sequence]);
    dropout.keys = &key;
    return Dropout::keeps(dropout.stream(0, head), index, dropout.threshold()) ? dropout.scale()
                                                                               : 0;
  }
};

/// An adapter's term, before any dropout.
Doubles term_of(const kernel::LowRank& term, int64_t rows, int64_t outputs, const Arrays& m);

void run_reference(const kernel::AdapterDown& k, const Arrays& m);
void run_reference(const kernel::AdapterUpBackward& k, const Arrays& m);
void run_reference(const kernel::Attention& k, const Arrays& m);
void run_reference(const kernel::AttentionBackward& k, const Arrays& m);
void run_reference(const kernel::HeadNormBackward& k, const Arrays& m);
void run_reference(const kernel::SinksBackward& k, const Arrays& m);
void run_reference(const kernel::CrossEntropy& k, const Arrays& m);
void run_reference(const kernel::KlDivergence& kl, const Arrays& m);
void run_reference(const kernel::HeadLoss& k, const Arrays& m);
void run_reference(const kernel::SummarizeLogits& k, const Arrays& m);
void run_reference(const kernel::SplitCrossEntropy& split, const Arrays& m);
void run_reference(const kernel::Route& k, const Arrays& m);
void run_reference(const kernel::RouteBackward& k, const Arrays& m);
void run_reference(const kernel::Combine& k, const Arrays& m);
void run_reference(const kernel::CombineBackward& k, const Arrays& m);
void run_reference(const kernel::Balance& k, const Arrays& m);
void run_reference(const kernel::DeltaInputs& k, const Arrays& m);
void run_reference(const kernel::DeltaInputsBackward& k, const Arrays& m);
void run_reference(const kernel::DeltaRule& k, const Arrays& m);
void run_reference(const kernel::DeltaRuleBackward& k, const Arrays& m);
void run_reference(const kernel::GatedNorm& k, const Arrays& m);
void run_reference(const kernel::GatedNormBackward& k, const Arrays& m);
void run_reference(const kernel::Feed& k, const Arrays& m);
void run_reference(const kernel::Sample& k, const Arrays& m);

}  // namespace backspool
