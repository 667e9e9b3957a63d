// Every kernel's contract as plain loops over doubles.
#include "tests/kernels/reference.h"

#include "framework/core/range.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>

namespace backspool {
namespace {

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double activated(Activation kind, double x) {
  if (kind == Activation::swiglu) return x * sigmoid(x);
  if (kind == Activation::clamped_swiglu)
    return std::min(x, 7.0) * sigmoid(1.702 * std::min(x, 7.0));
  if (kind == Activation::gelu_erf) return x / 2 * (1 + std::erf(x / std::numbers::sqrt2));
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

double slope(Activation kind, double x) {
  if (kind == Activation::clamped_swiglu && x == 7) x -= 2e-6;  // As in PyTorch.
  return (activated(kind, x + 1e-6) - activated(kind, x - 1e-6)) / 2e-6;
}

/// What a gated activation makes of its value, and the slope of that.
std::pair<double, double> gated(Activation kind, double x) {
  if (kind != Activation::clamped_swiglu) return {x, 1};
  return {std::clamp(x, -7.0, 7.0) + 1, std::abs(x) <= 7 ? 1 : 0};
}

struct Reference : ReferenceTools {
  using ReferenceTools::kept;

  Range rows_of(const kernel::Groups& groups, int64_t group, int64_t all) const {
    if (!groups) return {0, all};
    return {std::lround(m.at(groups.offsets)[group]), std::lround(m.at(groups.offsets)[group + 1])};
  }

  void operator()(const kernel::Fill& k) const { std::fill_n(m.at(k.out), k.count, k.value); }
  void operator()(const kernel::FillNormal& k) const {
    for (int64_t i = 0; i < k.count; ++i) m.at(k.out)[i] = k.deviation * random_normal(k.key, i);
  }
  void operator()(const kernel::Copy& k) const {
    for (int64_t i = 0; i < k.rows * k.columns; ++i) {
      double& to = m.at(k.to)[i / k.columns * k.to_stride + i % k.columns];
      to = m.at(k.from)[i / k.columns * k.from_stride + i % k.columns] + (k.to.accumulate ? to : 0);
    }
  }
  void operator()(const kernel::Accumulate& k) const {
    for (int64_t i = 0; i < k.count; ++i) m.at(k.sums)[i] += m.at(k.terms)[i];
  }
  void operator()(const kernel::Map& k) const {
    for (int64_t i = 0; i < k.count; ++i) {
      const double a = m.at(k.a)[i], b = k.b ? m.at(k.b)[i % k.b_count] : 0;
      const auto gelu = [](double x) {
        return x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x));
      };
      const double gelu_slope = (gelu(b + 1e-6) - gelu(b - 1e-6)) / 2e-6;
      const std::array all = {a,
                              sigmoid(a),
                              std::tanh(a),
                              std::max(a, 0.0),
                              a + b,
                              a - b,
                              a * b,
                              a * b * (1 - b),
                              a * (1 - b * b),
                              b > 0 ? a : 0,
                              gelu(a) * b,
                              a * gelu_slope,
                              k.cap * std::tanh(a / k.cap),
                              a * (1 - b * b / k.cap / k.cap)};
      m.at(k.out)[i] = k.scale * all.at(static_cast<size_t>(k.function));
    }
  }
  double kept(const kernel::Drop& k, int64_t i) const {
    if (!k.dropout) return 1;
    const int64_t row = i / k.columns;
    return kept(k.dropout, row / k.length, 0,
                row % k.length * k.width + k.first_column + i % k.columns);
  }
  void operator()(const kernel::Drop& k) const {
    Doubles x(k.rows * k.columns);
    for (int64_t i = 0; i < std::ssize(x); ++i) x[i] = m.at(k.x)[i] * kept(k, i);
    put(k.out, x);
  }
  void operator()(const kernel::Sum& k) const {
    const double* x = m.at(k.x);
    put(k.out, {value_of(k.scale) *
                (k.squares ? dot(x, x, k.count) : std::accumulate(x, x + k.count, 0.0))});
  }
  void operator()(const kernel::ColumnSum& k) const {
    Doubles sums(k.groups.count * k.columns);
    for (int64_t group = 0; group < k.groups.count; ++group) {
      const Range all = rows_of(k.groups, group, k.rows).scaled(k.columns);
      for (int64_t i = all.first; i < all.end; ++i)
        sums[group * k.columns + i % k.columns] += m.at(k.x)[i];
    }
    put(k.out, sums);
  }
  void operator()(const kernel::Softmax& k) const {
    for (int64_t first = 0; first < k.rows * k.columns; first += k.columns) {
      const double total = log_sum_exp(m.at(k.x) + first, k.columns);
      for (int64_t i = first; i < first + k.columns; ++i)
        m.at(k.y)[i] = std::exp(m.at(k.x)[i] - total);
    }
  }
  void operator()(const kernel::SoftmaxBackward& k) const {
    for (int64_t first = 0; first < k.rows * k.columns; first += k.columns) {
      const double along = dot(m.at(k.y) + first, m.at(k.dy) + first, k.columns);
      for (int64_t i = first; i < first + k.columns; ++i)
        m.at(k.dx)[i] = m.at(k.y)[i] * (m.at(k.dy)[i] - along);
    }
  }

  Doubles grouped_product(const kernel::Matmul& k) const {
    const double *a = m.at(k.a), *b = m.at(k.b), *stack = m.at(k.adapter.right.parts[0].matrix);
    const int64_t rank = k.adapter.right.rank;
    Doubles c(k.a_transposed ? k.groups.count * k.m * k.n : k.m * k.n, k.a_transposed ? 0 : NAN);
    for (int64_t g = 0; g < k.groups.count; ++g) {
      const Range rows = rows_of(k.groups, g, 0);
      for (int64_t at = rows.first * k.n; at < rows.end * k.n; ++at) {
        const int64_t r = at / k.n, j = at % k.n;
        for (int64_t i = 0; i < k.m && k.a_transposed; ++i)
          c[(g * k.m + i) * k.n + j] += a[r * k.m + i] * b[at];
        if (k.a_transposed) continue;
        c[at] = optional(k.bias, g * k.n + j);
        for (int64_t p = 0; p < k.k; ++p)
          c[at] += a[r * k.k + p] * b[g * k.n * k.k + (k.b_transposed ? j * k.k + p : p * k.n + j)];
        for (int64_t p = 0; p < rank; ++p) {
          c[at] += m.at(k.adapter.left)[r * rank + p] *
                   stack[g * k.n * rank + (k.adapter.is_backward ? p * k.n + j : j * rank + p)];
        }
      }
    }
    return c;
  }
  Doubles product(const kernel::Matmul& k, int64_t index = 0) const {
    if (k.groups) return grouped_product(k);
    const double *a = m.at(k.a) + index * k.m * k.k, *b = m.at(k.b) + index * k.k * k.n;
    const double steps = k.a_step != nullptr ? *m.at(k.a_step) * *m.at(k.b_step) : 1;
    Doubles c(k.m * k.n), left(k.k), right(k.k * k.n);
    for (int64_t i = 0; i < k.k * k.n; ++i)
      right[i] = k.b_transposed ? b[i] : b[i % k.k * k.n + i / k.k];
    for (int64_t i = 0; i < k.m; ++i) {
      for (int64_t p = 0; p < k.k; ++p) left[p] = k.a_transposed ? a[p * k.m + i] : a[i * k.k + p];
      for (int64_t j = 0; j < k.n; ++j)
        c[i * k.n + j] = optional(k.bias, j) + steps * dot(left.data(), &right[j * k.k], k.k);
    }
    if (!k.adapter) return c;
    const Doubles term = term_of(k.adapter, k.m, k.n, m);
    for (int64_t i = 0; i < std::ssize(c); ++i) c[i] += term[i] * kept(k.adapter.drop, i);
    return c;
  }
  void operator()(const kernel::Matmul& k) const { put(k.c, product(k)); }
  void operator()(const kernel::BatchedMatmul& batch) const {
    const kernel::Matmul& k = batch.first;
    for (int64_t i = 0; i < batch.count; ++i) {
      const Doubles c = product(k, i);
      for (int64_t j = 0, at = i * k.m * k.n; j < k.m * k.n; ++j, ++at)
        m.at(k.c)[at] = batch.scale * c[j] + batch.addend_scale * optional(batch.addend, at);
    }
  }
  void operator()(const kernel::MlpUp& k) const {
    const int64_t wide = k.hidden * inputs_per_output(k.activation);
    const Doubles pre = product({k.x,
                                 k.weight,
                                 k.bias,
                                 {},
                                 k.rows,
                                 wide,
                                 k.width,
                                 false,
                                 true,
                                 {},
                                 {},
                                 k.adapter,
                                 k.groups});
    put({k.pre}, pre);
    for (int64_t i = 0; i < k.rows * k.hidden; ++i) {
      const int64_t at = i / k.hidden * wide + i % k.hidden;
      m.at(k.out)[i] = activated(k.activation, pre[at]) *
                       (wide > k.hidden ? gated(k.activation, pre[at + k.hidden]).first : 1);
    }
  }
  void operator()(const kernel::MlpDownBackward& k) const {
    const int64_t wide = k.hidden * inputs_per_output(k.activation);
    const Doubles dout = product({k.dy,
                                  k.down_weight,
                                  {},
                                  {},
                                  k.rows,
                                  k.hidden,
                                  k.width,
                                  false,
                                  false,
                                  {},
                                  {},
                                  k.adapter,
                                  k.groups});
    for (int64_t i = 0; i < k.rows * k.hidden; ++i) {
      double* pre = m.at(k.pre) + i / k.hidden * wide + i % k.hidden;
      const auto [value, passes] = gated(k.activation, wide > k.hidden ? pre[k.hidden] : 1);
      const double y = activated(k.activation, *pre);
      if (k.out) m.at(k.out)[i] = std::isnan(dout[i]) ? NAN : y * value;
      if (wide > k.hidden) pre[k.hidden] = dout[i] * y * passes;
      *pre = dout[i] * value * slope(k.activation, *pre);
    }
    (*this)(kernel::ColumnSum{k.pre, k.dbias, k.rows, wide, k.groups});
  }

  void quantize(const Doubles& x, const kernel::Float8Target& to, int64_t rows) const {
    const int64_t columns = std::ssize(x) / rows;
    double &range = *m.at(to.range), largest = 0;
    const double step = to.step_for(static_cast<float>(range));
    const double limit = to.is_e5m2() ? 57344 : 448;
    for (int64_t i = 0; i < std::ssize(x); ++i) {
      const double wide = rounded(x[i], DType::bfloat16);
      const double narrow = std::clamp(wide / step, -limit, limit);
      if (to.rows) m.at(to.rows)[i] = narrow;
      if (to.transposed) m.at(to.transposed)[i % columns * rows + i / columns] = narrow;
      largest = std::max(largest, std::abs(wide));
    }
    if (to.step != nullptr) *m.at(to.step) = step;
    if (std::isfinite(largest)) range = std::max(largest, kernel::Float8Target::kDecay * range);
  }
  void operator()(const kernel::Quantize& k) const {
    quantize({m.at(k.x), m.at(k.x) + k.rows * k.columns}, k.to, k.rows);
  }
  void operator()(const kernel::QuantizedActivation& k) const {
    const int64_t wide = k.hidden * inputs_per_output(k.activation);
    Doubles out(k.rows * k.hidden), dpre(k.rows * wide);
    for (int64_t i = 0; i < k.rows * k.hidden; ++i) {
      const int64_t at = i / k.hidden * wide + i % k.hidden;
      const double* pre = m.at(k.pre) + at;
      const double value = wide > k.hidden ? pre[k.hidden] : 1, y = activated(k.activation, *pre);
      out[i] = y * value;
      dpre[at] = optional(k.dout, i) * value * slope(k.activation, *pre);
      if (wide > k.hidden) dpre[at + k.hidden] = optional(k.dout, i) * y;
    }
    put({k.out}, out);
    put({k.dpre}, dpre);
    quantize(out, k.narrow_out, k.rows);
    if (k.dout) quantize(dpre, k.narrow_dpre, k.rows);
  }

  void operator()(const kernel::Embedding& k) const {
    for (int64_t i = 0; i < k.batch * k.length * k.width; ++i) {
      const int64_t row = i / k.width, id = std::lround(m.at(k.ids)[row]) - k.first_id;
      m.at(k.out)[i] =
          (id >= 0 && id < k.table_rows ? k.scale * m.at(k.table)[id * k.width + i % k.width] : 0) +
          optional(k.positions, row % k.length * k.width + i % k.width);
    }
  }
  void operator()(const kernel::EmbeddingBackward& k) const {
    for (int64_t i = 0; i < k.rows * k.width; ++i) {
      const int64_t id = std::lround(m.at(k.ids)[i / k.width]) - k.first_id;
      if (id >= 0 && id < k.table_rows)
        m.at(k.dtable)[id * k.width + i % k.width] += k.scale * m.at(k.dy)[i];
    }
  }

  double gain_of(In gain, GainForm form, int64_t c) const {
    return (m.at(gain)[c] + form.offset) * form.scale;
  }
  void operator()(const kernel::AddNorm& k) const {
    const double factor = k.sum_scale ? *m.at(k.sum_scale) : 1;
    for (int64_t r = 0; r < k.rows; ++r) {
      Doubles x(m.at(k.delta) + r * k.width, m.at(k.delta) + (r + 1) * k.width);
      if (const auto& post = k.post_norm; post.gain) {
        const double size = std::sqrt(dot(x.data(), x.data(), k.width) / real(k.width) + post.eps);
        for (int64_t c = 0; c < k.width; ++c)
          x[c] = rounded(x[c] / size * gain_of(post.gain, post.gain_form, c), k.y.dtype);
      }
      for (int64_t c = 0, i = r * k.width; c < k.width; ++c, ++i) {
        const double delta = (x[c] + optional(k.delta_bias, c)) *
                             kept(k.dropout, r / k.length, 0, r % k.length * k.width + c);
        x[c] = rounded((optional(k.residual, i) + delta) * factor, k.y.dtype);
        if (k.sum) m.at(k.sum)[i] = x[c];
      }
      const double mean =
          k.kind == NormKind::layer ? std::accumulate(x.begin(), x.end(), 0.0) / real(k.width) : 0;
      for (double& value : x) value -= mean;
      const double scale = 1 / std::sqrt(dot(x.data(), x.data(), k.width) / real(k.width) + k.eps);
      for (int64_t c = 0; c < k.width; ++c)
        m.at(k.y)[r * k.width + c] =
            x[c] * scale * gain_of(k.gain, k.gain_form, c) + optional(k.bias, c);
      if (k.stats != nullptr) {
        m.at(k.stats)[2 * r] = mean;
        m.at(k.stats)[2 * r + 1] = scale;
      }
    }
  }
  void operator()(const kernel::AddNormBackward& k) const {
    const double factor = k.sum_scale ? *m.at(k.sum_scale) : 1;
    Doubles dgain(k.width), dbias(k.width), ddelta_bias(k.width), normed(k.width), g(k.width);
    for (int64_t r = 0; r < k.rows; ++r) {
      const double mean = m.at(k.stats)[2 * r], scale = m.at(k.stats)[2 * r + 1];
      for (int64_t c = 0, i = r * k.width; c < k.width; ++c, ++i) {
        normed[c] = (m.at(k.sum)[i] - mean) * scale;
        g[c] = m.at(k.dy)[i] * gain_of(k.gain, k.gain_form, c);
        dgain[c] += m.at(k.dy)[i] * normed[c] * k.gain_form.scale;
        dbias[c] += m.at(k.dy)[i];
      }
      const double shift =
          k.kind == NormKind::layer ? std::accumulate(g.begin(), g.end(), 0.0) / real(k.width) : 0;
      const double along = dot(g.data(), normed.data(), k.width) / real(k.width);
      for (int64_t c = 0, i = r * k.width; c < k.width; ++c, ++i) {
        m.at(k.dx)[i] = (optional(k.dsum, i) + (g[c] - shift - normed[c] * along) * scale) * factor;
        if (k.ddelta)
          m.at(k.ddelta)[i] =
              m.at(k.dx)[i] * kept(k.dropout, r / k.length, 0, r % k.length * k.width + c);
        ddelta_bias[c] += m.at(k.ddelta ? k.ddelta : k.dx)[i];
      }
    }
    put(k.dgain, dgain);
    put(k.dbias, dbias);
    put(k.ddelta_bias, ddelta_bias);
  }

  // Counts of 64 bits, and entries, are held as pairs of int32.
  void operator()(const kernel::Histogram& k) const {
    for (int64_t i = 0; i < k.count; ++i) {
      const int64_t bits = std::bit_cast<int32_t>(static_cast<float>(std::abs(m.at(k.x)[i])));
      const int64_t bin = (bits - k.prefix) >> k.shift;
      if (bin >= 0 && bin < kernel::Histogram::kBins) ++m.at(k.counts)[2 * bin];
    }
  }
  void operator()(const kernel::Sparsify& k) const {
    for (int64_t i = 0; i < k.count; ++i) {
      double& x = m.at(k.held)[i];
      m.at(k.out)[i] = std::abs(x) >= k.threshold ? std::exchange(x, 0) : 0;
    }
  }
  void operator()(const kernel::Compact& k) const {
    std::fill_n(m.at(k.counts), ceil_div(k.count, k.chunk), 0);
    for (int64_t i = 0; i < k.count; ++i) {
      if (m.at(k.x)[i] == 0) continue;
      const int64_t at = std::lround(m.at(k.starts)[i / k.chunk] + m.at(k.counts)[i / k.chunk]++);
      m.at(k.entries)[2 * at] = real(i % k.chunk);
      m.at(k.entries)[2 * at + 1] = std::bit_cast<int32_t>(static_cast<float>(m.at(k.x)[i]));
    }
  }

  void operator()(const kernel::Update& k) const {
    const double* s = m.at(k.scalars);
    const double rate = s[0] * k.rate_factor, beta1 = s[1], beta2 = s[2], eps = s[3],
                 norm = std::sqrt(*m.at(k.squared_norm));
    for (int64_t i = 0; i < k.count && std::isfinite(norm); ++i) {
      double &weight = m.at(k.weights)[i], &first = m.at(k.state1)[i];
      const double grad = m.at(k.grads)[i] * (s[6] > 0 ? std::min(1.0, s[6] / (norm + 1e-6)) : 1);
      const double decayed = grad + k.weight_decay * weight;
      if (k.rule == UpdateRule::adamw) {
        double& second = m.at(k.state2)[i];
        first += (1 - beta1) * (grad - first);
        second += (1 - beta2) * (grad * grad - second);
        weight -=
            rate * (k.weight_decay * weight + first * s[4] / (std::sqrt(second) * s[5] + eps));
      } else if (k.rule == UpdateRule::sgd) {
        weight -= rate * (first = beta1 * first + decayed);
      } else {
        weight -= rate * decayed / (std::sqrt(first += decayed * decayed) + eps);
      }
      if (k.rounded) m.at(k.rounded)[i] = weight;
    }
  }

  double& direction(const kernel::MuonPatch& patch, int64_t i) const {
    return m.at(patch.direction)[i / patch.columns * patch.stride + i % patch.columns];
  }
  void operator()(const kernel::MuonMomentum& k) const {
    const double norm = std::sqrt(*m.at(k.patch.squared_norm)), most = m.at(k.patch.scalars)[6];
    for (int64_t i = 0; i < k.patch.rows * k.patch.columns; ++i) {
      direction(k.patch, i) = 0;
      if (!std::isfinite(norm)) continue;
      const double grad = m.at(k.grads)[i] * std::min(1.0, most / (norm + 1e-6));
      double& mean = m.at(k.momentum)[i];
      mean = k.beta * mean + (1 - k.beta) * grad;
      direction(k.patch, i) = k.beta * mean + (1 - k.beta) * grad;
    }
  }
  void operator()(const kernel::MuonStep& k) const {
    if (!std::isfinite(*m.at(k.patch.squared_norm))) return;
    const double rate = m.at(k.patch.scalars)[0] * k.rate_factor;
    for (int64_t i = 0; i < k.patch.rows * k.patch.columns; ++i) {
      double& weight = m.at(k.weights)[i];
      weight -= rate * (k.weight_decay * weight + k.step_factor * direction(k.patch, i));
      if (k.rounded) m.at(k.rounded)[i] = weight;
    }
  }
  void operator()(const kernel::NormalizeRows& k) const {
    for (double* row = m.at(k.x); row < m.at(k.x) + k.rows * k.columns; row += k.columns) {
      const double norm = std::max<double>(std::sqrt(dot(row, row, k.columns)), k.least);
      for (int64_t i = 0; i < k.columns; ++i) row[i] /= norm;
    }
  }

  /// The others have files of their own.
  template <class Kernel>
  void operator()(const Kernel& k) const {
    static_cast<void (*)(const Kernel&, const Arrays&)>(run_reference)(k, m);
  }
};

}  // namespace

void run_reference(const kernel::Any& kernel, const Arrays& arrays) {
  std::visit(Reference{{arrays}}, kernel);
}

}  // namespace backspool
