// What a reply is worth: by a built-in check, a command, or the caller's function.
#pragma once

#include <memory>

#include "framework/core/observer.h"
#include "runs/settings/options.h"

namespace backspool {

/// A reward gave no usable numbers. Nothing else is amiss, so a run can be saved.
class RewardFailed : public Error {
 public:
  using Error::Error;
};

struct RewardSpec {
  std::string reward = "none", answer_field = "answer", command;
  double timeout = 300;

  void add_options(Options& options);
  /// A function that the caller has given is used, unless `reward` names something else.
  void adopt_function();
  bool is_set() const { return reward != "none" || !command.empty(); }
  /// Refuses a record, in JSON, that a built-in reward cannot check.
  void check(const std::string& record, const std::string& place) const;
};

class RewardCommand;

class Reward {
 public:
  /// Refuses `function` if the caller has given none.
  explicit Reward(RewardSpec spec);
  ~Reward();

  /// The sum of `reward` and `reward_command` for each reply. The first rank finds them for all.
  /// Every rank throws RewardFailed if that fails.
  std::vector<double> of(std::vector<Rollout> replies);

 private:
  std::vector<double> on_first_rank(const RewardRequest& request);

  RewardSpec spec_;
  RewardFunction function_;
  std::unique_ptr<RewardCommand> command_;  ///< It starts when it is first needed.
};

}  // namespace backspool
