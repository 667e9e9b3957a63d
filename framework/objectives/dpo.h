// Direct preference optimization (Rafailov and others, 2023).
//
// With m for the log-probability of a pair's chosen reply less that of its rejected one, the pair's
// reward margin is beta (m - the reference's m), and its loss is -log sigmoid(the margin). The
// reference is the model as the run began. Its m never changes, so that is all that is kept of it.
#pragma once

#include <array>
#include <memory>

#include "framework/objectives/groups.h"

namespace backspool {

/// For training, and then those that are held out. Each pair has its chosen sequence first.
using PairSplits = std::array<std::vector<Examples>, 2>;

class Dpo final : public Objective {
 public:
  static constexpr const char* kFile = "reference.json";

  struct Terms {
    double beta = 0.1;
    double sft_weight = 0;  ///< Of the chosen replies' mean cross-entropy, which is added.
  };

  /// An update has `batching.sequences()` pairs, and a batch has at least one.
  Dpo(const LanguageModel& model, std::shared_ptr<const PairSplits> pairs, const Batching& batching,
      const Terms& terms);

  static int64_t places_in_batch(const Batching& batching) {
    return std::max<int64_t>(batching.batch, 2) * batching.length;
  }

  UpdateReport add_gradient(int64_t iter, Gradient& gradient) override;
  Estimate estimate(bool is_held_out, int64_t count) override;

  void begin() override;
  void save(const std::filesystem::path& checkpoint) const override;
  void load(const std::filesystem::path& checkpoint) override;

 private:
  class Tally;

  const LanguageModel& model_;
  std::shared_ptr<const PairSplits> pairs_;
  Batching batching_;
  Terms terms_;
  std::array<std::vector<double>, 2> reference_;  ///< Its m, for each pair.
};

}  // namespace backspool
