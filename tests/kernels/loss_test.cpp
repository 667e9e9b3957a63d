// The op table's rows for cross-entropy: alone, with the head's product, and split over ranks.
// Also for the divergence from a teacher.
#include <fmt/format.h>

#include <cmath>

#include "tests/kernels/table.h"

namespace backspool {
namespace {

TEST_P(Kernels, CrossEntropy) {
  for (const auto& size :
       Triples{{1, 1, 1}, {9, 13, 13}, {70, 128, 65}, {5, 50304, 50257}, {3, 128256, 128256}}) {
    const int64_t rows = size[0], columns = size[1], classes = size[2];
    for (const bool trains : {false, true}) {
      row(fmt::format("{} classes, trains {}", classes, trains), [&](Arrays& a) {
        a.check(
            kernel::CrossEntropy{a.random(rows * columns, 3, trains ? 0 : -100),
                                 a.ints(rows, classes < 100 ? -1 : 0, classes),
                                 a.floats(rows),
                                 trains ? nullptr : a.ints(rows, -1, 0),
                                 rows,
                                 columns,
                                 classes,
                                 trains,
                                 {0.5F, a.holding(kFloat, {0.5}).as<float>()},
                                 rows < 10 ? a.random(kFloat, rows, 0.5).as<float>() : nullptr});
      });
    }
  }
}

TEST_P(Kernels, CrossEntropyUnderACap) {
  for (const auto& size : Triples{{9, 13, 13}, {70, 128, 65}, {3, 262208, 262147}}) {
    const int64_t rows = size[0], columns = size[1], classes = size[2];
    for (const bool trains : {false, true}) {
      row(fmt::format("{} classes, trains {}", classes, trains), [&](Arrays& a) {
        a.check(kernel::CrossEntropy{.logits = a.random(rows * columns, 3),
                                     .targets = a.ints(rows, classes < 100 ? -1 : 0, classes),
                                     .losses = a.floats(rows),
                                     .rows = rows,
                                     .columns = columns,
                                     .classes = classes,
                                     .write_gradient = trains,
                                     .scale = 0.25F,
                                     .cap = 4});
      });
    }
  }
}

TEST_P(Kernels, HeadLoss) {
  for (const auto& size : Triples{{1, 1, 1}, {30, 16, 13}, {520, 256, 256}, {700, 1096, 1083}}) {
    const int64_t rows = size[0], columns = size[1], classes = size[2], width = 40;
    // In eighths, every sum of products is exact, so even logits in the hundreds round alike.
    for (const auto& variant : {std::pair{0.5, 0.0F}, {32.0, 0.0F}, {0.5, 2.0F}, {16.0, 30.0F}}) {
      const double spread = variant.first;
      const float cap = variant.second;
      row(
          fmt::format("{} classes, spread {}, cap {}", classes, spread, cap),
          [&](Arrays& a) {
            const auto eighths = [&](int64_t count, double scale) {
              std::vector<double> values(count);
              for (int64_t i = 0; i < count; ++i)
                values[i] = std::round(8 * random_normal(count, i)) / 8 * scale;
              return a.holding(a.type, values);
            };
            const Out x = eighths(rows * width, spread);
            a.check(
                kernel::HeadLoss{
                    {a.blank(rows * columns), a.ints(rows, classes < 1000 ? -9 : 0, classes),
                     a.floats(rows), nullptr, rows, columns, classes, true, 0.25F,
                     rows == 30 || (rows == 700 && spread > 1)
                         ? a.random(kFloat, rows, 0.3).as<float>()
                         : nullptr,
                     cap},
                    x,
                    eighths(columns * width, 0.5),
                    spread > 1 ? x : a.blank(rows * width),
                    rows == 700 && spread < 1 ? Target() : a.gradient(columns * width, spread > 1),
                    width},
                4);
          },
          rows < 100);
    }
  }
}

TEST_P(Kernels, SplitCrossEntropy) {
  for (const auto& size : Triples{{1, 1, 1}, {30, 16, 13}, {5, 12608, 12565}}) {
    const int64_t rows = size[0], columns = size[1], classes = size[2];
    const auto summaries = [](Out floats) { return floats.as<LogitSummary>(); };
    row(fmt::format("summary of {} classes", classes), [&](Arrays& a) {
      a.check(kernel::SummarizeLogits{a.random(rows * columns, 3), a.ints(rows, -1, classes + 14),
                                      summaries(a.blank(kFloat, 4 * rows)), rows, columns, classes,
                                      7});
    });
    row(fmt::format("loss of {} classes", classes), [&](Arrays& a) {
      a.check(kernel::SplitCrossEntropy{
          {a.random(rows * columns), a.ints(rows, -1, classes + 14), a.floats(rows),
           a.ints(rows, -1, 0), rows, columns, classes, true, 0.25F,
           rows == 30 ? a.random(kFloat, rows, 0.5).as<float>() : nullptr},
          summaries(a.random(kFloat, 12 * rows, 1, 6)),
          3,
          7});
    });
  }
}

TEST_P(Kernels, KlDivergence) {
  for (const auto& size : Triples{{1, 1, 1}, {9, 13, 13}, {40, 128, 65}, {3, 50304, 50257}}) {
    const int64_t rows = size[0], columns = size[1], classes = size[2];
    for (const int variant : {0, 1, 2, 3, 4}) {
      row(fmt::format("{} classes, variant {}", classes, variant), [&](Arrays& a) {
        const int64_t wider = columns + 8 * (variant % 2);
        a.check(kernel::KlDivergence{.own = {a.random(rows * columns, 2, variant == 4 ? -20 : 0),
                                             a.ints(rows, classes < 100 ? -2 : 0, classes + 2),
                                             a.floats(rows), nullptr, rows, columns, classes,
                                             variant < 4, 0.25F},
                                     .teacher = a.random(rows * wider, 2, 3),
                                     .teacher_columns = wider,
                                     .temperature = variant < 2 ? 1.0F : 2.0F,
                                     .is_reverse = variant % 2 == 1,
                                     .target_weight = variant == 1 || variant == 2 ? 0.5F : 0},
                4);
      });
    }
  }
}

}  // namespace
}  // namespace backspool
