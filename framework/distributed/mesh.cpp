#include "framework/distributed/mesh.h"

#include <numeric>

#include "framework/core/error.h"
#include "framework/distributed/world.h"

namespace backspool {

Group Group::imagined(int size, int rank) {
  Group group;
  group.members_.resize(size);
  std::iota(group.members_.begin(), group.members_.end(), 0);
  group.rank_ = rank;
  return group;
}

Group Group::world() {
  Group group = imagined(placement().size, placement().rank);
  group.is_real_ = true;
  return group;
}

Group Group::part(const std::vector<int>& numbers) const {
  Group group = *this;
  group.members_.clear();
  for (const int number : numbers) {
    if (number == rank_) group.rank_ = group.size();
    group.members_.push_back(members_.at(number));
  }
  return group;
}

Group Group::part(int first, int count, int step) const {
  std::vector<int> numbers(count);
  for (int i = 0; i < count; ++i) numbers[i] = first + i * step;
  return part(numbers);
}

void Group::sum(const Tensor& x, bool in_background) const {
  if (!communicates() || x.count() == 0) return;
  const auto wait = waiting_for_ranks();
  world_transport().sum(members_, x, in_background);
}

void Group::finish_sums() const {
  if (!communicates()) return;
  const auto wait = waiting_for_ranks();
  world_transport().finish_sums();
}

void Group::broadcast(const Tensor& x, int root) const {
  if (!communicates() || x.count() == 0) return;
  const auto wait = waiting_for_ranks();
  world_transport().broadcast(members_, x, root);
}

void Group::exchange(int peer, const Tensor& out, const Tensor& in) const {
  if (!communicates() || peer < 0 || peer >= size() || !(out || in)) return;
  const auto wait = waiting_for_ranks();
  world_transport().exchange(members_[peer], out, in);
}

void Group::sum_on_host(std::span<double> values) const {
  if (!communicates()) return;
  const auto wait = waiting_for_ranks(false);
  world_cluster().sum_on_host(members_, values);
}

uint32_t Group::from_first(uint32_t value) const {
  double shared = is_first() ? value : 0;
  sum_on_host({&shared, 1});
  return static_cast<uint32_t>(shared);
}

Mesh::Mesh(const Group& all, int64_t tensor_parallel, int64_t pipeline_parallel) : world(all) {
  if (all.size() % (tensor_parallel * pipeline_parallel) != 0) {
    refuse(
        "tensor_parallel x pipeline_parallel is {} x {}, which does not divide the {} rank{}; "
        "start "
        "a multiple with mpirun -n",
        tensor_parallel, pipeline_parallel, all.size(), all.size() > 1 ? "s" : "");
  }
  const int across = static_cast<int>(tensor_parallel),
            stages = static_cast<int>(pipeline_parallel);
  const int each = across * stages, within = all.rank() % each;
  model = all.part(all.rank() - within, each);
  data = all.part(within, all.size() / each, each);
  tensor = model.part(within - within % across, across);
  pipeline = model.part(within % across, stages, across);
}

}  // namespace backspool
