#include "runs/training/batches.h"

#include "framework/core/random.h"
#include "framework/engine/packed_rows.h"

namespace backspool {
namespace {

std::shared_ptr<const BatchSource> windows_of(const TokenStream& tokens, const Plan& plan,
                                              std::string_view purpose) {
  return std::make_shared<Windows>(tokens, plan.config.shape.block_size,
                                   random_key(plan.config.seed, purpose));
}

std::shared_ptr<const BatchSource> rows_of(const std::shared_ptr<const PackedExamples>& packed,
                                           const Plan& plan, std::string_view purpose,
                                           int64_t rows_in_update = 1) {
  return std::make_shared<PackedRows>(packed, random_key(plan.config.seed, purpose),
                                      rows_in_update);
}

}  // namespace

std::shared_ptr<const BatchSource> training_batches(const Plan& plan, std::string_view purpose) {
  const std::vector<double> weights = plan.config.entry_weights();
  const ConversationData* chats = plan.data.conversations.get();
  if (weights.empty() && chats != nullptr)
    return rows_of(chats->train_rows, plan, purpose, plan.config.batching().sequences());
  if (weights.empty()) return windows_of(plan.data.train, plan, purpose);
  std::shared_ptr<const BatchSource> mixed;
  double total = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] == 0) continue;
    const std::string name = fmt::format("{} {}", purpose, i);
    const auto own = chats != nullptr ? rows_of(chats->entry_rows[i], plan, name)
                                      : windows_of(plan.data.entries[i], plan, name);
    total += weights[i];
    mixed = mixed ? std::make_shared<Mixture>(own, weights[i] / total, mixed) : own;
  }
  return mixed;
}

std::shared_ptr<const BatchSource> validation_batches(const Plan& plan) {
  if (plan.data.conversations)
    return rows_of(plan.data.conversations->validation_rows, plan, "evaluation");
  return windows_of(plan.data.validation, plan, "evaluation");
}

}  // namespace backspool
