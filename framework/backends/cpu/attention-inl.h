// Attention, forward. Scores exist only for a band of queries at a time, against the keys that the
// band can see, so memory is linear in the length and the masked half is never computed.

constexpr int64_t kQueryBand = 16;

/// The keys that a run of queries sees. For a band, `first` is rounded down to a whole panel.
struct KeyRange {
  int64_t first, end;

  /// `index` counts the keys before the query's own, those in a cache too.
  template <class Kernel>
  static KeyRange of_query(const Kernel& k, int64_t row, int64_t index) {
    const int64_t before = k.packing ? k.packing.positions[row * k.length + index] : index;
    return {index - (k.shape.window > 0 ? std::min(before, k.shape.window - 1) : before),
            index + 1};
  }
  template <class Kernel>
  static KeyRange of_band(const Kernel& k, int64_t row, int64_t index, int64_t queries) {
    return {of_query(k, row, index).first / kPanel * kPanel, index + queries};
  }
  int64_t count() const { return end - first; }
  /// A band's rows of scores have room for this many.
  int64_t padded_count() const { return round_up(count(), kLanes); }
  /// Sets the scores of a band's row that lie outside `seen` to minus infinity.
  HWY_INLINE void restrict_to(KeyRange seen, float* row) const {
    const auto hide = [&](int64_t at) {
      const Words words;
      const auto offsets =
          hn::Iota(words, 0) + hn::Set(words, static_cast<uint32_t>(first + at - seen.first));
      const auto is_seen = offsets < hn::Set(words, static_cast<uint32_t>(seen.count()));
      hn::StoreU(
          hn::IfThenElse(hn::RebindMask(kFloats, is_seen), widen(row + at), splat(-kInfinity)),
          kFloats, row + at);
    };
    for (int64_t at = 0; first + at < seen.first; at += kLanes) hide(at);
    for (int64_t at = (seen.end - first) / kLanes * kLanes; at < count(); at += kLanes) hide(at);
  }
};

Right columns_from(Right b, int64_t first) {
  return {b.data + first / kPanel * b.panel, b.row, b.panel};
}
Right rows_from(Right b, int64_t first) { return {b.data + first * b.row, b.row, b.panel}; }

/// RoPE: turns each query and key head by `direction` times its position's angles.
template <class Kernel>
void rotate(const Kernel& k, float* qkv, int64_t start, float direction) {
  const AttentionShape& shape = k.shape;
  // Rows share their angles, unless they are packed.
  const int64_t batch = k.packing ? 1 : k.batch, length = k.batch * k.length / batch;
  const int64_t half = shape.head_size / 2;
  parallel_for(length, batch * shape.qkv_width(), [&](int64_t t) {
    const auto [cosines, sines] = thread_floats(half, half);
    const auto position = static_cast<float>(k.packing ? k.packing.positions[t] : start + t);
    for (int64_t i = 0; i < half; ++i) {
      const float angle = position * k.frequencies[i];
      cosines[i] = std::cos(angle);
      sines[i] = direction * std::sin(angle);
    }
    const float* cosine = cosines;
    const float* sine = sines;
    for (int64_t b = 0; b < batch; ++b) {
      for (int64_t head = 0; head < shape.heads + shape.kv_heads; ++head) {
        float* x = qkv + (b * length + t) * shape.qkv_width() + head * shape.head_size;
        each_vector(half, [&](auto i) {
          const V low = i.load(x), high = i.load(x + half);
          i.store(low * i.load(cosine) - high * i.load(sine), x);
          i.store(high * i.load(cosine) + low * i.load(sine), x + half);
        });
      }
    }
  });
}

/// Where one key head's keys and values lie: in the cache if there is one, and else in `qkv`.
struct KeysAndValues {
  float* keys;
  float* values;
  int64_t stride;

  static KeysAndValues in_qkv(float* qkv, const AttentionShape& shape, int64_t length,
                              int64_t sequence, int64_t head) {
    float* keys =
        qkv + sequence * length * shape.qkv_width() + shape.query_width() + head * shape.head_size;
    return {keys, keys + shape.kv_width(), shape.qkv_width()};
  }
  static KeysAndValues of(const kernel::Attention& k, int64_t sequence, int64_t head) {
    if (!k.key_cache) return in_qkv(k.qkv.as<float>(), k.shape, k.length, sequence, head);
    const int64_t first = (sequence * k.shape.kv_heads + head) * k.capacity * k.shape.head_size;
    return {k.key_cache.as<float>() + first, k.value_cache.as<float>() + first, k.shape.head_size};
  }
};

void append_to_cache(const kernel::Attention& k) {
  const int64_t size = k.shape.head_size;
  parallel_for(k.batch * k.shape.kv_heads, k.length * size, [&](int64_t task) {
    const int64_t sequence = task / k.shape.kv_heads, head = task % k.shape.kv_heads;
    const auto from = KeysAndValues::in_qkv(k.qkv.as<float>(), k.shape, k.length, sequence, head);
    const auto to = KeysAndValues::of(k, sequence, head);
    for (int64_t t = 0; t < k.length; ++t) {
      std::copy_n(from.keys + t * from.stride, size, to.keys + (*k.start + t) * size);
      std::copy_n(from.values + t * from.stride, size, to.values + (*k.start + t) * size);
    }
  });
}

float score_scale(const AttentionShape& shape) {
  return 1 / std::sqrt(static_cast<float>(shape.head_size));
}

/// Queries from `first` on, of one head.
void attend_band(const kernel::Attention& k, int64_t sequence, int64_t head, int64_t first,
                 Right keys, Right values, float* scores) {
  const AttentionShape& shape = k.shape;
  const int64_t position = (k.start != nullptr ? *k.start : 0) + first;
  const int64_t rows = std::min(kQueryBand, k.length - first), token = sequence * k.length + first;
  const KeyRange range = KeyRange::of_band(k, sequence, position, rows);
  const int64_t stride = round_up(range.count(), 32) + 16;  // Rows share no cache set.
  const float scale = score_scale(shape);
  const float* queries = k.qkv.as<float>() + token * shape.qkv_width() + head * shape.head_size;
  multiply_block({queries, shape.qkv_width()}, columns_from(keys, range.first), {scores, stride},
                 rows, range.padded_count(), shape.head_size);
  // A row is one chain of dependent steps. In separate loops, several rows are under way at once.
  float row_maxes[kQueryBand], row_sums[kQueryBand];
  for (int64_t r = 0; r < rows; ++r) {
    range.restrict_to(KeyRange::of_query(k, sequence, position + r), scores + r * stride);
    row_maxes[r] = row_max(scores + r * stride, range.padded_count());
  }
  for (int64_t r = 0; r < rows; ++r) {
    float* row = scores + r * stride;
    row_sums[r] = exponentiate(row, range.padded_count(), row_maxes[r], scale, row);
    if (!k.dropout) continue;
    const DropoutStream dropout(k.dropout, sequence, head, (first + r) * k.length + range.first);
    each_vector(range.padded_count(),
                [&](auto i) { i.store(dropout.apply(i.load(row), i.at), row); });
  }
  for (int64_t r = 0; r < rows && k.log_sum_exp != nullptr; ++r) {
    k.log_sum_exp[(sequence * shape.heads + head) * k.length + first + r] =
        row_maxes[r] * scale + std::log(row_sums[r]);
  }
  float* out = k.out.as<float>() + token * shape.query_width() + head * shape.head_size;
  multiply_block({scores, stride}, rows_from(values, range.first), {out, shape.query_width()}, rows,
                 shape.head_size, range.count());
  for (int64_t r = 0; r < rows; ++r) {
    scale_row(out + r * shape.query_width(), shape.head_size, 1 / row_sums[r]);
  }
}

void banded_attention(const kernel::Attention& k) {
  const AttentionShape& shape = k.shape;
  const int64_t held = (k.start != nullptr ? *k.start : 0) + k.length;
  const int64_t heads = k.batch * shape.kv_heads;
  // With few heads, several threads share one, and take its bands in turn.
  const int64_t bands = ceil_div(k.length, kQueryBand) * shape.group();
  const int64_t shares = std::min(bands, ceil_div(2 * int64_t{omp_get_max_threads()}, heads));
  parallel_tasks(heads * shares, [&](int64_t task) {
    const int64_t sequence = task / shares / shape.kv_heads;
    const int64_t kv_head = task / shares % shape.kv_heads;
    const auto [key_panels, value_panels, scores] =
        thread_floats(shape.head_size * round_up(held, kPanel),
                      held * round_up(shape.head_size, kPanel), kQueryBand * (held + 48));
    const auto kv = KeysAndValues::of(k, sequence, kv_head);
    const Right keys = pack_transposed(kv.keys, kv.stride, shape.head_size, held, key_panels);
    const Right values = pack(kv.values, kv.stride, held, shape.head_size, value_panels);
    for (int64_t band = task % shares; band < bands; band += shares) {
      attend_band(k, sequence, kv_head * shape.group() + band % shape.group(),
                  band / shape.group() * kQueryBand, keys, values, scores);
    }
  });
}

/// Decoding: one query for each head, so nothing is worth packing. This is split-KV: threads take
/// runs of positions, each with a softmax of its own, and those are then weighed against each
/// other.
void decode_attention(const kernel::Attention& k) {
  constexpr int64_t kPositions = 256;
  const AttentionShape& shape = k.shape;
  const int64_t size = shape.head_size, gqa_ratio = shape.group();
  const KeyRange seen = KeyRange::of_query(k, 0, *k.start);
  const int64_t splits = ceil_div(seen.count(), kPositions);
  const int64_t record = size + 2;  // The weighted values, the largest score, the weights' sum.
  const SharedFloats partial(k.batch * shape.heads * splits * record);
  const float scale = score_scale(shape);
  parallel_for(
      k.batch * shape.kv_heads * splits, seen.count() / splits * size * 4, [&](int64_t task) {
        const int64_t sequence = task / splits / shape.kv_heads,
                      kv_head = task / splits % shape.kv_heads;
        const int64_t first = seen.first + task % splits * kPositions;
        const int64_t count = std::min(kPositions, seen.end - first);
        const auto [scores, padded] =
            thread_floats(gqa_ratio * kPositions, count * round_up(size, kPanel));
        const auto kv = KeysAndValues::of(k, sequence, kv_head);
        gemv(k.qkv.as<float>() + sequence * shape.qkv_width() + kv_head * gqa_ratio * size, size,
             kv.keys + first * size, size, {scores, kPositions}, gqa_ratio, count, size);
        float* records =
            partial.data() + (task / splits * gqa_ratio * splits + task % splits) * record;
        for (int64_t g = 0; g < gqa_ratio; ++g) {
          float* row = scores + g * kPositions;
          float* sums = records + g * splits * record + size;
          sums[0] = row_max(row, count);
          sums[1] = exponentiate(row, count, sums[0], scale, row);
        }
        const float* values = kv.values + first * size;
        multiply_block(
            {scores, kPositions},
            size % kLanes == 0 ? Right{values, size} : pack(values, size, count, size, padded),
            {records, splits * record}, gqa_ratio, size, count);
      });
  parallel_for(k.batch * shape.heads, splits * size, [&](int64_t head) {
    const float* records = partial.data() + head * splits * record;
    float* out = k.out.as<float>() + head * size;
    float top = -kInfinity, total = 0;
    for (int64_t r = 0; r < splits; ++r) top = std::max(top, records[r * record + size]);
    std::fill_n(out, size, 0.0F);
    for (const float* run = records; run < records + splits * record; run += record) {
      const float weight = std::exp((run[size] - top) * scale);
      total += weight * run[size + 1];
      each_vector(size,
                  [&](auto i) { i.store(fma(splat(weight), i.load(run), i.load(out)), out); });
    }
    scale_row(out, size, 1 / total);
  });
}

void run(const kernel::Attention& k) {
  if (k.norm) normalize_heads(k);
  if (k.frequencies != nullptr) rotate(k, k.qkv.as<float>(), k.start != nullptr ? *k.start : 0, 1);
  if (k.key_cache) append_to_cache(k);
  if (k.key_cache && k.length == 1 && k.log_sum_exp == nullptr) return decode_attention(k);
  banded_attention(k);
}
