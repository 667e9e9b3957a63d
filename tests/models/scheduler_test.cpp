// The scheduler against the plainest way to generate: a whole pass without a cache for each token.
#include "framework/generation/scheduler.h"

#include <algorithm>
#include <cmath>

#include "framework/core/random.h"
#include "models/decoder.h"
#include "models/hugging_face.h"
#include "runs/generating/text_stream.h"
#include "tests/support/devices.h"

namespace backspool {
namespace {

constexpr int64_t kClasses = 23;
constexpr const char* kRecurrentConfig = R"({
  "model_type": "qwen3_5_moe_text", "hidden_size": 16, "num_hidden_layers": 3,
  "full_attention_interval": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
  "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8,
  "linear_value_head_dim": 8, "num_experts": 3, "num_experts_per_tok": 3,
  "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8})";

class Dice {
 public:
  explicit Dice(uint64_t seed) : seed_(seed) {}
  int32_t operator()(int64_t sides) { return int32_t(random_bits(seed_, rolls_++) % sides); }
  std::vector<int32_t> tokens(int64_t count) {
    std::vector<int32_t> ids(count);
    for (int32_t& id : ids) id = (*this)(kClasses);
    return ids;
  }

 private:
  uint64_t seed_, rolls_ = 0;
};

using Samples = std::map<std::pair<int64_t, int64_t>, SampleUpdate>;

void step_into(Samples& samples, Scheduler& scheduler) {
  for (const SampleUpdate& update : scheduler.step()) {
    SampleUpdate& all = samples[{update.request, update.sample}];
    EXPECT_EQ(all.finish, Finish::not_yet);
    all.tokens.insert(all.tokens.end(), update.tokens.begin(), update.tokens.end());
    all.prompt_scores.insert(all.prompt_scores.end(), update.prompt_scores.begin(),
                             update.prompt_scores.end());
    all.finish = update.finish;
    all.cached_tokens = update.cached_tokens;
  }
}

Samples drain(Scheduler& scheduler) {
  Samples samples;
  while (!scheduler.is_idle()) step_into(samples, scheduler);
  return samples;
}

std::vector<int32_t> ids_of(const SampleUpdate& sample) {
  std::vector<int32_t> ids;
  for (const ScoredToken& token : sample.tokens) ids.push_back(token.id);
  return ids;
}

class Scheduling : public DeviceTest {
 protected:
  static std::unique_ptr<LanguageModel> model_like(const std::string& name, int64_t context) {
    DecoderSpec spec = spec_from_config(
        name == "qwen3_5_moe" ? Json::parse(kRecurrentConfig, name)
                              : Json::read("tests/fixtures/models/" + name + "/config.json"));
    spec.context = context;
    spec.vocab_size = kClasses;
    spec.pad_token.reset();
    auto model = make_decoder(spec);
    model->store().allocate(device(), Precision::choose(device().info(), DType::float32),
                            ParameterStore::Use::inference);
    model->store().initialize(1);
    // Large weights make each token depend on all those before it.
    const Tensor& matrices = model->store().groups()[ParameterStore::kMatrices].values;
    matrices.copy_from(scale(matrices, 12));
    return model;
  }

  /// Each logprob, and each alternative, is what one pass over the whole text gives.
  static void expect_plain_logprobs(const LanguageModel& model, const GenerationRequest& request,
                                    const SampleUpdate& sample) {
    std::vector<int32_t> ids = request.prompt;
    for (const int32_t id : ids_of(sample)) ids.push_back(id);
    if (ids.size() == 1) return;
    const int64_t length = std::ssize(ids) - 1;
    const Tensor padded = model.logits(model.hidden_states(
        Tensor::from_ints(device(), {1, length}, std::span(ids).first(length))));
    const std::vector<float> odds = softmax(slice(padded, 0, kClasses)).to_floats();
    std::vector<ScoredToken> scored = sample.prompt_scores;
    ASSERT_EQ(scored.size(), request.scores_prompt ? request.prompt.size() - 1 : 0);
    scored.insert(scored.end(), sample.tokens.begin(), sample.tokens.end());
    for (int64_t i = 0, at = length - std::ssize(scored); at < length; ++i, ++at) {
      const auto row = std::span(odds).subspan(at * kClasses, kClasses);
      ASSERT_EQ(scored[i].id, ids[at + 1]);
      ASSERT_NEAR(scored[i].logprob, std::log(row[ids[at + 1]]), 1e-4) << "at " << at;
      ASSERT_EQ(std::ssize(scored[i].alternatives), request.alternatives);
      if (request.alternatives == 0) continue;
      ASSERT_NEAR(scored[i].alternatives[0].logprob, std::log(std::ranges::max(row)), 1e-4);
    }
  }
};
TEST_ON_EVERY_DEVICE(Scheduling);

GenerationRequest random_request(Dice& dice, const std::vector<int32_t>& shared) {
  GenerationRequest request{.prompt = {shared.begin(), shared.begin() + dice(std::ssize(shared))},
                            .max_new_tokens = dice(8) == 0 ? 0 : dice(90),
                            .samples = 1 + dice(4) / 2,
                            .sampling = {.temperature = float(dice(3)) / 2,
                                         .top_k = int64_t{dice(2)} * 5,
                                         .seed = uint64_t(dice(1000)),
                                         .repetition_penalty = dice(3) == 0 ? 1.2F : 1,
                                         .frequency_penalty = dice(3) == 0 ? 0.1F : 0},
                            .speculate = dice(3) == 0 ? 6 : 0,
                            .alternatives = dice(3),
                            .scores_prompt = dice(5) == 0};
  for (const int32_t id : dice.tokens(1 + dice(3) * dice(30))) request.prompt.push_back(id);
  if (dice(3) == 0) request.stop_tokens = dice.tokens(1);
  if (dice(3) == 0) request.banned_tokens = {kClasses - 1, 3};
  return request;
}

TEST_P(Scheduling, ASampleDoesNotDependOnItsCompanyOrTheCache) {
  for (const char* name : {"gpt2", "mistral", "qwen3", "gemma3", "gemma4_small", "qwen3_5_moe"}) {
    SCOPED_TRACE(name);
    const auto model = model_like(name, 320);
    Dice dice(random_key(0, name));
    const std::vector<int32_t> shared = dice.tokens(170);
    Scheduler scheduler(
        *model, {.sequences = 7, .cache_tokens = name == std::string("mistral") ? 320 : 448});
    std::vector<GenerationRequest> requests;
    Samples samples;
    while (requests.size() < 30 || !scheduler.is_idle()) {
      if (requests.size() < 30 && dice(4) == 0)
        scheduler.submit(requests.emplace_back(random_request(dice, shared)));
      if (requests.size() % 7 == 6 && dice(3) == 0) scheduler.cancel(std::ssize(requests) - 3);
      step_into(samples, scheduler);
    }
    const SchedulerStats stats = scheduler.stats();
    EXPECT_EQ(stats.free_pages, stats.pages);
    EXPECT_GT(std::min({stats.preemptions, stats.cached_tokens, stats.accepted_tokens}), 0);
    EXPECT_GT(stats.draft_tokens, stats.accepted_tokens);

    for (int64_t r = 0; r < std::ssize(requests); ++r) {
      if (r % 7 == 3) continue;  // It may have been cancelled.
      SCOPED_TRACE(r);
      requests[r].speculate = 0;
      Scheduler alone(*model, {.sequences = 1});
      alone.submit(requests[r]);
      for (const auto& [key, expected] : drain(alone)) {
        const SampleUpdate& got = samples.at({r, key.second});
        EXPECT_EQ(ids_of(got), ids_of(expected));
        EXPECT_EQ(got.finish, expected.finish);
        expect_plain_logprobs(*model, requests[r], got);
      }
    }
  }
}

TEST_P(Scheduling, AWindowKeepsOnlyItsOwnPages) {
  const auto model = model_like("gemma3", 3000);  // One group of three has no window.
  Scheduler scheduler(*model, {.sequences = 1});
  EXPECT_EQ(scheduler.context(), 3000);
  EXPECT_LT(scheduler.stats().pages, 2 * 47);
  GenerationRequest request{.prompt = Dice(1).tokens(2600), .max_new_tokens = 200, .speculate = 4};
  // The second turn finds its window. The third goes back to where it has long been given away.
  for (const auto& [kept, cached] : {std::pair{2600, 0}, {2590, 2590}, {300, 0}, {256, 256}}) {
    request.prompt.resize(kept);
    request.prompt.push_back(kClasses - 1 - kept % 7);
    const int64_t number = scheduler.submit(request);
    Samples samples;
    for (; !scheduler.is_idle(); step_into(samples, scheduler)) {
      const SchedulerStats stats = scheduler.stats();
      if (samples[{number, 0}].tokens.size() > 1) {
        EXPECT_LE(stats.pages - stats.free_pages, 44 + 2 * 4);
      }
    }
    EXPECT_NEAR(samples.at({number, 0}).cached_tokens, cached, 1);
    if (kept != 2600) expect_plain_logprobs(*model, request, samples.at({number, 0}));
  }
}

/// Without a model: each page remembers what was written to it, and must still hold that whenever a
/// sequence would read it.
TEST(PageTable, EveryPageThatATokenSeesHoldsItsOwnPrefix) {
  constexpr int64_t kPage = KvCache::kPageSize;
  const std::vector<int64_t> windows = {0, 70, 70, 200};
  PageTable table(60, windows);
  std::vector<std::array<uint64_t, kPage>> memory(61);
  struct Running {
    std::vector<int32_t> tokens;
    PageTable::BlockTable blocks;
    int64_t computed = 0;
  };
  std::vector<Running> running(3);
  Dice dice(5);
  const std::vector<int32_t> shared = dice.tokens(700);
  int64_t found = 0;
  for (int step = 0; step < 3000; ++step) {
    auto& [tokens, blocks, computed] = running[dice(3)];
    if (tokens.empty()) {
      tokens.assign(shared.begin(), shared.begin() + dice(700));
      for (const int32_t id : dice.tokens(1 + dice(200))) tokens.push_back(id);
      const PageTable::Prefix prefix = table.find(std::span(tokens).first(tokens.size() - 1));
      if (table.pages_for(prefix.length + 1) - prefix.held > table.free_pages()) {
        tokens.clear();
        continue;
      }
      for (const auto& [from, to] : table.share(prefix, blocks)) memory[to] = memory[from];
      computed = prefix.length;
      found += prefix.length;
    }
    table.slide(blocks, std::span(tokens).first(computed));
    const int64_t end = std::min(computed + 1 + dice(150), std::ssize(tokens));
    const bool has_room = table.grow(blocks, end);
    for (size_t group = 0; has_room && group < windows.size(); ++group) {
      uint64_t hash = group;
      for (int64_t at = 0; at < end; ++at) {
        hash = hash * 1000003 + tokens[at] + 1;
        if (windows[group] > 0 && at + windows[group] <= computed) continue;
        const int32_t page = blocks.groups[group][at / kPage];
        ASSERT_NE(page, 0);
        if (at >= computed) memory[page][at % kPage] = hash;
        ASSERT_EQ(memory[page][at % kPage], hash) << "step " << step;
      }
    }
    if (has_room) computed = end;
    const bool ends = !has_room || computed == std::ssize(tokens);
    if (ends || dice(2) == 0) table.list(blocks, std::span(tokens).first(computed));
    if (!ends) continue;
    table.release(blocks);
    tokens.clear();
  }
  for (Running& sequence : running) table.release(sequence.blocks);
  EXPECT_EQ(table.free_pages(), table.pages());
  EXPECT_GT(found, 50'000);
}

TEST_P(Scheduling, ASharedStartIsComputedOnce) {
  const auto model = model_like("llama", 1000);
  Scheduler scheduler(*model, {.sequences = 8});
  GenerationRequest request{.prompt = Dice(1).tokens(700), .max_new_tokens = 20, .samples = 5};
  scheduler.submit(request);
  const Samples first = drain(scheduler);
  EXPECT_EQ(scheduler.stats().prompt_tokens, 700 + 4);  // Each sample needs the last one's logits.

  // A chat's next turn.
  for (const int32_t id : ids_of(first.at({0, 2}))) request.prompt.push_back(id);
  request.prompt.insert(request.prompt.end(), {1, 2, 3});
  request.samples = 1;
  scheduler.submit(request);
  const SampleUpdate second = drain(scheduler).at({1, 0});
  EXPECT_EQ(second.cached_tokens, 719);
  expect_plain_logprobs(*model, request, second);
}

TEST_P(Scheduling, SnapshotsOfAStateSpareWhatIsShared) {
  constexpr int32_t kEndOfTurn = kClasses - 1;
  const auto model = model_like("qwen3_5_moe", 512);
  Scheduler scheduler(*model, {.sequences = 4});
  Dice dice(5);
  const auto with_turn = [&](std::vector<int32_t> ids, int64_t length, bool ends = true) {
    for (const int32_t id : dice.tokens(length)) ids.push_back(id % kEndOfTurn);
    if (ends) ids.back() = kEndOfTurn;
    return ids;
  };
  std::vector<int32_t> reply;
  // Returns how many of the prompt's tokens were computed.
  const auto ask = [&](const std::vector<int32_t>& prompt, int64_t samples = 1) {
    const GenerationRequest request{.prompt = prompt,
                                    .max_new_tokens = 9,
                                    .samples = samples,
                                    .stop_tokens = {kEndOfTurn},
                                    .banned_tokens = {kEndOfTurn}};
    const int64_t before = scheduler.stats().prompt_tokens;
    scheduler.submit(request);
    for (const auto& [number, sample] : drain(scheduler)) {
      expect_plain_logprobs(*model, request, sample);
      reply = ids_of(sample);
    }
    return scheduler.stats().prompt_tokens - before;
  };
  const std::vector<int32_t> system = with_turn({}, 100), turns = with_turn(system, 30);
  std::vector<int32_t> chat = with_turn(turns, 3, false);
  EXPECT_EQ(ask(chat), 133);
  chat.insert(chat.end(), reply.begin(), reply.end());
  EXPECT_EQ(ask(with_turn(chat, 20)), 21) << "the reply's last token, and the new turn";
  EXPECT_EQ(ask(with_turn(turns, 25)), 25) << "a template may rewrite the reply";
  EXPECT_EQ(ask(with_turn(system, 40)), 40) << "another chat";
  EXPECT_EQ(ask(with_turn({}, 80, false), 4), 83) << "a group";
}

TEST_P(Scheduling, SamplesOfOnePromptHoldEachOfItsWholePagesOnce) {
  const auto model = model_like("llama", 1000);
  Scheduler scheduler(*model, {.sequences = 8});
  scheduler.submit({.prompt = Dice(1).tokens(128), .max_new_tokens = 20, .samples = 5});
  for (int step = 0; step < 6; ++step) scheduler.step();
  EXPECT_EQ(scheduler.stats().pages - scheduler.stats().free_pages, 2 + 5);
  drain(scheduler);
}

TEST_P(Scheduling, ACacheWithJustEnoughRoomRunsEverySequenceAtOnce) {
  const auto model = model_like("llama", 128);
  for (const int64_t new_tokens : {20, 70}) {
    Scheduler scheduler(*model, {.sequences = 24, .context = 3 + new_tokens});
    scheduler.submit({.prompt = {1, 2, 3}, .max_new_tokens = new_tokens, .samples = 24});
    drain(scheduler);
    EXPECT_EQ(scheduler.stats().steps, new_tokens + 1);
  }
}

TEST_P(Scheduling, ALongPromptDoesNotStallThoseThatDecode) {
  const int64_t length = device().info().is_gpu ? 4200 : 600;
  const auto model = model_like("mistral", length + 1);
  Scheduler scheduler(*model, {.sequences = 2});
  Samples samples;
  scheduler.submit({.prompt = {1, 2}, .max_new_tokens = 99});
  step_into(samples, scheduler);
  const GenerationRequest request{
      .prompt = Dice(2).tokens(length), .max_new_tokens = 1, .scores_prompt = true};
  scheduler.submit(request);
  while (samples[{1, 0}].finish == Finish::not_yet) step_into(samples, scheduler);
  EXPECT_GE(samples.at({0, 0}).tokens.size(), 4);
  expect_plain_logprobs(*model, request, samples.at({1, 0}));
}

TEST_P(Scheduling, LogitsThatAreNotFiniteFailOnlyTheirOwnSample) {
  const auto model = model_like("mistral", 100);
  const Tensor& table = model->store().parameters().front().value;
  ASSERT_NE(table.data(), model->head().data());
  table.view_rows(5, 1).fill(NAN);
  Scheduler scheduler(*model, {.cache_tokens = 128});
  for (const int32_t token : {5, 6, 7, 8})
    scheduler.submit({.prompt = {1, 2, token, 3, 3, 3}, .max_new_tokens = 9, .banned_tokens = {5}});
  for (const auto& [key, sample] : drain(scheduler))
    EXPECT_EQ(sample.finish, key.first == 0 ? Finish::failed : Finish::length);
}

TEST(TextStream, EndsBeforeTheFirstStopStringAndNeverShowsPartOfIt) {
  for (int seed = 0; seed < 500; ++seed) {
    Dice dice(seed);
    const auto digits = [&](int count) {
      std::string text;
      for (int i = 0; i < count; ++i) text += " 01"[dice(3)];
      return text;
    };
    const std::vector<std::string> stops = {digits(2 + dice(5)), digits(3 + dice(5))};
    TextStream stream(nullptr, stops);
    std::string whole, shown;
    size_t end = std::string::npos;
    for (int i = 0; i < 12 && end == std::string::npos; ++i) {
      const int32_t token = std::array{0, 1, 10, 101}[dice(4)];
      whole += fmt::format(" {}", token);
      shown += stream.add(token);
      end = std::min(whole.find(stops[0]), whole.find(stops[1]));
      ASSERT_EQ(stream.has_stopped(), end != std::string::npos);
    }
    ASSERT_EQ(shown + stream.finish(), whole.substr(0, end));
  }
}

}  // namespace
}  // namespace backspool
