// Offloading is two choices: where an optimizer's state rests, and where its rule runs.
#pragma once

#include <functional>
#include <memory>

#include "framework/core/device.h"
#include "framework/core/error.h"
#include "framework/core/update_rules.h"

namespace backspool::offload {

/// A run of weights that an update treats alike. Its record is their master copy, if the state is
/// float32, and then each array of the rule's state. They are the room of `stride` floats apart.
struct Chunk {
  static constexpr int64_t kMostWeights =
      1000 << 10;                               ///< No power of two, so arrays share no cache sets.
  static constexpr int64_t kPageFloats = 1024;  ///< Direct I/O moves whole pages.

  int64_t index = 0;
  int group = 0;
  int64_t first = 0, count = 0;
  int64_t arrays = 0;
  float rate_factor = 1, weight_decay = 0;
  DType dtype = DType::float32;  ///< Of its record and its gradient.
  uint32_t rounding_key = 0;

  bool has_master() const { return dtype == DType::float32; }
  /// Of one array, without its padding.
  int64_t bytes() const { return bytes_of(dtype, count); }
  int64_t stride() const { return round_up(bytes(), 4 * kPageFloats) / 4; }
  int64_t record_floats() const { return arrays * stride(); }
  /// Array `n` of the rule's state in a record; absent if the rule has fewer.
  Out state(float* record, int64_t n) const {
    const int64_t array = has_master() ? n + 1 : n;
    return {array < arrays ? record + array * stride() : nullptr, dtype};
  }
};

/// Keeps the records, which start as zeros. Threads may work on different chunks at once.
class StateStore {
 public:
  virtual ~StateStore() = default;
  /// Calls `use` with floats `first` to `first + count` of a record, and keeps what it `changes`.
  /// If they are not in memory, they go through `buffer`, which is page-aligned and fits a record.
  virtual void visit(const Chunk& chunk, int64_t first, int64_t count, bool changes, float* buffer,
                     const std::function<void(float*)>& use) = 0;
  /// Pins the records for that device's copies, if it can.
  virtual bool pin(Device& /*device*/) { return false; }
  /// To and from a disk, so far.
  virtual int64_t bytes_moved() const { return 0; }
};

/// One update of one chunk, all in host memory.
struct Job {
  UpdateRule rule = UpdateRule::adamw;
  UpdateScalars scalars;
  float squared_norm = 0, weight_decay = 0;
  Chunk chunk;
  float* record = nullptr;
  const void* grads = nullptr;  ///< Null for a sparse gradient, which is `entries`.
  const SparseEntry* entries = nullptr;
  int64_t entry_count = 0;
  /// Receives the new weights, in float32 or bfloat16. Without a master copy, it brings the old
  /// ones.
  Out weights;

  bool rounds_weights() const {
    switch (weights.dtype) {
      case DType::float32:
        return false;
      case DType::bfloat16:
        return true;
      case DType::float16:
      case DType::int32:
      case DType::float8_e4m3:
      case DType::float8_e5m2:
      case DType::q8_0:
      case DType::q4_0:
      case DType::mxfp4:
        fail("an offloaded update cannot write {} weights", name_of(weights.dtype));
    }
    __builtin_unreachable();
  }
};

/// Runs one thread's jobs.
class Updater {
 public:
  virtual ~Updater() = default;
  /// Where it wants records to be read into.
  virtual float* record_buffer() = 0;
  virtual void run(const Job& job) = 0;
  /// Between the host and a card, so far.
  virtual int64_t bytes_moved() const { return 0; }
};

}  // namespace backspool::offload
