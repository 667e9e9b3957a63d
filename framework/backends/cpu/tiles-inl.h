// One thread's share of a matrix product. Matmul and attention are both made of these.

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

template <int kRows, int kVectors>
HWY_NOINLINE void multiply_tile(const Left& a, const Right& b, const Result& c, int64_t n,
                                int64_t k) {
  V sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      sums[i][v] = splat(0);
      __builtin_prefetch(c.data + i * c.row + v * kLanes, 1);
    }
  }
  const float* left = a.data;
  const float* right = b.data;
  const int64_t left_row = a.row, left_step = a.column, right_step = b.row;
#pragma GCC unroll 2
  for (int64_t p = 0; p < k; ++p, left += left_step, right += right_step) {
    V columns[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) columns[v] = widen(right + v * kLanes);
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const V factor = splat(left[i * left_row]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[i][v] = fma(factor, columns[v], sums[i][v]);
    }
  }
  const Result out = c;
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
    const auto put = [&](auto j, V sum) {
      if (out.start != nullptr) sum += j.load(out.start + i * out.start_row);
      j.store(sum, out.data + i * out.row);
    };
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      if (v + 1 < kVectors || n == kVectors * kLanes) {
        put(WholeVector{v * kLanes}, sums[i][v]);
      } else {
        put(LastVector{v * kLanes, n - v * kLanes}, sums[i][v]);
      }
    }
  }
}

/// c[m, n] = start + a[m, k] b[k, n]. A few rows of `a` stay in the first cache while all of `b`
/// streams by from the second.
void multiply_block(Left a, Right b, Result c, int64_t m, int64_t n, int64_t k) {
  for (int64_t i = 0; i < m; i += kTileRows) {
    const Left rows{a.data + i * a.row, a.row, a.column};
    for (int64_t j = 0; j < n; j += kPanel) {
      const int64_t width = std::min(kPanel, n - j);
      const Right panel{b.data + j / kPanel * b.panel, b.row};
      with_constant<kTileRows>(std::min<int64_t>(kTileRows, m - i), [&](auto height) {
        with_constant<kTileVectors>(ceil_div(width, kLanes), [&](auto vectors) {
          multiply_tile<height, vectors>(rows, panel, c.from(i, j), width, k);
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

/// Writes four rows of `count` floats as four columns of a panel.
HWY_INLINE void transpose_four(const float* const (&rows)[4], int64_t count, float* to) {
  using Quad = float __attribute__((vector_size(16), aligned(4), may_alias));
  int64_t p = 0;
  for (; p + 4 <= count; p += 4) {
    Quad r[4];
    for (int i = 0; i < 4; ++i) r[i] = *reinterpret_cast<const Quad*>(rows[i] + p);
    const Quad low01 = __builtin_shufflevector(r[0], r[1], 0, 4, 1, 5);
    const Quad low23 = __builtin_shufflevector(r[2], r[3], 0, 4, 1, 5);
    const Quad high01 = __builtin_shufflevector(r[0], r[1], 2, 6, 3, 7);
    const Quad high23 = __builtin_shufflevector(r[2], r[3], 2, 6, 3, 7);
    const auto row = [&](int i) -> Quad& {
      return *reinterpret_cast<Quad*>(to + (p + i) * kPanel);
    };
    row(0) = __builtin_shufflevector(low01, low23, 0, 1, 4, 5);
    row(1) = __builtin_shufflevector(low01, low23, 2, 3, 6, 7);
    row(2) = __builtin_shufflevector(high01, high23, 0, 1, 4, 5);
    row(3) = __builtin_shufflevector(high01, high23, 2, 3, 6, 7);
  }
  for (; p < count; ++p) {
    for (int i = 0; i < 4; ++i) to[p * kPanel + i] = rows[i][p];
  }
}

/// The same as `pack`, for b stored as [n, k].
template <class T>
Right pack_transposed(const T* b, int64_t stride, int64_t k, int64_t n, float* to) {
  constexpr int64_t kPiece = 64;  // So much of a panel stays in the first cache while it fills.
  alignas(64) float wide[4][kPiece];
  for (int64_t panel = 0; panel < n; panel += kPanel) {
    const int64_t width = round_up(std::min(kPanel, n - panel), kLanes);
    for (int64_t p = 0; p < k; p += kPiece) {
      const int64_t count = std::min(kPiece, k - p);
      for (int64_t j = 0; j < width; j += 4) {
        const float* rows[4];
        for (int i = 0; i < 4; ++i) {  // Columns past the end repeat the last; none is stored.
          const T* row = b + std::min(panel + j + i, n - 1) * stride + p;
          const T* next = p + kPiece < k ? row + kPiece : row - p + kPanel * stride;
          for (size_t at = 0; at < kPiece; at += 64 / sizeof(T))
            __builtin_prefetch(next + at, 0, 2);
          if constexpr (std::is_same_v<T, float>) {
            rows[i] = row;
          } else {
            copy_run(row, wide[i], count, false);
            rows[i] = wide[i];
          }
        }
        transpose_four(rows, count, to + panel * k + p * kPanel + j);
      }
    }
  }
  return {to, kPanel, k * kPanel};
}

template <int kRows, int kColumns, class T>
HWY_INLINE void dot_tile(const float* a, int64_t a_row, const T* b, int64_t b_row, Result c,
                         int64_t k) {
  V sums[kRows][kColumns];
  for (auto& row : sums) std::fill_n(row, kColumns, splat(0));
  each_vector(k, [&](auto p) {
#pragma GCC unroll 8
    for (int j = 0; j < kColumns; ++j) {
      __builtin_prefetch(b + (j + kColumns) * b_row + p.at, 0, 2);
      const V weights = p.load(b + j * b_row);
#pragma GCC unroll 8
      for (int i = 0; i < kRows; ++i) sums[i][j] = fma(p.load(a + i * a_row), weights, sums[i][j]);
    }
  });
#pragma GCC unroll 8
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kColumns; ++j) {
      const float start = c.start != nullptr ? c.start[i * c.start_row + j] : 0;
      c.data[i * c.row + j] = start + sum_of(sums[i][j]);
    }
  }
}

/// c[m, n] = start + a[m, k] b[n, k]^T as dot products. With few rows, reading `b` is all the cost,
/// and this reads it once, where it lies.
template <class T>
void multiply_thin(const float* a, int64_t a_row, const T* b, int64_t b_row, Result c, int64_t m,
                   int64_t n, int64_t k) {
  constexpr int kColumns = 4, kRows = kTileVectors == 4 ? 4 : 2;
  const auto strip = [&](int64_t j, auto columns) {
    for (int64_t i = 0; i < m; i += kRows) {
      with_constant<kRows>(std::min<int64_t>(kRows, m - i), [&](auto rows) {
        dot_tile<rows, columns>(a + i * a_row, a_row, b + j * b_row, b_row, c.from(i, j), k);
      });
    }
  };
  int64_t j = 0;
  for (; j + kColumns <= n; j += kColumns) strip(j, std::integral_constant<int, kColumns>());
  for (; j < n; ++j) strip(j, std::integral_constant<int, 1>());
}
