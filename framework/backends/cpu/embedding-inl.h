// Looks rows up in a table, and adds their gradients back.

void run(const kernel::Embedding& k) {
  parallel_for(k.batch * k.length, k.width, [&](int64_t row) {
    float* out = k.out.as<float>() + row * k.width;
    const auto look_up = [&](In table, int64_t index, bool adds) {
      visit_float_type(table.dtype, [&]<class T>(T) {
        copy_run(table.as<T>() + index * k.width, out, k.width, adds);
      });
    };
    const int64_t id = k.ids[row] - k.first_id;
    if (id < 0 || id >= k.table_rows) {
      std::fill_n(out, k.width, 0.0F);
    } else if (k.table.is_interleaved || is_quantized(k.table.dtype)) {
      panels::read_row(k.table, id, k.width, out);
    } else {
      look_up(k.table, id, false);
    }
    if (k.scale != 1)
      each_vector(k.width, [&](auto i) { i.store(i.load(out) * splat(k.scale), out); });
    if (k.positions) look_up(k.positions, row % k.length, true);
  });
}

/// Each id's rows are added up in float32 first, so that the table's row is rounded once.
void add_to_narrow_table(const kernel::EmbeddingBackward& k) {
  std::vector<int64_t> order(k.rows);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int64_t r) { return k.ids[r]; });
  parallel_for(k.rows, k.width, [&](int64_t first) {
    const int32_t token = k.ids[order[first]];
    const int64_t id = token - k.first_id;
    if (id < 0 || id >= k.table_rows || (first > 0 && k.ids[order[first - 1]] == token)) return;
    float* total = thread_buffer(k.width);
    for (int64_t i = first; i < k.rows && k.ids[order[i]] == token; ++i)
      copy_run(k.dy.as<float>() + order[i] * k.width, total, k.width, i > first);
    each_vector(k.width, [&](auto i) { i.store(i.load(total) * splat(k.scale), total); });
    accumulate_run(total, k.dtable.as<BFloat16>(), id * k.width, k.width);
  });
}

void run(const kernel::EmbeddingBackward& k) {
  if (k.dtable.dtype == DType::bfloat16) return add_to_narrow_table(k);
  constexpr int64_t kStrip = 64;  // Threads own columns, so repeated ids never collide.
  parallel_for(ceil_div(k.width, kStrip), k.rows * kStrip, [&](int64_t strip) {
    const int64_t first = strip * kStrip;
    for (int64_t r = 0; r < k.rows; ++r) {
      const int64_t id = k.ids[r] - k.first_id;
      if (id < 0 || id >= k.table_rows) continue;
      const float* dy = k.dy.as<float>() + r * k.width + first;
      float* sums = k.dtable.as<float>() + id * k.width + first;
      each_vector(std::min(kStrip, k.width - first),
                  [&](auto i) { i.store(fma(i.load(dy), splat(k.scale), i.load(sums)), sums); });
    }
  });
}
