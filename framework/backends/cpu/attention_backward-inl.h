// Attention, backward. A thread takes one key head, whose gradients nobody else adds to, and
// rebuilds the weights P of each band of queries from the saved log-sum-exp:
//
//   dV += P^T dO      dS = P * (dO V^T - rowsum(dO * O))      dK += dS^T Q      dQ = dS K

class HeadBackward {
 public:
  HeadBackward(const kernel::AttentionBackward& k, int64_t sequence, int64_t kv_head)
      : k_(k), sequence_(sequence), size_(k.shape.head_size), stride_(round_up(k.length, 32) + 16) {
    const int64_t across = size_ * round_up(k.length, kPanel), wide = round_up(size_, kPanel);
    const auto parts = thread_floats(across, across, k.length * wide, 2 * k.length * size_,
                                     kBand * wide, kBand * stride_, kBand * stride_);
    const auto kv = KeysAndValues::in_qkv(const_cast<float*>(k.qkv.as<float>()), k.shape, k.length,
                                          sequence, kv_head);
    keys_transposed_ = pack_transposed(kv.keys, kv.stride, size_, k.length, parts[0]);
    values_transposed_ = pack_transposed(kv.values, kv.stride, size_, k.length, parts[1]);
    keys_ = pack(kv.keys, kv.stride, k.length, size_, parts[2]);
    dkeys_ = parts[3];
    dvalues_ = dkeys_ + k.length * size_;
    packed_band_ = parts[4];
    weights_ = parts[5];
    dscores_ = parts[6];

    std::fill_n(dkeys_, 2 * k.length * size_, 0.0F);
    for (int64_t g = 0; g < k.shape.group(); ++g) {
      for (int64_t first = 0; first < k.length; first += kBand) {
        add_band(kv_head * k.shape.group() + g, first, std::min(kBand, k.length - first));
      }
    }
    const auto to = KeysAndValues::in_qkv(k.dqkv.as<float>(), k.shape, k.length, sequence, kv_head);
    for (int64_t t = 0; t < k.length; ++t) {
      copy_run(dkeys_ + t * size_, to.keys + t * to.stride, size_, false);
      copy_run(dvalues_ + t * size_, to.values + t * to.stride, size_, false);
    }
  }

 private:
  static constexpr int64_t kBand = 32;

  void add_band(int64_t head, int64_t first, int64_t rows) {
    const int64_t qkv_width = k_.shape.qkv_width(), out_width = k_.shape.query_width();
    const int64_t token = sequence_ * k_.length + first;
    const int64_t in_qkv = token * qkv_width + head * size_;
    const int64_t in_out = token * out_width + head * size_;
    const float* queries = k_.qkv.as<float>() + in_qkv;
    const float* dout = k_.dout.as<float>() + in_out;
    const KeyRange range = KeyRange::of_band(k_, sequence_, first, rows);
    const int64_t seen = range.count();
    multiply_block({queries, qkv_width}, columns_from(keys_transposed_, range.first),
                   {weights_, stride_}, rows, range.padded_count(), size_);
    multiply_block({dout, out_width}, columns_from(values_transposed_, range.first),
                   {dscores_, stride_}, rows, range.padded_count(), size_);
    for (int64_t r = 0; r < rows; ++r) {
      range.restrict_to(KeyRange::of_query(k_, sequence_, first + r), weights_ + r * stride_);
      finish_row(head, first + r, range, weights_ + r * stride_, dscores_ + r * stride_,
                 dot(dout + r * out_width, k_.out.as<float>() + in_out + r * out_width, size_));
    }
    multiply_block({dscores_, stride_}, rows_from(keys_, range.first),
                   {k_.dqkv.as<float>() + in_qkv, qkv_width}, rows, size_, seen);
    multiply_block({dscores_, 1, stride_}, pack(queries, qkv_width, rows, size_, packed_band_),
                   Result::added_to(dkeys_ + range.first * size_, size_), seen, size_, rows);
    multiply_block({weights_, 1, stride_}, pack(dout, out_width, rows, size_, packed_band_),
                   Result::added_to(dvalues_ + range.first * size_, size_), seen, size_, rows);
  }

  /// Turns one query's raw scores into weights, and its weights' gradients into the scores'.
  void finish_row(int64_t head, int64_t query, KeyRange range, float* scores, float* dweights,
                  float delta) const {
    const V scale = splat(k_.shape.score_scale());
    const V shift = splat(-k_.log_sum_exp[(sequence_ * k_.shape.heads + head) * k_.length + query]);
    const auto finish = [&](auto drop) {
      each_vector(range.padded_count(), [&](auto i) {
        const V weight = exp(fma(i.load(scores), scale, shift));
        const V kept = drop(weight, i.at);
        i.store(kept, scores);
        i.store((kept * i.load(dweights) - weight * splat(delta)) * scale, dweights);
      });
    };
    if (!k_.dropout) return finish([](V weight, int64_t /*at*/) { return weight; });
    const DropoutStream dropout(k_.dropout, sequence_, head, query * k_.length + range.first);
    finish([&](V weight, int64_t at) { return dropout.apply(weight, at); });
  }

  const kernel::AttentionBackward& k_;
  int64_t sequence_, size_, stride_;
  Right keys_transposed_{}, values_transposed_{}, keys_{};
  float *dkeys_, *dvalues_, *packed_band_, *weights_, *dscores_;
};

void run(const kernel::AttentionBackward& k) {
  parallel_tasks(k.batch * k.shape.kv_heads, [&](int64_t task) {
    HeadBackward(k, task / k.shape.kv_heads, task % k.shape.kv_heads);
  });
  if (k.frequencies != nullptr) rotate(k, k.dqkv.as<float>(), -1);
  if (k.dbias) run(bias_gradient(k));
}

void run(const kernel::SinksBackward& k) {
  const int64_t heads = k.shape.heads, size = k.shape.head_size;
  parallel_for(heads, k.batch * k.length * size, [&](int64_t head) {
    double total = 0;
    for (int64_t token = 0; token < k.batch * k.length; ++token) {
      const float* out = k.out.as<float>() + (token * heads + head) * size;
      const float* dout = k.dout.as<float>() + (token * heads + head) * size;
      V sums = splat(0);
      each_vector(size, [&](auto i) { sums = fma(i.load(out), i.load(dout), sums); });
      const float all =
          k.log_sum_exp[(token / k.length * heads + head) * k.length + token % k.length];
      total -= std::exp(k.sinks.as<float>()[head] - all) * sum_of(sums);
    }
    float& dsink = k.dsinks.as<float>()[head];
    dsink = static_cast<float>(total) + (k.dsinks.accumulate ? dsink : 0);
  });
}
