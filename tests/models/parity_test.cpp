// Each family against what transformers and PyTorch computed: tests/fixtures/make_models.py.
#include <cstring>

#include "framework/autograd/tape.h"
#include "framework/checkpoints/weights.h"
#include "framework/core/error.h"
#include "models/decoder.h"
#include "models/hugging_face.h"
#include "optimizers/device_optimizer.h"
#include "runs/generating/text_generator.h"
#include "tests/support/compare.h"
#include "tests/support/devices.h"
#include "tests/support/files.h"

namespace backspool {
namespace {

constexpr std::array kFamilies = {
    "gpt2",  "gpt2_low", "llama",    "llama3", "llama_biased", "mistral",      "qwen2",
    "qwen3", "granite",  "granite4", "yarn",   "gemma3",       "gemma4_small", "gemma4_large"};
constexpr int64_t kBatch = 2, kLength = 13, kVocab = 37;

struct Fixture {
  Fixture(const std::string& name, Device& on)
      : folder("tests/fixtures/models/" + name),
        device(on),
        model(make_decoder(spec_from_config(Json::read(folder / "config.json")))) {}

  std::vector<float> expected(const std::string& key) const {
    const SafetensorsReader file(folder, "expected");
    const std::string_view bytes = file.entries().at(key).bytes;
    std::vector<float> values(bytes.size() / sizeof(float));
    std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  }
  /// Columns `first` to `first + count` of the ids.
  Tensor ids(int64_t first = 0, int64_t count = kLength) const {
    const std::vector<float> all = expected("ids");
    std::vector<int32_t> part(kBatch * count);
    for (int64_t i = 0; i < kBatch * count; ++i)
      part[i] = static_cast<int32_t>(all[i / count * (kLength + 1) + first + i % count]);
    return Tensor::from_ints(device, {kBatch, count}, part);
  }
  Tensor logits(const Tensor& hidden) const { return slice(model->logits(hidden), 0, kVocab); }

  void load_for_training(DType arithmetic = DType::float32) const {
    model->store().allocate(device, Precision::choose(device.info(), arithmetic),
                            ParameterStore::Use::training);
    TensorArray weights(model->store());
    load_tensors(*model, SafetensorsReader(folder, "model"), weights);
  }
  void backward(const Pass& pass = {}) const {
    model->store().begin_gradients(false);
    Tape tape;
    tape.backward(
        model->loss(model->hidden_states(ids(), pass), ids(1), 1.0F / (kBatch * kLength)));
    model->store().end_gradients();
  }
  /// A file of the fixture, laid out like the store.
  TensorArray stored(const std::string& stem) const {
    TensorArray array(device, all_of(model->store()));
    load_tensors(*model, SafetensorsReader(folder, stem), array);
    return array;
  }

  fs::path folder;
  Device& device;
  std::unique_ptr<LanguageModel> model;
};

class Parity : public DeviceTest {};
TEST_ON_EVERY_DEVICE(Parity);

TEST_P(Parity, APassWithACacheCannotBeRecomputed) {
  const Fixture f("llama", device());
  f.load_for_training();
  const KvCache cache(device(), f.model->cache_shape(), 1);
  EXPECT_THROW(
      f.model->hidden_states(f.ids(), {.recompute = Recompute::everything(), .cache = &cache}),
      Error);
}

TEST_P(Parity, LogitsAndGreedyTokens) {
  for (const char* name : kFamilies) {
    SCOPED_TRACE(name);
    const Fixture f(name, device());
    load_for_inference(*f.model, f.folder, device(), DType::float32);
    EXPECT_TRUE(all_close(f.logits(f.model->hidden_states(f.ids())).to_floats(),
                          f.expected("logits"), 1e-4));
    const std::vector<float> ids = f.expected("ids"), greedy = f.expected("greedy");
    const GenerationRequest request{
        {ids.begin(), ids.begin() + kLength + 1}, std::ssize(greedy), 3, {.temperature = 0}};
    Completions drawn;
    generate_all(*f.model, nullptr, {&request, 1},
                 [&](Completions all) { drawn = std::move(all); });
    for (int i = 0; i < 3; ++i)
      EXPECT_EQ(drawn.samples.at(i).ids, std::vector<int32_t>(greedy.begin(), greedy.end()));
  }
}

TEST_P(Parity, CachedDecodeEqualsTheFullPass) {
  for (const char* name : kFamilies) {
    for (const DType arithmetic : {DType::float32, DType::bfloat16}) {
      SCOPED_TRACE(fmt::format("{} in {}", name, name_of(arithmetic)));
      const Fixture f(name, device());
      load_for_inference(*f.model, f.folder, device(), arithmetic);
      const auto groups = static_cast<int32_t>(f.model->cache_shape().groups());
      const KvCache cache(device(), f.model->cache_shape(), groups * kBatch);
      const auto ints = [&](const std::vector<int32_t>& all) {
        return Tensor::from_ints(device(), {1, std::ssize(all)}, all);
      };
      std::vector<Tensor> parts;
      int32_t done = 0;
      for (const int32_t count : {4, 1, 1, 5, 1, 1}) {
        std::vector<int32_t> positions(kBatch * count);
        for (int32_t i = 0; i < kBatch * count; ++i) positions[i] = done + i % count;
        std::vector<int32_t> words;
        for (int32_t group = 0; group < groups; ++group) {
          const int32_t pages_at = 8 * (groups - group) + 2 * group;
          words.insert(words.end(), {0, count, done, pages_at, count, count, done, pages_at + 1});
        }
        for (int32_t page = 2 * groups; page-- > 0;) words.push_back(page);
        const SequenceTable sequences{ints(words), kBatch, count == 1 ? kBatch : 0, count, kLength};
        parts.push_back(f.model->hidden_states(
            f.ids(std::exchange(done, done + count), count).reshape({1, kBatch * count}),
            {.cache = &cache, .sequences = sequences, .packing = {ints(positions)}}));
        parts.back() = parts.back().reshape({kBatch, parts.back().count() / kBatch});
      }
      const bool is_exact = arithmetic == DType::float32;
      EXPECT_LT(relative_error(concatenate(parts).to_floats(),
                               f.model->hidden_states(f.ids()).to_floats()),
                is_exact ? 2e-6 : 2e-2);
    }
  }
}

TEST_P(Parity, PickedPositionsEqualThoseOfTheFullPass) {
  for (const char* name : kFamilies) {
    for (const DType arithmetic : {DType::float32, DType::bfloat16}) {
      SCOPED_TRACE(fmt::format("{} in {}", name, name_of(arithmetic)));
      const Fixture f(name, device());
      load_for_inference(*f.model, f.folder, device(), arithmetic);
      const Tensor all = f.model->hidden_states(f.ids());
      const int64_t width = all.columns(), each = kLength * width;
      const Tensor last = f.model->hidden_states(
          f.ids(), {.picked = Tensor::from_ints(device(), {1, kBatch}, std::vector{12, 25})});
      ASSERT_EQ(last.count(), kBatch * width);
      EXPECT_LT(relative_error(last.to_floats(),
                               slice(all.reshape({kBatch, each}), each - width, width).to_floats()),
                last.dtype() == DType::float32 ? 2e-6 : 2e-2);
    }
  }
}

TEST_P(Parity, EveryGradient) {
  for (const char* name : kFamilies) {
    const Fixture f(name, device());
    f.load_for_training();
    f.backward();
    const TensorArray expected = f.stored("gradients");
    for (const Parameter& p : f.model->store().parameters()) {
      EXPECT_TRUE(all_close(f.model->store().gradient(p).to_floats(),
                            p.part_of(expected.groups[p.group]).to_floats(), 1e-5, 1e-4))
          << name << " " << p.name;
    }
  }
}

TEST_P(Parity, RecomputingChangesNoGradient) {
  for (const char* name :
       {"gpt2", "llama_biased", "qwen3", "gemma3", "gemma4_small", "gemma4_large"}) {
    for (const DType arithmetic : {DType::float32, DType::bfloat16}) {
      const Fixture f(name, device());
      f.load_for_training(arithmetic);
      const auto gradients = [&](Recompute recompute) {
        f.backward({.recompute = recompute});
        const auto& [matrices, vectors] = f.model->store().groups();
        return std::pair(matrices.grads.to_floats(), vectors.grads.to_floats());
      };
      const auto expected = gradients({});
      const int64_t layers = std::ssize(f.model->cache_shape().layers);
      for (int64_t notch = 1; notch <= Recompute::last_notch(layers); ++notch)
        EXPECT_TRUE(gradients(Recompute::at(notch, layers)) == expected) << name << " " << notch;
    }
  }
}

TEST_P(Parity, GradientsInBfloat16) {
  for (const char* name : {"gpt2", "llama3", "mistral", "qwen3", "granite4", "gemma3",
                           "gemma4_small", "gemma4_large"}) {
    const Fixture f(name, device());
    f.load_for_training(DType::bfloat16);
    f.backward();
    EXPECT_LT(relative_error(f.model->store().groups()[0].grads.to_floats(),
                             f.stored("gradients").groups[0].to_floats()),
              0.08)
        << name;
  }
}

TEST_P(Parity, WeightsAfterFourStepsOfEachOptimizer) {
  for (const char* name : {"gpt2", "llama"}) {
    for (const auto& [stem, rule] : {std::pair{"adamw", UpdateRule::adamw},
                                     {"sgd", UpdateRule::sgd},
                                     {"adagrad", UpdateRule::adagrad}}) {
      const Fixture f(name, device());
      f.load_for_training();
      DeviceOptimizer optimizer(f.model->store(), {.rule = rule, .eps = 1e-4});
      for (int step = 0; step < 4; ++step) {
        f.backward();
        optimizer.step(0.01);
      }
      for (const int group : {0, 1}) {
        EXPECT_TRUE(all_close(f.model->store().groups()[group].values.to_floats(),
                              f.stored(stem).groups[group].to_floats(), 1e-5))
            << name << " " << stem;
      }
    }
  }
}

TEST_P(Parity, ASavedModelLoadsBackTheSame) {
  for (const char* name : kFamilies) {
    SCOPED_TRACE(name);
    const Fixture f(name, device());
    f.load_for_training();
    const TempFolder folder;
    save_tensors(*f.model, TensorArray(f.model->store()), folder.path(), "model", DType::float32);
    const auto again =
        make_decoder(spec_from_config(Json::parse(f.model->config_json(DType::float32), "config")));
    load_for_inference(*again, folder.path(), device(), DType::float32);
    EXPECT_TRUE(same_bits(again->hidden_states(f.ids()).to_floats(),
                          f.model->hidden_states(f.ids()).to_floats()));
  }
}

}  // namespace
}  // namespace backspool
