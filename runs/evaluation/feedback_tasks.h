// Scoring a model by the replies that it writes, or by the replies that it prefers.
#pragma once

#include "runs/datasets/data_spec.h"
#include "runs/evaluation/evaluation.h"

namespace backspool {

constexpr int64_t kUsualNewTokens = 512;

/// Which records to score.
struct RecordChoice {
  DataSpec data;
  std::string saved;  ///< The fingerprint of the run whose own data it is, if it is.
  bool takes_training = true, takes_held_out = true;

  /// Equal for the same records, whatever the model.
  uint64_t digest() const;
};

/// The mean reward of greedy replies.
std::function<Scores(const LanguageModel&)> prepare_generation(const EvalOptions& options,
                                                               const ModelSource& source,
                                                               const RecordChoice& records);

/// How often the model prefers a pair's chosen reply, or prefers it more than any reference does.
std::function<Scores(const LanguageModel&, const LanguageModel* reference)> prepare_pairs(
    const EvalOptions& options, const ModelSource& source, const RecordChoice& records);

}  // namespace backspool
