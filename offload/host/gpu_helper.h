#pragma once

#include <array>
#include <vector>

#include "framework/engine/feeder.h"
#include "framework/nn/parameter_store.h"
#include "offload/parts.h"

namespace backspool::offload {

/// Updates chunks on a GPU that would otherwise wait for the host's cores. Records in pinned memory
/// come over its link and go back, both ways at once, and that adds to the cores' bandwidth.
/// The first records come early, during backward, into memory that the activations have left.
class GpuHelper {
 public:
  GpuHelper(ParameterStore& store, UpdateRule rule);
  GpuHelper(const GpuHelper&) = delete;
  GpuHelper& operator=(const GpuHelper&) = delete;
  ~GpuHelper();

  /// Starts to bring the record of chunk number `early_chunks`, if there is memory to borrow.
  bool fetch_early(const Chunk& chunk, const float* record);
  /// It falls if the device recalls that memory.
  size_t early_chunks() const { return loans_.size(); }
  /// Blocks until the copies of those records have ended, and gives their memory back.
  void repay();

  /// Call before the first chunk of each update.
  void begin(const UpdateScalars& scalars, const Tensor& squared_norm);
  /// Blocks until `run` could start at once.
  void wait_for_room() const;
  /// On return, the new weights are in the device's queue, and the record is on its way back.
  void run(const Chunk& chunk, float* record);
  /// Blocks until all records are back.
  void finish();

 private:
  struct Slot {
    Memory record;
    std::unique_ptr<Event> copied;  ///< The latest copy, in either direction.
  };

  void repay_last();
  Slot& fetch(const Chunk& chunk, const float* record);

  ParameterStore& store_;
  UpdateRule rule_;
  Feeder scalars_;
  Tensor squared_norm_;
  std::array<Slot, 4> slots_;
  size_t next_ = 0;
  std::vector<Slot> loans_;
  std::unique_ptr<CopyLane> inward_, outward_;
};

}  // namespace backspool::offload
