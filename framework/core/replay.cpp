#include "framework/core/replay.h"

#include <utility>

#include "framework/core/error.h"

namespace backspool {
namespace {

/// Holds a flag up until the end of a scope.
class Raised {
 public:
  explicit Raised(bool& flag) : flag_(flag) { flag_ = true; }
  Raised(const Raised&) = delete;
  Raised& operator=(const Raised&) = delete;
  ~Raised() { flag_ = false; }

 private:
  bool& flag_;
};

}  // namespace

Replay::Replay(Device& device, std::function<void()> work)
    : device_(device), work_(std::move(work)) {}

Replay::~Replay() {
  if (graph_) --device_.live_graphs_;
}

void Replay::operator()() {
  require(!device_.in_replay_, "Replay: replays do not nest");
  if (!device_.info().is_gpu) return work_();
  const Raised in_replay(device_.in_replay_);
  if (!device_.uses_graphs() || !std::exchange(warm_, true)) {
    work_();
  } else {
    if (!graph_) {
      const Raised capturing(device_.capturing_);
      graph_ = device_.capture(work_);
      ++device_.live_graphs_;
    }
    graph_();
  }
  require(device_.replayed_.bytes_in_use() == device_.lent_,
          "Replay: the work kept a tensor that it made");
}

}  // namespace backspool
