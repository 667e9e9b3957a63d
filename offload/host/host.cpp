#include "offload/host/host.h"

#include <algorithm>

#include "framework/backends/cpu/dispatch.h"
#include "offload/host/pages.h"

namespace backspool::offload {
namespace {

class MemoryStore final : public StateStore {
 public:
  explicit MemoryStore(const std::vector<Chunk>& chunks) {
    for (const Chunk& chunk : chunks)
      starts_.push_back(std::exchange(floats_, floats_ + chunk.record_floats()));
    records_ = map_floats(floats_);
    // Touching the pages now, on all cores, is far quicker than meeting them one by one later.
    cpu::run_kernel(kernel::Fill{.out = {records_.get()}, .count = floats_});
  }

  void visit(const Chunk& chunk, int64_t first, int64_t /*count*/, bool /*changes*/,
             float* /*buffer*/, const std::function<void(float*)>& use) override {
    use(records_.get() + starts_[chunk.index] + first);
  }

  bool pin(Device& device) override {
    pinned_ = device.pin(records_.get(), 4 * floats_);
    return pinned_ != nullptr;
  }

 private:
  int64_t floats_ = 0;
  std::vector<int64_t> starts_;
  std::shared_ptr<float> records_;
  Memory pinned_;
};

class HostUpdater final : public Updater {
 public:
  float* record_buffer() override { return record_.get(); }

  void run(const Job& job) override {
    const Chunk& chunk = job.chunk;
    if (job.grads == nullptr) {
      std::fill_n(dense_.get(), chunk.count, 0.0F);
      for (int64_t i = 0; i < job.entry_count; ++i)
        dense_.get()[job.entries[i].index] = job.entries[i].value;
    }
    const bool is_narrow = job.rounds_weights();
    cpu::run_kernel(
        kernel::Update{.rule = job.rule,
                       .scalars = &job.scalars,
                       .squared_norm = &job.squared_norm,
                       .weight_decay = job.weight_decay,
                       .grads = {job.grads != nullptr ? job.grads : dense_.get(), chunk.dtype},
                       .weights = chunk.has_master() ? Out{job.record} : job.weights,
                       .state1 = chunk.state(job.record, 0),
                       .state2 = chunk.state(job.record, 1),
                       .rounded = is_narrow && chunk.has_master() ? job.weights : Out(),
                       .count = chunk.count,
                       .rounding_key = chunk.rounding_key});
    if (!is_narrow) std::copy_n(job.record, chunk.count, job.weights.as<float>());
  }

 private:
  std::shared_ptr<float> record_ = map_floats(3 * Chunk::kMostWeights);
  std::shared_ptr<float> dense_ = map_floats(Chunk::kMostWeights);
};

}  // namespace

std::unique_ptr<StateStore> keep_in_memory(const std::vector<Chunk>& chunks) {
  return std::make_unique<MemoryStore>(chunks);
}

std::unique_ptr<Updater> make_host_updater() { return std::make_unique<HostUpdater>(); }

}  // namespace backspool::offload
