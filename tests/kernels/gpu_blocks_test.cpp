// The op table's rows for a GPU's kernels with quantised weights. The CPU's round their inputs, and
// are in panels_test.cpp.
#include <array>
#include <cmath>

#include "framework/backends/backend.h"
#include "framework/core/blocks.h"
#include "framework/core/quantize.h"
#include "tests/kernels/block_matrix.h"
#include "tests/kernels/table.h"

namespace backspool {
namespace {

class GpuBlocks : public Kernels {
 protected:
  void SetUp() override {
    if (!device().info().is_gpu) GTEST_SKIP() << "it is not a GPU";
  }

  /// A large row is only for what models use: interleaved blocks, and bfloat16.
  static void each_form(const std::string& name, bool is_small,
                        const std::function<void(Arrays&, BlockForm)>& body) {
    for (const DType dtype : {DType::q8_0, DType::q4_0}) {
      for (const bool is_interleaved : {true, false}) {
        const auto one = [&](Arrays& a) {
          if (is_small || (is_interleaved && a.type != kFloat)) body(a, {dtype, is_interleaved});
        };
        row(fmt::format("{} of {}, interleaved {}", name, name_of(dtype), is_interleaved), one,
            is_small);
      }
    }
  }
};
TEST_ON_EVERY_DEVICE(GpuBlocks);

TEST_P(GpuBlocks, Matmul) {
  // They end inside a tile, a span and a band of rows. The widest give a block several tiles, and
  // the deepest go round its ring.
  for (const auto& size : Triples{{1, 1, 32},
                                  {1, 8, 64},
                                  {3, 37, 96},
                                  {4, 24, 576},
                                  {1, 40, 14'400},
                                  {8, 6408, 128},
                                  {2, 2136, 2112},
                                  {9, 24, 64},
                                  {16, 264, 832},
                                  {31, 40, 8512},
                                  {70, 136, 320},
                                  {256, 16, 128},
                                  {257, 24, 192}}) {
    const int64_t m = size[0], n = size[1], k = size[2];
    const auto all = [&](Arrays& a, BlockForm form) {
      const auto check = [&](In bias, Target c, bool is_exact) {
        const BlockMatrix weights(device(), a, form, n, k, is_exact);
        const kernel::Matmul plain{a.random(m * k), weights.floats, bias, c, m, n, k, false, true};
        kernel::Matmul given = plain;
        given.b = weights.blocks;
        a.check(given, plain, is_exact ? 1 : 2);
      };
      check({}, a.gradient(m * n, false), true);
      if (n * k < 1'000'000) check(a.random(n), {a.blank(m * n)}, false);
      if (n * k < 10'000) check({}, {a.random(m * n), true}, false);
    };
    each_form(fmt::format("{} x {} x {}", m, n, k), n * k < 20'000, all);
  }
}

TEST_P(GpuBlocks, Mlp) {
  // The last is large enough for a fused product.
  for (const auto& size : Triples{
           {1, 24, 64}, {2, 12, 64}, {7, 104, 2112}, {12, 8, 64}, {40, 72, 576}, {520, 256, 64}}) {
    const int64_t rows = size[0], hidden = size[1], width = size[2];
    for (const Activation kind :
         {Activation::gelu_tanh, Activation::gelu_erf, Activation::swiglu}) {
      const int64_t wide = hidden * inputs_per_output(kind);
      const auto all = [&](Arrays& a, BlockForm form) {
        const BlockMatrix weights(device(), a, form, wide, width, true);
        for (const int64_t rank : {0, 8}) {
          kernel::MlpUp plain{.x = a.random(rows * width),
                              .weight = weights.floats,
                              .bias = rows > 1 ? a.random(wide) : Out(),
                              .out = a.blank(rows * hidden),
                              .rows = rows,
                              .width = width,
                              .hidden = hidden,
                              .activation = kind};
          if (rank > 0)
            plain.adapter = {a.random(rows * rank),
                             kernel::Diagonal::whole(a.random(wide * rank, 0.1), wide, rank)};
          kernel::MlpUp given = plain;
          given.weight = weights.blocks;
          a.check(given, plain, 6);
        }
      };
      each_form(
          fmt::format("{} x {} x {}, activation {}", rows, hidden, width, static_cast<int>(kind)),
          hidden < 50, all);
    }
  }
}

TEST_P(GpuBlocks, Backward) {
  for (const auto& size : Triples{{3, 37, 96}, {70, 136, 320}, {520, 1032, 256}}) {
    const int64_t rows = size[0], outputs = size[1], inputs = size[2];
    const auto all = [&](Arrays& a, BlockForm form) {
      const BlockMatrix weights(device(), a, form, outputs, inputs, true);
      const In dy = a.random(rows * outputs);
      const auto product = [&, dx = a.blank(rows * inputs)](In matrix) {
        return kernel::Matmul{dy, matrix, {}, {dx}, rows, inputs, outputs};
      };
      a.check(product(weights.blocks), product(weights.floats), 1);
      const auto mlp = [&, pre = a.random(rows * inputs * 2)](In matrix) {
        return kernel::MlpDownBackward{
            dy, matrix, pre, {}, {}, rows, outputs, inputs, Activation::swiglu};
      };
      a.check(mlp(weights.blocks), mlp(weights.floats), 6);
    };
    each_form(fmt::format("{} x {} x {}", rows, outputs, inputs), rows < 10, all);
  }
}

TEST_P(GpuBlocks, Embedding) {
  for (const int64_t width : {96, 192}) {
    each_form(fmt::format("a width of {}", width), true, [&](Arrays& a, BlockForm form) {
      const BlockMatrix table(device(), a, form, 24, width);
      kernel::Embedding plain{.ids = a.ints(60, 0, 30),
                              .table = table.floats,
                              .positions = a.random(30 * width, 0.1),
                              .out = a.blank(60 * width)};
      plain.batch = 2;
      plain.length = 30;
      plain.width = width;
      plain.table_rows = 24;
      plain.first_id = 2;
      kernel::Embedding given = plain;
      given.table = table.blocks;
      a.check(given, plain, 1);
    });
  }
}

// It is rearranged 16 MB at a time.
TEST_P(GpuBlocks, InterleavingALargeMatrixKeepsEveryRow) {
  constexpr int64_t kRows = 8200, kWidth = 2048;
  std::vector<BlockQ8> blocks(kRows * kWidth / kBlockWidth, BlockQ8{Float16(1).bits});
  for (int64_t r = 0; r < kRows; ++r) {
    BlockQ8& block = blocks[r * kWidth / kBlockWidth + r % 64];
    block.levels[0] = static_cast<int8_t>(r % 100);
    block.levels[31] = static_cast<int8_t>(r / 100);
  }
  Tensor matrix = Tensor::empty(device(), {kRows, kWidth}, DType::q8_0);
  matrix.upload(blocks.data());
  matrix.is_interleaved = Backend::of(device()).interleave(matrix, kRows, kWidth);
  ASSERT_TRUE(matrix.is_interleaved);
  const Tensor ones = Tensor::full(device(), {kWidth}, 1, DType::bfloat16),
               sums = Tensor::empty(device(), {kRows});
  launch(device(), kernel::Matmul{ones, matrix, {}, {sums}, 1, kRows, kWidth, false, true});
  const std::vector<float> got = sums.to_floats();
  for (int64_t r = 0; r < kRows; ++r) ASSERT_EQ(got[r], r % 100 + r / 100) << "row " << r;
}

}  // namespace
}  // namespace backspool
