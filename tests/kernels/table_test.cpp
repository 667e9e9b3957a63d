// The op table's rows, other than those with files of their own.
#include <fmt/format.h>

#include <cmath>

#include "framework/backends/backend.h"
#include "tests/kernels/table.h"

namespace backspool {
namespace {

constexpr std::array kFloatTypes = {DType::float32, DType::bfloat16, DType::float16};
constexpr std::array kActivations = {Activation::gelu_tanh, Activation::gelu_erf,
                                     Activation::swiglu};

double root(int64_t n) { return std::sqrt(static_cast<double>(n)); }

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
  for (uint8_t f = 0; f <= static_cast<uint8_t>(kernel::Map::Function::relu_backward); ++f) {
    for (const auto& [n, repeats] : {std::pair{1, 1}, {13, 5}, {64, 3}, {9001, 2}}) {
      row(fmt::format("function {} of {}", f, n), [&, n = n, repeats = repeats](Arrays& a) {
        const int64_t count = int64_t{n} * repeats, others = f >= 7 ? count : n;
        a.check(kernel::Map{kernel::Map::Function{f}, a.random(count, 2),
                            f >= 4 ? a.random(others) : Out(), a.blank(count), count, others,
                            0.5F});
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

using Sizes = std::vector<std::array<int64_t, 2>>;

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

using Triples = std::vector<std::array<int64_t, 3>>;

TEST_P(Kernels, Matmul) {
  for (const auto& size : Triples{{1, 1, 1},
                                  {1, 72, 2056},
                                  {5, 33, 17},
                                  {16, 40, 264},
                                  {9, 5000, 8},
                                  {2, 1096, 1032},
                                  {17, 16, 64},
                                  {97, 131, 787},
                                  {128, 320, 72}}) {
    const int64_t m = size[0], n = size[1], k = size[2];
    const std::string name = fmt::format(" {} x {} x {}", m, n, k);
    const double small = 1 / root(k);
    // cuBLASLt may round a product before it adds the bias or the old value.
    row("linear" + name, [&](Arrays& a) {
      a.check(kernel::Matmul{a.random(m * k),
                             a.random(k * n, small),
                             a.random(n),
                             {a.blank(m * n)},
                             m,
                             n,
                             k,
                             false,
                             true},
              2);
    });
    row("logits" + name, [&](Arrays& a) {
      a.check(kernel::Matmul{a.random(m * k),
                             a.random(k * n, small),
                             {},
                             a.gradient(m * n, false),
                             m,
                             n,
                             k,
                             false,
                             true});
    });
    row("input gradient" + name, [&](Arrays& a) {
      a.check(
          kernel::Matmul{
              a.random(m * k), a.random(k * n, small), {}, {a.random(m * n), true}, m, n, k},
          2);
    });
    for (const bool flag : {false, true}) {
      row("weight gradient" + name, [&](Arrays& a) {
        a.check(kernel::Matmul{
            a.random(m * k), a.random(k * n, small), {}, a.gradient(m * n, flag), m, n, k, true});
      });
      row("narrow weights" + name, [&](Arrays& a) {
        const In weights = a.random(flag ? DType::bfloat16 : DType::float16, k * n, small);
        a.check(kernel::Matmul{a.random(kFloat, m * k),
                               weights,
                               {},
                               a.gradient(m * n, false),
                               m,
                               n,
                               k,
                               false,
                               m % 2 == 1});
      });
    }
  }
}

// A server's batches. On a GPU, they have one split and many, and wrap a ring buffer.
TEST_P(Kernels, ProductsOfTensOfRows) {
  for (const auto& size : Triples{{17, 70, 64}, {64, 200, 136}, {33, 72, 600}, {20, 66, 3400}}) {
    const int64_t m = size[0], n = size[1], k = size[2];
    const std::string name = fmt::format(" {} x {} x {}", m, n, k);
    const auto weights = [&](Arrays& a, int64_t rows) {
      In array = a.random(rows * k, 1 / root(k));
      array.is_settled = m % 2 == 0;
      return array;
    };
    row("linear" + name, [&](Arrays& a) {
      a.check(
          kernel::Matmul{
              a.random(m * k), weights(a, n), a.random(n), {a.blank(m * n)}, m, n, k, false, true},
          2);
    });
    for (const Activation kind : kActivations) {
      const int64_t wide = n * inputs_per_output(kind);
      row(fmt::format("up{}, activation {}", name, static_cast<int>(kind)), [&](Arrays& a) {
        a.check(kernel::MlpUp{a.random(m * k),
                              weights(a, wide),
                              a.random(wide),
                              {},
                              a.blank(m * n),
                              m,
                              k,
                              n,
                              kind},
                6);
      });
    }
  }
}

TEST_P(Kernels, Mlp) {
  // The last sizes are large enough for a GPU's fused products, and give a block several tiles.
  for (const auto& size : Triples{{1, 24, 64},
                                  {3, 7, 5},
                                  {12, 104, 72},
                                  {2, 3304, 16},
                                  {70, 48, 33},
                                  {600, 328, 200},
                                  {4500, 1024, 16}}) {
    const int64_t rows = size[0], hidden = size[1], width = size[2];
    if (rows > 1000 && !device().info().is_gpu) continue;
    for (const Activation kind : kActivations) {
      const int64_t wide = hidden * inputs_per_output(kind);
      for (const bool all : {false, true}) {
        if (rows > 1000 && (!all || kind == Activation::gelu_erf)) continue;
        const std::string name = fmt::format(" {} x {} x {}, activation {}, all {}", rows, hidden,
                                             width, static_cast<int>(kind), all);
        row(
            "up" + name,
            [&](Arrays& a) {
              a.check(kernel::MlpUp{a.random(rows * width), a.random(wide * width, 1 / root(width)),
                                    all ? a.random(wide) : Out(),
                                    all && rows > 1 ? a.blank(rows * wide) : Out(),
                                    a.blank(rows * hidden), rows, width, hidden, kind},
                      6);
            },
            rows < 100);
        row(
            "down" + name,
            [&](Arrays& a) {
              a.check(
                  kernel::MlpDownBackward{
                      a.random(rows * width), a.random(width * hidden, 1 / root(width)),
                      a.random(rows * wide, 2), all ? a.blank(rows * hidden) : Out(),
                      all ? a.gradient(wide, rows % 2 == 0) : Target(), rows, width, hidden, kind},
                  4);
            },
            rows < 100);
      }
    }
  }
}

TEST_P(Kernels, MlpWithAnAdapter) {
  for (const auto& size : Triples{{2, 24, 8}, {70, 48, 3}, {600, 328, 16}, {520, 256, 48}}) {
    const int64_t rows = size[0], hidden = size[1], rank = size[2], width = 72;
    for (const Activation kind : {Activation::gelu_tanh, Activation::swiglu}) {
      const int64_t wide = hidden * inputs_per_output(kind);
      const auto term = [&](Arrays& a, int64_t columns, float rate) {
        return kernel::LowRank{a.random(rows * rank),
                               a.random(rank * columns, 0.5 / root(rank)),
                               rank,
                               {{}, {}, rows, columns, rows / 2, 0, columns, a.dropout(rate, 2)}};
      };
      const auto both = [&](Arrays& a) {
        a.check(kernel::MlpUp{a.random(rows * width), a.random(wide * width, 1 / root(width)),
                              a.random(wide), rows > 2 ? a.blank(rows * wide) : Out(),
                              a.blank(rows * hidden), rows, width, hidden, kind, term(a, wide, 0)},
                6);
        a.check(kernel::MlpDownBackward{a.random(rows * width),
                                        a.random(width * hidden, 1 / root(width)),
                                        a.random(rows * wide, 2),
                                        a.blank(rows * hidden),
                                        {},
                                        rows,
                                        width,
                                        hidden,
                                        kind,
                                        term(a, hidden, kind == Activation::swiglu ? 0 : 0.2F)},
                6);
      };
      row(fmt::format("{} rows, rank {}, activation {}", rows, rank, static_cast<int>(kind)), both,
          rows < 100);
    }
  }
}

TEST_P(Kernels, Embedding) {
  for (const auto& size : Triples{{1, 1, 1}, {7, 5, 13}, {700, 3, 64}, {300, 1000, 136}}) {
    const int64_t length = size[0], vocab = size[1], width = size[2], rows = 2 * length;
    const std::string name = fmt::format("{} tokens of {}", rows, vocab);
    row(name, [&](Arrays& a) {
      a.check(kernel::Embedding{a.ints(rows, 0, vocab), a.random(vocab * width),
                                a.random((length + 3) * width), a.ints(1, 3, 4),
                                a.blank(rows * width), 2, length, width});
    });
    row(name + ", a part of the table", [&](Arrays& a) {
      a.check(kernel::Embedding{a.ints(rows, 0, vocab + 4),
                                a.random(vocab * width),
                                {},
                                nullptr,
                                a.blank(rows * width),
                                2,
                                length,
                                width,
                                vocab,
                                2});
      a.check(kernel::EmbeddingBackward{a.ints(rows, 0, vocab + 4), a.random(rows * width),
                                        a.gradient(vocab * width, true).as<float>(), rows, width,
                                        vocab, 2});
    });
    row(name + ", narrow", [&](Arrays& a) {
      a.check(kernel::Embedding{a.ints(rows, 0, vocab),
                                a.random(DType::bfloat16, vocab * width),
                                {},
                                nullptr,
                                a.blank(rows * width),
                                2,
                                length,
                                width});
    });
    row(name + ", backward", [&](Arrays& a) {
      a.check(kernel::EmbeddingBackward{a.ints(rows, 0, vocab), a.random(rows * width),
                                        a.gradient(vocab * width, true).as<float>(), rows, width,
                                        vocab});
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
                               when(variant > 0, width)};
      };
      const std::string name = fmt::format("{} x {}, variant {}", rows, width, variant);
      row(name, [&](Arrays& a) { a.check(forward(a)); });
      row(name + ", backward", [&](Arrays& a) {
        const kernel::AddNorm f = forward(a);
        a.prepare(f);
        const Out dy = a.random(n);
        a.check(kernel::AddNormBackward{
            dy, variant > 0 ? a.random(n) : Out(), f.sum ? f.sum : f.delta, f.gain, f.stats,
            variant == 1 ? dy : a.blank(n), f.dropout ? a.blank(n) : Out(),
            a.gradient(width, variant == 1), f.bias ? a.gradient(width, true) : Target(), rows,
            width, length, kind, f.dropout,
            f.delta_bias ? a.gradient(width, variant == 2) : Target()});
      });
    }
  }
}

TEST_P(Kernels, CrossEntropy) {
  for (const auto& size :
       Triples{{1, 1, 1}, {9, 13, 13}, {70, 128, 65}, {5, 50304, 50257}, {3, 128256, 128256}}) {
    const int64_t rows = size[0], columns = size[1], classes = size[2];
    for (const bool trains : {false, true}) {
      row(fmt::format("{} classes, trains {}", classes, trains), [&](Arrays& a) {
        a.check(kernel::CrossEntropy{a.random(rows * columns, 3, trains ? 0 : -100),
                                     a.ints(rows, classes < 100 ? -1 : 0, classes),
                                     a.floats(rows),
                                     trains ? nullptr : a.ints(rows, -1, 0),
                                     rows,
                                     columns,
                                     classes,
                                     trains,
                                     {0.5F, a.holding(kFloat, {0.5}).as<float>()}});
      });
    }
  }
}

TEST_P(Kernels, HeadLoss) {
  for (const auto& size : Triples{{1, 1, 1}, {30, 16, 13}, {520, 256, 256}, {700, 1096, 1083}}) {
    const int64_t rows = size[0], columns = size[1], classes = size[2], width = 40;
    // In eighths, every sum of products is exact, so even logits in the hundreds round alike.
    for (const double spread : {0.5, 32.0}) {
      row(
          fmt::format("{} classes, spread {}", classes, spread),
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
                     a.floats(rows), nullptr, rows, columns, classes, true, 0.25F},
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
           a.ints(rows, -1, 0), rows, columns, classes, true, 0.25F},
          summaries(a.random(kFloat, 12 * rows, 1, 6)),
          3,
          7});
    });
  }
}

TEST_P(Kernels, TopK) {
  for (const int64_t n : {1, 37, 100'003}) {
    const int64_t chunk = 9000, chunks = ceil_div(n, chunk);
    row(
        fmt::format("{} elements", n),
        [&](Arrays& a) {
          float* x = a.random(kFloat, n).as<float>();
          for (const auto& [prefix, shift] : {std::pair{0U, 20U}, {0x3f800000U, 10U}}) {
            auto* counts = reinterpret_cast<uint64_t*>(a.ints(2 * kernel::Histogram::kBins, 0, 9));
            a.check(kernel::Histogram{x, counts, n, prefix, shift});
          }
          a.check(kernel::Sparsify{x, a.floats(n), n, 0.5F});
          std::vector<double> starts(chunks);
          for (int64_t c = 0; c < chunks; ++c) starts[c] = static_cast<double>(c * chunk);
          a.check(kernel::Compact{x, a.ints(chunks, -1, 0),
                                  a.holding(DType::int32, starts).as<int32_t>(),
                                  reinterpret_cast<SparseEntry*>(a.ints(2 * n, -1, 0)), n, chunk});
        },
        false);
  }
}

TEST_P(Kernels, Update) {
  for (const UpdateRule rule : {UpdateRule::adamw, UpdateRule::sgd, UpdateRule::adagrad}) {
    for (const auto& [n, norm] :
         {std::pair{1, 0.25}, {37, 9.0}, {20'000, 9.0}, {64, double{INFINITY}}}) {
      row(fmt::format("rule {} on {}", static_cast<int>(rule), n),
          [&, n = n, norm = norm](Arrays& a) {
            const auto floats = [&](double deviation, double mean) {
              return a.random(kFloat, n, deviation, mean).as<float>();
            };
            a.check(kernel::Update{
                rule, a.holding(kFloat, {0.1, 0.9, 0.95, 1e-8, 3, 2, 1}).as<UpdateScalars>(),
                a.holding(kFloat, {norm}).as<float>(), 0.1F, floats(1, 0), floats(1, 0),
                floats(0.1, 1), rule == UpdateRule::adamw ? floats(0.1, 1) : nullptr,
                n > 1 ? a.random(DType::bfloat16, n) : Out(), n, 0.75F});
          });
    }
  }
}

TEST_P(Kernels, BatchedMatmul) {
  for (const auto& size : Triples{{1, 1, 1}, {5, 33, 17}, {64, 64, 200}, {136, 72, 72}}) {
    const int64_t m = size[0], n = size[1], k = size[2], count = 3;
    for (const int form : {0, 1, 2}) {
      row(fmt::format("form {} of {} x {} x {}", form, m, n, k), [&](Arrays& a) {
        const kernel::Matmul first{.a = a.random(count * m * k),
                                   .b = a.random(count * k * n, 1 / root(k)),
                                   .c = {a.blank(count * m * n)},
                                   .m = m,
                                   .n = n,
                                   .k = k,
                                   .a_transposed = form == 1,
                                   .b_transposed = form == 2};
        a.check(form == 0
                    ? kernel::BatchedMatmul{first, count, 2.03F, a.random(count * m * n), -1.5F}
                    : kernel::BatchedMatmul{first, count},
                form == 0 ? 3 : 1);
      });
    }
  }
}

TEST_P(Kernels, Muon) {
  for (const auto& size : Triples{{1, 1, 1}, {7, 5, 9}, {40, 64, 64}, {3, 8200, 8208}}) {
    const int64_t rows = size[0], columns = size[1], stride = size[2], n = rows * columns;
    for (const double norm : {9.0, double{INFINITY}}) {
      const auto patch = [&](Arrays& a) {
        return kernel::MuonPatch{a.holding(kFloat, {0.1, 0, 0, 0, 1, 1, 1}).as<UpdateScalars>(),
                                 a.holding(kFloat, {norm}).as<float>(),
                                 a.random(rows * stride),
                                 rows,
                                 columns,
                                 stride};
      };
      row(fmt::format("momentum of {}", n), [&](Arrays& a) {
        a.check(kernel::MuonMomentum{patch(a), a.random(kFloat, n).as<float>(),
                                     a.random(kFloat, n).as<float>(), 0.9F});
      });
      row(fmt::format("step of {}", n), [&](Arrays& a) {
        a.check(kernel::MuonStep{patch(a), a.random(kFloat, n).as<float>(),
                                 n > 1 ? a.random(DType::bfloat16, n) : Out(), 3, 1.5F, 0.1F});
      });
    }
    for (const double deviation : {3.0, 0.0}) {
      row(fmt::format("rows of {}", n), [&](Arrays& a) {
        a.check(kernel::NormalizeRows{a.random(3 * n, deviation), 3, n, 1e-7F});
      });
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
