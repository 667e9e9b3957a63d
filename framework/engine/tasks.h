// LAMBADA and HellaSwag, scored as lm-evaluation-harness scores them.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "framework/data/tokenizer/tokenizer.h"
#include "framework/nn/language_model.h"

namespace backspool {

/// A context and its possible endings, each of which is joined to it by a space.
struct Question {
  std::string context;
  std::vector<std::string> endings;
  int64_t answer = 0;
  std::string place;  ///< For messages.
};

/// Both read JSON Lines, at most `limit` of them.
std::vector<Question> read_lambada(const fs::path& file, int64_t limit);
std::vector<Question> read_hellaswag(const fs::path& file, int64_t limit);

struct TaskScores {
  double greedy_accuracy = 0;  ///< Greedy decoding gives the right ending.
  double perplexity = 0;       ///< Of the right ending as a whole.
  double accuracy = 0;         ///< The right ending is the likeliest.
  double accuracy_norm = 0;    ///< It is the likeliest for each of its characters.
};

TaskScores score_questions(const LanguageModel& model, const Tokenizer& tokenizer,
                           const std::vector<Question>& questions, int64_t context);

}  // namespace backspool
