// What the contracts of the experts' kernels say, in plain loops.
#include "tests/kernels/reference.h"

namespace backspool {
namespace {

Doubles router_softmax(const double* logits, int64_t experts) {
  Doubles p(logits, logits + experts);
  const double total = log_sum_exp(logits, experts);
  for (double& x : p) x = std::exp(x - total);
  return p;
}

/// Of one token's choices, and without the scales if `is_bare`.
Doubles weights_of(const kernel::Route& k, const Arrays& m, int64_t token, const Doubles& p,
                   bool is_bare = false) {
  const double* chosen = m.at(k.choices) + token * k.used;
  Doubles weights(k.used);
  for (int64_t j = 0; j < k.used; ++j) weights[j] = p[std::lround(chosen[j])];
  const double total = k.normalizes ? std::reduce(weights.begin(), weights.end()) : 1;
  for (int64_t j = 0; j < k.used; ++j)
    weights[j] *= (k.scales && !is_bare ? m.at(k.scales)[std::lround(chosen[j])] : 1) / total;
  return weights;
}

bool is_real(const kernel::Route& k, const Arrays& m, int64_t token) {
  return k.real == nullptr || m.at(k.real)[token] != 0;
}

}  // namespace

void run_reference(const kernel::Route& k, const Arrays& m) {
  for (int64_t t = 0; t < k.tokens; ++t) {
    const Doubles p = router_softmax(m.at(k.logits) + t * k.experts, k.experts);
    std::vector<int> order(k.experts);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](int e) { return p[e]; });
    std::copy_n(order.begin(), k.used, m.at(k.choices) + t * k.used);
    std::ranges::copy(weights_of(k, m, t, p), m.at(k.weights) + t * k.used);
    for (int64_t rank = 0; rank < k.experts && k.loads != nullptr; ++rank) {
      double* load = m.at(k.loads) + 2 * t * k.experts + order[rank];
      load[0] = is_real(k, m, t) && rank < k.used ? 1 : 0;
      load[k.experts] = is_real(k, m, t) ? p[order[rank]] : 0;
    }
  }
  std::fill_n(m.at(k.slots), k.tokens * k.used, -1);
  std::fill_n(m.at(k.slot_tokens), k.capacity(), -1);
  int64_t slot = 0;
  for (int64_t e = 0; e < k.held; ++e, slot = round_up(slot, k.multiple)) {
    m.at(k.offsets)[e] = real(slot);
    for (int64_t i = 0; i < k.tokens * k.used; ++i) {
      if (m.at(k.choices)[i] != real(k.first_held + e)) continue;
      m.at(k.slot_tokens)[slot] = real(i / k.used);
      m.at(k.slots)[i] = real(slot++);
    }
  }
  m.at(k.offsets)[k.held] = real(slot);
}

// By central differences.
void run_reference(const kernel::RouteBackward& k, const Arrays& m) {
  const kernel::Route& r = k.route;
  for (int64_t t = 0; t < r.tokens; ++t) {
    Doubles logits(m.at(r.logits) + t * r.experts, m.at(r.logits) + (t + 1) * r.experts);
    Doubles dweights(r.used);
    for (int64_t j = 0; j < r.used; ++j) {
      const int64_t slot = std::lround(m.at(r.slots)[t * r.used + j]);
      dweights[j] = slot >= 0 ? m.at(k.dweights)[slot] : 0;
    }
    const auto loss_with = [&](int64_t e, double change) {
      Doubles moved = logits;
      moved[e] += change;
      const Doubles p = router_softmax(moved.data(), r.experts);
      const bool is_pulled = k.pull != nullptr && is_real(r, m, t);
      return dot(weights_of(r, m, t, p).data(), dweights.data(), r.used) +
             (is_pulled ? dot(p.data(), m.at(k.pull), r.experts) : 0);
    };
    for (int64_t e = 0; e < r.experts; ++e)
      m.at(k.dlogits)[t * r.experts + e] = (loss_with(e, 1e-5) - loss_with(e, -1e-5)) / 2e-5;
    if (k.scale_terms == nullptr) continue;
    double* terms = m.at(k.scale_terms) + t * r.experts;
    std::fill_n(terms, r.experts, 0);
    const Doubles bare = weights_of(r, m, t, router_softmax(logits.data(), r.experts), true);
    for (int64_t j = 0; j < r.used; ++j)
      terms[std::lround(m.at(r.choices)[t * r.used + j])] = bare[j] * dweights[j];
  }
}

void run_reference(const kernel::Combine& k, const Arrays& m) {
  std::fill_n(m.at(k.out), k.tokens * k.width, 0);
  for (int64_t i = 0; i < k.tokens * k.used; ++i) {
    const int64_t slot = std::lround(m.at(k.slots)[i]);
    for (int64_t c = 0; c < k.width && slot >= 0; ++c) {
      m.at(k.out)[i / k.used * k.width + c] +=
          (k.weights != nullptr ? m.at(k.weights)[i] : 1) * m.at(k.x)[slot * k.width + c];
    }
  }
}

void run_reference(const kernel::CombineBackward& k, const Arrays& m) {
  const kernel::Route& r = k.route;
  Doubles dx(r.capacity() * k.width);
  std::fill_n(m.at(k.dweights), r.capacity(), 0);
  for (int64_t i = 0; i < r.tokens * r.used; ++i) {
    const int64_t slot = std::lround(m.at(r.slots)[i]);
    if (slot < 0) continue;
    const double* dout = m.at(k.dout) + i / r.used * k.width;
    m.at(k.dweights)[slot] = dot(dout, m.at(k.x) + slot * k.width, k.width);
    for (int64_t c = 0; c < k.width; ++c) dx[slot * k.width + c] = m.at(r.weights)[i] * dout[c];
  }
  std::ranges::copy(dx, m.at(k.x));
}

void run_reference(const kernel::Balance& k, const Arrays& m) {
  Doubles sums(2 * k.experts), peaks;
  for (int64_t layer = 0; layer < k.layers; ++layer) {
    const double* load = m.at(k.loads) + 2 * layer * k.experts;
    std::transform(sums.begin(), sums.end(), load, sums.begin(), std::plus());
    if (const double mean = std::reduce(load, load + k.experts) / real(k.experts); mean > 0)
      peaks.push_back(*std::max_element(load, load + k.experts) / mean);
  }
  const double tokens = std::reduce(sums.data(), &sums[k.experts]) / real(k.used);
  const double part = k.weight * *m.at(k.share), factor = part * real(k.experts) / tokens / tokens;
  for (int64_t e = 0; e < k.experts; ++e) m.at(k.pull)[e] = k.coefficient * factor * sums[e];
  m.at(k.totals)[0] += factor * dot(sums.data(), &sums[k.experts], k.experts);
  m.at(k.totals)[1] += part * std::reduce(peaks.begin(), peaks.end()) / real(std::ssize(peaks));
}

}  // namespace backspool
