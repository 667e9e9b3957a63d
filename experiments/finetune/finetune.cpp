// Loads a model from the hub, fine-tunes it on a text for a few steps, and generates from both.
// Usage: finetune TEXT [MODEL [PROMPT]]
#include <backspool.h>

using namespace backspool;

class Printer : public Observer {
  void on_note(std::string_view line) override { fmt::print(stderr, "{}\n", line); }
  void on_step(const StepMetrics& step) override {
    fmt::print(stderr, "iter {}: loss {:.4f}\n", step.iter, step.loss);
  }
};

int main(int argc, char** argv) try {
  if (argc < 2) refuse("usage: finetune TEXT [MODEL [PROMPT]]");
  const std::string text = argv[1], base = argc > 2 ? argv[2] : "distilbert/distilgpt2";
  const std::string prompt = argc > 3 ? argv[3] : "The";
  Printer printer;

  const auto show = [&](const char* label, const Model& model) {
    const Completions result = model.generate(prompt, {{"max_new_tokens", 30}, {"temperature", 0}});
    const double loss = evaluate(model, {{"data", text}, {"limit", 512}, {"context", 128}})["loss"];
    fmt::print("{} (loss {:.4f}): {}{}\n", label, loss, prompt, result.samples[0].text);
  };

  show("Before", load(base, {}, {&printer}));
  const FinishedRun run = train({{"init_from", base},
                                 {"dataset", text},
                                 {"out_dir", "out/finetune"},
                                 {"overwrite", true},
                                 {"block_size", 128},
                                 {"batch_size", 2},
                                 {"learning_rate", 1e-4},
                                 {"max_iters", 8},
                                 {"log_interval", 1},
                                 {"eval_iters", 1},
                                 {"checkpoint_interval", 0}},
                                {&printer});
  show("After", load(run.out_dir));
} catch (const std::exception& error) {
  fmt::print(stderr, "finetune: {}\n", error.what());
  return 1;
}
