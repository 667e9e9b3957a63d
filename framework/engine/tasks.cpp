#include "framework/engine/tasks.h"

#include <algorithm>
#include <cmath>

#include "framework/core/reporting.h"
#include "framework/data/text.h"
#include "framework/engine/evaluator.h"

namespace backspool {
namespace {

std::vector<Question> read_questions(const fs::path& file, int64_t limit,
                                     Question (*parse)(const Json&)) {
  std::vector<Question> questions;
  for_each_json_line(file, [&](const Json& line) {
    questions.emplace_back(parse(line)).place = line.place();
    return std::ssize(questions) < limit;
  });
  if (questions.empty()) refuse("{} has no examples", file.string());
  return questions;
}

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

Question parse_hellaswag(const Json& line) {
  const bool is_original = line.has("endings");
  Question question;
  question.context = is_original ? without_markers(line["activity_label"].string() + ": " +
                                                   line["ctx_a"].string() + " " +
                                                   capitalized(line["ctx_b"].string()))
                                 : line["query"].string();
  const Json endings = line[is_original ? "endings" : "choices"];
  for (const Json& ending : endings.items()) {
    question.endings.push_back(is_original ? without_markers(ending.string()) : ending.string());
  }
  if (question.endings.empty()) endings.refuse_value("it must list the endings");
  const Json answer = line[is_original ? "label" : "gold"];
  const int64_t last = std::ssize(question.endings) - 1;
  question.answer = answer.is_string() ? -1 : answer.integer(0, last);
  for (int64_t i = 0; i <= last && answer.is_string(); ++i) {
    if (answer.string() == std::to_string(i)) question.answer = i;
  }
  if (question.answer < 0) answer.refuse_value("it must be the number of an ending");
  return question;
}

/// The ending's tokens are those that the whole text has beyond the context's own.
Passage passage_of(const Tokenizer& tokenizer, const Question& question,
                   const std::string& ending) try {
  const std::string& context = question.context;
  const std::vector<int32_t> whole = tokenizer.encode(context + " " + ending);
  const std::vector<int32_t> start =
      tokenizer.encode(context.substr(0, context.find_last_not_of(" \t\r\n") + 1));
  Passage passage{tokenizer.prefix(), std::ssize(whole) - std::ssize(start)};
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

std::vector<Question> read_lambada(const fs::path& file, int64_t limit) {
  return read_questions(file, limit, [](const Json& line) {
    const std::string text = line["text"].string();
    const size_t space = text.rfind(' ');
    if (space == std::string::npos) line["text"].refuse_value("it needs two words or more");
    return Question{text.substr(0, space), {text.substr(space + 1)}};
  });
}

std::vector<Question> read_hellaswag(const fs::path& file, int64_t limit) {
  return read_questions(file, limit, parse_hellaswag);
}

TaskScores score_questions(const LanguageModel& model, const Tokenizer& tokenizer,
                           const std::vector<Question>& questions, int64_t context) {
  std::vector<Passage> passages;
  for (const Question& question : questions) {
    for (const std::string& ending : question.endings) {
      const Passage& passage = passages.emplace_back(passage_of(tokenizer, question, ending));
      if (passage.scored > context)
        refuse("the ending {} is longer than the context of {}", excerpt(ending), context);
      if (std::ranges::max(passage.ids) >= model.vocab_size())
        refuse("{} has a token past the vocabulary", excerpt(question.context));
    }
  }
  const std::vector<PassageScore> scores = score_passages(model, passages, context);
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

}  // namespace backspool
