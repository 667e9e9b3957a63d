// What a model is trained to do. The trainer knows only this of losses and of data.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "framework/core/observer.h"
#include "framework/engine/gradient.h"
#include "framework/nn/language_model.h"

namespace backspool {

struct Batching {
  int64_t length = 0;  ///< Tokens in a sequence.
  int64_t batch = 0;   ///< The most sequences at a time.
  int64_t update = 0;  ///< The sequences in an update, whatever the ranks; 0 is one batch.
  uint64_t seed = 0;
  Recompute recompute;
  float router_loss = 0;  ///< The coefficient of the load-balancing loss.

  int64_t sequences() const { return update > 0 ? update : batch; }
  int64_t tokens() const { return sequences() * length; }
};

/// What an objective tells of one update, beyond its loss. It is the same on every rank.
struct UpdateReport {
  int64_t tokens = 0;
  std::vector<Metric> metrics;
  std::vector<Metric> parts;         ///< The seconds that some parts of it took.
  std::string rollouts;              ///< A line of JSON for each reply that it drew.
  std::vector<std::string> remarks;  ///< Lines for a person to read now and then.
};

struct Estimate {
  std::optional<double> loss;  ///< Absent if the objective does not measure that split.
  std::vector<Metric> metrics;
};

/// All ranks make each call together.
class Objective {
 public:
  virtual ~Objective() = default;

  /// Enqueues the passes of update `iter`, which is a pure function of that number and the weights.
  virtual UpdateReport add_gradient(int64_t iter, Gradient& gradient) = 0;
  /// Over the same `count` examples of a split each time, or all if it has fewer.
  virtual Estimate estimate(bool is_held_out, int64_t count) = 0;

  /// Measures what it must remember of the model as a run begins. A resumed run loads that instead.
  virtual void begin() {}
  virtual void save(const std::filesystem::path& /*checkpoint*/) const {}
  virtual void load(const std::filesystem::path& /*checkpoint*/) {}
};

}  // namespace backspool
