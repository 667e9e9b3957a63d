// `linear` and `mlp` in each arithmetic, against the same ops on floats, whose gradients are
// checked by finite differences.
#include "framework/autograd/tape.h"
#include "framework/core/quantize.h"
#include "framework/core/random.h"
#include "framework/ops/adapter.h"
#include "tests/support/compare.h"
#include "tests/support/devices.h"

namespace backspool {
namespace {

class Projections : public DeviceTest {
 protected:
  static constexpr int64_t kWidth = 64, kHidden = 96;
  using Results = std::vector<std::vector<float>>;

  static std::vector<float> noise(int64_t count, uint64_t key, float deviation) {
    std::vector<float> values(count);
    for (int64_t i = 0; i < count; ++i) values[i] = deviation * random_normal(key, i);
    return values;
  }
  Tensor random(const Shape& shape, uint64_t key, float deviation = 0.1F) const {
    return Tensor::from_floats(device(), shape, noise(shape.count(), key, deviation), dtype);
  }

  /// The result of an adapted MLP and an adapted linear layer, and every gradient.
  Results run(Matrix up, Matrix down, int64_t rows, Activation activation, bool recomputes) const {
    const std::vector<Tensor> t = {
        with_grad(random({rows, kWidth}, 1, 1)), with_grad(random({up.rows()}, 2)),
        with_grad(random({8, kWidth}, 3)),       with_grad(random({32, 8}, 4)),
        with_grad(random({8, kHidden}, 5)),      with_grad(random({kWidth, 8}, 6))};
    const Adapter first{&t[2], {{&t[3], 32, 2}}}, second{&t[4], {{&t[5], 0, 0.5F}}};
    up.adapter = &first;
    down.adapter = &second;
    Tape tape;
    const Tensor y = linear(mlp(t[0], {up, t[1], down}, activation, recomputes), up, t[1]);
    Results results{y.to_floats()};
    tape.backward(sum(multiply(y, random(y.shape(), 7, 1))));
    for (const Tensor& leaf : t) results.push_back(grad_of(leaf).to_floats());
    for (const Tensor& weights : {Tensor(up), Tensor(down)})
      if (weights.grad_slot) results.push_back(grad_of(weights).to_floats());
    return results;
  }

  DType dtype = DType::float32;
};
TEST_ON_EVERY_DEVICE(Projections);

TEST_P(Projections, BlocksActAsTheFloatsThatTheyStandFor) {
  for (const DType type : {DType::q8_0, DType::q4_0}) {
    const auto both_forms = [&](const Shape& shape, uint64_t key) {
      std::vector<float> values = noise(shape.count(), key, 0.1F);
      std::vector<char> bytes(bytes_of(type, shape.count()));
      quantize({values.data()}, {bytes.data(), type}, shape.count());
      dequantize({bytes.data(), type}, {values.data()}, shape.count());
      Tensor blocks = Tensor::empty(device(), shape, type);
      blocks.upload(bytes.data());
      device().synchronize();
      blocks.widens_blocks = true;
      return std::pair(blocks, Tensor::from_floats(device(), shape, values));
    };
    const auto [up, wide_up] = both_forms({2 * kHidden, kWidth}, 8);
    const auto [down, wide_down] = both_forms({kWidth, kHidden}, 9);
    for (const int64_t rows : {1, 9, 70, 400}) {
      const Results got = run(up, down, rows, Activation::swiglu, false);
      const Results expected = run(wide_up, wide_down, rows, Activation::swiglu, false);
      for (size_t i = 0; i < got.size(); ++i)
        EXPECT_LT(relative_error(got[i], expected[i]), 1e-5) << rows << " rows, result " << i;
    }
  }
}

TEST_P(Projections, Float8FollowsFloats) {
  if (device().info().is_gpu && !device().info().has_float8) GTEST_SKIP() << "it has no FP8";
  if (device().info().is_gpu) dtype = DType::bfloat16;
  for (const Activation activation : {Activation::gelu_tanh, Activation::swiglu}) {
    const auto with = [&](bool is_narrow, bool recomputes) {
      std::array<Float8Ranges, 2> ranges;
      for (Float8Ranges& own : ranges) {
        for (Float8Ranges::Range* range : {&own.input, &own.weight, &own.gradient})
          range->numbers = Tensor::full(device(), {2}, 0);
      }
      const Matrix up{with_grad(random({kHidden * inputs_per_output(activation), kWidth}, 8)),
                      nullptr,
                      {},
                      is_narrow ? ranges.data() : nullptr};
      const Matrix down{
          with_grad(random({kWidth, kHidden}, 9)), nullptr, {}, is_narrow ? &ranges[1] : nullptr};
      return run(up, down, 48, activation, recomputes);
    };
    const Results wide = with(false, false), narrow = with(true, false), again = with(true, true);
    ASSERT_EQ(narrow.size(), 9);
    for (size_t i = 0; i < narrow.size(); ++i) {
      // E4M3 rounds by 2.6% on average and E5M2 by 5%, and a gradient has met several of each.
      EXPECT_LT(relative_error(narrow[i], wide[i]), i == 0 ? 0.09 : 0.14) << "result " << i;
      EXPECT_GT(relative_error(narrow[i], wide[i]), 0.01) << "result " << i;
      EXPECT_TRUE(same_bits(again[i], narrow[i])) << "result " << i;
    }
  }
}

TEST_P(Projections, EachRowOfAStackGetsItsOwnAdapter) {
  const Tensor weights = random({kHidden, kWidth}, 1);
  const std::vector<Tensor> t = {random({7, kWidth}, 2), random({32, 3}, 3), random({32, 4}, 4),
                                 random({12, kWidth}, 5), random({32, 12}, 6)};
  const Adapter first{t.data(), {{&t[1], 0, 2}, {&t[2], 64, 3}}},
      second{&t[3], {{&t[4], 64, 0.5F}}};
  const std::vector<const Adapter*> adapters = {&first, nullptr, &second};
  const AdapterStack stack(adapters);
  for (const int64_t rows : {1, 12, 300}) {
    std::vector<int32_t> ids(rows);
    for (int64_t r = 0; r < rows; ++r)
      ids[r] = static_cast<int32_t>((r / (1 + r / 100 * 40) + 3) % 4) - 1;
    const Tensor x = random({rows, kWidth}, 7, 1);
    Matrix mixed{weights, stack.adapter()};
    mixed.adapter_ids = Tensor::from_ints(device(), {rows}, ids);
    const Tensor y = linear(x, mixed);
    for (int64_t r = 0; r < rows; ++r) {
      const Tensor alone =
          linear(x.view_rows(r, 1), {weights, ids[r] < 0 ? nullptr : adapters[ids[r]]});
      EXPECT_TRUE(all_close(y.view_rows(r, 1).to_floats(), alone.to_floats(), 1e-5)) << r;
    }
  }
  EXPECT_EQ(AdapterStack(std::vector<const Adapter*>(2)).adapter(), nullptr);
}

}  // namespace
}  // namespace backspool
