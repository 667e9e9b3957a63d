// Every op's backward against finite differences of its forward.
#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "framework/autograd/recompute.h"
#include "framework/autograd/tape.h"
#include "framework/core/error.h"
#include "framework/core/random.h"
#include "framework/ops/head.h"
#include "tests/support/compare.h"
#include "tests/support/devices.h"

namespace backspool {
namespace {

using Tensors = std::vector<Tensor>;
using Function = std::function<Tensor(const Tensors&)>;

class Gradients : public DeviceTest {
 protected:
  /// Away from 0, where relu has its corner.
  static std::vector<float> noise(const Shape& shape, uint64_t key) {
    std::vector<float> values(shape.count());
    for (size_t i = 0; i < values.size(); ++i) values[i] = 0.6F * random_normal(key, i);
    for (float& value : values) value += std::copysign(0.05F, value);
    return values;
  }
  static Tensor random(const Shape& shape, uint64_t key) {
    return Tensor::from_floats(device(), shape, noise(shape, key));
  }
  static Tensor ints(const Shape& shape, const std::vector<int32_t>& values) {
    return Tensor::from_ints(device(), shape, values);
  }

  /// Compares the gradient of a random weighting of the output, element by element.
  static void check(const char* name, const std::vector<Shape>& shapes, const Function& function) {
    SCOPED_TRACE(name);
    Tensors inputs;
    for (const Shape& shape : shapes) inputs.push_back(with_grad(random(shape, inputs.size())));
    const Shape shape = function(inputs).shape();
    const std::vector<float> weights = shape.rank() == 0 ? std::vector{1.0F} : noise(shape, 99);
    {
      Tape tape;
      const Tensor out = function(inputs);
      tape.backward(shape.rank() == 0 ? out : sum(multiply(out, random(shape, 99))));
    }
    for (size_t which = 0; which < inputs.size(); ++which) {
      const std::vector<float> start = noise(shapes[which], which);
      std::vector<float> slopes(start.size());
      const auto moved = [&](size_t i, float step) {
        std::vector<float> values = start;
        values[i] += step;
        inputs[which].upload(values.data());
        const std::vector<float> out = function(inputs).to_floats();
        return std::inner_product(out.begin(), out.end(), weights.begin(), 0.0);
      };
      for (size_t i = 0; i < start.size(); ++i)
        slopes[i] = static_cast<float>((moved(i, 0.01F) - moved(i, -0.01F)) / 0.02);
      inputs[which].upload(start.data());
      EXPECT_LT(relative_error(grad_of(inputs[which]).to_floats(), slopes), 1e-3)
          << "input " << which;
    }
  }
};
TEST_ON_EVERY_DEVICE(Gradients);

TEST_P(Gradients, OfTheGeneralOps) {
  for (const Shape& other : {Shape{3, 5}, Shape{5}}) {
    check("add", {{3, 5}, other}, [](const Tensors& t) { return add(t[0], t[1]); });
    check("subtract", {{3, 5}, other}, [](const Tensors& t) { return subtract(t[0], t[1]); });
    check("multiply", {{3, 5}, other}, [](const Tensors& t) { return multiply(t[0], t[1]); });
  }
  for (const auto op : {sigmoid, tanh, relu, softmax, sum, mean}) {
    check("unary", {{3, 5}}, [&](const Tensors& t) { return op(t[0]); });
  }
  check("geglu", {{3, 5}, {3, 5}}, [](const Tensors& t) { return geglu(t[0], t[1]); });
  check("scale", {{7}}, [](const Tensors& t) { return scale(t[0], -2); });
  check("matmul", {{2, 3, 4}, {4, 5}}, [](const Tensors& t) { return matmul(t[0], t[1]); });
  check("slice", {{3, 7}}, [](const Tensors& t) { return slice(t[0], 2, 3); });
  check("concatenate", {{3, 2}, {3, 4}}, [](const Tensors& t) {
    return concatenate({t[0], t[1], t[0]});
  });
  check("reshape", {{3, 4}}, [](const Tensors& t) { return softmax(tanh(t[0]).reshape({2, 6})); });
  check("squared error", {{3, 4}, {3, 4}},
        [](const Tensors& t) { return mean_squared_error(t[0], t[1]); });
  check("cross entropy", {{3, 4}}, [](const Tensors& t) {
    return scale(cross_entropy(t[0], ints({3}, {1, -1, 3})), 2);
  });
}

TEST_P(Gradients, OfATensorUsedManyTimes) {
  check("diamond", {{3, 4}}, [](const Tensors& t) {
    const Tensor x = tanh(t[0]), y = add(x, x);
    return add(multiply(y, sigmoid(x)), add(y, t[0]));
  });
}

TEST_P(Gradients, OfTheFusedOps) {
  const DropoutSite dropout{0.3F, ints({2}, {11, 12}), 1};
  check("embedding", {{5, 4}, {6, 4}}, [](const Tensors& t) {
    return embedding(ints({2, 3}, {1, 4, 1, 0, 1, 2}), t[0], DType::float32, t[1],
                     Range::everything(), -1, 1.7F);
  });
  check("linear", {{2, 3, 4}, {5, 4}, {5}},
        [](const Tensors& t) { return linear(t[0], t[1], t[2]); });
  for (const Activation kind :
       {Activation::gelu_tanh, Activation::gelu_erf, Activation::swiglu, Activation::geglu}) {
    const int64_t wide = 5 * inputs_per_output(kind);
    check("mlp", {{3, 4}, {wide, 4}, {wide}, {4, 5}, {4}}, [&](const Tensors& t) {
      return mlp(t[0], {t[1], t[2], t[3], t[4]}, kind);
    });
  }
  for (const NormKind kind : {NormKind::layer, NormKind::rms}) {
    check("norm", {{3, 7}, {7}}, [&](const Tensors& t) {
      return add_norm({}, t[0], {kind, 1e-5F, t[1], {}, {1, 0.4F}}).normed;
    });
    check("add_norm", {{2, 3, 7}, {2, 3, 7}, {7}, {7}, {7}}, [&](const Tensors& t) {
      const SumAndNorm both = add_norm(t[0], t[1], {kind, 1e-5F, t[2], t[3]}, dropout, t[4],
                                       Tensor::full(t[0].device(), {1}, 0.6F));
      return multiply(both.sum, both.normed);
    });
  }
  check("attention", {{2, 5, 18}}, [&](const Tensors& t) {
    return attention(t[0], {2, 2, 3}, {}, nullptr, dropout);
  });
  check("rotary attention", {{1, 6, 32}}, [](const Tensors& t) {
    return attention(t[0], {2, 1, 8, 4}, random({4}, 7));
  });
  check("attention with QK-norm", {{1, 6, 32}, {8}, {8}}, [](const Tensors& t) {
    return attention(t[0], {2, 1, 8}, random({4}, 7), nullptr, {}, {}, {t[1], t[2], 0.01F});
  });
  check("attention with QKV-norm", {{1, 6, 32}, {8}, {8}}, [](const Tensors& t) {
    return attention(t[0], {2, 1, 8}, random({4}, 7), nullptr, {}, {},
                     {t[1], t[2], 0.01F, 0, true});
  });
  check("packed attention", {{1, 6, 32}}, [](const Tensors& t) {
    return attention(t[0], {2, 1, 8}, random({4}, 7), nullptr, {}, {}, {},
                     {ints({1, 6}, {0, 1, 0, 1, 2, 3}), ints({1, 6}, {1, 0, 3, 2, 1, 0})});
  });
  for (const float rate : {0.0F, 0.3F}) {
    Adapter up, down;
    check("adapters", {{2, 3, 4}, {4, 4}, {5, 2}, {4, 2}, {3, 5}, {4, 3}}, [&](const Tensors& t) {
      up = {&t[1], {{&t[2], 0, 0.7F}, {&t[3], 6, 1.5F}}, {rate, {}, 1}, 0, 4};
      down = {&t[4], {{&t[5], 0, 0.5F}}, {rate, {}, 2}, 0, 5};
      const Matrix first{random({10, 4}, 8), &up, dropout.keys};
      const Matrix second{random({4, 5}, 9), &down, dropout.keys};
      return linear(mlp(t[0], {first, {}, second}, Activation::swiglu), first, random({10}, 10));
    });
  }
  check("linear_cross_entropy", {{2, 2, 4}, {8, 4}}, [](const Tensors& t) {
    return linear_cross_entropy(t[0], {t[1], 6}, ints({2, 2}, {5, -1, 0, 2}), 0.5F);
  });
  const auto capped = [](const Tensor& weight) { return Head{weight, 6, {}, nullptr, 1.5F}; };
  check("capped cross-entropy", {{2, 2, 4}, {8, 4}}, [&](const Tensors& t) {
    return linear_cross_entropy(t[0], capped(t[1]), ints({2, 2}, {5, -1, 0, 2}), 0.5F);
  });
  check("capped log-probabilities", {{2, 2, 4}, {8, 4}}, [&](const Tensors& t) {
    return log_probabilities(t[0], capped(t[1]), ints({2, 2}, {5, -1, 0, 2}));
  });
  check("capped divergence", {{2, 2, 4}, {8, 4}}, [&](const Tensors& t) {
    return linear_kl_divergence(t[0], capped(t[1]), random({2, 2, 4}, 5), capped(random({8, 4}, 6)),
                                ints({2, 2}, {5, -1, 0, 2}), {2, false, 0.5F})
        .total;
  });
  check("recompute", {{3, 4}, {4, 4}}, [](const Tensors& t) {
    const Tensor x = tanh(t[0]);
    return add(x, recompute([x, w = t[1]] { return Tensors{sigmoid(linear(x, w))}; })[0]);
  });
}

TEST_P(Gradients, MisuseNamesTheOp) {
  using testing::HasSubstr;
  using testing::ThrowsMessage;
  const Tensor a = with_grad(random({2, 3}, 0)), b = random({2, 4}, 1);
  EXPECT_THAT([&] { add(a, b); }, ThrowsMessage<Error>(HasSubstr("add:")));
  EXPECT_THAT([&] { matmul(a, b); }, ThrowsMessage<Error>(HasSubstr("matmul:")));
  EXPECT_THAT([&] { linear(a, b); }, ThrowsMessage<Error>(HasSubstr("linear:")));
  EXPECT_THAT([&] { slice(a, 2, 2); }, ThrowsMessage<Error>(HasSubstr("slice:")));
  EXPECT_THAT([&] { attention(a, {1, 1, 1}); }, ThrowsMessage<Error>(HasSubstr("attention:")));
  Tape tape;
  const Tensor loss = mean(a);
  tape.backward(loss);
  EXPECT_THAT([&] { tape.backward(loss); }, ThrowsMessage<Error>(HasSubstr("backward")));
  EXPECT_THAT([&] { Tape().backward(loss); }, ThrowsMessage<Error>(HasSubstr("another tape")));
  EXPECT_THAT([&] { with_grad(a, b); }, ThrowsMessage<Error>(HasSubstr("with_grad:")));
  EXPECT_THAT([&] { mean_squared_error(a, {}); },
              ThrowsMessage<Error>(HasSubstr("mean_squared_error:")));
}

}  // namespace
}  // namespace backspool
