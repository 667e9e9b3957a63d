// Ways of running the same update, which must agree.
#include <gmock/gmock.h>
#include <omp.h>

#include "framework/backends/dry_run.h"
#include "framework/core/error.h"
#include "framework/core/random.h"
#include "framework/engine/next_token.h"
#include "framework/engine/trainer.h"
#include "models/decoder.h"
#include "models/shape_config.h"
#include "optimizers/device_optimizer.h"
#include "tests/support/compare.h"
#include "tests/support/devices.h"

namespace backspool {
namespace {

/// Rows of which only the last tokens count: `least` of them, and up to `more` others.
class Replies final : public BatchSource {
 public:
  /// Unless it `tells` how few they are, every token goes through the head.
  Replies(int64_t length, int64_t least, int64_t more, bool tells = true)
      : length_(length), least_(least), more_(more), tells_(tells) {}

  void read(int64_t row, const Row& to) const override {
    for (int64_t t = 0; t < length_; ++t) {
      to.ids[t] = static_cast<int32_t>(random_bits(row, t) % 50);
      to.targets[t] = t < length_ - replied(row) ? -1 : (to.ids[t] + 1) % 50;
    }
  }
  int64_t counted(int64_t row) const override { return tells_ ? replied(row) : length_; }

 private:
  int64_t replied(int64_t row) const { return least_ + row / 16 % 3 * more_ / 2; }

  int64_t length_, least_, more_;
  bool tells_;
};

struct Recipe {
  const char* model = "gpt2";
  Batching batching = {.length = 24, .batch = 8};
  DType arithmetic = DType::float32;
  bool graphs = true;
  double rate = 0.05;
  NextToken::Rows rows;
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
    const OptimizerSettings settings{
        .rule = UpdateRule::sgd, .weight_decay = 0, .grad_clip = recipe.rows ? 0.0 : 1.0};
    DeviceOptimizer optimizer(store, settings);
    NextToken objective(
        *model,
        recipe.rows ? recipe.rows
                    : std::make_shared<Windows>(data, recipe.batching.length,
                                                random_key(recipe.batching.seed, "batches")),
        recipe.batching);
    Trainer trainer(store, optimizer, objective);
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

TEST_P(Training, LeavingMaskedTokensOutOfTheHeadChangesNoResult) {
  // A quarter counts. So the run that takes them all to count needs four times the rate.
  const Batching batching{24, 16, 32};
  const Outcome picked = train({.batching = batching, .rows = std::make_shared<Replies>(24, 6, 0)});
  Outcome all = train(
      {.batching = batching, .rate = 0.2, .rows = std::make_shared<Replies>(24, 6, 0, false)});
  for (float& loss : all.losses) loss *= 4;
  EXPECT_TRUE(all_close(picked.losses, all.losses, 1e-5));
  EXPECT_TRUE(all_close(picked.weights, all.weights, 1e-6));
}

TEST_P(Training, GraphsServeAnyNumberOfCountedTokens) {
  for (const DType arithmetic : {DType::float32, DType::bfloat16}) {
    Recipe recipe{"llama", {24, 16}, arithmetic, false, 0.05, std::make_shared<Replies>(24, 3, 10)};
    const Outcome eager = train(recipe);
    recipe.graphs = true;
    EXPECT_TRUE(same_bits(train(recipe).weights, eager.weights));
  }
}

/// The rows that a step takes through the head, and its peak of memory.
std::pair<int64_t, int64_t> cost_of_counting(int64_t counted, bool is_gpu) {
  DryRun stand_in({.id = "dry", .is_gpu = is_gpu});
  int64_t rows = 0;
  stand_in.interceptor = [&](const kernel::Any& k) {
    if (const auto* head = std::get_if<kernel::HeadLoss>(&k)) rows += head->loss.rows;
  };
  const auto model = make_decoder(spec_from_shape(
      {.n_layer = 1, .n_head = 2, .n_embd = 32, .vocab_size = 100'000, .block_size = 1024}));
  model->store().allocate(stand_in);
  const OptimizerSettings settings;
  DeviceOptimizer optimizer(model->store(), settings);
  NextToken objective(*model, std::make_shared<Replies>(1024, counted, 0), {1024, 4});
  Trainer(model->store(), optimizer, objective).enqueue(0, settings.scalars(0, 0));
  return {rows, stand_in.peak_bytes()};
}

TEST(MaskedTokens, SkipTheHeadAndNeverTakeMoreMemoryThanThePlanForFullRows) {
  for (const bool is_gpu : {false, true}) {
    const int64_t planned = cost_of_counting(1024, is_gpu).second;
    for (int64_t counted = 1; counted < 1024; counted += 73) {
      const auto [rows, peak] = cost_of_counting(counted, is_gpu);
      EXPECT_EQ(rows, round_up(4 * counted, is_gpu ? 512 : 1));
      EXPECT_LE(peak, planned);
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
