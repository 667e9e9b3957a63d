// The one loop that multiplies a panel, for every type and any number of rows. It is included once
// for each family of instructions, after that family's vectors: `F` and `I` of kLanes floats and
// ints, `fma`, `widen_halves`, `widen_e2m1` and the integer dot product `Dot`.
//
// The weights stand still. Eight units of kGroup vectors are loaded and decoded into registers, and
// then each row of x passes by: it broadcasts its own eight units, and adds the result to its sums,
// which live in the L1 cache. So decoding a weight is paid once however many rows there are, both
// operands are read straight through, and a row's result does not depend on the other rows.

constexpr int kUnits = 8;
/// Weights are fetched twice: from memory into the L2 cache, which can await more lines at once
/// than the L1 can, and from there into the L1.
constexpr int64_t kLine = 64, kFarAhead = 8192, kNearAhead = 1024;

template <class T>
HWY_INLINE T load(const char* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}
HWY_INLINE F splat(float value) { return value - F{}; }
HWY_INLINE I splat(int32_t value) { return value - I{}; }

// A format says how one type is multiplied. A step has kParts runs of kUnits units.

template <DType kType>
struct WidenedFloats {
  static constexpr DType kWeights = kType;
  static constexpr int64_t kLeftBytes = kDepth * 4, kParts = kDepth / kUnits;
  using Unit = F;

  static HWY_INLINE F weights(const char* step, int64_t part, int64_t p, int64_t column) {
    step += part * (step_bytes(kType) / kParts);
    if constexpr (kType == DType::float32) return load<F>(step + (p * kWidth + column) * 4);
    if constexpr (kType == DType::float16) return widen_halves(step + (p * kWidth + column) * 2);
    const I pairs = load<I>(step + (p / 2 * kWidth + column) * 4);
    return (F)(p % 2 == 0 ? pairs << 16 : pairs & -65536);
  }
  static HWY_INLINE F scales(const char* /*step*/, int64_t /*column*/) { return F{}; }
  static HWY_INLINE F input(const char* unit) { return splat(load<float>(unit)); }
  static HWY_INLINE F begin(const char* /*row*/, F /*sums*/) { return F{}; }
  static HWY_INLINE F add(F part, F weights, F input) { return fma(weights, input, part); }
  static HWY_INLINE F end(const char* /*row*/, F sums, F part, F /*scales*/) { return sums + part; }
};

/// MXFP4 against float32.
struct TinyFloats : WidenedFloats<DType::mxfp4> {
  static HWY_INLINE F weights(const char* step, int64_t part, int64_t p, int64_t column) {
    const I nibbles = load<I>(step + kWidth * 2 + ((part % 2 * 2 + p / 4) * kWidth + column) * 4);
    return widen_e2m1(nibbles >> static_cast<int>(part / 2 * 4) >> static_cast<int>(p % 4 * 8));
  }
  static HWY_INLINE F scales(const char* step, int64_t column) {
    using Halves = uint16_t __attribute__((vector_size(sizeof(F) / 2)));
    return (F)(__builtin_convertvector(load<Halves>(step + column * 2), I) << 16);
  }
  static HWY_INLINE F end(const char* /*row*/, F sums, F part, F scales) {
    return fma(part, scales, sums);
  }
};

template <DType kType>
struct Integers {
  static constexpr DType kWeights = kType;
  static constexpr int64_t kLeftBytes = sizeof(RoundedStep), kParts = 1;
  using Unit = I;

  static HWY_INLINE I weights(const char* step, int64_t /*part*/, int64_t p, int64_t column) {
    const char* levels = step + kWidth * 2 + column * 4;
    if constexpr (kType == DType::q8_0)
      return Dot<kType>::weights(load<I>(levels + p * kWidth * 4));
    const I nibbles = load<I>(levels + p % 4 * kWidth * 4);
    return Dot<kType>::weights((p < 4 ? nibbles : nibbles >> 4) & 0x0f0f0f0f);
  }
  static HWY_INLINE F scales(const char* step, int64_t column) {
    return widen_halves(step + column * 2);
  }
  static HWY_INLINE I input(const char* unit) { return splat(load<int32_t>(unit)); }
  static HWY_INLINE I offset(const char* row) { return input(row + offsetof(RoundedStep, offset)); }
  static HWY_INLINE I begin(const char* row, F /*sums*/) { return Dot<kType>::begin(offset(row)); }
  static HWY_INLINE I add(I part, I weights, I input) {
    return Dot<kType>::add(part, weights, input);
  }
  static HWY_INLINE F end(const char* row, F sums, I part, F scales) {
    const F exact = __builtin_convertvector(Dot<kType>::end(part, offset(row)), F);
    return fma(exact, scales * splat(load<float>(row + offsetof(RoundedStep, scale))), sums);
  }
};

using Sums = F[kWidth / kLanes];

/// Several rows at once, to hide each one's chain of additions.
template <class Format, int kRows, class Unit>
HWY_INLINE void pass_rows(const Unit (&weights)[kUnits][kGroup], const F (&scales)[kGroup],
                          const char* left, Sums* sums, int64_t first) {
  Unit parts[kRows][kGroup];
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kGroup; ++i) {
    const int r = i / kGroup, v = i % kGroup;
    parts[r][v] = Format::begin(left + r * Format::kLeftBytes, sums[r][first + v]);
  }
#pragma GCC unroll 64
  for (int i = 0; i < kUnits * kRows; ++i) {
    const int p = i / kRows, r = i % kRows;
    const Unit input = Format::input(left + r * Format::kLeftBytes + p * 4);
#pragma GCC unroll 4
    for (int v = 0; v < kGroup; ++v) parts[r][v] = Format::add(parts[r][v], weights[p][v], input);
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows * kGroup; ++i) {
    const int r = i / kGroup, v = i % kGroup;
    F& sum = sums[r][first + v];
    sum = Format::end(left + r * Format::kLeftBytes, sum, parts[r][v], scales[v]);
  }
}

template <class Format>
HWY_INLINE void multiply_band(const char* left, const char* right, int64_t steps, int64_t rows,
                              Sums* sums) {
  constexpr int64_t kStepBytes = step_bytes(Format::kWeights), kPasses = kWidth / kLanes / kGroup;
  constexpr int64_t kLines = ceil_div(kStepBytes / kLine, Format::kParts * kPasses);
  for (; steps > 0; --steps, left += rows * Format::kLeftBytes, right += kStepBytes) {
#pragma GCC unroll 1
    for (int64_t turn = 0; turn < Format::kParts * kPasses; ++turn) {
      const int64_t part = turn / kPasses, first = turn % kPasses * kGroup;
#pragma GCC unroll 32
      for (int64_t line = 0; line < kLines; ++line) {
        const char* at = right + (turn * kLines + line) * kLine;
        __builtin_prefetch(at + kNearAhead);
        __builtin_prefetch(at + kFarAhead, 0, 2);
      }
      typename Format::Unit weights[kUnits][kGroup];
      F scales[kGroup];
#pragma GCC unroll 16
      for (int i = 0; i < kUnits * kGroup; ++i) {
        const int p = i / kGroup, v = i % kGroup;
        weights[p][v] = Format::weights(right, part, p, (first + v) * kLanes);
        if (p == 0) scales[v] = Format::scales(right, (first + v) * kLanes);
      }
      const char* row = left + part * kUnits * 4;
      int64_t r = 0;
      for (; r + kRowsAtOnce <= rows; r += kRowsAtOnce, row += kRowsAtOnce * Format::kLeftBytes)
        pass_rows<Format, kRowsAtOnce>(weights, scales, row, sums + r, first);
      for (; r < rows; ++r, row += Format::kLeftBytes)
        pass_rows<Format, 1>(weights, scales, row, sums + r, first);
    }
  }
}

HWY_INLINE void copy_columns(const void* from, void* to, int64_t count) {
  count == kWidth ? std::memcpy(to, from, kWidth * 4) : std::memcpy(to, from, count * 4);
}

template <class Format>
HWY_NOINLINE void multiply(const Job& job) {
  Sums sums[kBand];
  for (int64_t i = 0; i < job.rows; i += kBand) {
    const int64_t rows = job.rows - i < kBand ? job.rows - i : kBand;
    for (int64_t r = 0; r < rows; ++r) {
      for (F& sum : sums[r]) sum = F{};
      if (job.start != nullptr)
        copy_columns(job.start + (i + r) * job.start_row, sums[r], job.columns);
      for (int64_t at = 0; at < kWidth; at += kLine / 4)
        __builtin_prefetch(job.c + (i + r) * job.c_row + at, 1, 2);
    }
    const char* left =
        job.left + i / kBand * job.band_bytes + job.first_step * rows * Format::kLeftBytes;
    rows == 1 ? multiply_band<Format>(left, job.right, job.steps, 1, sums)
              : multiply_band<Format>(left, job.right, job.steps, rows, sums);
    for (int64_t r = 0; r < rows; ++r)
      copy_columns(sums[r], job.c + (i + r) * job.c_row, job.columns);
  }
}
