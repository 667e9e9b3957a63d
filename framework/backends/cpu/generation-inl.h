// Generation: attention over a paged KV cache, and the draw.

/// A key head's rows in one page of the cache, from a position to the page's end.
struct CachedRows {
  float* keys;
  float* values;
  int64_t count;

  CachedRows(const kernel::Attention& k, int64_t sequence, int64_t head, int64_t position) {
    const int64_t page = k.sequences.pages_of(k.sequences.table[sequence])[position / k.page_size];
    const int64_t row = head * k.page_size + position % k.page_size;
    keys = k.key_cache.as<float>() + page * k.page_stride() + row * k.shape.head_size;
    values = k.value_cache.as<float>() + page * k.page_stride() + row * k.shape.head_size;
    count = k.page_size - position % k.page_size;
  }
};

/// Calls `body(rows, done)` for each page's part of a run of positions. `done` came before it.
template <class Body>
void each_page(const kernel::Attention& k, int64_t sequence, int64_t head, KeyRange run,
               Body body) {
  for (int64_t done = 0; done < run.count();) {
    CachedRows rows(k, sequence, head, run.first + done);
    rows.count = std::min(rows.count, run.count() - done);
    body(rows, done);
    done += rows.count;
  }
}

void append_to_cache(const kernel::Attention& k) {
  const int64_t size = k.shape.head_size, tasks = k.sequences.count * k.shape.kv_heads;
  parallel_for(tasks, k.sequences.longest * size, [&](int64_t task) {
    const int64_t sequence = task / k.shape.kv_heads, head = task % k.shape.kv_heads;
    const kernel::Sequences::Entry& entry = k.sequences.table[sequence];
    const auto from = KeysAndValues::in_qkv(k.qkv.as<float>(), k.shape, 1, entry.first, head);
    for (int64_t t = 0; t < entry.length; ++t) {
      const CachedRows to(k, sequence, head, entry.position + t);
      std::copy_n(from.keys + t * from.stride, size, to.keys);
      std::copy_n(from.values + t * from.stride, size, to.values);
    }
  });
}

/// For sequences with few queries, nothing is worth packing. This is split-KV: threads take runs of
/// positions, each with a softmax of its own, and those are then weighed against each other.
void decode_attention(const kernel::Attention& k, const std::vector<Queries>& all) {
  constexpr int64_t kPositions = 256;
  const AttentionShape& shape = k.shape;
  const int64_t size = shape.head_size, gqa_ratio = shape.group();
  const int64_t record = size + 2;  // The weighted values, the largest score, the weights' sum.
  struct Split {
    int64_t sequence, token;
    KeyRange keys;
  };
  std::vector<Split> splits;
  std::vector<int64_t> firsts;  // Each token's first split.
  for (const Queries& own : all) {
    for (int64_t t = 0; t < own.length; ++t) {
      const KeyRange seen = KeyRange::of_query(k, 0, own.position + t);
      firsts.push_back(std::ssize(splits));
      for (int64_t first = seen.first; first < seen.end; first += kPositions) {
        splits.push_back(
            {own.sequence, own.first_token + t, {first, std::min(first + kPositions, seen.end)}});
      }
    }
  }
  const int64_t count = std::ssize(splits), tokens = std::ssize(firsts);
  if (count == 0) return;
  firsts.push_back(count);
  const SharedFloats partial(count * shape.heads * record);
  const float scale = shape.score_scale();
  parallel_for(shape.kv_heads * count, splits[0].keys.count() * size * 4, [&](int64_t task) {
    const Split& split = splits[task % count];
    const int64_t kv_head = task / count, head = kv_head * gqa_ratio, seen = split.keys.count();
    const auto buffers = thread_floats(gqa_ratio * kPositions, seen * round_up(size, kPanel));
    float* scores = buffers[0];
    const float* queries = k.qkv.as<float>() + split.token * shape.qkv_width() + head * size;
    each_page(k, split.sequence, kv_head, split.keys, [&](const CachedRows& rows, int64_t done) {
      gemv(queries, size, rows.keys, size, {scores + done, kPositions}, gqa_ratio, rows.count,
           size);
    });
    float* records = partial.data() + (task % count * shape.heads + head) * record;
    for (int64_t g = 0; g < gqa_ratio; ++g) {
      float* row = scores + g * kPositions;
      float* sums = records + g * record + size;
      sums[0] = row_max(row, seen);
      sums[1] = exponentiate(row, seen, sums[0], scale, row);
    }
    each_page(k, split.sequence, kv_head, split.keys, [&](const CachedRows& rows, int64_t done) {
      multiply_block({scores + done, kPositions},
                     size % kLanes == 0 ? Right{rows.values, size}
                                        : pack(rows.values, size, rows.count, size, buffers[1]),
                     done > 0 ? Result::added_to(records, record) : Result{records, record},
                     gqa_ratio, size, rows.count);
    });
  });
  parallel_for(tokens * shape.heads, count / tokens * size, [&](int64_t task) {
    const int64_t first = firsts[task / shape.heads], end = firsts[task / shape.heads + 1];
    const int64_t head = task % shape.heads;
    const auto run = [&](int64_t i) { return partial.data() + (i * shape.heads + head) * record; };
    float* out = k.out.as<float>() + (splits[first].token * shape.heads + head) * size;
    float top = sink_of(k, head);
    for (int64_t s = first; s < end; ++s) top = std::max(top, run(s)[size]);
    float total = k.sinks ? std::exp((sink_of(k, head) - top) * scale) : 0;
    std::fill_n(out, size, 0.0F);
    for (int64_t s = first; s < end; ++s) {
      const float weight = std::exp((run(s)[size] - top) * scale);
      total += weight * run(s)[size + 1];
      each_vector(size,
                  [&](auto i) { i.store(fma(splat(weight), i.load(run(s)), i.load(out)), out); });
    }
    scale_row(out, size, 1 / total);
  });
}

void attend_with_cache(const kernel::Attention& k) {
  constexpr int64_t kFewQueries = 4;
  std::vector<Queries> few, many;
  std::vector<int32_t> positions;
  for (int64_t s = 0; s < k.sequences.count; ++s) {
    const kernel::Sequences::Entry& entry = k.sequences.table[s];
    (entry.length <= kFewQueries ? few : many)
        .push_back({s, entry.first, entry.length, entry.position});
    for (int32_t t = 0; t < entry.length; ++t) positions.push_back(entry.position + t);
  }
  kernel::Attention placed = k;
  placed.packing.positions = positions.data();
  if (k.frequencies != nullptr) rotate(placed, k.qkv.as<float>(), 1);
  append_to_cache(k);
  decode_attention(k, few);
  banded_attention(k, many, [&](const Queries& own, int64_t head, float* keys, float* values) {
    const int64_t size = k.shape.head_size, held = own.position + own.length;
    const int64_t first = KeyRange::of_query(k, 0, own.position).first / k.page_size * k.page_size;
    each_page(k, own.sequence, head, {first, held}, [&](const CachedRows& rows, int64_t done) {
      done += first;
      pack_transposed(rows.keys, size, size, rows.count, keys + done * size);
      for (int64_t j = 0; j < size; j += kPanel) {
        pack(rows.values + j, size, rows.count, std::min(kPanel, size - j),
             values + j * held + done * kPanel);
      }
    });
  });
}

void run(const kernel::Feed& k) {
  for (int64_t i = 0; i < k.count; ++i)
    k.table[i] = i < k.ids && k.from[i] < 0 ? k.drawn[~k.from[i]] : k.from[i];
}

void run(const kernel::Sample& k) {
  parallel_for(k.rows, 8 * k.classes, [&](int64_t row) {
    const float* x = k.logits + row * k.columns;
    const float top = row_max(x, k.classes);
    draw_row(k, row, top, std::log(exponentiate(x, k.classes, top, 1, nullptr)));
  });
}
