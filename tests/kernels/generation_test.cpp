#include <cmath>
#include <cstring>

#include "tests/kernels/table.h"

namespace backspool {
namespace {

template <class T>
void put_record(std::vector<double>& words, size_t at, const T& record) {
  std::array<int32_t, sizeof(T) / 4> bits;
  std::memcpy(bits.data(), &record, sizeof(T));
  words.resize(std::max(words.size(), at + bits.size()));
  std::ranges::copy(bits, &words[at]);
}

/// Every row has settings of its own.
const std::vector<kernel::Draw>& kinds_of_draw() {
  static const std::vector<kernel::Draw> kAll = {{},
                                                 {.temperature = 1},
                                                 {.temperature = 0.8F, .top_k = 200},
                                                 {.temperature = 1.5F, .top_p = 0.9F},
                                                 {.temperature = 0.3F, .top_p = 0.8F},
                                                 {.temperature = 3, .top_p = 0.5F, .top_k = 5000},
                                                 {.temperature = 2, .min_p = 0.05F},
                                                 {.temperature = 9, .top_k = 1, .alternatives = 5},
                                                 {.temperature = 1, .alternatives = 20},
                                                 {.given = 0, .alternatives = 1},
                                                 {.presence_penalty = 2,
                                                  .temperature = 0.7F,
                                                  .top_p = 0.6F,
                                                  .min_p = 0.1F,
                                                  .top_k = 4,
                                                  .adjustments = 3},
                                                 {.presence_penalty = -9, .recent = 3},
                                                 {.repetition_penalty = 0.9F,
                                                  .frequency_penalty = -0.5F,
                                                  .temperature = 1,
                                                  .adjustments = 700,
                                                  .recent = 32},
                                                 {.repetition_penalty = 1.3F,
                                                  .frequency_penalty = 1,
                                                  .adjustments = 300,
                                                  .recent = 1,
                                                  .alternatives = 2}};
  return kAll;
}

/// They keep a half, a sixteenth and a few of the tokens, and always token 0.
std::vector<double> three_masks(int32_t classes) {
  std::vector<double> masks;
  for (const int64_t one_in : {2, 16, classes / 4 + 1}) {
    for (int32_t first = 0; first < classes; first += 32) {
      uint32_t word = first == 0 ? 1 : 0;
      for (int bit = 0; bit < 32; ++bit)
        word |= random_bits(one_in, first + bit) % one_in == 0 ? 1U << bit : 0;
      masks.push_back(static_cast<int32_t>(word));
    }
  }
  return masks;
}

void check_draws(Arrays& a, int32_t classes, int64_t columns, int64_t rows, double mean,
                 double step, bool has_masks) {
  constexpr int32_t kDrawsAt = 3, kResults = 21, kWords = sizeof(kernel::Draw) / 4;
  std::vector<double> table(kDrawsAt + rows * kWords), logits(rows * columns, NAN);
  for (int32_t r = 0; r < rows; ++r) {
    auto next = [&, i = 0](int64_t end) mutable {
      return static_cast<int32_t>(random_bits(random_bits(classes, r), i++) % end);
    };
    for (int32_t c = 0; c < classes; ++c)
      logits[r * columns + c] = mean + step * std::round(3 * random_normal(r, c) / step);
    if (r == 17) logits[r * columns + classes / 2] = NAN;
    kernel::Draw draw = kinds_of_draw()[r % kinds_of_draw().size()];
    draw.key_low = next(INT32_MAX);
    draw.key_high = r;
    draw.results_at = int32_t(rows - 1 - r) * kResults;
    draw.drawable = r % 3 == 2 ? classes - classes / 3 : classes;
    draw.alternatives = std::min(draw.alternatives, classes);
    draw.adjustments = std::min(draw.adjustments, classes);
    if (has_masks) draw.mask = (r + r / 14) % 4 - 1;
    if (draw.given >= 0) draw.given = next(classes);
    draw.recent_at = static_cast<int32_t>(table.size());
    for (int32_t i = 0; i < draw.recent; ++i) table.push_back(next(std::min(classes, 20)));
    draw.adjustments_at = static_cast<int32_t>(table.size());
    for (int32_t i = 0; i < draw.adjustments; ++i) {
      const float bias = i % 7 == 2 ? -HUGE_VALF : static_cast<float>(next(13) - 4);
      put_record(table, table.size(),
                 kernel::Adjustment{i * (classes / draw.adjustments), next(3), next(2), bias});
    }
    put_record(table, kDrawsAt + r * kWords, draw);
  }
  a.check(
      kernel::Sample{a.holding(kFloat, logits).as<float>(),
                     a.holding(DType::int32, table).as<int32_t>(), kDrawsAt, a.ints(rows, -1, 0),
                     a.ints(rows * kResults, -1, 0), a.floats(rows * kResults), rows, columns,
                     classes, a.holding(DType::int32, three_masks(classes)).as<int32_t>()},
      2);
}

TEST_P(Kernels, Sample) {
  for (const int32_t classes : {1, 5, 300, 9001, 128'256}) {
    // With the coarse step, many logits are equal.
    for (const auto& [mean, step] : {std::pair(-100.0, 0x1p-16), std::pair(0.0, 0.25)}) {
      row(
          fmt::format("{} classes around {}", classes, mean),
          [&, mean = mean, step = step](Arrays& a) {
            if (a.type != kFloat) return;
            for (const bool has_masks : {false, true}) {
              check_draws(a, classes, mean < 0 ? round_up(classes, 64) : classes,
                          classes > 10'000 ? 14 : 42, mean, step, has_masks);
            }
          },
          classes < 1000);
    }
  }
}

TEST_P(Kernels, Feed) {
  row("", [](Arrays& a) {
    a.check(kernel::Feed{a.ints(1000, -9, 9), a.ints(9, 0, 500), a.ints(1000, 0, 1), 999, 300});
  });
}

}  // namespace
}  // namespace backspool
