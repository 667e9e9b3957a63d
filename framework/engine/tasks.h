// LAMBADA, HellaSwag and other multiple choices, scored as lm-evaluation-harness scores them.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "framework/data/format.h"
#include "framework/engine/evaluator.h"
#include "framework/tokenizer/tokenizer.h"

namespace backspool {

/// A context and its possible endings.
struct Question {
  std::string context;
  std::vector<std::string> endings;
  int64_t answer = 0;
  std::string place;  ///< For messages.
  /// A space joins each ending to the context. With this, only where neither has white space there.
  bool may_bring_space = false;
};

/// The first `limit` records of the files, in any format that has records.
std::vector<Question> read_questions(const std::vector<DataFile>& files, int64_t limit,
                                     const std::function<Question(const Json&)>& parse);
Question parse_lambada(const Json& text);
Question parse_hellaswag(const Json& record);
Question parse_choices(const Json& record);

struct TaskScores {
  double greedy_accuracy = 0;  ///< Greedy decoding gives the right ending.
  double perplexity = 0;       ///< Of the right ending as a whole.
  double accuracy = 0;         ///< The right ending is the likeliest.
  double accuracy_norm = 0;    ///< It is the likeliest for each of its characters.
};

/// Each example begins with `bos`, unless that is -1.
TaskScores score_questions(const LanguageModel& model, const Tokenizer& tokenizer,
                           const std::vector<Question>& questions, int64_t context, int32_t bos,
                           Divergence* divergence = nullptr);

/// Of an accuracy: the examples' sample deviation over the root of their number. NaN for just one.
double standard_error(double accuracy, int64_t examples);

}  // namespace backspool
