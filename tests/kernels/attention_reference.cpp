// What the contracts of attention's kernels say, in plain loops.
#include "tests/kernels/reference.h"

namespace backspool {
namespace {

double scale_of(const AttentionShape& shape) {
  return shape.scale != 0 ? shape.scale : 1 / std::sqrt(static_cast<double>(shape.head_size));
}

void turn(double* head, int64_t size, const double* frequencies, int64_t position) {
  for (int64_t i = 0; frequencies != nullptr && i < size / 2; ++i) {
    const double angle = static_cast<float>(real(position) * frequencies[i]), x = head[i],
                 y = head[i + size / 2];
    head[i] = x * std::cos(angle) - y * std::sin(angle);
    head[i + size / 2] = y * std::cos(angle) + x * std::sin(angle);
  }
}

struct AttentionReference : ReferenceTools {
  /// Heads are counted across queries, keys and values.
  template <class Kernel>
  double* head_of(In qkv, const Kernel& k, int64_t sequence, int64_t token, int64_t head) const {
    return m.at(qkv) + (sequence * k.length + token) * k.shape.qkv_width() +
           head * k.shape.head_size;
  }
  template <class Kernel, class Body>
  static void each_head(const Kernel& k, int64_t heads, Body body) {
    for (int64_t i = 0; i < k.batch * k.length * heads; ++i)
      body(i / heads / k.length, i / heads % k.length, i % heads);
  }
  template <class Kernel>
  int64_t position_of(const Kernel& k, int64_t row, int64_t index) const {
    return k.packing ? std::lround(m.at(k.packing.positions)[row * k.length + index]) : index;
  }
  template <class Kernel>
  int64_t first_key(const Kernel& k, int64_t row, int64_t index) const {
    return std::max(index - position_of(k, row, index),
                    k.shape.window > 0 ? index - k.shape.window + 1 : 0);
  }
  template <class Kernel>
  static int64_t normalised_heads(const Kernel& k) {
    return k.shape.heads + k.shape.kv_heads * (k.norm.has_values ? 2 : 1);
  }
  template <class Kernel>
  double gain_of(const Kernel& k, int64_t head, int64_t i) const {
    if (head >= k.shape.heads + k.shape.kv_heads) return 1;
    return m.at(head < k.shape.heads ? k.norm.query_gain : k.norm.key_gain)[i] + k.norm.gain_offset;
  }

  void operator()(const kernel::Attention& k) const {
    const AttentionShape& s = k.shape;
    const int64_t size = s.head_size;
    // With a cache: each token's position, and its sequence's pages.
    std::vector<std::pair<int64_t, const double*>> cached;
    for (int64_t i = 0; i < k.sequences.count; ++i) {
      const double* table = m.at(k.sequences.table);
      const int64_t position = std::lround(table[4 * i + 2]);
      for (int64_t t = 0; real(t) < table[4 * i + 1]; ++t)
        cached.emplace_back(position + t, table + std::lround(table[4 * i + 3]));
    }
    const auto index_of = [&](int64_t t) { return k.key_cache ? cached[t].first : t; };
    const auto held = [&](int64_t b, int64_t t, int64_t index, int64_t kv) {  // Keys, then values.
      if (!k.key_cache) return head_of(k.qkv, k, b, index, s.heads + kv);
      const int64_t page = std::lround(cached[t].second[index / k.page_size]);
      return m.at(kv < s.kv_heads ? k.key_cache : k.value_cache) + page * k.page_gap +
             ((page * s.kv_heads + kv % s.kv_heads) * k.page_size + index % k.page_size) * size;
    };
    each_head(k, s.heads + 2 * s.kv_heads, [&](int64_t b, int64_t t, int64_t h) {
      double* head = head_of(k.qkv, k, b, t, h);
      if (const int64_t normed = normalised_heads(k); k.norm && h < normed) {
        const int64_t kept_at = ((b * k.length + t) * normed + h) * size;
        if (k.norm.inputs) std::copy_n(head, size, m.at(k.norm.inputs) + kept_at);
        const double rms = std::sqrt(dot(head, head, size) / real(size) + k.norm.eps);
        for (int64_t i = 0; i < size; ++i) head[i] *= gain_of(k, h, i) / rms;
      }
      if (h < s.heads + s.kv_heads)
        turn(head, size, m.at(k.frequencies), position_of(k, b, index_of(t)));
      for (int64_t i = 0; i < size; ++i) head[i] = rounded(head[i], k.qkv.dtype);
      if (k.key_cache && h >= s.heads)
        std::copy_n(head, size, held(b, t, index_of(t), h - s.heads));
    });
    each_head(k, s.heads, [&](int64_t b, int64_t t, int64_t h) {
      const int64_t first = first_key(k, b, index_of(t));
      Doubles scores;
      for (int64_t key = first; key <= index_of(t); ++key) {
        scores.push_back(dot(head_of(k.qkv, k, b, t, h), held(b, t, key, h / s.group()), size) *
                         scale_of(s));
      }
      if (k.sinks) scores.push_back(m.at(k.sinks)[h]);
      const double total = log_sum_exp(scores.data(), std::ssize(scores));
      if (k.log_sum_exp != nullptr) m.at(k.log_sum_exp)[(b * s.heads + h) * k.length + t] = total;
      double* out = m.at(k.out) + ((b * k.length + t) * s.heads + h) * size;
      std::fill_n(out, size, 0);
      for (int64_t key = first; key <= index_of(t); ++key) {
        const double weight =
            std::exp(scores[key - first] - total) * kept(k.dropout, b, h, t * k.length + key);
        const double* value = held(b, t, key, s.kv_heads + h / s.group());
        for (int64_t i = 0; i < size; ++i) out[i] += weight * value[i];
      }
    });
    if (k.key_cache) std::fill_n(m.at(k.qkv), k.batch * k.length * s.qkv_width(), NAN);
  }
  void operator()(const kernel::AttentionBackward& k) const {
    const AttentionShape& s = k.shape;
    const int64_t size = s.head_size;
    const double scale = scale_of(k.shape);
    std::fill_n(m.at(k.dqkv), k.batch * k.length * s.qkv_width(), 0);
    each_head(k, s.heads, [&](int64_t b, int64_t t, int64_t h) {
      const int64_t key_head = s.heads + h / s.group(), value_head = key_head + s.kv_heads;
      const int64_t at = ((b * k.length + t) * s.heads + h) * size;
      const double *query = head_of(k.qkv, k, b, t, h), *dout = m.at(k.dout) + at;
      const double delta = dot(dout, m.at(k.out) + at, size),
                   total = m.at(k.log_sum_exp)[(b * s.heads + h) * k.length + t];
      for (int64_t u = first_key(k, b, t); u <= t; ++u) {
        const double* key = head_of(k.qkv, k, b, u, key_head);
        const double weight = std::exp(dot(query, key, size) * scale - total),
                     factor = kept(k.dropout, b, h, t * k.length + u);
        const double dscore =
            weight * (factor * dot(dout, head_of(k.qkv, k, b, u, value_head), size) - delta) *
            scale;
        double *dquery = head_of(k.dqkv, k, b, t, h), *dkey = head_of(k.dqkv, k, b, u, key_head);
        double* dvalue = head_of(k.dqkv, k, b, u, value_head);
        for (int64_t i = 0; i < size; ++i) {
          dquery[i] += dscore * key[i];
          dkey[i] += dscore * query[i];
          dvalue[i] += weight * factor * dout[i];
        }
      }
    });
    each_head(k, s.heads + s.kv_heads, [&](int64_t b, int64_t t, int64_t h) {
      turn(head_of(k.dqkv, k, b, t, h), size, m.at(k.frequencies), -position_of(k, b, t));
    });
    if (k.dbias)
      run_reference(kernel::ColumnSum{k.dqkv, k.dbias, k.batch * k.length, s.qkv_width()}, m);
  }

  void operator()(const kernel::HeadNormBackward& k) const {
    const int64_t size = k.shape.head_size, heads = normalised_heads(k);
    std::array dgains = {Doubles(size), Doubles(size), Doubles(size)};
    for (int64_t h = 0; h < k.rows * heads; ++h) {
      const int64_t past_queries = h % heads - k.shape.heads;
      const int64_t part = past_queries < 0 ? 0 : 1 + past_queries / k.shape.kv_heads;
      const double* x = m.at(k.norm.inputs) + h * size;
      double* d = m.at(k.dqkv) + h / heads * k.shape.qkv_width() + h % heads * size;
      const double rms = std::sqrt(dot(x, x, size) / real(size) + k.norm.eps);
      for (int64_t i = 0; i < size; ++i) {
        dgains[part][i] += d[i] * x[i] / rms;
        d[i] *= gain_of(k, h % heads, i);
      }
      const double along = dot(d, x, size) / real(size) / (rms * rms);
      for (int64_t i = 0; i < size; ++i) d[i] = (d[i] - x[i] * along) / rms;
    }
    put(k.dquery_gain, dgains[0]);
    put(k.dkey_gain, dgains[1]);
  }
};

}  // namespace

void run_reference(const kernel::SinksBackward& k, const Arrays& m) {
  const int64_t heads = k.shape.heads, size = k.shape.head_size;
  Doubles sums(heads);
  for (int64_t i = 0; i < k.batch * k.length * heads; ++i) {
    const int64_t token = i / heads, head = i % heads;
    const double total =
        m.at(k.log_sum_exp)[(token / k.length * heads + head) * k.length + token % k.length];
    sums[head] -= std::exp(m.at(k.sinks)[head] - total) *
                  dot(m.at(k.out) + i * size, m.at(k.dout) + i * size, size);
  }
  ReferenceTools{m}.put(k.dsinks, sums);
}

void run_reference(const kernel::Attention& k, const Arrays& m) { AttentionReference{{m}}(k); }
void run_reference(const kernel::AttentionBackward& k, const Arrays& m) {
  AttentionReference{{m}}(k);
}
void run_reference(const kernel::HeadNormBackward& k, const Arrays& m) {
  AttentionReference{{m}}(k);
}

}  // namespace backspool
