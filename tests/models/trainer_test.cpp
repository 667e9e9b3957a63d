// Ways of running the same update, which must agree.
#include <gmock/gmock.h>
#include <omp.h>

#include "framework/core/error.h"
#include "framework/core/random.h"
#include "framework/engine/trainer.h"
#include "models/decoder.h"
#include "models/shape_config.h"
#include "optimizers/device_optimizer.h"
#include "tests/support/compare.h"
#include "tests/support/devices.h"

namespace backspool {
namespace {

struct Recipe {
  const char* model = "gpt2";
  Batching batching = {.length = 24, .batch = 8};
  DType arithmetic = DType::float32;
  bool graphs = true;
  double rate = 0.05;
};

struct Outcome {
  std::vector<float> losses, weights;
};

class Training : public DeviceTest {
 protected:
  static Outcome train(const Recipe& recipe) {
    device().graphs_enabled = recipe.graphs;
    const auto model = make_decoder(spec_from_shape({.model = recipe.model,
                                                     .n_layer = 2,
                                                     .n_head = 2,
                                                     .n_embd = 32,
                                                     .bias = true,
                                                     .dropout = 0.1,
                                                     .vocab_size = 50,
                                                     .block_size = 24}));
    ParameterStore& store = model->store();
    store.allocate(device(), Precision::choose(device().info(), recipe.arithmetic),
                   ParameterStore::Use::training);
    store.initialize(1);
    std::vector<int32_t> ids(3000);
    for (size_t i = 0; i < ids.size(); ++i)
      ids[i] = static_cast<int32_t>(random_bits(1, i % 100) % 50);
    TokenStream data;
    data.append(ids);
    const OptimizerSettings settings{.rule = UpdateRule::sgd};
    DeviceOptimizer optimizer(store, settings);
    Trainer trainer(*model, optimizer,
                    std::make_shared<Windows>(data, recipe.batching.length,
                                              random_key(recipe.batching.seed, "batches")),
                    recipe.batching);
    Outcome outcome;
    for (int64_t iter = 0; iter < 6; ++iter) {
      trainer.enqueue(iter, settings.scalars(iter, recipe.rate));
      while (trainer.is_busy() || (iter == 5 && !trainer.is_idle()))
        outcome.losses.push_back(trainer.collect().loss);
    }
    outcome.weights = dynamic_cast<TensorArray&>(optimizer.weights()).groups[0].to_floats();
    return outcome;
  }
  void TearDown() override { device().graphs_enabled = true; }
};
TEST_ON_EVERY_DEVICE(Training);

TEST_P(Training, Batch8EqualsBatch2AccumulatedFourTimes) {
  for (const char* model : {"gpt2", "llama"}) {
    const Outcome whole = train({model}), parts = train({model, {24, 2, 8}});
    EXPECT_LT(whole.losses.back(), whole.losses.front() - 0.02);
    EXPECT_TRUE(all_close(parts.losses, whole.losses, 1e-5));
    EXPECT_TRUE(all_close(parts.weights, whole.weights, 1e-6));
  }
}

TEST_P(Training, RecomputeAndReplayChangeNoBit) {
  for (const char* model : {"gpt2", "llama"}) {
    for (const DType arithmetic : {DType::float32, DType::bfloat16}) {
      SCOPED_TRACE(fmt::format("{} in {}", model, name_of(arithmetic)));
      const Outcome eager = train({model, {24, 4, 12}, arithmetic, false});
      EXPECT_TRUE(same_bits(train({model, {24, 4, 12}, arithmetic, true}).weights, eager.weights));
      EXPECT_TRUE(same_bits(
          train({model, {24, 4, 12, 0, Recompute::everything()}, arithmetic, true}).weights,
          eager.weights));
    }
  }
}

TEST_P(Training, ThreadsChangeNoBit) {
  const int before = omp_get_max_threads();
  omp_set_num_threads(1);
  const Outcome one = train({"llama", {24, 32}});
  omp_set_num_threads(3);
  EXPECT_TRUE(same_bits(train({"llama", {24, 32}}).weights, one.weights));
  omp_set_num_threads(before);
}

TEST_P(Training, DivergenceNamesTheStepAndATensor) {
  EXPECT_THAT([] { train({.rate = 1e30}); },
              testing::ThrowsMessage<Diverged>(testing::ContainsRegex("iter 1:.* of [a-z]")));
}

}  // namespace
}  // namespace backspool
