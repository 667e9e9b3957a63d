// The op table's rows, other than those with files of their own.
#include <fmt/format.h>

#include <cmath>

#include "framework/backends/backend.h"
#include "tests/kernels/table.h"

namespace backspool {
namespace {

constexpr std::array kFloatTypes = {DType::float32, DType::bfloat16, DType::float16};

TEST_ON_EVERY_DEVICE(Kernels);

TEST_P(Kernels, FillsAndCopies) {
  row("fill ints", [](Arrays& a) { a.check(kernel::Fill{{a.ints(9, 0, 9), DType::int32}, 9, 3}); });
  for (const int64_t n : {1, 7, 64, 20'003}) {
    for (const DType to : kFloatTypes) {
      row("fill", [&](Arrays& a) { a.check(kernel::Fill{a.blank(to, n), n, 1.5F}); });
      row("normal", [&](Arrays& a) { a.check(kernel::FillNormal{a.blank(to, n), n, 0.5F, 7}); });
      for (const DType from : kFloatTypes) {
        row("copy", [&](Arrays& a) {
          a.check(kernel::Copy{a.random(from, n), {a.blank(to, n)}, 1, n});
        });
        row("add rows", [&](Arrays& a) {
          a.check(kernel::Copy{
              a.random(from, 3 * n + 24), {a.random(to, 6 * n), true}, 3, n, n + 8, 2 * n});
        });
      }
      row("repeat", [&](Arrays& a) {
        a.check(kernel::Copy{a.random(to, n), {a.blank(to, 3 * n)}, 3, n, 0, n});
      });
    }
  }
}

TEST_P(Kernels, Map) {
  for (uint8_t f = 0; f <= static_cast<uint8_t>(kernel::Map::Function::soft_cap_backward); ++f) {
    for (const auto& [n, repeats] :
         {std::pair{1, 1}, {13, 5}, {64, 3}, {9001, 2}, {1, 20'000}, {4104, 1}}) {
      row(fmt::format("function {} of {}", f, n), [&, n = n, repeats = repeats](Arrays& a) {
        const int64_t count = int64_t{n} * repeats, others = f >= 7 ? count : n;
        a.check(kernel::Map{kernel::Map::Function{f}, a.random(count, 2),
                            f >= 4 ? a.random(others) : Out(), a.blank(count), count, others, 0.5F,
                            3});
      });
    }
  }
}

TEST_P(Kernels, Drop) {
  for (const int64_t columns : {1, 13, 64}) {
    for (const bool adds : {false, true}) {
      row(fmt::format("{} columns, adds {}", columns, adds), [&](Arrays& a) {
        const Out x = a.random(6 * columns);
        a.check(kernel::Drop{
            x, {adds ? a.random(6 * columns) : x, adds}, 6, columns, 3, 5, 99, a.dropout(0.3F, 2)});
      });
    }
  }
}

TEST_P(Kernels, Sums) {
  for (const auto& size : Sizes{{1, 1}, {3, 5}, {70, 64}, {1000, 200}, {5, 1031}}) {
    const int64_t rows = size[0], columns = size[1], n = rows * columns;
    for (const bool flag : {false, true}) {
      row(fmt::format("sum of {}", n), [&](Arrays& a) {
        a.check(kernel::Sum{a.random(n, 1, 1),
                            a.gradient(1, flag),
                            n,
                            flag,
                            {0.5F, flag ? a.holding(kFloat, {3}).as<float>() : nullptr}});
      });
      row(fmt::format("sum of {} in bfloat16", n), [&](Arrays& a) {
        a.check(kernel::Sum{a.random(DType::bfloat16, n, 1, 1), a.gradient(1, flag), n, flag});
      });
      row(fmt::format("columns of {}", n), [&](Arrays& a) {
        a.check(kernel::ColumnSum{a.random(n), a.gradient(columns, flag), rows, columns});
      });
    }
    row("softmax", [&](Arrays& a) {
      a.check(kernel::Softmax{a.random(n, 3), a.blank(n), rows, columns});
    });
    row("its backward", [&](Arrays& a) {
      a.check(kernel::SoftmaxBackward{a.random(n), a.random(n), a.blank(n), rows, columns});
    });
  }
}

TEST_P(Kernels, Embedding) {
  for (const auto& size : Triples{{1, 1, 1}, {7, 5, 13}, {700, 3, 64}, {300, 1000, 136}}) {
    const int64_t length = size[0], vocab = size[1], width = size[2], rows = 2 * length;
    const std::string name = fmt::format("{} tokens of {}", rows, vocab);
    row(name, [&](Arrays& a) {
      a.check(kernel::Embedding{a.ints(rows, 0, vocab), a.random(vocab * width),
                                a.random(length * width), a.blank(rows * width), 2, length, width});
    });
    row(name + ", a part of the table", [&](Arrays& a) {
      a.check(kernel::Embedding{a.ints(rows, 0, vocab + 4),
                                a.random(vocab * width),
                                {},
                                a.blank(rows * width),
                                2,
                                length,
                                width,
                                vocab,
                                2,
                                0.7F});
      a.check(kernel::EmbeddingBackward{a.ints(rows, 0, vocab + 4), a.random(rows * width),
                                        a.gradient(vocab * width, true), rows, width, vocab, 2,
                                        0.7F});
    });
    row(name + ", narrow", [&](Arrays& a) {
      a.check(kernel::Embedding{a.ints(rows, 0, vocab),
                                a.random(DType::bfloat16, vocab * width),
                                {},
                                a.blank(rows * width),
                                2,
                                length,
                                width});
    });
    row(name + ", backward", [&](Arrays& a) {
      a.check(kernel::EmbeddingBackward{a.ints(rows, 0, vocab), a.random(rows * width),
                                        a.gradient(vocab * width, true), rows, width, vocab});
    });
    row(name + ", backward into bfloat16", [&](Arrays& a) {
      a.check(kernel::EmbeddingBackward{a.ints(rows, 0, vocab + 4), a.random(rows * width),
                                        a.random(DType::bfloat16, vocab * width), rows, width,
                                        vocab, 2, 0.7F},
              2 * kStochastic);
    });
  }
}

TEST_P(Kernels, AddNorm) {
  for (const auto& size :
       Sizes{{1, 3}, {5, 37}, {2100, 64}, {9, 384}, {33, 576}, {6, 768}, {5, 2048}, {2, 8200}}) {
    for (const int variant : {0, 1, 2}) {
      const int64_t length = size[0], width = size[1], rows = 2 * length, n = rows * width;
      const NormKind kind = variant == 1 ? NormKind::rms : NormKind::layer;
      const auto forward = [&](Arrays& a) {
        const auto when = [&](bool wanted, int64_t count) {
          return wanted ? a.random(count) : Out();
        };
        return kernel::AddNorm{when(variant > 0, n),
                               a.random(n, 1, 0.5),
                               a.random(width),
                               when(variant == 2, width),
                               when(variant > 0, n),
                               a.blank(n),
                               a.floats(2 * rows),
                               rows,
                               width,
                               length,
                               kind,
                               1e-5F,
                               a.dropout(variant == 2 ? 0.5F : 0, 2),
                               when(variant > 0, width),
                               variant == 1 ? GainForm{1, 0.3F} : GainForm(),
                               variant > 0 && length % 2 == 1 ? a.holding(a.type, {0.75}) : Out()};
      };
      const std::string name = fmt::format("{} x {}, variant {}", rows, width, variant);
      row(name, [&](Arrays& a) { a.check(forward(a)); });
      if (variant == 1) {
        row(name + ", after a post-norm", [&](Arrays& a) {
          kernel::AddNorm k = forward(a);
          k.post_norm = {a.random(width, 0.2), GainForm{1, 0.5F}, 0.1F};
          a.check(k);
        });
      }
      const auto backward = [&](Arrays& a, bool is_frozen) {
        const kernel::AddNorm f = forward(a);
        a.prepare(f);
        const Out dy = a.random(n);
        kernel::AddNormBackward k{dy,
                                  variant > 0 ? a.random(n) : Out(),
                                  f.sum ? f.sum : f.delta,
                                  f.gain,
                                  f.stats,
                                  variant == 1 ? dy : a.blank(n),
                                  f.dropout ? a.blank(n) : Out(),
                                  a.gradient(width, variant == 1),
                                  f.bias ? a.gradient(width, true) : Target(),
                                  rows,
                                  width,
                                  length,
                                  kind,
                                  f.dropout,
                                  f.delta_bias ? a.gradient(width, variant == 2) : Target(),
                                  f.gain_form,
                                  f.sum_scale};
        if (is_frozen) k.dgain = k.dbias = k.ddelta_bias = {};
        a.check(k);
      };
      row(name + ", backward", [&](Arrays& a) { backward(a, false); });
      row(
          name + ", frozen", [&](Arrays& a) { backward(a, true); }, false);
    }
  }
}

// Only the last rows are looked at: they are the ones past 2^31.
TEST_P(Kernels, IndicesPass31Bits) {
  if (!device().info().is_gpu) GTEST_SKIP() << "it needs 9 GB";
  constexpr int64_t kRows = 43'008, kColumns = 50'304, kTail = 4;
  const Tensor logits = Tensor::empty(device(), {kRows, kColumns}, DType::bfloat16);
  launch(device(), kernel::FillNormal{logits, logits.count(), 2, 1});
  const Tensor tail = logits.view_rows(kRows - kTail, kTail), copy = tail.clone();
  EXPECT_NEAR(tail.to_floats()[0], 2 * random_normal(1, (kRows - kTail) * kColumns), 0.05);
  const Tensor targets = Tensor::full(device(), {kRows}, 7, DType::int32),
               losses = Tensor::empty(device(), {kRows});
  for (const Tensor& x : {logits, copy}) {
    launch(device(), kernel::Map{kernel::Map::Function::add, x, x, x, x.count(), x.count()});
    launch(device(), kernel::CrossEntropy{x, targets.data<int32_t>(), losses.data<float>(), nullptr,
                                          x.rows(), kColumns, kColumns, true, 1});
  }
  EXPECT_TRUE(tail.to_floats() == copy.to_floats());
  EXPECT_EQ(losses.view(kRows - kTail, {kTail}).to_floats(), losses.view(0, {kTail}).to_floats());
}

}  // namespace
}  // namespace backspool
