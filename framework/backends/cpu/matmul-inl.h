// The CPU's matrix product, c = a b, in the manner of GotoBLAS and BLIS. A core can multiply far
// faster than memory can feed it, so every element that is loaded must be used many times, at each
// level of the hierarchy:
//
//   registers   a tile of c, kTileRows x kPanel, for the whole depth of a block (the microkernel)
//   L1 cache    kTileRows rows of a, which meet every panel of the block
//   L2 or L3    a block of b, packed into contiguous float32 panels, which meets every row of a
//
// Packing also transposes and widens, so one microkernel serves every layout and type. `run` picks
// one of three ways to share the work:
//
// - A few rows, as in decoding, would not repay packing. That is a GEMV, on strips of columns.
// - If all of b fits one block, each thread packs it once and takes bands of rows.
// - Otherwise each thread takes a block of c, and packs what it needs of b for itself, so there is
//   no barrier before the end.
//
// Within each way, every element is summed in the same order however the result is cut. Inference
// interleaves its weights beforehand, and goes to panels/ with a few rows, as blocks and bfloat16
// do.

// AVX2's small tile reads the right operand slowly enough for the L3 cache to keep up, so
// its blocks can be larger.
constexpr bool kHasLargeBlocks = HWY_TARGET == HWY_AVX2;
constexpr int64_t kMostDepth = kHasLargeBlocks ? 768 : 512;  // kTileRows rows fit the L1 cache.
constexpr int64_t kBandRows = 4 * kTileRows;

/// How many floats of the right operand are packed at once: 2 MiB, or half the L2 cache.
int64_t packed_floats() {
  static const int64_t count =
      std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10, 2 << 20) / 8;
  return kHasLargeBlocks ? 1 << 19 : count;
}

struct BlockSize {
  int64_t rows, columns;
};

/// The cut that finishes soonest. A block costs its arithmetic, plus packing, which is like 24 more
/// rows, plus reading the left operand, which is like 16 more columns.
BlockSize choose_blocks(int64_t m, int64_t n, int64_t depth) {
  const int64_t threads = omp_get_max_threads();
  const int64_t fewest = ceil_div(ceil_div(n, kPanel), packed_floats() / depth / kPanel);
  BlockSize best{};
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int64_t across = fewest; across < fewest + threads; ++across) {
    for (int64_t down = 1; down <= threads; ++down) {
      const BlockSize size{round_up(ceil_div(m, down), kTileRows),
                           round_up(ceil_div(n, across), kPanel)};
      const int64_t rounds = ceil_div(ceil_div(m, size.rows) * ceil_div(n, size.columns), threads);
      const int64_t cost = rounds * (size.rows + 24) * (size.columns + 16);
      if (cost < least) best = size;
      least = std::min(least, cost);
    }
  }
  return best;
}

/// A transposed left operand is copied a band at a time, as its columns may lie a page apart. The
/// rows of each tile go together, so that they fit in the L1 cache.
void multiply_transposed_left(const float* a, int64_t stride, Right b, Result c, int64_t m,
                              int64_t n, int64_t k, float* band) {
  constexpr int64_t kBand = 8 * kTileRows;
  for (int64_t i = 0; i < m; i += kBand) {
    const int64_t rows = std::min(kBand, m - i);
    for (int64_t p = 0; p < k; ++p) {
      const float* from = a + p * stride + i;
      for (int64_t at = 0; at < kBand; at += 16) __builtin_prefetch(from + 16 * stride + at);
      float* to = band + p * kTileRows;
      int64_t at = 0;
      for (; at + kTileRows <= rows; at += kTileRows)
        std::memcpy(to + at * k, from + at, kTileRows * sizeof(float));
      if (at < rows) std::copy(from + at, from + rows, to + at * k);
    }
    for (int64_t at = 0; at < rows; at += kTileRows) {
      multiply_block({band + at * k, 1, kTileRows}, b, c.from(i + at, 0),
                     std::min<int64_t>(kTileRows, rows - at), n, k);
    }
  }
}

/// Called on runs of the result's rows, by any thread, once they are complete.
using Epilogue = std::function<void(Range rows)>;

template <class T>
Right pack_right(const kernel::Matmul& k, Range depth, Range columns, float* to) {
  const T* b = k.b.as<T>();
  if (k.b.is_interleaved) return pack_interleaved(b, k.k, depth, columns, to);
  return k.b_transposed
             ? pack_transposed(b + columns.first * k.k + depth.first, k.k, depth.count(),
                               columns.count(), to)
             : pack(b + depth.first * k.n + columns.first, k.n, depth.count(), columns.count(), to);
}

template <>
Right pack_right<Blocks>(const kernel::Matmul& k, Range depth, Range columns, float* to) {
  return pack_blocks(k, depth, columns, to);
}

template <class T>
void multiply_as_gemv(const kernel::Matmul& k, Result c) {
  const int64_t strips = round_up(ceil_div(k.n, 256), omp_get_max_threads());
  const int64_t width = round_up(ceil_div(k.n, strips), 16);
  const auto multiply_strip = [&](int64_t strip) {
    const Range outputs = Range{strip, strip + 1}.scaled(width).within({0, k.n});
    if constexpr (std::is_same_v<T, Blocks>) {
      for (int64_t j = outputs.first; j < outputs.end; j += 4) {
        const Range few = Range{j, j + 4}.within(outputs);
        const Left wide = widen_rows(k.b, k.k, few, {0, k.k});
        gemv(k.a.as<float>(), k.k, wide.data, wide.row, c.from(0, j), k.m, few.count(), k.k);
      }
    } else {
      gemv(k.a.as<float>(), k.k, k.b.as<T>() + outputs.first * k.k, k.k, c.from(0, outputs.first),
           k.m, outputs.count(), k.k);
    }
  };
  parallel_tasks(ceil_div(k.n, width), multiply_strip, k.n * k.k > kLeastShared);
}

/// For a right operand that each thread can keep packed whole. A band is still in the cache for its
/// epilogue.
template <class T>
void multiply_in_bands(const kernel::Matmul& k, Result c, const Epilogue& epilogue) {
  std::vector<Right> packed(omp_get_max_threads());
  parallel_tasks(ceil_div(k.m, kBandRows), [&](int64_t band) {
    Right& right = packed[omp_get_thread_num()];
    if (right.data == nullptr) {
      right = pack_right<T>(k, {0, k.k}, {0, k.n}, thread_buffer(k.k * round_up(k.n, kPanel)));
    }
    const Range rows = Range{band, band + 1}.scaled(kBandRows).within({0, k.m});
    multiply_block({k.a.as<float>() + rows.first * k.k, k.k}, right, c.from(rows.first, 0),
                   rows.count(), k.n, k.k);
    if (epilogue) epilogue(rows);
  });
}

template <class T>
void multiply_in_blocks(const kernel::Matmul& k, Result c) {
  const auto* a = k.a.as<float>();
  const int64_t depth = round_up(ceil_div(k.k, ceil_div(k.k, kMostDepth)), 16);
  const BlockSize size = choose_blocks(k.m, k.n, depth);
  const int64_t across = ceil_div(k.n, size.columns);
  parallel_tasks(ceil_div(k.m, size.rows) * across, [&](int64_t block) {
    const int64_t i = block / across * size.rows, m = std::min(size.rows, k.m - i);
    const int64_t j = block % across * size.columns, n = std::min(size.columns, k.n - j);
    const auto [panels, band] = thread_floats(depth * size.columns, depth * 8 * kTileRows);
    Result out = c.from(i, j);
    // The first run of the depth adds to the bias or the old value, and later ones to its result.
    for (int64_t p = 0; p < k.k; p += depth, out = Result::added_to(out.data, out.row)) {
      const int64_t count = std::min(depth, k.k - p);
      const Right right = pack_right<T>(k, {p, p + count}, {j, j + n}, panels);
      if (k.a_transposed) {
        multiply_transposed_left(a + p * k.m + i, k.m, right, out, m, n, count, band);
      } else {
        multiply_block({a + i * k.k + p, k.k}, right, out, m, n, count);
      }
    }
  });
}

Result result_of(const kernel::Matmul& k) {
  auto* data = k.c.as<float>();
  return k.c.accumulate ? Result::added_to(data, k.n) : Result{data, k.n, k.bias.as<float>()};
}

/// Runs a product's adapter alone, and returns the product that adds the rest.
kernel::Matmul after_term(kernel::Matmul k);
/// The same product, with FP8 operands as float32 in `room`.
kernel::Matmul widened_float8(kernel::Matmul k, std::vector<float>& room);

void multiply_groups(const kernel::Matmul& k, const Epilogue& epilogue);

void run(const kernel::Matmul& k, const Epilogue& epilogue = {}) {
  if (k.groups) return multiply_groups(k, epilogue);
  std::vector<float> room;
  if (k.adapter && !PanelProduct::takes_adapter(k)) return run(after_term(k), epilogue);
  if (k.a_step != nullptr) return run(widened_float8(k, room), epilogue);
  const Result c = result_of(k);
  const bool is_banded = !k.a_transposed && k.m >= 4 * kBandRows * omp_get_max_threads() &&
                         k.k <= kMostDepth && k.k * round_up(k.n, kPanel) <= packed_floats();
  if (PanelProduct::takes(k)) {
    PanelProduct(k, c).run();
  } else {
    const auto multiply = [&]<class T>(T) {
      if (is_banded) return multiply_in_bands<T>(k, c, epilogue);
      if (k.b_transposed && k.m <= kMostGemvRows) return multiply_as_gemv<T>(k, c);
      multiply_in_blocks<T>(k, c);
    };
    is_quantized(k.b.dtype) ? multiply(Blocks()) : visit_float_type(k.b.dtype, multiply);
    if (is_banded) return;
  }
  if (epilogue) parallel_for(k.m, 8 * k.n, [&](int64_t row) { epilogue({row, row + 1}); });
}

/// The weights of an empty group are never read. With enough groups, each thread takes whole ones,
/// and so meets no barrier.
void multiply_groups(const kernel::Matmul& k, const Epilogue& epilogue) {
  const int32_t* offsets = k.groups.offsets;
  std::vector<int64_t> busy;
  for (int64_t group = 0; group < k.groups.count; ++group) {
    if (offsets[group] < offsets[group + 1]) {
      busy.push_back(group);
    } else if (k.a_transposed && !k.c.accumulate) {
      std::fill_n(k.of_group(group).c.as<float>(), k.m * k.n, 0.0F);
    }
  }
  const auto multiply = [&](int64_t group) {
    const auto in_place = [&](Range rows) { epilogue(rows.shifted(offsets[group])); };
    run(k.of_group(group), epilogue ? Epilogue(in_place) : Epilogue());
  };
  const int threads = omp_get_max_threads();
  if (threads == 1 || std::ssize(busy) < 2 * int64_t{threads}) {
    std::ranges::for_each(busy, multiply);
    return;
  }
  parallel_tasks(std::ssize(busy), [&](int64_t i) {
    omp_set_num_threads(1);  // This lasts until the team ends.
    multiply(busy[i]);
  });
}

void run(const kernel::BatchedMatmul& k) {
  k.in_steps([](const auto& step) { run(step); });
}
