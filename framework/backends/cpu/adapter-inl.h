// LoRA's thin products. They read each part of an adapter where it lies, and of a stack only the
// slots that rows use. In decoding, the cost is reading those.

/// c[m, n] = start + a[m, k] b[n, k]^T, on one thread.
void multiply_thin(Left a, In b, int64_t first, int64_t b_row, Result c, int64_t m, int64_t n,
                   int64_t k, bool as_gemv) {
  visit_float_type(b.dtype, [&]<class T>(T) {
    const T* corner = b.as<T>() + first;
    // With few rows, `b` comes from memory, and ends before the processor sees a stream in it.
    constexpr int64_t kLine = 64 / sizeof(T);
    for (int64_t row = 0; m <= kMostGemvRows && k > 0 && row < n; row += ceil_div(kLine, b_row)) {
      for (int64_t p = 0; p < k; p += kLine) __builtin_prefetch(corner + row * b_row + p, 0, 2);
    }
    if (as_gemv || k == 0) return gemv(a.data, a.row, corner, b_row, c, m, n, k);
    float* panels = thread_buffer(k * round_up(n, kPanel));
    multiply_block(a, pack_transposed(corner, b_row, k, n, panels), c, m, n, k);
  });
}

/// Calls `body(rows, slot, columns)` on all threads, for rectangles whose rows have one slot.
template <class Body>
void for_each_rectangle(const kernel::Diagonal& up, int64_t rows, int64_t columns, int64_t depth,
                        int64_t unit, Body body) {
  constexpr int64_t kMostRows = 16 * kTileRows, kMostColumns = 1024;
  std::vector<Range> runs;
  for (int64_t row = 0; row < rows; ++row) {
    if (row == 0 || runs.back().count() == kMostRows || up.slot_of(row) != up.slot_of(row - 1))
      runs.push_back({row, row});
    ++runs.back().end;
  }
  const int64_t strips =
      std::max(ceil_div(columns, kMostColumns), ceil_div(omp_get_max_threads(), std::ssize(runs)));
  const int64_t even = round_up(strips, runs.size() == 1 ? omp_get_max_threads() : 1);
  const auto one = [&](int64_t i) {
    const Range run = runs[i / even], units{0, ceil_div(columns, unit)};
    body(run, up.slot_of(run.first), units.share(i % even, even).scaled(unit).within({0, columns}));
  };
  parallel_for(std::ssize(runs) * even, rows * columns * depth / std::ssize(runs) / even * 2, one);
}

/// Writes a rectangle of the term, whose rows have one slot, on top of what `c` starts from.
void write_term(const kernel::Matmul& k, Result c, Range rows, Range columns) {
  const kernel::Diagonal& up = k.adapter.right;
  const int32_t slot = up.slot_of(rows.first);
  for (int64_t j = columns.first; j < columns.end;) {
    const kernel::Diagonal::Part part = up.part_at(static_cast<int32_t>(j));
    const int64_t width = std::min<int64_t>(part.end(), columns.end) - j;
    const int64_t each = slot < 0 ? 0 : part.rank / up.slots, own = slot * each;
    const float* u = k.adapter.left.as<float>() + rows.first * up.rank + part.first_rank + own;
    // Even for one row, packing costs less than adding up the lanes of so many short products.
    multiply_thin({u, up.rank}, part.matrix, (j - part.first_output) * part.rank + own, part.rank,
                  c.from(rows.first, j), rows.count(), width, each, false);
    j += width;
  }
}

void write_term(const kernel::Matmul& k, Result c) {
  const kernel::Diagonal& up = k.adapter.right;
  for_each_rectangle(
      up, k.m, k.n, up.rank / up.slots / up.count, kPanel,
      [&](Range rows, int32_t /*slot*/, Range columns) { write_term(k, c, rows, columns); });
}

kernel::Matmul after_term(kernel::Matmul k) {
  const kernel::LowRank term = k.adapter;
  if (!term.is_backward) write_term(k, result_of(k));
  k.adapter = {};
  if (term.is_backward) {
    run(kernel::Matmul{.a = term.left,
                       .b = term.right.parts[0].matrix,
                       .c = k.c,
                       .m = k.m,
                       .n = k.n,
                       .k = term.right.rank});
  }
  kernel::Drop in_place = term.drop;
  in_place.x = in_place.out = k.c;
  if (in_place.dropout) run(in_place);
  k.bias = {};
  k.c.accumulate = true;
  return k;
}

void scale_ranks(float* u, int64_t rows, const kernel::Diagonal& up) {
  for (int64_t row = 0; row < rows; ++row) {
    const int32_t slot = up.slot_of(row);
    for (int i = 0; i < up.count && slot >= 0; ++i) {
      const int64_t each = up.parts[i].rank / up.slots;
      float* own = u + row * up.rank + up.parts[i].first_rank + slot * each;
      for (int64_t r = 0; r < each; ++r) own[r] *= up.scale_of(i, slot);
    }
  }
}

void run(const kernel::AdapterDown& k) {
  const kernel::Diagonal& up = k.up;
  auto* u = k.u.as<float>();
  constexpr int64_t kMostAlone = 1 << 16;  // Waking the other threads would take longer.
  if (up.ids == nullptr && k.rows <= kMostGemvRows && k.rows * up.rank * k.inputs <= kMostAlone) {
    multiply_thin({k.x.as<float>(), k.inputs}, k.down, 0, k.inputs, Result{u, up.rank}, k.rows,
                  up.rank, k.inputs, true);
    return scale_ranks(u, k.rows, up);
  }
  if (up.ids == nullptr) {
    run(kernel::Matmul{.a = k.x,
                       .b = k.down,
                       .c = {k.u},
                       .m = k.rows,
                       .n = up.rank,
                       .k = k.inputs,
                       .b_transposed = true});
    return scale_ranks(u, k.rows, up);
  }
  std::fill_n(u, k.rows * up.rank, 0.0F);
  // The columns here are those of one slot, part after part.
  const auto rectangle = [&](Range rows, int32_t slot, Range columns) {
    for (int i = 0; i < up.count && slot >= 0; ++i) {
      const int64_t each = up.parts[i].rank / up.slots, start = up.parts[i].first_rank / up.slots;
      const Range own = columns.shifted(-start).within({0, each});
      const int64_t first = up.parts[i].first_rank + slot * each + own.first;
      if (own.count() == 0) continue;
      multiply_thin({k.x.as<float>() + rows.first * k.inputs, k.inputs}, k.down, first * k.inputs,
                    k.inputs, Result{u, up.rank}.from(rows.first, first), rows.count(), own.count(),
                    k.inputs, rows.count() <= kMostGemvRows);
    }
  };
  for_each_rectangle(up, k.rows, up.rank / up.slots, k.inputs, 8, rectangle);
  scale_ranks(u, k.rows, up);
}

/// Its rows are many, so the zeros of a dense B cost less than a product for each part.
void run(const kernel::AdapterUpBackward& k) {
  const kernel::Diagonal& up = k.up;
  const SharedFloats dense(k.outputs * up.rank);
  const auto block_of = [&](const kernel::Diagonal::Part& part) {
    return dense.data() + int64_t{part.first_output} * up.rank + part.first_rank;
  };
  std::fill_n(dense.data(), k.outputs * up.rank, 0.0F);
  for (const kernel::Diagonal::Part& part : std::span(up.parts, up.count))
    run(kernel::Copy{part.matrix, {{block_of(part)}}, part.outputs, part.rank, part.rank, up.rank});
  run(kernel::Matmul{
      .a = k.dy, .b = {dense.data()}, .c = {k.du}, .m = k.rows, .n = up.rank, .k = k.outputs});
  scale_ranks(k.du.as<float>(), k.rows, up);

  const bool is_direct = up.is_whole(k.outputs) && k.dparts[0];
  run(kernel::Matmul{.a = k.dy,
                     .b = k.u,
                     .c = is_direct ? k.dparts[0] : Target{{dense.data()}},
                     .m = k.outputs,
                     .n = up.rank,
                     .k = k.rows,
                     .a_transposed = true});
  for (int i = 0; i < up.count && !is_direct; ++i) {
    const kernel::Diagonal::Part& part = up.parts[i];
    if (k.dparts[i])
      run(kernel::Copy{{block_of(part)}, k.dparts[i], part.outputs, part.rank, up.rank, part.rank});
  }
}
