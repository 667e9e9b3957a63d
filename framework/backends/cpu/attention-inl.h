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
void rotate(const Kernel& k, float* qkv, float direction) {
  const AttentionShape& shape = k.shape;
  // Rows share their angles, unless they are packed.
  const int64_t batch = k.packing ? 1 : k.batch, length = k.batch * k.length / batch;
  const int64_t half = shape.head_size / 2;
  parallel_for(length, batch * shape.qkv_width(), [&](int64_t t) {
    const auto [cosines, sines] = thread_floats(half, half);
    const auto position = static_cast<float>(k.packing ? k.packing.positions[t] : t);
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

/// Where one key head's keys and values lie.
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
};

/// A sequence's tokens in `qkv`, and how many come before them in a cache.
struct Queries {
  int64_t sequence, first_token, length, position;
};

/// As a score that is still to be scaled.
float sink_of(const kernel::Attention& k, int64_t head) {
  return k.sinks ? k.sinks.as<float>()[head] / k.shape.score_scale() : -kInfinity;
}

/// Those from `first` on, of one head.
void attend_band(const kernel::Attention& k, const Queries& own, int64_t head, int64_t first,
                 Right keys, Right values, float* scores) {
  const AttentionShape& shape = k.shape;
  const int64_t sequence = own.sequence, position = own.position + first;
  const int64_t rows = std::min(kQueryBand, own.length - first), token = own.first_token + first;
  const KeyRange range = KeyRange::of_band(k, sequence, position, rows);
  const int64_t stride = round_up(range.count(), 32) + 16;  // Rows share no cache set.
  const float scale = shape.score_scale();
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
    const float sink = sink_of(k, head);
    row_maxes[r] = std::max(row_maxes[r], sink);
    row_sums[r] = exponentiate(row, range.padded_count(), row_maxes[r], scale, row);
    if (k.sinks) row_sums[r] += std::exp((sink - row_maxes[r]) * scale);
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

/// `pack_head(queries, kv_head, key_panels, value_panels)` packs all the keys, transposed, and all
/// the values that those queries may see.
template <class Pack>
void banded_attention(const kernel::Attention& k, const std::vector<Queries>& all, Pack pack_head) {
  const AttentionShape& shape = k.shape;
  const int64_t heads = std::ssize(all) * shape.kv_heads, size = shape.head_size;
  if (heads == 0) return;
  // With few heads, several threads share one, and take its bands in turn.
  const int64_t shares = ceil_div(2 * int64_t{omp_get_max_threads()}, heads);
  parallel_tasks(heads * shares, [&](int64_t task) {
    const Queries& own = all[task / shares / shape.kv_heads];
    const int64_t kv_head = task / shares % shape.kv_heads, held = own.position + own.length;
    const int64_t bands = ceil_div(own.length, kQueryBand) * shape.group();
    if (task % shares >= bands) return;
    const auto [keys, values, scores] = thread_floats(
        size * round_up(held, kPanel), held * round_up(size, kPanel), kQueryBand * (held + 48));
    pack_head(own, kv_head, keys, values);
    for (int64_t band = task % shares; band < bands; band += shares) {
      attend_band(k, own, kv_head * shape.group() + band % shape.group(),
                  band / shape.group() * kQueryBand, {keys, kPanel, size * kPanel},
                  {values, kPanel, held * kPanel}, scores);
    }
  });
}

void attend_with_cache(const kernel::Attention& k);

void run(const kernel::Attention& k) {
  if (k.norm) normalize_heads(k);
  if (k.key_cache) return attend_with_cache(k);
  if (k.frequencies != nullptr) rotate(k, k.qkv.as<float>(), 1);
  std::vector<Queries> rows(k.batch);
  for (int64_t b = 0; b < k.batch; ++b) rows[b] = {b, b * k.length, k.length, 0};
  banded_attention(k, rows, [&](const Queries& own, int64_t head, float* keys, float* values) {
    const auto kv = KeysAndValues::in_qkv(k.qkv.as<float>(), k.shape, k.length, own.sequence, head);
    pack_transposed(kv.keys, kv.stride, k.shape.head_size, k.length, keys);
    pack(kv.values, kv.stride, k.length, k.shape.head_size, values);
  });
}
