// A place where tensors live and work runs, in the order in which it was enqueued.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "framework/core/arena.h"
#include "framework/core/dtype.h"

namespace backspool {

struct DeviceInfo {
  std::string id;     ///< As `--device` spells it: "cpu", "cuda:0".
  std::string model;  ///< "NVIDIA H100 80GB HBM3"; for a CPU, also the vector instructions in use.
  bool is_gpu = false;
  int64_t memory_bytes = 0;
  double peak_bfloat16_flops = 0;  ///< Per second, dense; 0 where unknown.
  double peak_float32_flops = 0;
  /// A GPU's on the PCI bus, which tells whether two ranks have the same one.
  std::string address;
  bool has_float8 = false;
  bool shares_host_memory = false;  ///< A GPU that has none of its own, as in DGX Spark.
};

/// A point in a device's queue of work.
class Event {
 public:
  virtual ~Event() = default;
  /// Blocks until the device has passed this point.
  virtual void wait() const = 0;
  /// Waits, and returns the device's time from `earlier` to this point.
  virtual double seconds_since(const Event& earlier) const = 0;
};

/// Copies between a device and pinned memory, beside its other work. Any one thread may use a lane.
class CopyLane {
 public:
  virtual ~CopyLane() = default;
  /// Enqueues a copy that starts once the device has passed `after`, and returns its end.
  virtual std::unique_ptr<Event> copy(const void* from, void* to, int64_t bytes,
                                      const Event* after = nullptr) = 0;
};

/// Owns a block of memory.
using Memory = std::shared_ptr<void>;

/// Devices come from `open_device` and last as long as the process. Any number of host threads may
/// use the CPU at once. A GPU has one queue, so threads take turns at it.
class Device {
 public:
  explicit Device(DeviceInfo info);
  virtual ~Device() = default;

  const DeviceInfo& info() const { return info_; }
  /// Keeps other threads that ask for a turn away from a GPU, for as long as the result lives.
  std::unique_lock<std::recursive_mutex> take_turn();

  /// Uninitialised device memory, aligned to 256 bytes. It may be dropped while work that uses it
  /// is still queued, because whatever reuses it is queued later. Throws OutOfMemory.
  Memory allocate(int64_t bytes);
  /// A block that replays use at other times, so it takes nothing more from the device. Work that
  /// is already queued may still use it. Null past half of such memory, and whenever graphs are on.
  Memory borrow(int64_t bytes);
  /// Whoever borrows sets this. It drops one block, because the room is needed.
  std::function<void()> recall_loan;
  /// Host memory that kernels can address and that `copy` moves without blocking.
  virtual Memory allocate_pinned(int64_t bytes) = 0;
  /// Pins host memory that already exists, for as long as the result lives. Null if it cannot.
  virtual Memory pin(void* /*host*/, int64_t /*bytes*/) { return nullptr; }
  /// The high-water mark of allocated device memory.
  int64_t peak_bytes() const { return peak_bytes_; }
  int64_t bytes_in_use() const {
    return lasting_.bytes_in_use() + replayed_.bytes_in_use() - lent_;
  }
  /// About how much more could be allocated, given what other programs hold.
  virtual int64_t free_bytes() const { return info_.memory_bytes - bytes_in_use(); }
  /// Waits for the device, and gives unused memory back to the system.
  void trim();

  /// Enqueues a copy between any two of host and device memory. Ordinary host memory may be reused
  /// as soon as this returns; pinned memory is in use until the device gets there.
  virtual void copy(const void* from, void* to, int64_t bytes) = 0;
  /// Enqueues `to = from` or `to += from` on device memory, converting between float types.
  virtual void convert(In from, Target to, int64_t count) = 0;
  virtual void fill(Out to, int64_t count, float value) = 0;

  virtual std::unique_ptr<Event> record() = 0;
  void synchronize() { record()->wait(); }

  virtual std::unique_ptr<CopyLane> open_lane();
  /// A GPU's stream, for libraries that enqueue work of their own.
  virtual void* native_stream() { return nullptr; }

  /// Whether the work being enqueued will repeat, so that tuning it pays.
  bool is_warming_up() const { return in_replay_ && !capturing_; }

  /// The user's choice of whether `Replay` may capture graphs. On, unless BACKSPOOL_GRAPHS is 0.
  bool graphs_enabled;
  /// Replays run eagerly for as long as the result lives. For work whose host code must run.
  std::shared_ptr<void> suspend_graphs() const { return suspensions_; }
  bool uses_graphs() const { return graphs_enabled && suspensions_.use_count() == 1; }

 protected:
  /// Returns null when there is no room.
  virtual void* acquire_slab(int64_t bytes) = 0;
  virtual void release_slab(void* slab, int64_t bytes) = 0;
  /// Records what `work` enqueues, without running it, and returns a function that enqueues it.
  /// Only GPUs are asked to.
  virtual std::function<void()> capture(const std::function<void()>& work) { return work; }

 private:
  friend class Replay;

  Arena::Source slab_source();

  DeviceInfo info_;
  std::recursive_mutex turn_, arenas_lock_;
  std::shared_ptr<void> suspensions_ = std::make_shared<char>();
  // A graph remembers the addresses of its temporaries, so those come from an arena of their own,
  // which all replays share and in which only loans outlive a replay.
  Arena lasting_;
  Arena replayed_;
  bool in_replay_ = false;
  bool capturing_ = false;
  int live_graphs_ = 0;
  int64_t peak_bytes_ = 0, lent_ = 0;
};

}  // namespace backspool
