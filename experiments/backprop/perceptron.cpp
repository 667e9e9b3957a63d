// A sigmoid perceptron that learns a random function by momentum SGD, and times its passes.
// Usage: perceptron [DEVICE [INPUTS [DEPTH [BATCH]]]]
#include <backspool.h>

#include <deque>
#include <random>

using namespace backspool;

class Perceptron : public Module {
 public:
  Perceptron(ParameterStore& store, int64_t inputs, int64_t depth) : Module(store) {
    const Module& root = *this;
    for (int64_t i = 0; i < depth; ++i) {
      layers_.emplace_back(root, std::to_string(i), i == 0 ? inputs : 256, i + 1 == depth ? 1 : 256,
                           true, 0.1F);
    }
  }
  Tensor operator()(Tensor x) const {
    for (const Linear& layer : layers_) x = sigmoid(layer(x));
    return x;
  }

 private:
  std::deque<Linear> layers_;
};

int main(int argc, char** argv) try {
  const auto number = [&](int i, int64_t usual) { return i < argc ? std::stoll(argv[i]) : usual; };
  const int64_t inputs = number(2, 1024), depth = number(3, 2), batch = number(4, 256);
  Device& device = open_device(argc > 1 ? argv[1] : "auto");
  ParameterStore store;
  const Perceptron network(store, inputs, depth);
  store.allocate(device);
  store.initialize(1);
  DeviceOptimizer optimizer(store, {.rule = UpdateRule::sgd, .weight_decay = 0, .grad_clip = 0});

  std::mt19937 random;
  std::vector<float> x(batch * inputs), y(batch);
  for (float& value : x) value = std::normal_distribution<float>()(random);
  for (int64_t i = 0; i < batch; ++i) y[i] = x[i * inputs] > 0 ? 0.9F : 0.1F;

  constexpr int kWarmUp = 5, kSteps = 50;
  std::vector<float> losses;
  double copy_ms = 0, forward_ms = 0, backward_ms = 0;
  for (int step = -kWarmUp; step < kSteps; ++step) {
    const auto began = device.record();
    const Tensor samples = Tensor::from_floats(device, {batch, inputs}, x);
    const Tensor targets = Tensor::from_floats(device, {batch, 1}, y);
    const auto copied = device.record();
    store.begin_gradients();
    Tape tape;
    const Tensor loss = mean_squared_error(network(samples), targets);
    const auto predicted = device.record();
    tape.backward(loss);
    store.end_gradients();
    const auto differentiated = device.record();
    optimizer.step(0.1);
    losses.push_back(loss.item());
    if (step < 0) continue;
    copy_ms += copied->seconds_since(*began) * 1e3 / kSteps;
    forward_ms += predicted->seconds_since(*copied) * 1e3 / kSteps;
    backward_ms += differentiated->seconds_since(*predicted) * 1e3 / kSteps;
  }
  fmt::print(R"({{"first_loss": {}, "last_loss": {}, "copy_ms": {}, "forward_ms": {}, )"
             "\"backward_ms\": {}}}\n",
             losses.front(), losses.back(), copy_ms, forward_ms, backward_ms);
} catch (const std::exception& error) {
  fmt::print(stderr, "perceptron: {}\n", error.what());
  return 1;
}
