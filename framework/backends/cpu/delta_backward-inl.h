// The delta rule's gradient, in the terms of delta_rule-inl.h. Forward runs again, and keeps each
// chunk's S and U. Then, from the last chunk back:
//
//   (I + A)^T G = P^T dO + f K dS'      dV = beta G      dS = e[last] dS' + Q^T e dO - K^T e dV
//
//   N = D * dO U^T      M = -D * dV U^T, below the diagonal
//   dQ = e dO S^T + N K      reading = M K - e dV S^T      writing = N^T Q + M^T K + f U dS'^T
//
// A key both reads the state and writes it, and its gradient is the sum of those two. The decays
// from a chunk's start through a token scale up what it reads, and scale down what it writes.

class DeltaBackward : DeltaChunks {
 public:
  DeltaBackward(const kernel::DeltaRuleBackward& k, int64_t task)
      : DeltaChunks(DeltaHead(k.forward, task)), b_(k) {}

  void run() {
    const int64_t chunks = ceil_div(run_.length, kDeltaChunk), stride = s_.stride();
    const Padded states(chunks * keys_, values_), updates(chunks * kDeltaChunk, values_);
    const auto tokens_of = [&](int64_t chunk) {
      return Range{chunk, chunk + 1}
          .scaled(kDeltaChunk)
          .within({0, run_.length})
          .shifted(run_.first);
    };
    std::fill_n(s_[0], keys_ * stride, 0.0F);
    std::fill_n(ds_[0], keys_ * stride, 0.0F);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      std::copy_n(s_[0], keys_ * stride, states[chunk * keys_]);
      load(tokens_of(chunk));
      find_updates();
      std::copy_n(u_[0], n_ * stride, updates[chunk * kDeltaChunk]);
      advance();
    }
    for (int64_t chunk = chunks; chunk-- > 0;) {
      load(tokens_of(chunk));
      std::copy_n(updates[chunk * kDeltaChunk], n_ * stride, u_[0]);
      find_values_gradient();
      find_other_gradients(states, chunk * keys_);
      retreat();
    }
  }

 private:
  /// It leaves dO above dV in `work_`.
  void find_values_gradient() {
    for (int64_t i = 0; i < n_; ++i)
      std::copy_n(b_.dout.as<float>() + item(first_ + i) * values_, values_, work_[i]);
    multiply_block(qk_.left(n_), ds_.right(), work_.result(n_), n_, values_, keys_);
    for (int64_t j = 0; j < n_; ++j) scale_row(work_[n_ + j], values_, f(j));
    multiply_block(pa_.transposed(), work_.right(), work_.sum(n_), n_, values_, n_);
    for (int64_t j = n_ - 1; j-- > 0;) {
      const Left below{pa_[n_ + j + 1] + j, 1, pa_.stride()};
      multiply_block(below, work_.right(n_ + j + 1), work_.sum(n_ + j), 1, values_, n_ - j - 1);
    }
    for (int64_t j = 0; j < n_; ++j) {
      float* g = work_[n_ + j];
      b_.d.dgates[2 * item(first_ + j) + 1] = dot(g, u_[j], values_);
      scale_row(g, values_, beta_of(first_ + j));
      std::copy_n(g, values_, b_.d.dv.as<float>() + item(first_ + j) * values_);
    }
  }

  /// N lies above M in `pa_`, and dQ above the keys' reading in `reading_`.
  void find_other_gradients(const Padded& states, int64_t state) {
    multiply_block(work_.left(), transposed(u_, 0, n_, values_), pa_.result(), 2 * n_, n_, values_);
    multiply_block(work_.left(), transposed(states, state, keys_, values_), reading_.result(),
                   2 * n_, keys_, values_);
    multiply_block(u_.left(), transposed(ds_, 0, keys_, values_), writing_.result(), n_, keys_,
                   values_);
    float later = 0;  // The gradient of a decay at the chunk's very end.
    for (int64_t i = 0; i < keys_; ++i)
      later += e_[n_ - 1] * dot(states[state + i], ds_[i], values_);
    for (int64_t i = 0; i < n_; ++i) {
      for (int64_t j = 0; j < n_; ++j) {
        pa_[i][j] *= d_[i][j];
        pa_[n_ + i][j] *= j < i ? -d_[i][j] : 0;
      }
      scale_row(reading_[i], keys_, e_[i]);
      scale_row(reading_[n_ + i], keys_, -e_[i]);
      scale_row(writing_[i], keys_, f(i));
      later += dot(writing_[i], qk_[n_ + i], keys_);
    }
    multiply_block(pa_.left(), qk_.right(n_), reading_.sum(), 2 * n_, keys_, n_);
    multiply_block(pa_.transposed(), qk_.right(), writing_.sum(), n_, keys_, 2 * n_);
    for (int64_t i = n_; i-- > 0;) {
      const float *key = qk_[n_ + i], *reading = reading_[n_ + i];
      later +=
          dot(qk_[i], reading_[i], keys_) + dot(key, reading, keys_) - dot(key, writing_[i], keys_);
      if (k_.rows.position_of(run_, first_ + i) == 0) later = 0;
      b_.d.dgates[2 * item(first_ + i)] = later;
      float* dq = b_.d.dqk.as<float>() + 2 * item(first_ + i) * keys_;
      std::copy_n(reading_[i], keys_, dq);
      each_vector(keys_,
                  [&](auto at) { at.store(at.load(reading) + at.load(writing_[i]), dq + keys_); });
    }
  }

  void retreat() {
    for (int64_t i = 0; i < 2 * n_; ++i) scale_row(work_[i], values_, i < n_ ? e_[i] : -e_[i - n_]);
    for (int64_t i = 0; i < keys_; ++i) scale_row(ds_[i], values_, e_[n_ - 1]);
    multiply_block(qk_.transposed(), work_.right(), ds_.sum(), keys_, values_, 2 * n_);
  }

  const kernel::DeltaRuleBackward& b_;
  Padded ds_{keys_, values_}, reading_{2 * kDeltaChunk, keys_}, writing_{kDeltaChunk, keys_};
};

void run(const kernel::DeltaRuleBackward& k) {
  parallel_tasks(k.forward.rows.batch * k.forward.shape.value_heads,
                 [&](int64_t task) { DeltaBackward(k, task).run(); });
}
