#include <algorithm>

#include "cli/commands.h"
#include "cli/console.h"
#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "runs/settings/help.h"
#include "runs/training/config.h"

namespace backspool::cli {

CommandLine Invocation::read(const Options& options, size_t least_operands,
                             size_t most_operands) const {
  static const std::set<std::string_view> kTextOptions = {"-p", "--prompt", "--start", "--stop",
                                                          "--system"};
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool is_text = i > 0 && kTextOptions.contains(arguments[i - 1]);
    if (is_text || (arguments[i] != "--help" && arguments[i] != "-h")) continue;
    print_result(std::ranges::count(arguments, "--json") > 0
                     ? help_as_json(options, unused)
                     : introduction + help_for(options, Spelling::flags, unused));
    throw HelpShown();
  }
  CommandLine line = split_arguments(options, arguments, least_operands, most_operands);
  if (line.operands.size() > most_operands) {
    refuse("{} was not expected; usage: backspool {}", excerpt(line.operands[most_operands]),
           usage);
  }
  if (line.operands.size() < least_operands)
    refuse("an argument is missing; usage: backspool {}", usage);
  return line;
}

std::vector<std::string> Invocation::parse(Options& options, size_t least_operands,
                                           size_t most_operands) const {
  const CommandLine line = read(options, least_operands, most_operands);
  // Of other options the last counts, but whoever names two models expects both.
  const Option* model = options.find("model");
  std::set<std::vector<std::string>> models;
  for (const Setting& setting : line.settings) {
    if (model != nullptr && options.find(setting.key) == model) models.insert(setting.values);
  }
  if (models.size() > 1) refuse("this command takes one model; give -m once");
  options.apply(line.settings);
  return line.operands;
}

TrainArguments Invocation::read_train_keys(size_t least_operands, size_t most_operands,
                                           const Options& own) const {
  TrainArguments result;
  TrainConfig defaults;
  Options options = defaults.options();
  options.add("json", &result.json, "print JSON objects");
  for (const Option& option : own.all()) options.add(option);
  const CommandLine line = read(options, least_operands, most_operands);
  result.operands = line.operands;
  for (Setting setting : line.settings) {
    const Option* option = options.find(setting.key);
    if (option != nullptr) setting.key = option->name;
    if (setting.key == "json" || own.find(setting.key) != nullptr) {
      options.apply({setting});
    } else {
      result.overrides.push_back(setting);
    }
  }
  return result;
}

}  // namespace backspool::cli
