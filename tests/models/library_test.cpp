// What a user of the library builds from its parts.
#include <gtest/gtest.h>

#include <thread>

#include "backspool.h"
#include "framework/backends/plugin.h"
#include "framework/core/replay.h"
#include "framework/distributed/transport.h"
#include "framework/io/safetensors.h"
#include "tests/support/compare.h"
#include "tests/support/devices.h"

namespace backspool {
namespace {

class Library : public DeviceTest {};
TEST_ON_EVERY_DEVICE(Library);

// tests/fixtures/make_perceptron.py has PyTorch's side.
TEST_P(Library, APerceptronHasPyTorchsGradientsAndSteps) {
  const SafetensorsReader file("tests/fixtures", "perceptron");
  const auto stored = [&](const std::string& name) {
    const std::string_view bytes = file.entries().at(name).bytes;
    std::vector<float> values(bytes.size() / sizeof(float));
    bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size());
    return values;
  };
  ParameterStore store;
  const Module root(store);
  const Linear first(root, "0", 7, 5), second(root, "1", 5, 3), third(root, "2", 3, 1);
  store.allocate(device());
  for (const Parameter& p : store.parameters()) p.value.upload(stored(p.name).data());
  DeviceOptimizer optimizer(store, {.rule = UpdateRule::sgd, .weight_decay = 0, .grad_clip = 0});
  const Tensor x = Tensor::from_floats(device(), {6, 7}, stored("x")),
               y = Tensor::from_floats(device(), {6, 1}, stored("y"));
  for (int step = 0; step < 3; ++step) {
    store.begin_gradients();
    Tape tape;
    tape.backward(mean_squared_error(sigmoid(third(sigmoid(second(sigmoid(first(x)))))), y));
    store.end_gradients();
    for (const Parameter& p : store.parameters()) {
      EXPECT_TRUE(all_close(store.gradient(p).to_floats(),
                            stored(fmt::format("{}.grad{}", p.name, step)), 1e-7, 1e-4))
          << p.name;
    }
    optimizer.step(0.5);
  }
}

TEST_P(Library, StepsOutOfOrderThrowOrWork) {
  ParameterStore frozen, store;
  const Linear unused(Module(frozen), "layer", 2, 2), layer(Module(store), "layer", 2, 2);
  EXPECT_THROW(layer(Tensor::full(device(), {1, 2}, 0)), Error);
  frozen.allocate(device(), {}, ParameterStore::Use::inference);
  EXPECT_THROW(DeviceOptimizer(frozen, {}), Error);
  store.allocate(device(), Precision::choose(device().info(), DType::bfloat16));
  DeviceOptimizer early(store, {});
  store.initialize(0);
  const std::vector<float> before = store.groups()[0].values.to_floats();
  early.step(0);
  EXPECT_NE(before[0], 0);
  EXPECT_EQ(store.groups()[0].values.to_floats(), before);
}

bool has_nccl() try { return !find_plugin("nccl").empty(); } catch (const Error&) {
  return false;
}

TEST_P(Library, NcclRunsInAGroupOfOne) {
  if (GetParam() != "cuda" || !has_nccl()) GTEST_SKIP() << "it needs an NVIDIA card, and NCCL";
  const auto nccl =
      load_plugin<NcclPlugin>("nccl").connect(device(), 0, [](const Ranks&, std::span<double>) {});
  const std::vector<float> values = {1, -2, 3.5};
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    const Tensor x = Tensor::from_floats(device(), {3}, values, dtype),
                 received = Tensor::full(device(), {3}, 0, dtype);
    nccl->sum({0}, x, false);
    nccl->sum({0}, x, true);
    nccl->finish_sums();
    nccl->broadcast({0}, x, 0);
    nccl->exchange(0, x, received);
    EXPECT_EQ(received.to_floats(), values);
  }
}

TEST_P(Library, NcclIsCapturedWhileAnotherThreadWatches) {
  if (GetParam() != "cuda" || !has_nccl()) GTEST_SKIP() << "it needs an NVIDIA card, and NCCL";
  Device& card = device();
  const auto nccl =
      load_plugin<NcclPlugin>("nccl").connect(card, 0, [](const Ranks&, std::span<double>) {});
  const std::jthread watcher([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      load_plugin<GpuPlugin>("cuda").drain(card);
      EXPECT_EQ(nccl->fault(), "");
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  });
  const Tensor x = Tensor::full(card, {1000}, 1), received = Tensor::full(card, {1000}, 0);
  int host_runs = 0;
  Replay doubling(card, [&] {
    ++host_runs;
    nccl->finish_sums();  // There are none yet.
    nccl->sum({0}, x, true);
    nccl->sum({0}, x, false);
    nccl->broadcast({0}, x, 0);
    nccl->exchange(0, x, received);
    card.convert(received, {x, true}, x.count());
    nccl->sum({0}, x, true);
    nccl->finish_sums();
  });
  for (int step = 0; step < 5; ++step) {
    doubling();
    nccl->sum({0}, x, false);
  }
  EXPECT_EQ(x.to_floats(), std::vector<float>(1000, 32));
  // The portable kernels are launched anew each time.
  EXPECT_EQ(host_runs, card.uses_graphs() && !wants_portable_kernels() ? 2 : 5);
}

}  // namespace
}  // namespace backspool
