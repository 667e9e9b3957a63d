#include "cli/command_line.h"

#include <algorithm>

#include "framework/core/error.h"
#include "framework/io/text.h"

namespace backspool::cli {
namespace {

/// A word that is not an option.
struct BareWord {
  std::string text;
  std::optional<size_t> list;    ///< The setting whose values it follows, if that is a list,
  bool is_after_equals = false;  ///< and whether that was written as --key=value.
};

/// From the last word back, those after a list become operands only as far as the command needs
/// them, or has room for them and they look meant so.
void place_words(std::vector<BareWord> words, size_t least_operands, size_t most_operands,
                 CommandLine& line) {
  size_t operands = std::ranges::count_if(words, [](const BareWord& word) { return !word.list; });
  for (const bool is_by_looks : {true, false}) {
    for (auto word = words.rbegin(); word != words.rend(); ++word) {
      const bool looks_meant =
          word->is_after_equals || word->text.ends_with(".yaml") || word->text.ends_with(".yml");
      if (word->list &&
          (is_by_looks ? looks_meant && operands < most_operands : operands < least_operands)) {
        word->list.reset();
        ++operands;
      }
    }
  }
  for (BareWord& word : words)
    (word.list ? line.settings[*word.list].values : line.operands).push_back(std::move(word.text));
}

}  // namespace

CommandLine split_arguments(const Options& options, const std::vector<std::string>& arguments,
                            size_t least_operands, size_t most_operands) {
  CommandLine line;
  std::vector<BareWord> words;
  std::optional<size_t> list;
  bool has_equals = false;
  for (auto next = arguments.begin(); next != arguments.end();) {
    const std::string& word = *next++;
    if (word == "--") {
      while (next != arguments.end()) words.push_back({*next++});
      break;
    }
    if (word.size() < 2 || word[0] != '-') {
      words.push_back({word, list, has_equals});
      continue;
    }
    const size_t dashes = word[1] == '-' ? 2 : 1;
    const bool is_joined = dashes == 1 && word.size() > 2 &&
                           std::isdigit(static_cast<unsigned char>(word[2])) != 0;  // -n4
    const size_t end = is_joined ? 2 : std::min(word.find('='), word.size());
    Setting setting{word.substr(dashes, end - dashes)};
    const Option* option = options.is_ignored(setting.key) ? nullptr : &options.at(setting.key);
    const bool has_next = next != arguments.end();
    if (end < word.size()) {
      setting.values = {word.substr(is_joined ? end : end + 1)};
    } else if (option == nullptr
                   ? !has_next || next->starts_with('-')
                   : option->is_flag() &&
                         !(has_next && (parse_boolean(*next) ||
                                        std::ranges::count(option->choices, lowered(*next)) > 0))) {
      setting.values = {"true"};
    } else if (has_next) {
      setting.values = {*next++};
    } else {
      refuse("{} needs a value", word);
    }
    const auto earlier = std::ranges::find(line.settings, option,
                                           [&](const Setting& s) { return options.find(s.key); });
    list.reset();
    has_equals = end < word.size();
    if (option != nullptr && option->is_list()) list = earlier - line.settings.begin();
    if (list && earlier != line.settings.end()) {
      earlier->values.push_back(setting.values[0]);
    } else {
      line.settings.push_back(std::move(setting));
    }
  }
  place_words(std::move(words), least_operands, most_operands, line);
  return line;
}

}  // namespace backspool::cli
