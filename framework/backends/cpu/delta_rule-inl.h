// The gated delta rule. A few tokens follow its definition, one at a time. Many go a chunk at a
// time, which turns nearly all of the work into matrix products. Here S is [key_size, value_size],
// as it was before the chunk, and rows are the chunk's tokens:
//
//   D[i, j] = the product of the decays after token j, through token i     (0 above the diagonal)
//   e[i] = the same from before the chunk      f[j] = D[last, j]
//   P = D * Q K^T      A = beta D * K K^T, below the diagonal
//
//   (I + A) U = beta (V - e K S)      O = e Q S + P U      S' = e[last] S + K^T f U
//
// A sequence's first token has a decay of 0, which is all that keeps packed sequences apart.

constexpr int64_t kDeltaChunk = 32, kFewDeltaTokens = 4;

/// A matrix whose rows can be read in whole vectors.
class Padded {
 public:
  Padded(int64_t rows, int64_t columns)
      : stride_(round_up(columns, 16) + 16), floats_(rows * stride_) {}

  float* operator[](int64_t row) const { return floats_.data() + row * stride_; }
  int64_t stride() const { return stride_; }
  Left left(int64_t row = 0) const { return {(*this)[row], stride_}; }
  Left transposed(int64_t row = 0) const { return {(*this)[row], 1, stride_}; }
  Right right(int64_t row = 0) const { return {(*this)[row], stride_}; }
  Result result(int64_t row = 0) const { return {(*this)[row], stride_}; }
  Result sum(int64_t row = 0) const { return Result::added_to((*this)[row], stride_); }

 private:
  int64_t stride_;
  SharedFloats floats_;
};

void copy_scaled(const float* from, float factor, float* to, int64_t count) {
  each_vector(count, [&](auto i) { i.store(i.load(from) * splat(factor), to); });
}

/// One value head of one run.
class DeltaHead {
 public:
  DeltaHead(const kernel::DeltaRule& k, int64_t task)
      : k_(k),
        run_(k.rows.run(task / k.shape.value_heads)),
        head_(task % k.shape.value_heads),
        keys_(k.shape.key_size),
        values_(k.shape.value_size) {}

  const kernel::DeltaRows::Run& run() const { return run_; }
  float* slot() const { return run_.state + head_ * keys_ * values_; }

  /// `state` is [value_size, key_size], and each of its rows is read and written once.
  void step(float* state, int64_t token) const {
    const float *q = query(token), *k = key(token);
    const float decay = decay_of(token), overlap = dot(q, k, keys_);
    for (int64_t j = 0; j < values_; ++j, state += keys_) {
      V by_key = splat(0), by_query = splat(0);
      each_vector(keys_, [&](auto i) {
        by_key = fma(i.load(state), i.load(k), by_key);
        by_query = fma(i.load(state), i.load(q), by_query);
      });
      const float u = beta_of(token) * (value(token)[j] - decay * sum_of(by_key));
      k_.out.as<float>()[item(token) * values_ + j] = decay * sum_of(by_query) + u * overlap;
      each_vector(keys_, [&](auto i) {
        i.store(fma(splat(u), i.load(k), splat(decay) * i.load(state)), state);
      });
    }
  }

 protected:
  /// Products of decays that would be subnormal, and so slow, are 0.
  static float flushed(float decay) { return decay < 1e-15F ? 0 : decay; }

  int64_t item(int64_t token) const { return token * k_.shape.value_heads + head_; }
  const float* channels(int64_t token) const {
    return k_.qkv.as<float>() + token * k_.shape.channels();
  }
  const float* query(int64_t token) const {
    return channels(token) + head_ / k_.shape.group() * keys_;
  }
  const float* key(int64_t token) const { return query(token) + k_.shape.key_width(); }
  const float* value(int64_t token) const {
    return channels(token) + 2 * k_.shape.key_width() + head_ * values_;
  }
  float decay_of(int64_t token) const {
    return k_.rows.position_of(run_, token) > 0 ? flushed(std::exp(k_.gates[2 * item(token)])) : 0;
  }
  float beta_of(int64_t token) const { return k_.gates[2 * item(token) + 1]; }

  const kernel::DeltaRule& k_;
  kernel::DeltaRows::Run run_;
  int64_t head_, keys_, values_;
};

class DeltaChunks : public DeltaHead {
 public:
  explicit DeltaChunks(const DeltaHead& head) : DeltaHead(head) {}

  /// `state` is as in `step`. Absent, it starts as zeros and is not kept.
  void forward(float* state, Range tokens) {
    for (int64_t i = 0; i < keys_; ++i) {
      for (int64_t j = 0; j < values_; ++j) s_[i][j] = state != nullptr ? state[j * keys_ + i] : 0;
    }
    for (int64_t first = tokens.first; first < tokens.end; first += kDeltaChunk) {
      load({first, std::min(first + kDeltaChunk, tokens.end)});
      find_updates();
      multiply_block(qk_.left(), s_.right(), work_.result(), n_, values_, keys_);
      for (int64_t i = 0; i < n_; ++i) scale_row(work_[i], values_, e_[i]);
      const Result out{k_.out.as<float>() + item(first) * values_, k_.shape.value_width(), work_[0],
                       work_.stride()};
      multiply_block(pa_.left(), u_.right(), out, n_, values_, n_);
      advance();
    }
    for (int64_t i = 0; i < keys_ && state != nullptr; ++i) {
      for (int64_t j = 0; j < values_; ++j) state[j * keys_ + i] = s_[i][j];
    }
  }

 protected:
  Right transposed(const Padded& matrix, int64_t first, int64_t rows, int64_t columns) const {
    return pack_transposed(matrix[first], matrix.stride(), columns, rows, packed_.data());
  }

  /// Q lies above K, and P above -A.
  void load(Range tokens) {
    first_ = tokens.first;
    n_ = tokens.count();
    for (int64_t i = 0; i < n_; ++i) {
      std::copy_n(query(first_ + i), keys_, qk_[i]);
      std::copy_n(key(first_ + i), keys_, qk_[n_ + i]);
    }
    multiply_block(qk_.left(), transposed(qk_, n_, n_, keys_), pa_.result(), 2 * n_, n_, keys_);
    for (int64_t i = 0; i < n_; ++i) {
      const float decay = decay_of(first_ + i), beta = beta_of(first_ + i);
      e_[i] = flushed(decay * (i > 0 ? e_[i - 1] : 1));
      for (int64_t j = 0; j < n_; ++j) {
        d_[i][j] = j < i ? flushed(decay * d_[i - 1][j]) : j == i ? 1 : 0;
        pa_[i][j] *= d_[i][j];
        pa_[n_ + i][j] *= j < i ? -beta * d_[i][j] : 0;
      }
    }
  }
  float f(int64_t j) const { return d_[n_ - 1][j]; }

  /// By forward substitution.
  void find_updates() {
    multiply_block(qk_.left(n_), s_.right(), u_.result(), n_, values_, keys_);
    for (int64_t r = 0; r < n_; ++r) {
      const V beta = splat(beta_of(first_ + r)), e = splat(e_[r]);
      const float* v = value(first_ + r);
      each_vector(values_, [&](auto i) { i.store(beta * (i.load(v) - e * i.load(u_[r])), u_[r]); });
      multiply_block(pa_.left(n_ + r), u_.right(), u_.sum(r), 1, values_, r);
    }
  }

  void advance() {
    for (int64_t j = 0; j < n_; ++j) copy_scaled(u_[j], f(j), work_[j], values_);
    for (int64_t i = 0; i < keys_; ++i) scale_row(s_[i], values_, e_[n_ - 1]);
    multiply_block(qk_.transposed(n_), work_.right(), s_.sum(), keys_, values_, n_);
  }

  int64_t first_ = 0, n_ = 0;
  std::array<float, kDeltaChunk> e_{};
  Padded s_{keys_, values_}, qk_{2 * kDeltaChunk, keys_}, u_{kDeltaChunk, values_};
  Padded pa_{2 * kDeltaChunk, kDeltaChunk}, d_{kDeltaChunk, kDeltaChunk};
  Padded work_{2 * kDeltaChunk, values_};
  SharedFloats packed_{round_up(std::max(keys_, kDeltaChunk), kPanel) * std::max(keys_, values_)};
};

void run(const kernel::DeltaRule& k) {
  const int64_t floats = k.shape.key_size * k.shape.value_size;
  parallel_tasks(k.rows.runs() * k.shape.value_heads, [&](int64_t task) {
    const DeltaHead head(k, task);
    const kernel::DeltaRows::Run& own = head.run();
    const Range all = Range{0, own.length}.shifted(own.first),
                kept{own.first, own.first + own.kept};
    if (own.state == nullptr) return DeltaChunks(head).forward(nullptr, all);
    const auto follow = [&](float* state, Range tokens) {
      if (tokens.first == own.first && own.position == 0) std::fill_n(state, floats, 0.0F);
      if (tokens.count() > kFewDeltaTokens) return DeltaChunks(head).forward(state, tokens);
      for (int64_t token = tokens.first; token < tokens.end; ++token) head.step(state, token);
    };
    if (own.kept > 0) follow(head.slot(), kept);
    if (own.kept == own.length) return;
    float* draft = thread_buffer(floats);
    std::copy_n(head.slot(), floats, draft);
    follow(draft, {kept.end, all.end});
  });
}
