#pragma once

#include <array>

#include "framework/engine/feeder.h"
#include "framework/nn/parameter_store.h"
#include "offload/parts.h"

namespace backspool::offload {

/// Updates chunks on a GPU that would otherwise wait for the host's cores. Records in pinned memory
/// come over its link and go back, both ways at once, and that adds to the cores' bandwidth.
class GpuHelper {
 public:
  GpuHelper(ParameterStore& store, UpdateRule rule);

  /// Call before the first chunk of each update.
  void begin(const UpdateScalars& scalars, const Tensor& squared_norm);
  /// Blocks until `run` could start at once.
  void wait_for_room() const;
  /// On return, the new weights are in the device's queue, and the record is on its way back.
  void run(const Chunk& chunk, float* record, float weight_decay);
  /// Blocks until all records are back.
  void finish() const;

 private:
  struct Slot {
    Tensor record;
    std::unique_ptr<Event> returned;
  };

  ParameterStore& store_;
  UpdateRule rule_;
  Feeder scalars_;
  Tensor squared_norm_;
  std::array<Slot, 4> slots_;
  size_t next_ = 0;
  std::unique_ptr<CopyLane> inward_, outward_;
};

}  // namespace backspool::offload
