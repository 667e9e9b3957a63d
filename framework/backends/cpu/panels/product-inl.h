// Products by panels (layout.h): those with interleaved weights, with blocks, or in bfloat16. First
// all threads put x into bands, rounding it if the product is of integers or of bfloat16. Then each
// takes rectangles of the result, and hands the engine a panel at a time. Weights that are not yet
// in the right form are converted just before, into the thread's cache.

/// Puts rows of float32 into a band, as they are or as RoundedSteps.
template <class Step>
void fill_band(const panels::Lines& x, char* band, int32_t zero_level = 0) {
  using panels::kDepth;
  const hn::RebindToSigned<Floats> ints;
  for (int64_t r = 0; r < x.count; ++r) {
    for (int64_t p = 0; p < x.depth; p += kDepth) {
      const float* from = x.data.as<float>() + r * x.line + p;
      Step& step = reinterpret_cast<Step*>(band)[p / kDepth * x.count + r];
      if constexpr (!std::is_same_v<Step, panels::RoundedStep>) {
        std::memcpy(&step, from, sizeof step);
      } else {
        // As integers, sizes keep their order and NaN is above them all, so it reaches the result.
        auto most = hn::Zero(ints), sum = hn::Zero(ints);
        for (int64_t i = 0; i < kDepth; i += kLanes)
          most = hn::Max(most, hn::BitCast(ints, hn::Abs(widen(from + i))));
        const auto largest = std::bit_cast<float>(hn::GetLane(hn::MaxOfLanes(ints, most)));
        const bool is_usual = largest > 1e-30F && largest < kInfinity;
        step = {.scale = largest / 127};
        for (int64_t i = 0; i < kDepth && is_usual; i += kLanes) {
          const auto levels = hn::NearestInt(widen(from + i) * splat(127 / largest));
          const hn::Rebind<int8_t, Floats> bytes;
          hn::StoreU(hn::DemoteTo(bytes, levels), bytes, step.levels + i);
          sum += levels;
        }
        step.offset = -zero_level * hn::GetLane(hn::SumOfLanes(ints, sum));
      }
    }
  }
}

void write_term(const kernel::Matmul& k, Result c, Range rows, Range columns);

class PanelProduct {
 public:
  /// Whether a product goes this way. Many rows of float32 are faster in the ordinary one.
  static bool takes(const kernel::Matmul& k) {
    if (is_quantized(k.b.dtype))
      return k.b.is_interleaved || (k.b_transposed && !k.b.widens_blocks);
    return rounds(k) || (k.b.is_interleaved && k.m <= kMostRows);
  }

  /// In decoding, each rectangle starts with its own part of an adapter's term. That spares the
  /// threads a barrier, and the sums a move between their caches.
  static bool takes_adapter(const kernel::Matmul& k) {
    return takes(k) && k.m <= kMostGemvRows && !k.adapter.is_backward && !k.adapter.drop.dropout;
  }

  PanelProduct(const kernel::Matmul& k, Result c)
      : k_(k),
        c_(c),
        expands_(panels::has_integers(k.b.dtype) && engine_.expand_blocks != nullptr && k.m >= 32),
        in_pairs_(expands_ || rounds(k)),
        steps_(ceil_div(k.k, kDepth)),
        row_bytes_(steps_ * (in_pairs_ ? kDepth * 2
                             : panels::has_integers(k.b.dtype)
                                 ? int64_t{sizeof(panels::RoundedStep)}
                                 : kDepth * 4)),
        bands_(k.m * row_bytes_ / 4 + kBand * kDepth) {
    require(!is_quantized(k.b.dtype) || (k.b_transposed && !k.a_transposed && k.k % kDepth == 0),
            "Matmul: {} weights must be stored as [n, k], in whole blocks", name_of(k.b.dtype));
  }

  void run() const {
    const int64_t threads = omp_get_max_threads();
    const int64_t bands = ceil_div(k_.m, kBand), panels = ceil_div(k_.n, kWidth);
    const int64_t cuts = std::min(steps_, threads / std::gcd(threads, bands));
    parallel_for(bands * cuts, std::min(k_.m, kBand) * k_.k / cuts, [&](int64_t i) {
      prepare(i / cuts * kBand, Range{0, steps_}.share(i % cuts, cuts));
    });
    // Rectangles are tall, since each reads its weights from memory, and the same number falls to
    // every thread.
    const int64_t down =
        std::min(bands, std::max(ceil_div(bands, kMostBands), ceil_div(3 * threads, panels)));
    const int64_t across = std::min(
        panels, round_up(ceil_div(panels, kMostPanels), threads / std::gcd(threads, down)));
    const auto multiply_one = [&](int64_t i) {
      multiply(Range{0, bands}.share(i / across, down).scaled(kBand).within({0, k_.m}),
               Range{0, panels}.share(i % across, across));
    };
    parallel_tasks(down * across, multiply_one, k_.m * k_.n * k_.k > kLeastShared);
  }

 private:
  static constexpr int64_t kWidth = panels::kWidth, kDepth = panels::kDepth, kBand = panels::kBand;
  static constexpr int64_t kMostRows = kLanes == 16 ? 64 : 32;
  // A rectangle's sums take at most half a megabyte.
  static constexpr int64_t kMostBands = 8, kMostPanels = 8;

  static bool rounds(const kernel::Matmul& k) {
    const bool suits =
        k.b.dtype == DType::bfloat16 || (k.b.dtype == DType::float32 && !k.b.is_interleaved);
    return k.b.rounds_products && suits && panels::engine().all_bfloat16 != nullptr;
  }

  char* band_of(int64_t row) const {
    return reinterpret_cast<char*>(bands_.data()) + row * row_bytes_;
  }

  void prepare(int64_t first, Range steps) const {
    const int64_t rows = std::min(kBand, k_.m - first);
    const int64_t line = k_.a_transposed ? 1 : k_.k, element = k_.a_transposed ? k_.m : 1;
    const Range depth = steps.scaled(kDepth).within({0, k_.k});
    const In corner{k_.a.as<float>() + first * line + depth.first * element};
    const panels::Lines x{corner, line, element, rows, depth.count()};
    char* to = band_of(first) + steps.first * rows * (row_bytes_ / steps_);
    if (in_pairs_) return engine_.round_band(x, to);
    if (!panels::has_integers(k_.b.dtype)) return fill_band<std::array<float, kDepth>>(x, to);
    fill_band<panels::RoundedStep>(x, to, k_.b.dtype == DType::q8_0 ? 128 : 8);
  }

  panels::Routine routine() const {
    if (in_pairs_) return engine_.all_bfloat16;
    switch (k_.b.dtype) {
      case DType::float32:
        return engine_.float32;
      case DType::bfloat16:
        return engine_.bfloat16;
      case DType::float16:
        return engine_.float16;
      case DType::q8_0:
        return engine_.q8_0;
      case DType::q4_0:
        return engine_.q4_0;
      case DType::mxfp4:
        return engine_.mxfp4;
      case DType::int32:
      case DType::float8_e4m3:
      case DType::float8_e5m2:
        break;
    }
    fail("a CPU has no product with {}", name_of(k_.b.dtype));
  }

  /// Some steps of a panel, as the routine wants them. That may take two conversions.
  const char* weights_of(int64_t panel, Range steps, float* room, float* more_room) const {
    const DType dtype = k_.b.dtype;
    const int64_t first = panel * kWidth, outputs = std::min(kWidth, k_.n - first);
    const auto at = [&](int64_t element) { return k_.b.as<char>() + bytes_of(dtype, element); };
    char* converted = reinterpret_cast<char*>(room);
    const char* weights = converted;
    if (k_.b.is_interleaved) {
      weights = at(first * k_.k + steps.first * kWidth * kDepth);
    } else if (is_quantized(dtype)) {
      panels::interleave_panel({at(first * k_.k + steps.first * kDepth), dtype},
                               bytes_of(dtype, k_.k), outputs, steps.count(), converted);
    } else {
      const int64_t line = k_.b_transposed ? k_.k : 1, element = k_.b_transposed ? 1 : k_.n;
      const Range depth = steps.scaled(kDepth).within({0, k_.k});
      const In corner{at(first * line + depth.first * element), dtype};
      engine_.round_panel({corner, line, element, outputs, depth.count()}, converted);
    }
    if (!expands_) return weights;
    engine_.expand_blocks({weights, dtype}, steps.count(), reinterpret_cast<char*>(more_room));
    return reinterpret_cast<char*>(more_room);
  }

  void multiply(Range rows, Range panels) const {
    const Range columns = panels.scaled(kWidth).within({0, k_.n});
    const int64_t alike = k_.adapter.right.ids != nullptr ? 1 : rows.count();
    for (int64_t row = rows.first; k_.adapter && row < rows.end; row += alike)
      write_term(k_, c_, {row, row + alike}, columns);
    const Result result = k_.adapter ? Result::added_to(c_.data, c_.row) : c_;
    const bool is_in_place = k_.b.is_interleaved && !expands_;
    const int64_t runs =
        is_in_place && rows.count() <= kBand ? 1 : ceil_div(steps_, engine_.most_steps);
    const int64_t room = engine_.most_steps * panels::step_bytes(DType::bfloat16) / 4;
    // Between runs the sums wait here, since the result's rows may all fall in the same cache sets.
    const auto [first_room, second_room, sums] =
        thread_floats(room, room, rows.count() * panels.count() * kWidth);
    for (int64_t run = 0; run < runs; ++run) {
      const Range steps = Range{0, steps_}.share(run, runs);
      for (int64_t panel = panels.first; panel < panels.end; ++panel) {
        float* waiting = sums + (panel - panels.first) * rows.count() * kWidth;
        Result c = result.from(rows.first, panel * kWidth);
        if (run > 0) {
          c.start = waiting;
          c.start_row = kWidth;
        }
        if (run + 1 < runs) {
          c.data = waiting;
          c.row = kWidth;
        }
        const char* weights = weights_of(panel, steps, first_room, second_room);
        routine()({.left = band_of(rows.first),
                   .band_bytes = kBand * row_bytes_,
                   .first_step = steps.first,
                   .steps = steps.count(),
                   .right = weights,
                   .next = is_in_place ? weights + bytes_of(k_.b.dtype, kWidth * k_.k) : nullptr,
                   .rows = rows.count(),
                   .columns = std::min(kWidth, k_.n - panel * kWidth),
                   .c = c.data,
                   .c_row = c.row,
                   .start = c.start,
                   .start_row = c.start_row});
      }
    }
  }

  const panels::Engine& engine_ = panels::engine();
  const kernel::Matmul& k_;
  Result c_;
  bool expands_, in_pairs_;
  int64_t steps_, row_bytes_;
  SharedFloats bands_;
};

/// The same as `pack`, from interleaved floats.
template <class T>
Right pack_interleaved(const T* b, int64_t all_depth, Range depth, Range columns, float* to) {
  using panels::kWidth;
  const int64_t k = depth.count();
  for (int64_t j = 0; j < columns.count(); j += kLanes) {
    const int64_t column = columns.first + j;
    const T* from = b + column / kWidth * kWidth * all_depth + depth.first * kWidth;
    float* out = to + j / kPanel * k * kPanel + j % kPanel;
    for (int64_t p = 0; p < k; p += 2, from += 2 * kWidth, out += 2 * kPanel) {
      if constexpr (std::is_same_v<T, BFloat16>) {
        const auto pairs =
            hn::LoadU(Words(), reinterpret_cast<const uint32_t*>(from) + column % kWidth);
        hn::StoreU(hn::BitCast(kFloats, hn::ShiftLeft<16>(pairs)), kFloats, out);
        hn::StoreU(hn::BitCast(kFloats, pairs & hn::Set(Words(), 0xffff0000U)), kFloats,
                   out + kPanel);
      } else {
        hn::StoreU(widen(from + column % kWidth), kFloats, out);
        hn::StoreU(widen(from + kWidth + column % kWidth), kFloats, out + kPanel);
      }
    }
  }
  return {to, kPanel, k * kPanel};
}
