#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "cli/command_line.h"

namespace backspool::cli {

/// Thrown once help has been printed.
struct HelpShown {};

/// The arguments of a command that takes a training config's keys.
struct TrainArguments {
  Settings overrides;
  std::vector<std::string> operands;
  bool json = false;
};

/// A command's arguments.
struct Invocation {
  std::string_view usage;
  std::string introduction;
  std::vector<std::string> arguments;
  /// The headings of options that are accepted but have no effect, which --help leaves out.
  std::set<std::string> unused;

  /// Splits them, and refuses a number of operands outside the range. Answers --help.
  CommandLine read(const Options& options, size_t least_operands, size_t most_operands) const;
  /// The same, applying the settings. Returns the operands.
  std::vector<std::string> parse(Options& options, size_t least_operands = 0,
                                 size_t most_operands = 0) const;
  /// `own` are the command's own options, which are applied, like --json.
  TrainArguments read_train_keys(size_t least_operands, size_t most_operands,
                                 const Options& own = {}) const;
};

void train_command(const Invocation& invocation);
void sample_command(const Invocation& invocation);
void chat_command(const Invocation& invocation);
void serve_command(const Invocation& invocation);
void eval_command(const Invocation& invocation);
void sweep_command(const Invocation& invocation);
void prepare_command(const Invocation& invocation);
void export_command(const Invocation& invocation);
void tokenize_command(const Invocation& invocation);
void info_command(const Invocation& invocation);
void bench_command(const Invocation& invocation);
void check_fpga_command(const Invocation& invocation);

}  // namespace backspool::cli
