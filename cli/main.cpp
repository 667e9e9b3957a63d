// Finds the command, and turns its errors into one line and an exit status.
#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "cli/commands.h"
#include "cli/console.h"
#include "cli/signals.h"
#include "framework/core/reporting.h"
#include "framework/distributed/world.h"
#include "framework/io/text.h"
#include "runs/settings/hints.h"

namespace backspool::cli {
namespace {

struct Command {
  std::string_view name, summary, usage, example;
  void (*run)(const Invocation&);
  bool takes_ranks = true;
};

constexpr std::array kCommands = {
    Command{"train", "Train a model from a config", "train [CONFIG.yaml] [--key=value ...]",
            "train configs/shakespeare_char_cpu.yaml --max_iters=500", train_command},
    Command{"sample", "Continue a prompt", "sample -m MODEL [-p TEXT | -f FILE] [options]",
            "sample -m openai-community/gpt2 -p 'Once upon a time' -k 100", sample_command},
    Command{"chat", "Talk with a model", "chat -m MODEL [--system TEXT] [options]",
            "chat -m HuggingFaceTB/SmolLM2-135M-Instruct", chat_command},
    Command{"serve", "Answer OpenAI's API", "serve -m MODEL [--host HOST] [--port PORT] [options]",
            "serve -m HuggingFaceTB/SmolLM2-135M-Instruct --port 8000", serve_command},
    Command{"eval", "Score checkpoints on text or on a task",
            "eval -m MODEL [-m MODEL ...] [--data FILE] [options]",
            "eval -m openai-community/gpt2 --task lambada --data lambada_test.jsonl", eval_command},
    Command{"sweep", "Train every combination of some keys, and write a report",
            "sweep SWEEP.yaml [--key=value ...]", "sweep configs/exp1_depth.yaml --n_layer=2,4",
            sweep_command, false},
    Command{"prepare", "Turn text into token files", "prepare INPUT... --tokenizer T -o DIR",
            "prepare 'corpus/*.jsonl' --tokenizer openai-community/gpt2 -o tokens", prepare_command,
            false},
    Command{"export", "Write a model folder or a GGUF file, with any adapter merged",
            "export -m MODEL -o PATH [--weights TYPE]",
            "export -m out/run -o model.gguf --weights q8_0", export_command, false},
    Command{"tokenize", "Turn text into ids, or back",
            "tokenize -m MODEL [-p TEXT | -f FILE] [options]",
            "tokenize -m openai-community/gpt2 -p 'Hello world'", tokenize_command},
    Command{"info", "Show the devices, or a model's shape and memory",
            "info [MODEL | CONFIG.yaml] [--key=value ...]",
            "info configs/gpt2_124m.yaml --batch_size=8", info_command},
    Command{"bench", "Measure speed on random weights",
            "bench train|infer|serve WORKLOAD [options]", "bench train char-cpu --profile",
            bench_command},
    Command{"check-fpga", "Compare an FPGA binary's results with the host's", "check-fpga [XCLBIN]",
            "check-fpga emulated", check_fpga_command, false},
};

void print_overview() {
  std::string text =
      "Backspool trains and runs language models.\n\nUsage: backspool COMMAND [options]\n\n";
  for (const Command& command : kCommands) {
    text += fmt::format("  {:<11} {}\n  {:<11}   backspool {}\n", command.name, command.summary, "",
                        command.example);
  }
  print_result(text + "\n`backspool COMMAND --help` lists a command's options.\n");
}

void dispatch(std::vector<std::string> arguments) {
  if (arguments.empty()) refuse("name a command; `backspool --help` lists them");
  if (arguments[0] == "help" && arguments.size() > 1) arguments = {arguments[1], "--help"};
  const std::string name = arguments[0];
  if (name == "--help" || name == "-h" || name == "help") return print_overview();
  if (name == "--version") return print_result("backspool " BACKSPOOL_VERSION "\n");
  std::vector<std::string> names;
  for (const Command& command : kCommands) {
    names.emplace_back(command.name);
    if (command.name != name) continue;
    if (!command.takes_ranks && placement().size > 1)
      refuse("{} is one process; run it without mpirun", name);
    return command.run({command.usage,
                        fmt::format("{}.\n\nUsage:   backspool {}\nExample: backspool {}\n\n",
                                    command.summary, command.usage, command.example),
                        {arguments.begin() + 1, arguments.end()}});
  }
  const std::string advice = suggestion(name, names);
  refuse("unknown command {}{}", excerpt(name),
         advice.empty() ? "; `backspool --help` lists them" : advice);
}

int report(std::string_view message, int status) {
  std::signal(SIGPIPE, SIG_IGN);  // The status counts even if no one reads the message.
  if (claim_report()) {
    silence_console(false);
    print_note("backspool: " + replaced(message, "\n", "\\n"));
  }
  leave_world(status);
  return status;
}

/// The main thread is stuck, so this ends the process as a kill would. Were it freed instead, it
/// might save what a broken transfer left.
void report_lost_ranks(const std::string& message) {
  std::fputs(("backspool: " + message + "\n").c_str(), stderr);
  std::_Exit(1);
}

}  // namespace

}  // namespace backspool::cli

int main(int argc, char** argv) {
  using namespace backspool;
  std::signal(SIGXFSZ, SIG_IGN);  // A file size limit is then an error like a full disk.
  cli::Console console;
  const ControlScope scope({&console, cli::stop_by_signal()});
  try {
    join_world(cli::report_lost_ranks);
    cli::silence_console(placement().rank > 0);
    cli::dispatch({argv + 1, argv + argc});
  } catch (const cli::HelpShown&) {  // That is all that was asked for.
  } catch (const Stopped& error) {
    return cli::report(error.what(), 128 + cli::stopping_signal());
  } catch (const InputError& error) {
    return cli::report(error.what(), 2);
  } catch (const fs::filesystem_error& error) {
    const std::optional<std::string> refusal = refusal_for(error);
    return cli::report(refusal.value_or(error.what()), refusal ? 2 : 1);
  } catch (const std::bad_alloc&) {
    return cli::report("the host is out of memory", 1);
  } catch (const std::exception& error) {
    return cli::report(error.what(), 1);
  }
  leave_world(0);
}
