#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <filesystem>
#include <future>
#include <mutex>
#include <optional>

#include "framework/engine/optimizer.h"
#include "offload/host/gpu_helper.h"
#include "offload/parts.h"
#include "optimizers/schedule.h"

namespace backspool {

struct OffloadSettings {
  std::vector<std::filesystem::path> folders;  ///< For the state; with none, it is in host memory.
  std::string xclbin;      ///< For the rule; with none, the host's cores run it.
  bool is_sparse = false;  ///< Gradients are mostly zeros, and travel compacted.
};

/// Keeps any master weights and the state off the device, and updates them a chunk at a time.
///
/// Several threads each take a chunk through every stage: fetch its gradient, read its record,
/// update, send its weights, write its record. So the stages overlap with no queues between them.
/// Chunks go in the order of the next forward pass, which starts at once and waits only for the
/// weights that it is about to use. If the records can be pinned, a GPU takes the first chunks, and
/// more while it waits.
class OffloadOptimizer final : public Optimizer {
 public:
  /// Totals over the updates that have ended.
  struct Traffic {
    int64_t weights = 0, disk_bytes = 0, card_bytes = 0;
    int64_t weights_on_gpu = 0;  ///< A part of `weights`.
    double seconds = 0;
  };

  OffloadOptimizer(ParameterStore& store, const OptimizerSettings& settings,
                   const OffloadSettings& where, const GroupRanges& ranges);
  ~OffloadOptimizer() override;
  /// About how much host memory one for that many weights takes.
  static int64_t host_bytes(int64_t weights, UpdateRule rule, DType state,
                            const OffloadSettings& where);

  void take_gradients(int64_t end) override;
  void update(const UpdateScalars& scalars, const Tensor& squared_norm) override;
  void finish() override;
  WeightArray& weights() override { return arrays_[0]; }
  void publish() override {}  // Writing the master weights also writes the store's.
  std::map<std::string, WeightArray*> state() override;

  Traffic traffic();

 private:
  using Chunk = offload::Chunk;
  using Clock = std::chrono::steady_clock;

  /// The weights, as number 0, or one array of the state.
  class Array final : public WeightArray {
   public:
    Array(OffloadOptimizer& owner, int64_t number)
        : WeightArray(owner.ranges_), owner_(owner), number_(number) {}
    void read(int group, int64_t first, float* to, int64_t count) const override;
    void write(int group, int64_t first, In from, int64_t count) override;

   private:
    /// Whether these are weights with no master copy, which only the store has.
    bool is_in_store(int group) const;
    /// Calls `use(elements, how many came before them, their count)` for each chunk.
    void visit(int group, Range range, bool changes,
               const std::function<void(Out, int64_t, int64_t)>& use) const;

    OffloadOptimizer& owner_;
    int64_t number_;
  };

  struct Worker {
    std::unique_ptr<offload::Updater> updater;
    Memory grads, weights;
    std::unique_ptr<CopyLane> lane;
    std::future<Clock::time_point> ending;
  };

  void compact_gradients();
  void work(size_t number, const UpdateScalars& scalars);
  /// Fills in the job's gradient, and returns the end of the copy that brings it.
  std::shared_ptr<Event> fetch(const Worker& worker, offload::Job& job) const;
  /// Lets the GPU fetch the records of up to half of the chunks, while backward runs.
  void fetch_early();
  void update_on_gpu(const Chunk& chunk);
  /// Updates the next chunk on the GPU; false if all are taken.
  bool help();
  void mark_sent(Range chunks);
  void wait_for_weights(int64_t first);
  int64_t card_bytes() const;

  ParameterStore& store_;
  Device& device_;
  OptimizerSettings settings_;
  GroupRanges ranges_;
  bool is_sparse_;
  std::shared_ptr<void> no_graphs_;  ///< A graph would skip the store's hooks.
  std::vector<Chunk> chunks_;        ///< The vectors', and then the matrices' from last to first.
  std::unique_ptr<offload::StateStore> records_;
  std::deque<Array> arrays_;
  std::optional<offload::GpuHelper> helper_;

  /// With the state in host memory, the matrices' gradients stream to here during backward.
  Memory staged_;
  std::unique_ptr<CopyLane> staging_lane_;
  struct Staging {
    int64_t end = 0;
    std::shared_ptr<Event> arrival;
  } staging_, staged_for_update_;

  Tensor entries_;                 ///< The sparse gradient,
  std::vector<Range> entries_of_;  ///< and each chunk's part of it.
  Memory norm_;
  std::unique_ptr<Event> ready_;  ///< The gradient and its norm are complete.

  std::mutex mutex_;
  std::condition_variable progress_;
  /// Each card takes every so-manyth chunk, which lie on its own drive. The host has one queue.
  std::deque<std::atomic<size_t>> next_in_queue_;
  std::vector<bool> is_sent_;
  bool has_failed_ = false;
  Clock::time_point started_;
  Traffic traffic_, before_update_;
  std::vector<Worker> workers_;
};

}  // namespace backspool
