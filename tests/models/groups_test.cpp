// Sequences that share their start, against the same sequences alone.
#include "framework/objectives/groups.h"

#include <gmock/gmock.h>

#include "framework/autograd/tape.h"
#include "framework/backends/backend.h"
#include "framework/objectives/replies.h"
#include "models/decoder.h"
#include "models/shape_config.h"
#include "tests/support/compare.h"
#include "tests/support/devices.h"

namespace backspool {
namespace {

class SharedPrompts : public DeviceTest {};
TEST_ON_EVERY_DEVICE(SharedPrompts);

/// Of few different tokens, so that replies often begin alike, or are the same.
std::vector<Examples> random_groups(uint64_t seed) {
  uint64_t drawn = 0;
  const auto tokens = [&](int64_t most) {
    std::vector<int32_t> ids(1 + random_bits(seed, drawn++) % most);
    for (int32_t& id : ids) id = static_cast<int32_t>(random_bits(seed, drawn++) % 3);
    return ids;
  };
  std::vector<Examples> groups;
  for (int size = 1; size <= 4; ++size) {
    ReplyGroup group{tokens(90)};
    for (int i = 0; i < size; ++i) group.replies.push_back({tokens(6)});
    groups.push_back(group.sequences());
  }
  return groups;
}

struct Passed {
  std::vector<float> logprobs, matrices, vectors;
  int64_t looked_up = 0;  ///< Tokens that entered the model.
};

Passed pass_over(LanguageModel& model, const std::vector<Examples>& groups, int64_t places,
                 Recompute recompute) {
  ParameterStore& store = model.store();
  Passed found;
  Backend& backend = Backend::of(store.device());
  backend.interceptor = [&](const kernel::Any& k) {
    const auto* lookup = std::get_if<kernel::Embedding>(&k);
    if (lookup != nullptr && lookup->table.data == store.find("tokens").value.data())
      found.looked_up += lookup->length;
    backend.run(k);
  };
  for_each_batch(store.device(), groups, places, [&](const GroupBatch& batch) {
    store.begin_gradients(batch.sequences().first > 0);
    Tape tape;
    const Tensor logprobs = batch.log_probabilities(model, recompute, 0.7F);
    const std::vector<float> values = logprobs.to_floats();
    std::vector<float> slopes(values.size());
    for (int64_t i = batch.sequences().first; i < batch.sequences().end; ++i) {
      for (int64_t t = batch.tokens_of(i).first; t < batch.tokens_of(i).end; ++t) {
        slopes[t] = random_normal(1, found.logprobs.size()) / 30;
        found.logprobs.push_back(values[t]);
      }
    }
    tape.backward(with_slopes(logprobs, slopes));
    store.end_gradients();
  });
  backend.interceptor = nullptr;
  found.matrices = store.groups()[0].grads.to_floats();
  found.vectors = store.groups()[1].grads.to_floats();
  return found;
}

TEST_P(SharedPrompts, GiveWhatTheSequencesGiveAlone) {
  uint64_t seed = 0;
  for (const char* family : {"gpt2", "llama", "qwen3"}) {
    for (const DType arithmetic : {DType::float32, DType::bfloat16}) {
      SCOPED_TRACE(fmt::format("{} in {}", family, name_of(arithmetic)));
      const auto model = make_decoder(spec_from_shape({.model = family,
                                                       .n_layer = 2,
                                                       .n_head = 2,
                                                       .n_embd = 128,
                                                       .bias = family[0] == 'g',
                                                       .vocab_size = 50,
                                                       .block_size = 96}));
      model->store().allocate(device(), Precision::choose(device().info(), arithmetic));
      model->store().initialize(1);
      const std::vector<Examples> groups = random_groups(++seed);
      std::vector<Examples> singles;
      for (const Examples& group : groups) {
        for (const auto& sequence : group) singles.push_back({sequence});
      }
      const Passed alone = pass_over(*model, singles, 1, {});
      const double tolerance = arithmetic == DType::float32 ? 2e-5 : 0.05;
      for (const Passed& shared : {pass_over(*model, groups, 1000, {}),
                                   pass_over(*model, groups, 200, Recompute::everything())}) {
        EXPECT_TRUE(all_close(shared.logprobs, alone.logprobs, tolerance));
        EXPECT_TRUE(all_close(shared.matrices, alone.matrices, tolerance));
        EXPECT_TRUE(all_close(shared.vectors, alone.vectors, tolerance));
        EXPECT_LT(shared.looked_up, alone.looked_up * 3 / 4);
      }
    }
  }
}

}  // namespace
}  // namespace backspool
