// The op table: every kernel alone, on every device, in every type, against its plain reference.
#include <fmt/format.h>

#include <cmath>
#include <functional>

#include "framework/backends/backend.h"
#include "tests/kernels/arrays.h"
#include "tests/support/devices.h"

namespace backspool {
namespace {

constexpr DType kFloat = DType::float32;
constexpr std::array kFloatTypes = {DType::float32, DType::bfloat16, DType::float16};
constexpr std::array kActivations = {Activation::gelu_tanh, Activation::gelu_erf,
                                     Activation::swiglu};

double root(int64_t n) { return std::sqrt(static_cast<double>(n)); }

class Kernels : public DeviceTest {
 protected:
  /// Runs a row in each of the device's types, and a small one also on unaligned arrays.
  static void row(const std::string& name, const std::function<void(Arrays&)>& body,
                  bool is_small = true) {
    for (const DType type : {DType::float32, DType::bfloat16}) {
      for (int64_t offset = 0;
           offset < (is_small ? 2 : 1) && (type == kFloat || device().info().is_gpu); ++offset) {
        SCOPED_TRACE(fmt::format("{} in {} at offset {}", name, name_of(type), offset));
        Arrays arrays(device(), type, offset);
        body(arrays);
      }
    }
  }
};
TEST_ON_EVERY_DEVICE(Kernels);

TEST_P(Kernels, FillsAndCopies) {
  row("increment", [](Arrays& a) { a.check(kernel::Increment{a.ints(1, 0, 9), 5}); });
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

kernel::HeadNorm random_norm(Arrays& a, const AttentionShape& shape) {
  return {a.random(shape.head_size, 0.2, 1), a.random(shape.head_size, 0.2, 1), 0.01F};
}

struct AttentionCase {
  int64_t length;
  AttentionShape shape;
  bool rotates = false;
  float dropout = 0;
  int64_t start = -1;  ///< How many positions a cache holds; -1 for no cache.
  bool norms = false;
  int64_t longest = 0;  ///< If the rows are packed: of their sequences.

  std::string name() const {
    return fmt::format(
        "length {}, heads {}/{} of {}, window {}, rotates {}, dropout {}, start {}, norms {}, "
        "longest {}",
        length, shape.heads, shape.kv_heads, shape.head_size, shape.window, rotates, dropout, start,
        norms, longest);
  }

  kernel::Packing packing(Arrays& a, int64_t batch) const {
    std::vector<double> positions, following;
    for (int64_t at = 0; at < batch * length;) {
      const auto drawn = static_cast<int64_t>(random_bits(longest, at) % longest);
      const int64_t count = std::min(drawn + 1, length - at % length);
      for (int64_t i = 0; i < count; ++i, ++at) {
        positions.push_back(static_cast<double>(i));
        following.push_back(static_cast<double>(count - 1 - i));
      }
    }
    return {a.holding(DType::int32, positions).as<int32_t>(),
            a.holding(DType::int32, following).as<int32_t>()};
  }

  kernel::Attention forward(Arrays& a) const {
    constexpr int64_t kBatch = 2;
    std::vector<double> frequencies(shape.head_size / 2);
    for (size_t i = 0; i < frequencies.size(); ++i) frequencies[i] = std::pow(0.7, i);
    kernel::Attention k{
        .qkv = a.random(kBatch * length * shape.qkv_width()),
        .out = a.blank(kBatch * length * shape.query_width()),
        .log_sum_exp = start < 0 ? a.floats(kBatch * shape.heads * length) : nullptr,
        .frequencies = rotates ? a.holding(kFloat, frequencies).as<float>() : nullptr,
        .batch = kBatch,
        .length = length,
        .shape = shape,
        .dropout = a.dropout(dropout, kBatch)};
    if (norms) k.norm = random_norm(a, shape);
    if (norms && start < 0)
      k.norm.inputs = a.blank(kBatch * length * (shape.query_width() + shape.kv_width()));
    if (longest > 0) k.packing = packing(a, kBatch);
    if (start < 0) return k;
    k.capacity = start + length + start % 2 * 70;
    k.start = a.ints(1, start, start + 1);
    for (Out* cache : {&k.key_cache, &k.value_cache}) {
      std::vector<double> held(kBatch * shape.kv_width() * k.capacity, NAN);
      for (int64_t i = 0; i < std::ssize(held); ++i) {
        if (i / shape.head_size % k.capacity < start)
          held[i] = random_normal(cache == &k.key_cache ? 3 : 4, i);
      }
      *cache = a.holding(a.type, held);
    }
    return k;
  }
};

std::vector<AttentionCase> training_cases() {
  std::vector<AttentionCase> cases = {{1, {1, 1, 8}},
                                      {64, {2, 2, 16}, true},
                                      {129, {4, 2, 32}, true, 0.2F},
                                      {400, {3, 1, 64}, true},
                                      {300, {2, 1, 64, 70}},
                                      {257, {2, 2, 64}, false, 0.2F},
                                      {330, {1, 1, 16, 5}},
                                      {200, {2, 1, 128, 130}, true, 0.1F},
                                      {33, {2, 1, 5}, false, 0.3F},
                                      {70, {2, 2, 6, 9}, true},
                                      {45, {2, 1, 160}, true},
                                      {500, {2, 1, 64}, true, 0, -1, false, 300},
                                      {333, {1, 1, 128, 90}, true, 0.1F, -1, false, 200},
                                      {200, {2, 2, 24}, true, 0, -1, false, 3},
                                      {50, {2, 1, 5}, false, 0, -1, false, 20}};
  for (int64_t size = 8; size <= 128; size += 8)
    cases.push_back({61 + size / 4, {2, 1, size}, size % 16 == 8 || size == 48});
  return cases;
}

TEST_P(Kernels, Attention) {
  for (const AttentionCase& c : training_cases())
    row(
        c.name(), [&](Arrays& a) { a.check(c.forward(a), 4); }, c.length < 65);
}

TEST_P(Kernels, AttentionBackward) {
  for (const AttentionCase& c : training_cases()) {
    row(
        c.name(),
        [&](Arrays& a) {
          const kernel::Attention f = c.forward(a);
          a.prepare(f);
          const int64_t rows = f.batch * f.length;
          a.check(
              kernel::AttentionBackward{
                  f.qkv, f.out, f.log_sum_exp, f.frequencies,
                  a.random(rows * f.shape.query_width()), a.blank(rows * f.shape.qkv_width()),
                  f.batch, f.length, f.shape, f.dropout,
                  c.shape.head_size == 24 ? Target()
                                          : a.gradient(f.shape.qkv_width(), c.length % 2 == 1),
                  f.packing},
              8);
        },
        c.length < 65);
  }
}

TEST_P(Kernels, AttentionWithACache) {
  for (const AttentionShape& shape : std::vector<AttentionShape>{
           {4, 2, 64}, {2, 2, 8}, {3, 1, 24, 100}, {2, 1, 128, 600}, {2, 1, 5}, {1, 1, 200}}) {
    for (const auto& [length, start] :
         Sizes{{1, 0}, {1, 37}, {1, 256}, {1, 1501}, {7, 0}, {150, 1}, {70, 190}}) {
      const AttentionCase c{length, shape, shape.head_size % 2 == 0 && shape.head_size != 8, 0,
                            start};
      row(
          c.name(), [&](Arrays& a) { a.check(c.forward(a), 4); }, start < 100);
    }
  }
}

TEST_P(Kernels, HeadNorm) {
  for (const AttentionShape& shape : std::vector<AttentionShape>{
           {4, 2, 64}, {3, 1, 128}, {2, 2, 24}, {1, 1, 48}, {2, 1, 5}, {1, 1, 256}, {1, 1, 202}}) {
    for (const auto& [length, start] : Sizes{{70, -1}, {1, 300}, {9, 3}}) {
      const AttentionCase c{length, shape, shape.head_size != 5, 0, start, true};
      row(c.name(), [&](Arrays& a) { a.check(c.forward(a), 4); });
    }
    for (const int64_t rows : {1, 333}) {
      row(fmt::format("backward, {} rows of heads of {}", rows, shape.head_size), [&](Arrays& a) {
        kernel::HeadNorm norm = random_norm(a, shape);
        norm.inputs = a.random(rows * (shape.query_width() + shape.kv_width()), 2);
        a.check(kernel::HeadNormBackward{norm, a.random(rows * shape.qkv_width()),
                                         a.gradient(shape.head_size, true),
                                         a.gradient(shape.head_size, false), rows, shape});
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

TEST_P(Kernels, Sample) {
  for (const int64_t classes : {1, 5, 300, 128'256}) {
    for (const Sampling& s : std::vector<Sampling>{{0, 0},
                                                   {0, 1},
                                                   {0, 0.8F, 200, 1, 1},
                                                   {0, 1.5F, 0, 0.9F, 2},
                                                   {2, 0.7F, 4, 0.6F, 3},
                                                   {9, 0},
                                                   {0, 3, 5000, 0.5F}}) {
      row(
          fmt::format("{} classes, temperature {}, top {} and {}", classes, s.temperature, s.top_k,
                      s.top_p),
          [&](Arrays& a) {
            const int64_t rows = classes > 1000 ? 3 : 19, columns = round_up(classes, 64);
            if (a.type != kFloat) return;
            a.check(
                kernel::Sample{a.random(rows * columns, 3, -100).as<float>(), a.ints(rows, 1, 2),
                               a.ints(rows, -1, 0), a.ints(2 * rows, -1, 0), a.floats(2 * rows),
                               s.presence_penalty != 0 ? a.ints(rows * classes, 0, 2) : nullptr,
                               rows, columns, classes, s,
                               s.top_p < 1 || s.temperature == 0 ? a.ints(classes, 0, 2) : nullptr},
                2);
          },
          classes < 1000);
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
