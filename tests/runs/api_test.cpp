// The verbs of backspool.h, as a program that embeds them uses them.
#include <gmock/gmock.h>
#include <omp.h>

#include <csignal>
#include <future>

#include "backspool.h"
#include "framework/io/files.h"
#include "framework/io/safetensors.h"
#include "tests/support/compare.h"
#include "tests/support/devices.h"
#include "tests/support/files.h"

namespace backspool {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr const char *kLlama = "tests/fixtures/models/llama", *kGpt2 = "tests/fixtures/models/gpt2";

/// Keeps what it hears, and asks for a stop after `stop_after` steps or pieces of text.
struct Recorder : Observer {
  void on_note(std::string_view line) override { notes += std::string(line) + "\n"; }
  void on_step(const StepMetrics& metrics) override {
    losses.push_back(metrics.loss);
    count();
  }
  void on_evaluation(const EvaluationMetrics& metrics) override { steps.push_back(metrics.step); }
  void on_text(int64_t /*sample*/, std::string_view piece) override {
    text += piece;
    count();
  }
  void count() {
    if (--stop_after == 0) source.request_stop();
  }
  Control control() { return {this, source.get_token()}; }

  int stop_after = -1;
  std::stop_source source;
  std::string notes, text;
  std::vector<float> losses;
  std::vector<int64_t> steps;
};

class Api : public DeviceTest {
 protected:
  Api() {
    std::string text;
    for (int i = 0; i < 600; ++i) text += fmt::format("café {} ", i * i % 17);
    write_file(path("text.txt"), text);
  }

  std::string path(const std::string& name) const { return folder_.path() / name; }
  Settings on_device() const { return {{"device", GetParam()}, {"dtype", "float32"}}; }
  Settings tiny(const std::string& out_dir, const Settings& more = {}) const {
    Settings all = {{"dataset", path("text.txt")},
                    {"out_dir", path(out_dir)},
                    {"n_layer", 2},
                    {"n_head", 2},
                    {"n_embd", 16},
                    {"block_size", 16},
                    {"batch_size", 4},
                    {"dropout", 0.1},
                    {"learning_rate", 1e-2},
                    {"max_iters", 20},
                    {"log_interval", 1},
                    {"eval_interval", 10},
                    {"eval_iters", 2}};
    for (const Settings& part : {on_device(), more})
      all.insert(all.end(), part.begin(), part.end());
    return all;
  }
  std::vector<float> losses_of(const Settings& settings) const {
    Recorder recorder;
    train(settings, recorder.control());
    return recorder.losses;
  }
  /// A CPU repeats to the bit. A GPU times its choice of products.
  testing::AssertionResult same(const std::vector<float>& a, const std::vector<float>& b) const {
    return all_close(a, b, GetParam() == "cpu" ? 0 : 1e-4, 0);
  }

 private:
  TempFolder folder_;
};
TEST_ON_EVERY_DEVICE(Api);

TEST_P(Api, LogitsAreThoseOfTransformers) {
  for (const char* name : {kLlama, kGpt2}) {
    const SafetensorsReader file(name, "expected");
    const auto stored = [&](const std::string& key, size_t count) {
      std::vector<float> values(count);
      file.entries().at(key).bytes.copy(reinterpret_cast<char*>(values.data()), 4 * count);
      return values;
    };
    const Model model = load(name, on_device());
    const std::vector<float> ids = stored("ids", 13);
    EXPECT_TRUE(all_close(model.logits({ids.begin(), ids.end()}),
                          stored("logits", 13 * model.vocab_size()), 1e-4, 1e-4));
    EXPECT_THROW(model.logits({1, 37}), InputError);
    EXPECT_THROW(model.encode("a"), InputError);
  }
}

TEST_P(Api, AWholeJobPrintsNothingAndLeavesTheProcessAsItWas) {
  struct Watcher : Recorder {
    void on_train_begin() override { handler = std::signal(SIGINT, SIG_DFL); }
    sighandler_t handler = SIG_ERR;
  } recorder;
  const sighandler_t earlier = std::signal(SIGINT, SIG_DFL);
  const int threads = omp_get_max_threads();
  testing::internal::CaptureStdout();
  testing::internal::CaptureStderr();
  const FinishedRun run = train(tiny("run", {{"threads", threads + 1}}), recorder.control());
  const Model model = load(run.out_dir, on_device());
  const Completions drawn = model.generate("café", {{"k", 12}, {"seed", 1}}, recorder.control());
  const double loss = evaluate(model)["loss"];
  EXPECT_EQ(testing::internal::GetCapturedStdout() + testing::internal::GetCapturedStderr(), "");
  EXPECT_EQ(recorder.handler, SIG_DFL);
  EXPECT_EQ(omp_get_max_threads(), threads);
  std::signal(SIGINT, earlier);

  EXPECT_EQ(run.step, 20);
  EXPECT_THAT(recorder.notes, HasSubstr("parameters"));
  EXPECT_THAT(recorder.steps, ElementsAre(0, 10, 20));
  EXPECT_LT(recorder.losses.back(), 0.75 * recorder.losses[0]);
  EXPECT_NEAR(loss, run.best_val_loss, 0.2);
  EXPECT_NEAR(evaluate(run.out_dir, on_device())["loss"], loss, 1e-5);
  EXPECT_EQ(drawn.prompt_ids, model.encode("café"));
  EXPECT_EQ(drawn.samples[0].text, model.decode(drawn.samples[0].ids));
  EXPECT_EQ(drawn.samples[0].text, recorder.text);
}

TEST_P(Api, AStopSavesTheRunAndDoesNotReachTheNext) {
  Recorder first;
  first.stop_after = 5;
  EXPECT_THROW(train(tiny("stopped"), first.control()), Stopped);
  ASSERT_LT(first.losses.size(), 10);
  const std::vector<float> whole = losses_of(tiny("whole"));
  for (const float loss : losses_of(tiny("stopped", {{"resume", true}})))
    first.losses.push_back(loss);
  EXPECT_EQ(whole.size(), 20);
  EXPECT_TRUE(same(first.losses, whole));
}

TEST_P(Api, AStopEndsGenerationAndEvaluation) {
  const Model model = load(train(tiny("run")).out_dir, on_device());
  Recorder recorder;
  recorder.stop_after = 3;
  EXPECT_EQ(model.generate("c", {{"k", 50}}, recorder.control()).samples[0].ids.size(), 3);
  EXPECT_THROW(evaluate(model, {}, recorder.control()), Stopped);
  EXPECT_EQ(model.generate("c", {{"k", 50}}).samples[0].ids.size(), 50);
}

TEST_P(Api, PromptsGiveTheSameTogetherAloneAndStreamed) {
  write_file(path("chat.jinja"), "{% for m in messages %}{{ m.content }} {% endfor %}");
  Settings settings = on_device();
  settings.insert(settings.end(), {{"k", 12}, {"seed", 1}, {"chat_template", path("chat.jinja")}});
  const Model model = load(train(tiny("run")).out_dir, settings);
  const std::vector<ChatMessage> chat = {{"user", "café"}, {"user", "4"}};
  const std::vector<Prompt> prompts = {chat, model.encode("1"), "caf",
                                       JsonChat{R"([{"role": "user", "content": "9"}])"}};
  const std::vector<Completions> all = model.generate_all(prompts);
  ASSERT_EQ(all.size(), 4);
  EXPECT_EQ(model.decode(all[0].prompt_ids), "café 4 ");
  EXPECT_EQ(all[0].samples[0].ids, model.chat(chat).samples[0].ids);
  EXPECT_EQ(all[2].samples[0].ids, model.generate("caf", {{"seed", 3}}).samples[0].ids);

  Recorder stopped;
  stopped.source.request_stop();
  for (size_t i = 0; i < prompts.size(); ++i) {
    CompletionStream stream = model.stream(prompts[i], {{"seed", 1 + i}});
    EXPECT_THROW(stream.next(stopped.control()), Stopped);
    std::string text;
    while (const auto piece = stream.next()) text += *piece;
    EXPECT_EQ(text, all[i].samples[0].text);
    EXPECT_EQ(stream.result().samples[0].ids.size(), 12);
  }
  EXPECT_THAT(([&] {
                model.generate_all({"c", "?"});
              }),
              ThrowsMessage<InputError>(HasSubstr("prompt 2")));
}

TEST_P(Api, RunsGiveWhatEachGivesAloneAfterOrBesideAnother) {
  const Settings other = {
      {"model", "llama"}, {"optimizer", "sgd"}, {"offload", "host"}, {"seed", 2}};
  const std::vector<float> a = losses_of(tiny("a")), b = losses_of(tiny("b", other));
  EXPECT_TRUE(same(losses_of(tiny("a_again")), a));
  auto beside = std::async(std::launch::async, [&] { return losses_of(tiny("b_beside", other)); });
  EXPECT_TRUE(same(losses_of(tiny("a_beside")), a));
  EXPECT_TRUE(same(beside.get(), b));
  EXPECT_TRUE(device().uses_graphs());
}

TEST_P(Api, ModelsGiveWhatEachGivesAloneBesideAnother) {
  const auto draw = [](const Model& model) {
    return model.generate_from_ids({3, 1, 4}, {{"k", 60}, {"seed", 7}, {"ignore_eos", true}})
        .samples[0]
        .logprobs;
  };
  const std::vector alone = {draw(load(kLlama, on_device())), draw(load(kGpt2, on_device()))};
  const std::vector models = {load(kLlama, on_device()), load(kGpt2, on_device())};
  std::vector<std::future<std::vector<float>>> together(6);
  for (size_t i = 0; i < together.size(); ++i)
    together[i] = std::async(std::launch::async, draw, models[i % 2]);
  for (size_t i = 0; i < together.size(); ++i) EXPECT_TRUE(same(together[i].get(), alone[i % 2]));
}

TEST_P(Api, ASweepGivesTheRunsThatTrainGives) {
  write_file(path("grid.yaml"), "sweep: {n_embd: [8]}\nsample: {k: 5}");
  const SweepResults results = sweep(path("grid.yaml"), tiny("grid", {{"n_embd", {"8", "16"}}}));
  EXPECT_THAT(results.axes, ElementsAre("n_embd"));
  ASSERT_EQ(results.rows.size(), 2);
  EXPECT_EQ(results.rows[1].status, "ok");
  EXPECT_NEAR(results.rows[1].best_val_loss, train(tiny("run")).best_val_loss, 1e-4);
}

TEST_P(Api, BadSettingsAreNamed) {
  EXPECT_THAT(
      [&] {
        train(tiny("run", {{"n_layers", 3}}));
      },
      ThrowsMessage<InputError>(HasSubstr("n_layers")));
  EXPECT_THAT(
      [] {
        load(kLlama, {{"dtype", "int3"}});
      },
      ThrowsMessage<InputError>(HasSubstr("int3")));
}

}  // namespace
}  // namespace backspool
