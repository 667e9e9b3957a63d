// What the contracts of the gated delta net's kernels say, in plain loops.
#include "tests/kernels/reference.h"

namespace backspool {
namespace {

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
double silu(double x) { return x * logistic(x); }
double silu_slope(double x) { return logistic(x) * (1 + x * (1 - logistic(x))); }

/// One whole sequence, or the new tokens of one in a cache.
struct DeltaSequence {
  int64_t first = 0, length = 0, position = 0, kept = 0;
  double* slot = nullptr;
};

std::vector<DeltaSequence> sequences_of(const kernel::DeltaRows& rows, const Arrays& m) {
  std::vector<DeltaSequence> all;
  for (int64_t i = 0; i < rows.sequences.count; ++i) {
    const auto word = [&](int64_t at) { return std::lround(m.at(rows.sequences.table)[at]); };
    all.push_back({word(4 * i), word(4 * i + 1), word(4 * i + 2), word(word(4 * i + 3) + 1),
                   m.at(rows.states) + word(word(4 * i + 3)) * rows.stride});
  }
  for (int64_t t = 0; t < rows.tokens() && !rows.sequences; ++t) {
    if (rows.positions != nullptr ? m.at(rows.positions)[t] == 0 : t % rows.length == 0)
      all.push_back({t});
    ++all.back().length;
  }
  return all;
}

struct Convolution {
  const kernel::DeltaInputs& k;
  const Arrays& m;
  const DeltaSequence& own;

  /// `t` counts from the sequence's first new token.
  double input(int64_t t, int64_t channel) const {
    if (t >= 0) return m.at(k.x)[(own.first + t) * k.shape.width() + channel];
    if (own.position + t < 0) return 0;
    return own
        .slot[k.shape.matrix_floats() + (k.shape.taps - 1 + t) * k.shape.channels() + channel];
  }
  Doubles before_activation(int64_t t) const {
    Doubles sums(k.shape.channels());
    for (int64_t i = 0; i < k.shape.taps * k.shape.channels(); ++i) {
      const int64_t tap = i / k.shape.channels(), channel = i % k.shape.channels();
      sums[channel] += m.at(k.taps)[i] * input(t + tap + 1 - k.shape.taps, channel);
    }
    return sums;
  }
  double query_scale(int64_t head) const {
    return head < k.shape.key_heads ? 1 / std::sqrt(real(k.shape.key_size)) : 1;
  }
  double beta(int64_t t, int64_t head) const {
    return logistic(input(t, k.shape.gates_at() + head));
  }
  double step(int64_t t, int64_t head) const {
    return input(t, k.shape.gates_at() + k.shape.value_heads + head) + m.at(k.step_bias)[head];
  }
  double rate(int64_t head) const { return std::exp(m.at(k.log_rate)[head]); }
  double log_decay(int64_t t, int64_t head) const {
    return -rate(head) * std::log1p(std::exp(step(t, head)));
  }
};

/// One token of one value head.
struct DeltaStep {
  int64_t keys, values, item;
  const double *q, *k, *v;
  double decay, beta;

  DeltaStep(const kernel::DeltaRule& r, const Arrays& m, int64_t token, int64_t head)
      : keys(r.shape.key_size),
        values(r.shape.value_size),
        item(token * r.shape.value_heads + head),
        q(m.at(r.qkv) + token * r.shape.channels() + head / r.shape.group() * keys),
        k(q + r.shape.key_width()),
        v(m.at(r.qkv) + token * r.shape.channels() + 2 * r.shape.key_width() + head * values),
        decay(std::exp(m.at(r.gates)[2 * item])),
        beta(m.at(r.gates)[2 * item + 1]) {}

  double update(const Doubles& before, int64_t j) const {
    return beta * (v[j] - decay * dot(&before[j * keys], k, keys));
  }
  Doubles after(Doubles state) const {
    for (int64_t j = 0; j < values; ++j) {
      const double u = update(state, j);
      for (int64_t i = 0; i < keys; ++i)
        state[j * keys + i] = decay * state[j * keys + i] + u * k[i];
    }
    return state;
  }
};

}  // namespace

void run_reference(const kernel::DeltaInputs& k, const Arrays& m) {
  const DeltaShape& s = k.shape;
  for (const DeltaSequence& own : sequences_of(k.rows, m)) {
    const Convolution c{k, m, own};
    for (int64_t t = 0; t < own.length; ++t) {
      double* y = m.at(k.qkv) + (own.first + t) * s.channels();
      std::ranges::transform(c.before_activation(t), y, silu);
      for (int64_t head = 0; head < 2 * s.key_heads; ++head, y += s.key_size) {
        const double length = std::sqrt(dot(y, y, s.key_size) + 1e-6);
        for (int64_t i = 0; i < s.key_size; ++i) y[i] *= c.query_scale(head) / length;
      }
      for (int64_t head = 0; head < s.value_heads; ++head) {
        double* gates = m.at(k.gates) + 2 * ((own.first + t) * s.value_heads + head);
        gates[0] = c.log_decay(t, head);
        gates[1] = c.beta(t, head);
      }
    }
    Doubles latest(own.kept > 0 ? (s.taps - 1) * s.channels() : 0);
    for (int64_t i = 0; i < std::ssize(latest); ++i)
      latest[i] = c.input(own.kept - (s.taps - 1) + i / s.channels(), i % s.channels());
    if (own.kept > 0) std::ranges::copy(latest, own.slot + s.matrix_floats());
  }
}

void run_reference(const kernel::DeltaInputsBackward& k, const Arrays& m) {
  const kernel::DeltaInputs& f = k.forward;
  const DeltaShape& s = f.shape;
  Doubles dtaps(s.taps * s.channels());
  for (const DeltaSequence& own : sequences_of(f.rows, m)) {
    const Convolution c{f, m, own};
    for (int64_t t = 0, token = own.first; t < own.length; ++t, ++token) {
      const Doubles pre = c.before_activation(t);
      Doubles y(pre.size()), dy(pre.size());
      std::ranges::transform(pre, y.begin(), silu);
      double* dx = m.at(k.dx) + token * s.width();
      for (int64_t head = 0, item = token * s.value_heads; head < s.value_heads; ++head, ++item) {
        for (int64_t i = 0; i < 2 * s.key_size; ++i) {
          dy[i / s.key_size * s.key_width() + head / s.group() * s.key_size + i % s.key_size] +=
              m.at(k.d.dqk)[2 * item * s.key_size + i];
        }
        const double* d = m.at(k.d.dgates) + 2 * item;
        const double da = -d[0] * c.rate(head) * logistic(c.step(t, head));
        dx[s.gates_at() + head] = d[1] * (1 - c.beta(t, head));
        dx[s.gates_at() + s.value_heads + head] = da;
        m.at(k.terms)[item] = d[0] * c.log_decay(t, head);
        m.at(k.terms)[f.rows.tokens() * s.value_heads + item] = da;
      }
      for (int64_t head = 0, at = 0; head < 2 * s.key_heads; ++head, at += s.key_size) {
        const double squares = dot(&y[at], &y[at], s.key_size) + 1e-6;
        const double along = dot(&y[at], &dy[at], s.key_size) / squares;
        for (int64_t i = at; i < at + s.key_size; ++i)
          dy[i] = (dy[i] - y[i] * along) * c.query_scale(head) / std::sqrt(squares);
      }
      std::copy_n(m.at(k.d.dv) + token * s.value_width(), s.value_width(), &dy[2 * s.key_width()]);
      std::fill_n(dx, s.channels(), 0);
      for (int64_t i = 0; i < s.taps * s.channels(); ++i) {
        const int64_t back = s.taps - 1 - i / s.channels(), channel = i % s.channels();
        const double d = dy[channel] * silu_slope(pre[channel]);
        dtaps[i] += d * c.input(t - back, channel);
        if (back <= t) dx[channel - back * s.width()] += d * m.at(f.taps)[i];
      }
    }
  }
  ReferenceTools{m}.put(k.dtaps, dtaps);
}

void run_reference(const kernel::DeltaRule& k, const Arrays& m) {
  const int64_t floats = k.shape.key_size * k.shape.value_size;
  for (const DeltaSequence& own : sequences_of(k.rows, m)) {
    for (int64_t head = 0; head < k.shape.value_heads; ++head) {
      Doubles state(floats);
      if (own.position > 0) std::copy_n(own.slot + head * floats, floats, state.begin());
      for (int64_t t = 0; t < own.length; ++t) {
        const DeltaStep step(k, m, own.first + t, head);
        state = step.after(std::move(state));
        for (int64_t j = 0; j < step.values; ++j)
          m.at(k.out)[step.item * step.values + j] = dot(&state[j * step.keys], step.q, step.keys);
        if (t + 1 == own.kept) std::ranges::copy(state, own.slot + head * floats);
      }
    }
  }
}

// Back through time, with every state kept.
void run_reference(const kernel::DeltaRuleBackward& k, const Arrays& m) {
  const kernel::DeltaRule& f = k.forward;
  const int64_t keys = f.shape.key_size, values = f.shape.value_size;
  for (const DeltaSequence& own : sequences_of(f.rows, m)) {
    for (int64_t head = 0; head < f.shape.value_heads; ++head) {
      std::vector states(1, Doubles(keys * values));
      for (int64_t t = 0; t < own.length; ++t)
        states.push_back(DeltaStep(f, m, own.first + t, head).after(states.back()));
      Doubles dstate(keys * values);
      for (int64_t t = own.length; t-- > 0;) {
        const DeltaStep step(f, m, own.first + t, head);
        double* dq = m.at(k.d.dqk) + 2 * step.item * keys;
        double* dgates = m.at(k.d.dgates) + 2 * step.item;
        std::fill_n(dq, 2 * keys, 0);
        std::fill_n(dgates, 2, 0);
        for (int64_t j = 0; j < values; ++j) {
          double* ds = &dstate[j * keys];
          const double dout = m.at(k.dout)[step.item * values + j], u = step.update(states[t], j);
          for (int64_t i = 0; i < keys; ++i) ds[i] += dout * step.q[i];
          const double du = dot(ds, step.k, keys), dv = step.beta * du;
          m.at(k.d.dv)[step.item * values + j] = dv;
          dgates[1] += du * u;
          for (int64_t i = 0; i < keys; ++i) {
            const double decayed = step.decay * states[t][j * keys + i];
            dq[i] += dout * states[t + 1][j * keys + i];
            dq[keys + i] += ds[i] * u - dv * decayed;
            ds[i] -= dv * step.k[i];
            dgates[0] += ds[i] * decayed;
            ds[i] *= step.decay;
          }
        }
      }
    }
  }
}

void run_reference(const kernel::GatedNormBackward& k, const Arrays& m) {
  const kernel::GatedNorm& f = k.forward;
  const int64_t size = f.shape.value_size, heads = f.shape.value_heads;
  for (int64_t item = 0, at = 0; item < f.tokens * heads; ++item, at += size) {
    const int64_t gate_at = item / heads * f.shape.width() + item % heads * size;
    const double *x = m.at(f.x) + at, *z = m.at(f.z) + gate_at, *gain = m.at(f.gain);
    const double rms = std::sqrt(dot(x, x, size) / real(size) + f.eps);
    Doubles dnormed(size);
    for (int64_t i = 0; i < size; ++i) {
      if (!k.dy) {
        m.at(f.y)[at + i] = x[i] / rms * gain[i] * silu(z[i]);
        continue;
      }
      const double dy = m.at(k.dy)[at + i];
      m.at(k.dz)[gate_at + i] = dy * x[i] / rms * gain[i] * silu_slope(z[i]);
      if (k.gain_terms) m.at(k.gain_terms)[at + i] = dy * x[i] / rms * silu(z[i]);
      dnormed[i] = dy * gain[i] * silu(z[i]);
    }
    const double along = dot(dnormed.data(), x, size) / (real(size) * rms * rms);
    for (int64_t i = 0; i < size && k.dy; ++i)
      m.at(k.dx)[at + i] = (dnormed[i] - x[i] * along) / rms;
  }
}

void run_reference(const kernel::GatedNorm& k, const Arrays& m) {
  run_reference(kernel::GatedNormBackward{k}, m);
}

}  // namespace backspool
