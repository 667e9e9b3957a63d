#include <algorithm>

#include "cli/commands.h"
#include "cli/training/config.h"
#include "framework/core/console.h"
#include "framework/core/error.h"

namespace backspool::cli {

CommandLine Invocation::read(const Options& options, size_t least_operands,
                             size_t most_operands) const {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool is_prompt = i > 0 && (arguments[i - 1] == "-p" || arguments[i - 1] == "--prompt" ||
                                     arguments[i - 1] == "--start");
    if (is_prompt || (arguments[i] != "--help" && arguments[i] != "-h")) continue;
    print_result(introduction + options.help());
    throw HelpShown();
  }
  CommandLine line = options.read(arguments);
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
  options.apply(line.settings);
  return line.operands;
}

TrainArguments Invocation::read_train_keys(size_t least_operands, size_t most_operands,
                                           const std::vector<Option>& extra) const {
  constexpr int kOwn = -1;
  TrainArguments result;
  TrainConfig defaults;
  Options options = defaults.options();
  options.begin_group(kOwn);
  options.add("json", &result.json, "print JSON objects");
  for (const Option& option : extra)
    options.add(option.name, option.field, option.help)
        .one_of(option.choices)
        .between(option.least, option.most);
  const CommandLine line = read(options, least_operands, most_operands);
  result.operands = line.operands;
  for (Setting setting : line.settings) {
    const Option* option = options.find(setting.key);
    if (option != nullptr) setting.key = option->name;
    if (option != nullptr && option->group == kOwn) {
      options.apply({setting});
    } else {
      result.overrides.push_back(setting);
    }
  }
  return result;
}

}  // namespace backspool::cli
