#include "runs/training/objectives.h"

#include "runs/training/batches.h"

namespace backspool {

ObjectiveMaker objective_of(const Plan& plan, NextToken::Rows rows) {
  return [&plan, rows = std::move(rows)](const LanguageModel& model, const Site& /*site*/) {
    const auto samples = [&plan](bool is_held_out, int64_t count) {
      return is_held_out ? validation_sample(plan, count) : training_sample(plan, count);
    };
    return std::make_unique<NextToken>(model, rows ? rows : training_batches(plan),
                                       plan.config.batching(), samples);
  };
}

ObjectiveMaker stand_in_objective(const TrainConfig& config, const DecoderSpec& /*spec*/,
                                  int /*ranks*/) {
  return [batching = config.batching()](const LanguageModel& model, const Site& /*site*/) {
    TokenStream zeros;
    zeros.append(std::vector<int32_t>(batching.length + 1));
    return std::make_unique<NextToken>(model, std::make_shared<Windows>(zeros, batching.length, 0),
                                       batching);
  };
}

}  // namespace backspool
