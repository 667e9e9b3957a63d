#include "framework/engine/tasks.h"

#include <algorithm>
#include <cmath>

#include "framework/core/reporting.h"
#include "framework/data/records.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

/// HellaSwag's WikiHow part has markers in brackets.
std::string without_markers(std::string_view source) {
  std::string text = replaced(trimmed(source), " [title]", ". ");
  for (size_t open = 0; (open = text.find('[', open)) != std::string::npos;) {
    const size_t close = text.find_first_of("]\n", open);
    if (close == std::string::npos) break;
    if (text[close] == ']') {
      text.erase(open, close + 1 - open);
    } else {
      open = close;
    }
  }
  return replaced(text, "  ", " ");
}

std::string capitalized(std::string text) {
  for (size_t i = 0; i < text.size(); ++i) {
    const auto c = static_cast<unsigned char>(text[i]);
    text[i] = static_cast<char>(i == 0 ? std::toupper(c) : std::tolower(c));
  }
  return text;
}

/// A cell of a CSV file holds its list as JSON.
std::vector<std::string> endings_in(const Json& value) {
  if (value.is_string() && !value.string().starts_with('['))
    value.refuse_value("it must list the endings, as in [\"a\", \"b\"]");
  const Json list = value.is_string() ? Json::parse(value.string(), value.place()) : value;
  std::vector<std::string> endings;
  for (const Json& ending : list.items()) endings.push_back(ending.string());
  if (endings.empty()) value.refuse_value("it must list the endings");
  return endings;
}

int64_t answer_in(const Json& value, int64_t endings) {
  if (!value.is_string()) return value.integer(0, endings - 1);
  for (int64_t i = 0; i < endings; ++i) {
    // A table's column of numbers with a gap in it is saved as floats.
    const std::string text(trimmed(value.string()));
    if (text == std::to_string(i) || text == fmt::format("{}.0", i)) return i;
  }
  value.refuse_value("it must be the number of an ending, from 0");
}

Question parse_query(const Json& line) {
  Question question{line.in_any_case("query").string(), endings_in(line.in_any_case("choices"))};
  question.answer = answer_in(line.in_any_case("gold"), std::ssize(question.endings));
  return question;
}

/// The ending's tokens are those that the whole text has beyond the context's own.
Passage passage_of(const Tokenizer& tokenizer, const Question& question, const std::string& ending,
                   int32_t bos) try {
  constexpr std::string_view kSpace = " \t\r\n";
  const std::string& context = question.context;
  const size_t end = context.find_last_not_of(kSpace) + 1;
  const bool is_spaced = question.may_bring_space &&
                         (end == 0 || end < context.size() || ending.find_first_of(kSpace) == 0);
  const std::vector<int32_t> whole = tokenizer.encode(context + (is_spaced ? "" : " ") + ending);
  const std::vector<int32_t> start = tokenizer.encode(context.substr(0, end));
  Passage passage{.scored = std::ssize(whole) - std::ssize(start)};
  if (bos >= 0 && (start.empty() || start[0] != bos))
    passage.ids = tokenizer.prefix().empty() ? std::vector{bos} : tokenizer.prefix();
  if (start.empty() && passage.ids.empty() && tokenizer.eos() >= 0) passage.ids = {tokenizer.eos()};
  passage.ids.insert(passage.ids.end(), start.begin(), start.end());
  if (passage.ids.empty() || passage.scored <= 0) refuse("the example has no context or no ending");
  passage.ids.insert(passage.ids.end(), whole.end() - passage.scored, whole.end());
  return passage;
} catch (const InputError& error) {
  refuse("{}: {}; remove the line", question.place, error.what());
}

double characters_in(std::string_view text) {
  return static_cast<double>(
      std::ranges::count_if(text, [](char c) { return (c & 0xc0) != 0x80; }));
}

}  // namespace

std::vector<Question> read_questions(const std::vector<DataFile>& files, int64_t limit,
                                     const std::function<Question(const Json&)>& parse) {
  std::vector<Question> questions;
  for (const DataFile& file : files) {
    if (std::ssize(questions) == limit) break;
    for_each_record(file, [&](const Json& record) {
      questions.emplace_back(parse(record)).place = record.place();
      return std::ssize(questions) < limit;
    });
  }
  return questions;
}

Question parse_lambada(const Json& text) {
  std::string words = text.string();
  words.erase(words.find_last_not_of(" \t\r\n") + 1);
  const size_t space = words.rfind(' ');
  if (space == std::string::npos) text.refuse_value("it needs two words or more");
  return {words.substr(0, space), {words.substr(space + 1)}};
}

Question parse_hellaswag(const Json& record) {
  if (!record.in_any_case("endings") && !record.has("endings")) return parse_query(record);
  Question question{without_markers(record.in_any_case("activity_label").string() + ": " +
                                    record.in_any_case("ctx_a").string() + " " +
                                    capitalized(record.in_any_case("ctx_b").string())),
                    endings_in(record.in_any_case("endings"))};
  for (std::string& ending : question.endings) ending = without_markers(ending);
  question.answer = answer_in(record.in_any_case("label"), std::ssize(question.endings));
  return question;
}

Question parse_choices(const Json& record) {
  Question question = parse_query(record);
  if (std::ranges::count(question.endings, "") > 0)
    record.in_any_case("choices").refuse_value("none may be empty");
  question.may_bring_space = true;
  return question;
}

TaskScores score_questions(const LanguageModel& model, const Tokenizer& tokenizer,
                           const std::vector<Question>& questions, int64_t context, int32_t bos,
                           Divergence* divergence) {
  std::vector<Passage> passages;
  for (const Question& question : questions) {
    for (const std::string& ending : question.endings) {
      const Passage& passage = passages.emplace_back(passage_of(tokenizer, question, ending, bos));
      if (passage.scored > context)
        refuse("the ending {} is longer than the context of {}", excerpt(ending), context);
      if (std::ranges::max(passage.ids) >= model.vocab_size())
        refuse("{} has a token past the vocabulary", excerpt(question.context));
    }
  }
  const std::vector<PassageScore> scores =
      score_passages(model, passages, context, bos, divergence);
  TaskScores sums;
  const PassageScore* own = scores.data();
  for (const Question& question : questions) {
    const auto per_character = [&](int64_t i) {
      return own[i].loss / characters_in(question.endings[i]);
    };
    int64_t best = 0, best_norm = 0;
    for (int64_t i = 1; i < std::ssize(question.endings); ++i) {
      if (own[i].loss < own[best].loss) best = i;
      if (per_character(i) < per_character(best_norm)) best_norm = i;
    }
    sums.greedy_accuracy += own[question.answer].is_greedy ? 1 : 0;
    sums.perplexity += own[question.answer].loss;
    sums.accuracy += best == question.answer ? 1 : 0;
    sums.accuracy_norm += best_norm == question.answer ? 1 : 0;
    own += question.endings.size();
  }
  const auto count = static_cast<double>(questions.size());
  return {sums.greedy_accuracy / count, std::exp(sums.perplexity / count), sums.accuracy / count,
          sums.accuracy_norm / count};
}

double standard_error(double accuracy, int64_t examples) {
  return examples > 1 ? std::sqrt(accuracy * (1 - accuracy) / static_cast<double>(examples - 1))
                      : NAN;
}

}  // namespace backspool
