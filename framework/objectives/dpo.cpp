#include "framework/objectives/dpo.h"

#include <cmath>
#include <numeric>

#include "framework/core/random.h"
#include "framework/core/reporting.h"
#include "framework/io/json.h"
#include "framework/io/json_writer.h"

namespace backspool {
namespace {

constexpr std::array kReferenceKeys = {"training", "validation"};

double sum_within(const std::vector<float>& values, Range range) {
  return std::accumulate(values.begin() + range.first, values.begin() + range.end, 0.0);
}

/// Of the pair whose chosen sequence has that number.
double preference_in(const GroupBatch& batch, const std::vector<float>& logprobs, int64_t chosen) {
  return sum_within(logprobs, batch.tokens_of(chosen)) -
         sum_within(logprobs, batch.tokens_of(chosen + 1));
}

}  // namespace

/// The loss and the metrics of some pairs, of which each rank scores its share.
class Dpo::Tally {
 public:
  Tally(const Dpo& dpo, bool is_held_out, const std::vector<int64_t>& items)
      : terms_(dpo.terms_),
        ranks_(dpo.model_.mesh().data),
        count_(static_cast<double>(items.size())) {
    const Range share = ranks_.share({0, std::ssize(items)});
    for (int64_t i = 0; i < std::ssize(items); ++i) {
      const Examples& pair = (*dpo.pairs_)[is_held_out ? 1 : 0][items[i]];
      chosen_tokens_ += static_cast<double>(pair[0]->counted());
      places += places_in({&pair, 1});
      if (!share.contains(i)) continue;
      own.push_back(pair);
      reference_.push_back(dpo.reference_[is_held_out ? 1 : 0][items[i]]);
    }
  }

  /// Returns the loss's slope in each token's log-probability.
  std::vector<float> add(const GroupBatch& batch, const std::vector<float>& logprobs) {
    std::vector<float> slopes(logprobs.size());
    for (int64_t i = batch.sequences().first; i < batch.sequences().end; i += 2) {
      const Range chosen = batch.tokens_of(i), rejected = batch.tokens_of(i + 1);
      const double margin = terms_.beta * (preference_in(batch, logprobs, i) - reference_[i / 2]);
      // -log sigmoid(x) = log(1 + exp(-x)), and its slope is -sigmoid(-x).
      const double loss = std::max(-margin, 0.0) + std::log1p(std::exp(-std::abs(margin)));
      const double slope = -terms_.beta / (1 + std::exp(margin)) / count_;
      const double sft_slope = -terms_.sft_weight / chosen_tokens_;
      std::fill_n(slopes.begin() + chosen.first, chosen.count(), slope + sft_slope);
      std::fill_n(slopes.begin() + rejected.first, rejected.count(), -slope);
      loss_ += loss / count_ + sft_slope * sum_within(logprobs, chosen);
      wins_ += margin > kTie ? 1 : 0;
      margins_ += margin;
    }
    return slopes;
  }

  /// This rank's part so far.
  double loss() const { return loss_; }

  Estimate over_ranks() const {
    std::array sums = {loss_, wins_, margins_};
    ranks_.sum_on_host(sums);
    return {sums[0], {{"reward_accuracy", sums[1] / count_}, {"reward_margin", sums[2] / count_}}};
  }

  std::vector<Examples> own;
  int64_t places = 0;

 private:
  /// A batch of another shape rounds otherwise, and that is no preference.
  static constexpr double kTie = 1e-5;

  Terms terms_;
  const Group& ranks_;
  std::vector<double> reference_;
  double count_, chosen_tokens_ = 0;
  double loss_ = 0, wins_ = 0, margins_ = 0;
};

Dpo::Dpo(const LanguageModel& model, std::shared_ptr<const PairSplits> pairs,
         const Batching& batching, const Terms& terms)
    : model_(model), pairs_(std::move(pairs)), batching_(batching), terms_(terms) {
  for (const int split : {0, 1}) reference_[split].resize((*pairs_)[split].size());
}

UpdateReport Dpo::add_gradient(int64_t iter, Gradient& gradient) {
  Tally tally(*this, false,
              items_of_update(std::ssize((*pairs_)[0]), random_key(batching_.seed, "batches"),
                              batching_.sequences(), iter));
  const auto use = [&](const GroupBatch& batch) {
    const Tensor logprobs = batch.log_probabilities(model_, batching_.recompute);
    const double before = tally.loss();
    const std::vector<float> slopes = tally.add(batch, logprobs.to_floats());
    gradient.add_loss(tally.loss() - before);
    return with_slopes(logprobs, slopes);
  };
  backpropagate_batches(model_, tally.own, places_in_batch(batching_), gradient, use);
  return {.tokens = tally.places, .metrics = tally.over_ranks().metrics};
}

Estimate Dpo::estimate(bool is_held_out, int64_t count) {
  Tally tally(*this, is_held_out,
              items_of_update(std::ssize((*pairs_)[is_held_out ? 1 : 0]),
                              random_key(batching_.seed, "evaluation"), count, 0));
  for_each_batch(model_.store().device(), tally.own, places_in_batch(batching_),
                 [&](const GroupBatch& batch) {
                   if (model_.mesh().world.size() == 1) check_stop();
                   tally.add(batch, batch.log_probabilities(model_).to_floats());
                 });
  return tally.over_ranks();
}

void Dpo::begin() {
  const Group& ranks = model_.mesh().data;
  for (const int split : {0, 1}) {
    const std::vector<Examples>& pairs = (*pairs_)[split];
    const Range share = ranks.share({0, std::ssize(pairs)});
    std::vector<double>& found = reference_[split];
    std::ranges::fill(found, 0);
    Progress progress("scoring the reference", "pairs", share.count());
    const auto use = [&](const GroupBatch& batch) {
      const std::vector<float> logprobs = batch.log_probabilities(model_).to_floats();
      for (int64_t i = batch.sequences().first; i < batch.sequences().end; i += 2)
        found[share.first + i / 2] = preference_in(batch, logprobs, i);
      progress.update(batch.sequences().end / 2);
      if (ranks.size() == 1) check_stop();  // Ranks would not all stop at the same batch.
    };
    for_each_batch(model_.store().device(), std::span(pairs).subspan(share.first, share.count()),
                   places_in_batch(batching_), use);
    if (!found.empty()) ranks.sum_on_host(found);
  }
}

void Dpo::save(const fs::path& checkpoint) const {
  write_file(checkpoint / kFile,
             json_file({{kReferenceKeys[0], reference_[0]}, {kReferenceKeys[1], reference_[1]}}));
}

void Dpo::load(const fs::path& checkpoint) {
  const Json saved = Json::read(checkpoint / kFile);
  for (const int split : {0, 1}) {
    const std::vector<Json> items = saved[kReferenceKeys[split]].items();
    if (items.size() != reference_[split].size())
      refuse("{} is for other pairs than these", (checkpoint / kFile).string());
    for (size_t i = 0; i < items.size(); ++i) reference_[split][i] = items[i].number();
  }
}

}  // namespace backspool
