// Looks rows up in a table, and adds their gradients back.

void run(const kernel::Embedding& k) {
  const int64_t start = k.start != nullptr ? *k.start : 0;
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
    if (k.positions) look_up(k.positions, start + row % k.length, true);
  });
}

void run(const kernel::EmbeddingBackward& k) {
  constexpr int64_t kStrip = 64;  // Threads own columns, so repeated ids never collide.
  parallel_for(ceil_div(k.width, kStrip), k.rows * kStrip, [&](int64_t strip) {
    const int64_t first = strip * kStrip;
    for (int64_t r = 0; r < k.rows; ++r) {
      const int64_t id = k.ids[r] - k.first_id;
      if (id < 0 || id >= k.table_rows) continue;
      copy_run(k.dy.as<float>() + r * k.width + first, k.dtable + id * k.width + first,
               std::min(kStrip, k.width - first), true);
    }
  });
}
