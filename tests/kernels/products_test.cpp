// The op table's rows for matrix products, alone and with an activation.
#include <fmt/format.h>

#include <cmath>

#include "tests/kernels/table.h"

namespace backspool {
namespace {

constexpr std::array kActivations = {Activation::gelu_tanh, Activation::gelu_erf,
                                     Activation::swiglu, Activation::geglu};

double root(int64_t n) { return std::sqrt(static_cast<double>(n)); }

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
    row("weight gradient of the activations' type" + name, [&](Arrays& a) {
      a.check(kernel::Matmul{
          a.random(m * k), a.random(k * n, small), {}, {a.blank(m * n)}, m, n, k, true});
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

}  // namespace
}  // namespace backspool
