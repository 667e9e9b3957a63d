#include "framework/core/device.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "framework/core/error.h"
#include "framework/core/portable.h"

namespace backspool {
namespace {

bool graphs_wanted() {
  const char* setting = std::getenv("BACKSPOOL_GRAPHS");
  return setting == nullptr || std::string_view(setting) != "0";
}

double gibibytes(int64_t bytes) { return static_cast<double>(bytes) / (1 << 30); }

/// For devices that have done their work by the time that it is enqueued.
class ImmediateLane final : public CopyLane {
 public:
  explicit ImmediateLane(Device& device) : device_(device) {}
  std::unique_ptr<Event> copy(const void* from, void* to, int64_t bytes,
                              const Event* /*after*/) override {
    device_.copy(from, to, bytes);
    return device_.record();
  }

 private:
  Device& device_;
};

}  // namespace

std::unique_ptr<CopyLane> Device::open_lane() { return std::make_unique<ImmediateLane>(*this); }

Device::Device(DeviceInfo info)
    : graphs_enabled(graphs_wanted()),
      info_(std::move(info)),
      lasting_(slab_source()),
      replayed_(slab_source()) {}

Arena::Source Device::slab_source() {
  return {[this](int64_t bytes) { return acquire_slab(bytes); },
          [this](void* slab, int64_t bytes) { release_slab(slab, bytes); }};
}

std::unique_lock<std::recursive_mutex> Device::take_turn() {
  return info_.is_gpu ? std::unique_lock(turn_) : std::unique_lock<std::recursive_mutex>();
}

Memory Device::allocate(int64_t bytes) {
  const std::lock_guard lock(arenas_lock_);
  Arena& arena = in_replay_ ? replayed_ : lasting_;
  while (in_replay_ && lent_ > 0 && !arena.has_room(bytes)) recall_loan();
  void* pointer = bytes <= info_.memory_bytes ? arena.allocate(bytes) : nullptr;
  if (pointer == nullptr && bytes <= info_.memory_bytes && !capturing_) {
    trim();
    pointer = arena.allocate(bytes);
  }
  if (pointer == nullptr) {
    throw OutOfMemory(fmt::format(
        "{} is out of memory: {:.2f} GiB more is needed, with {:.2f} of its {:.2f} GiB in use",
        info_.id, gibibytes(bytes), gibibytes(bytes_in_use()), gibibytes(info_.memory_bytes)));
  }
  peak_bytes_ = std::max(peak_bytes_, bytes_in_use());
  return {pointer, [this, &arena](void* block) {
            const std::lock_guard lock(arenas_lock_);
            arena.free(block);
          }};
}

Memory Device::borrow(int64_t bytes) {
  bytes = round_up(bytes, Arena::kAlignment);
  const bool is_spare = replayed_.has_room(bytes) && lent_ + 2 * bytes <= replayed_.bytes_free();
  if (!is_spare || uses_graphs() || live_graphs_ > 0) return nullptr;
  lent_ += bytes;
  return {replayed_.allocate(bytes), [this, bytes](void* block) {
            replayed_.free(block);
            lent_ -= bytes;
          }};
}

void Device::trim() {
  const std::lock_guard lock(arenas_lock_);
  while (lent_ > 0) recall_loan();
  synchronize();
  lasting_.trim();
  if (live_graphs_ == 0) replayed_.trim();
}

}  // namespace backspool
