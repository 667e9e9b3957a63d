#include "runs/training/batches.h"

#include "framework/core/random.h"
#include "framework/engine/packed_rows.h"
#include "framework/engine/packed_updates.h"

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

/// The training rows, where an update is a number of rows.
std::shared_ptr<const BatchSource> training_rows(const Plan& plan, std::string_view purpose) {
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

/// The training examples, in an order that depends on neither `block_size` nor `batch_size`.
ExampleOrder training_order(const Plan& plan, std::string_view purpose, int64_t per_update) {
  const std::vector<double> weights = plan.config.entry_weights();
  const ConversationData& chats = *plan.data.conversations;
  if (weights.empty())
    return in_epochs(chats.train.examples, random_key(plan.config.seed, purpose), per_update);
  ExampleOrder mixed;
  double total = 0;
  auto end = chats.train.examples.begin();
  for (size_t i = 0; i < weights.size(); ++i) {
    const auto first = end;
    for (const Examples& row : chats.entry_rows[i]->rows) end += std::ssize(row);
    if (weights[i] == 0) continue;
    const ExampleOrder own =
        in_epochs({first, end}, random_key(plan.config.seed, fmt::format("{} {}", purpose, i)));
    total += weights[i];
    mixed = [own, rest = mixed, share = weights[i] / total](int64_t place) {
      const auto [is_own, number] = Mixture::locate(place, share);
      return is_own ? own(number) : rest(number);
    };
  }
  return mixed;
}

std::shared_ptr<const BatchSource> first_of(const ExampleOrder& order, int64_t count,
                                            const Plan& plan) {
  Examples examples(count);
  for (int64_t i = 0; i < count; ++i) examples[i] = order(i);
  const auto packed = std::make_shared<PackedExamples>(examples, plan.config.shape.block_size, 0);
  return rows_of(packed, plan, "evaluation");
}

}  // namespace

std::shared_ptr<const BatchSource> training_batches(const Plan& plan) {
  if (!plan.packs_updates()) return training_rows(plan, "batches");
  const int64_t per_update = plan.config.batching().sequences();
  return std::make_shared<PackedUpdates>(training_order(plan, "batches", per_update), per_update,
                                         plan.config.shape.block_size);
}

std::shared_ptr<const BatchSource> training_sample(const Plan& plan, int64_t count) {
  if (!plan.packs_updates()) return training_rows(plan, "evaluation");
  count = std::min(count, std::ssize(plan.data.conversations->train.examples));
  return first_of(training_order(plan, "evaluation", 1), count, plan);
}

std::shared_ptr<const BatchSource> validation_sample(const Plan& plan, int64_t count) {
  const ConversationData* chats = plan.data.conversations.get();
  if (chats == nullptr) return windows_of(plan.data.validation, plan, "evaluation");
  if (!plan.packs_updates()) return rows_of(chats->validation_rows, plan, "evaluation");
  const Examples& all = chats->validation.examples;
  return first_of(in_epochs(all, random_key(plan.config.seed, "evaluation")),
                  std::min(count, std::ssize(all)), plan);
}

}  // namespace backspool
