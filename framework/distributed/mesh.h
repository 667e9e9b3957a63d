// The ranks of a run. A group of one does nothing, so a single process takes the same code path.
#pragma once

#include <span>
#include <vector>

#include "framework/core/range.h"
#include "framework/core/tensor.h"

namespace backspool {

/// A process group: some ranks, this one among them. All of them make the calls below together, in
/// the same order.
class Group {
 public:
  Group() = default;
  /// All of this run's processes.
  static Group world();
  /// One rank's view of a world that does not exist, for dry runs. Nothing is ever sent.
  static Group imagined(int size, int rank);
  /// The members with these numbers, which include `rank()`.
  Group part(const std::vector<int>& numbers) const;
  /// Members `first`, `first + step` and so on.
  Group part(int first, int count, int step = 1) const;

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(members_.size()); }
  bool is_first() const { return rank_ == 0; }
  bool is_last() const { return rank_ + 1 == size(); }
  /// This rank's even share.
  Range share(Range all) const { return all.share(rank_, size()); }

  /// An all-reduce: replaces `x` with its sum over the members. A background sum lasts until
  /// `finish_sums`.
  void sum(const Tensor& x, bool in_background = false) const;
  void finish_sums() const;
  void broadcast(const Tensor& x, int root) const;
  /// Sends and receives at once; either may be absent. Does nothing if there is no such member.
  void exchange(int peer, const Tensor& out, const Tensor& in) const;

  void sum_on_host(std::span<double> values) const;
  /// The first rank's value. It also waits for every rank.
  uint32_t from_first(uint32_t value) const;
  void barrier() const { from_first(0); }

 private:
  bool communicates() const { return is_real_ && size() > 1; }

  std::vector<int> members_ = {0};
  int rank_ = 0;
  bool is_real_ = false;
};

/// Neighbouring ranks share each layer, runs of those are a pipeline's stages, and the resulting
/// copies of the model share the data.
struct Mesh {
  Mesh() = default;
  /// Refuses sizes whose product does not divide the world.
  Mesh(const Group& all, int64_t tensor_parallel, int64_t pipeline_parallel);

  Group world, tensor, pipeline;
  Group model;  ///< The ranks that hold one copy of the model.
  Group data;   ///< Those that hold the same part of it.
};

}  // namespace backspool
