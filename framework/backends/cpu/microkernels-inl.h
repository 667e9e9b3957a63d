// One thread's share of a matrix product: the microkernels, and the packing that feeds them. Matmul
// and attention are both made of these.

// A tile of the result stays in registers: 24 of 32, or 12 of AVX2's 16.
constexpr int kTileRows = 6;
constexpr int kTileVectors = HWY_TARGET == HWY_AVX2 ? 2 : 4;
constexpr int64_t kPanel = kTileVectors * kLanes;

/// A left operand: element (i, p) is at data[i * row + p * column].
struct Left {
  const float* data;
  int64_t row, column = 1;
};

/// A right operand, in panels of kPanel columns, which can be read in whole vectors: element (p, j)
/// is at data[j / kPanel * panel + p * row + j % kPanel]. By default it is plainly row-major.
struct Right {
  const float* data;
  int64_t row, panel = kPanel;
};

/// The product is added to `start`, which may be the result itself, a bias (stride 0), or null.
struct Result {
  float* data;
  int64_t row;
  const float* start = nullptr;
  int64_t start_row = 0;

  static Result added_to(float* data, int64_t row) { return {data, row, data, row}; }
  Result from(int64_t i, int64_t j) const {
    return {data + i * row + j, row, start != nullptr ? start + i * start_row + j : nullptr,
            start_row};
  }
};

/// Calls `body` with the integral_constant for `count`, which is 1 to kMost.
template <int kMost, class Body>
HWY_INLINE void with_constant(int64_t count, Body body) {
  if (count == kMost) return body(std::integral_constant<int, kMost>());
  if constexpr (kMost > 1) with_constant<kMost - 1>(count, body);
}

/// Calls `body` with each constant below kCount. Unlike a loop, this lets GCC keep the elements of
/// an array in registers from start to end.
template <int kCount, class Body>
HWY_INLINE void unrolled(const Body& body) {
  if constexpr (kCount > 0) {
    unrolled<kCount - 1>(body);
    body(std::integral_constant<int, kCount - 1>());
  }
}

/// One tile of c, as a sum of outer products. Each step of the depth loads kVectors vectors of `b`
/// and broadcasts kRows elements of `a`, and gets kRows * kVectors multiply-adds from them.
template <int kRows, int kVectors>
HWY_NOINLINE HWY_FLATTEN void microkernel(const Left& a, const Right& b, const Result& c, int64_t n,
                                          int64_t k) {
  V sums[kRows][kVectors];
  const float* written = c.data;
  unrolled<kRows>([&](auto i) {
    unrolled<kVectors>([&](auto v) {
      sums[i][v] = splat(0);
      __builtin_prefetch(written + v * kLanes, 1);
    });
    written += c.row;
  });
  const float* left = a.data;
  const float* right = b.data;
  const int64_t left_row = a.row, left_step = a.column, right_step = b.row;
#pragma GCC unroll 2
  for (const float* end = right + k * right_step; right != end;
       left += left_step, right += right_step) {
    V columns[kVectors];
    unrolled<kVectors>([&](auto v) { columns[v] = widen(right + v * kLanes); });
    unrolled<kRows>([&](auto i) {
      const V factor = splat(left[i * left_row]);
      unrolled<kVectors>([&](auto v) { sums[i][v] = fma(factor, columns[v], sums[i][v]); });
    });
  }
  std::atomic_signal_fence(std::memory_order_seq_cst);  // Or addresses are kept, and spilled.
  Result out = c;
  unrolled<kRows>([&](auto i) {
    const auto put = [&](auto j, V sum) {
      j.store(out.start != nullptr ? sum + j.load(out.start + i * out.start_row) : sum, out.data);
    };
    unrolled<kVectors>([&](auto v) {
      if (v + 1 < kVectors || n == kVectors * kLanes)
        return put(WholeVector{v * kLanes}, sums[i][v]);
      put(LastVector{v * kLanes, n - v * kLanes}, sums[i][v]);
    });
    out.data += out.row;
  });
}

/// c[m, n] = start + a[m, k] b[k, n]. A few rows of `a` stay in the L1 cache while all of `b`
/// streams by from a larger one.
void multiply_block(Left a, Right b, Result c, int64_t m, int64_t n, int64_t k) {
  for (int64_t i = 0; i < m; i += kTileRows) {
    const Left rows{a.data + i * a.row, a.row, a.column};
    for (int64_t j = 0; j < n; j += kPanel) {
      const int64_t width = std::min(kPanel, n - j);
      const Right panel{b.data + j / kPanel * b.panel, b.row};
      with_constant<kTileRows>(std::min<int64_t>(kTileRows, m - i), [&](auto height) {
        with_constant<kTileVectors>(ceil_div(width, kLanes), [&](auto vectors) {
          microkernel<height, vectors>(rows, panel, c.from(i, j), width, k);
        });
      });
    }
  }
}

/// Packs b[k, n] into panels at `to`, which has room for k * round_up(n, kPanel) floats.
template <class T>
Right pack(const T* b, int64_t stride, int64_t k, int64_t n, float* to) {
  for (int64_t p = 0; p < k; ++p) {
    const T* row = b + p * stride;
    each_vector(n, [&](auto j) {
      __builtin_prefetch(row + 4 * stride + j.at);
      hn::StoreU(j.load(row), kFloats, to + (j.at / kPanel * k + p) * kPanel + j.at % kPanel);
    });
  }
  return {to, kPanel, k * kPanel};
}

#if HWY_TARGET != HWY_SCALAR
/// A vector whose nth 16 bytes are those at from[n * step].
template <class D>
HWY_INLINE hn::Vec<D> load_blocks(D words, const char* from, int64_t step) {
  if constexpr (hn::MaxLanes(D()) <= 4) {
    return hn::LoadU(words, reinterpret_cast<const uint32_t*>(from));
  } else {
    const hn::Half<D> half;
    return hn::Combine(words, load_blocks(half, from + step * (hn::MaxLanes(D()) / 8), step),
                       load_blocks(half, from, step));
  }
}

/// Writes 16 bytes from each of kLanes rows as columns of a panel. A bfloat16 pair moves as one
/// word.
template <class T>
HWY_INLINE void transpose_blocks(const T* rows, int64_t stride, float* to) {
  const Words words;
  const hn::Repartition<uint64_t, Words> pairs;
  const auto row = [&](int i) {
    return load_blocks(words, reinterpret_cast<const char*>(rows + i * stride),
                       4 * stride * sizeof(T));
  };
  const auto put = [&](int i, auto four_pairs) {
    const auto column = hn::BitCast(words, four_pairs);
    const auto store = [&](auto bits, int p) {
      hn::StoreU(hn::BitCast(kFloats, bits), kFloats, to + p * kPanel);
    };
    if constexpr (sizeof(T) == 4) return store(column, i);
    store(hn::ShiftLeft<16>(column), 2 * i);
    store(hn::And(column, hn::Set(words, 0xffff0000U)), 2 * i + 1);
  };
  const auto r0 = row(0), r1 = row(1), r2 = row(2), r3 = row(3);
  const auto low01 = hn::BitCast(pairs, hn::InterleaveLower(words, r0, r1)),
             low23 = hn::BitCast(pairs, hn::InterleaveLower(words, r2, r3));
  const auto high01 = hn::BitCast(pairs, hn::InterleaveUpper(words, r0, r1)),
             high23 = hn::BitCast(pairs, hn::InterleaveUpper(words, r2, r3));
  put(0, hn::InterleaveLower(pairs, low01, low23));
  put(1, hn::InterleaveUpper(pairs, low01, low23));
  put(2, hn::InterleaveLower(pairs, high01, high23));
  put(3, hn::InterleaveUpper(pairs, high01, high23));
}
#else
template <class T>
HWY_INLINE void transpose_blocks(const T* rows, int64_t /*stride*/, float* to) {
  for (size_t p = 0; p < 16 / sizeof(T); ++p) to[p * kPanel] = static_cast<float>(rows[p]);
}
#endif

/// Packs `count` elements of each of `rows` rows, at most kLanes, as columns of a panel.
template <class T>
HWY_INLINE void transpose_rows(const T* b, int64_t stride, int64_t rows, int64_t count, float* to) {
  constexpr int64_t kBlock = 16 / sizeof(T);
  int64_t p = 0;
  for (; rows == kLanes && p + kBlock <= count; p += kBlock)
    transpose_blocks(b + p, stride, to + p * kPanel);
  for (; p < count; ++p) {
    for (int64_t j = 0; j < kLanes; ++j)
      to[p * kPanel + j] = j < rows ? static_cast<float>(b[j * stride + p]) : 0;
  }
}

/// The same as `pack`, for b stored as [n, k].
template <class T>
Right pack_transposed(const T* b, int64_t stride, int64_t k, int64_t n, float* to) {
  constexpr int64_t kLine = 64 / sizeof(T);
  for (int64_t j = 0; j < n; j += kLanes) {
    const int64_t rows = std::min(kLanes, n - j);
    for (int64_t p = 0; p < k; p += kLine) {
      const T* from = b + j * stride + p;
      const int64_t count = std::min(kLine, k - p);
      float* out = to + (j / kPanel * k + p) * kPanel + j % kPanel;
      for (int64_t r = 0; r < kLanes; ++r) __builtin_prefetch(from + (kLanes + r) * stride, 0, 2);
      if constexpr (std::is_same_v<T, Float16>) {
        float wide[kLanes][kLine];
        for (int64_t r = 0; r < rows; ++r) copy_run(from + r * stride, wide[r], count, false);
        transpose_rows(wide[0], kLine, rows, count, out);
      } else {
        transpose_rows(from, stride, rows, count, out);
      }
    }
  }
  return {to, kPanel, k * kPanel};
}

constexpr int64_t kMostGemvRows = 16;

/// The tile's columns are `gap` apart.
template <int kRows, int kColumns, class T>
HWY_INLINE void gemv_microkernel(const float* a, int64_t a_row, const T* b, int64_t b_row, Result c,
                                 int64_t k, int64_t gap) {
  V sums[kRows][kColumns];
  for (auto& row : sums) std::fill_n(row, kColumns, splat(0));
  each_vector(k, [&](auto p) {
#pragma GCC unroll 8
    for (int j = 0; j < kColumns; ++j) {
      // AMD's AVX2 cores follow a stream faster without hints.
      if (HWY_TARGET != HWY_AVX2) __builtin_prefetch(b + (j * gap + 1) * b_row + p.at);
      const V weights = p.load(b + j * gap * b_row);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) sums[i][j] = fma(p.load(a + i * a_row), weights, sums[i][j]);
    }
  });
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kColumns; ++j) {
      const float start = c.start != nullptr ? c.start[i * c.start_row + j * gap] : 0;
      c.data[i * c.row + j * gap] = start + sum_of(sums[i][j]);
    }
  }
}

/// c[m, n] = start + a[m, k] b[n, k]^T as dot products. With few rows, reading `b` is all the cost,
/// and this reads it once, where it lies, as four long streams.
template <class T>
void gemv(const float* a, int64_t a_row, const T* b, int64_t b_row, Result c, int64_t m, int64_t n,
          int64_t k) {
  constexpr int kColumns = 4, kRows = kTileVectors == 4 ? 4 : 2;
  const int64_t gap = n / kColumns;
  const auto strip = [&](int64_t j, auto columns) {
    for (int64_t i = 0; i < m; i += kRows) {
      with_constant<kRows>(std::min<int64_t>(kRows, m - i), [&](auto rows) {
        gemv_microkernel<rows, columns>(a + i * a_row, a_row, b + j * b_row, b_row, c.from(i, j), k,
                                        gap);
      });
    }
  };
  for (int64_t j = 0; j < gap; ++j) strip(j, std::integral_constant<int, kColumns>());
  for (int64_t j = kColumns * gap; j < n; ++j) strip(j, std::integral_constant<int, 1>());
}
