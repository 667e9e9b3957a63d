// Routing tokens to experts, and combining what those make of them. The products between the two
// are in matmul-inl.h.

/// Returns the sum that the chosen experts' probabilities are divided by.
float router_softmax(const kernel::Route& k, int64_t token, float* p, bool chooses) {
  const float* logits = k.logits.as<float>() + token * k.experts;
  scale_row(p, k.experts, 1 / exponentiate(logits, k.experts, row_max(logits, k.experts), 1, p));
  int32_t* chosen = k.choices + token * k.used;
  for (int32_t e = 0, found = 0; chooses && e < k.experts; ++e) {  // An insertion sort.
    int32_t at = found;
    for (; at > 0 && logits[e] > logits[chosen[at - 1]]; --at) {
      if (at < k.used) chosen[at] = chosen[at - 1];
    }
    if (at < k.used) chosen[at] = e;
    if (found < k.used) ++found;
  }
  float total = 0;
  for (int64_t j = 0; j < k.used; ++j) total += p[chosen[j]];
  return k.normalizes ? total : 1;
}

float scale_of(const kernel::Route& k, int32_t expert) {
  return k.scales ? k.scales.as<float>()[expert] : 1;
}

/// A counting sort.
void assign_slots(const kernel::Route& k) {
  const Range held = Range{0, k.held}.shifted(k.first_held);
  std::vector<int32_t> next(k.held);
  for (const int32_t expert : std::span(k.choices, k.tokens * k.used)) {
    if (held.contains(expert)) ++next[expert - held.first];
  }
  k.offsets[0] = 0;
  for (int64_t e = 0; e < k.held; ++e) {
    k.offsets[e + 1] = k.offsets[e] + static_cast<int32_t>(round_up(next[e], k.multiple));
    next[e] = k.offsets[e];
  }
  std::fill_n(k.slot_tokens, k.capacity(), -1);
  for (int64_t i = 0; i < k.tokens * k.used; ++i) {
    k.slots[i] = held.contains(k.choices[i]) ? next[k.choices[i] - held.first]++ : -1;
    if (k.slots[i] >= 0) k.slot_tokens[k.slots[i]] = static_cast<int32_t>(i / k.used);
  }
}

void run(const kernel::Route& k) {
  parallel_for(k.tokens, 8 * k.experts, [&](int64_t t) {
    float* p = thread_buffer(k.experts);
    const float total = router_softmax(k, t, p, true);
    const int32_t* chosen = k.choices + t * k.used;
    for (int64_t j = 0; j < k.used; ++j)
      k.weights[t * k.used + j] = p[chosen[j]] / total * scale_of(k, chosen[j]);
    if (k.loads == nullptr) return;
    float* load = k.loads + 2 * t * k.experts;
    std::fill_n(load, 2 * k.experts, 0.0F);
    if (!k.is_real(t)) return;
    for (int64_t j = 0; j < k.used; ++j) load[chosen[j]] = 1;
    std::copy_n(p, k.experts, load + k.experts);
  });
  assign_slots(k);
}

void run(const kernel::RouteBackward& k) {
  const kernel::Route& r = k.route;
  parallel_for(r.tokens, 8 * r.experts, [&](int64_t t) {
    const auto [p, dp] = thread_floats(r.experts, r.experts);
    const float total = router_softmax(r, t, p, false);
    const bool is_pulled = k.pull != nullptr && r.is_real(t);
    for (int64_t e = 0; e < r.experts; ++e) dp[e] = is_pulled ? k.pull[e] : 0;
    float* terms = k.scale_terms != nullptr ? k.scale_terms + t * r.experts : nullptr;
    if (terms != nullptr) std::fill_n(terms, r.experts, 0.0F);
    float dtotal = 0, mean = 0;
    for (int64_t i = t * r.used; i < (t + 1) * r.used; ++i) {
      if (r.slots[i] < 0) continue;
      const int32_t e = r.choices[i];
      const float dweight = k.dweights[r.slots[i]] / total;
      if (terms != nullptr) terms[e] = dweight * p[e];
      dp[e] += dweight * scale_of(r, e);
      dtotal -= dweight * r.weights[i];
    }
    for (int64_t j = 0; j < r.used && r.normalizes; ++j) dp[r.choices[t * r.used + j]] += dtotal;
    for (int64_t e = 0; e < r.experts; ++e) mean += p[e] * dp[e];
    for (int64_t e = 0; e < r.experts; ++e)
      k.dlogits.as<float>()[t * r.experts + e] = p[e] * (dp[e] - mean);
  });
}

void run(const kernel::Combine& k) {
  parallel_for(k.tokens, k.used * k.width, [&](int64_t t) {
    float* out = k.out.as<float>() + t * k.width;
    std::fill_n(out, k.width, 0.0F);
    for (int64_t at = t * k.used; at < (t + 1) * k.used; ++at) {
      if (k.slots[at] < 0) continue;
      const float* x = k.x.as<float>() + k.slots[at] * k.width;
      const V weight = splat(k.weights != nullptr ? k.weights[at] : 1);
      each_vector(k.width, [&](auto i) { i.store(fma(weight, i.load(x), i.load(out)), out); });
    }
  });
}

void run(const kernel::CombineBackward& k) {
  const kernel::Route& r = k.route;
  parallel_for(r.capacity(), 2 * k.width, [&](int64_t slot) {
    float* x = k.x.as<float>() + slot * k.width;
    const int64_t t = r.slot_tokens[slot];
    V sums = splat(0);
    if (t < 0) {
      std::fill_n(x, k.width, 0.0F);
    } else {
      const int32_t* own = r.slots + t * r.used;
      const V weight = splat(r.weights[std::find(own, own + r.used, slot) - r.slots]);
      const float* dout = k.dout.as<float>() + t * k.width;
      each_vector(k.width, [&](auto i) {
        sums = fma(i.load(dout), i.load(x), sums);
        i.store(weight * i.load(dout), x);
      });
    }
    k.dweights[slot] = sum_of(sums);
  });
}

void run(const kernel::Balance& k) { k.apply(); }
