#include "framework/backends/cpu/cpu_backend.h"

#include <sys/mman.h>

#include <chrono>
#include <cstring>
#include <fstream>

#include "framework/backends/cpu/dispatch.h"
#include "framework/backends/cpu/panels/layout.h"
#include "framework/core/error.h"
#include "framework/core/host_limits.h"

namespace backspool::cpu {
namespace {

class HostEvent final : public Event {
 public:
  void wait() const override {}
  double seconds_since(const Event& earlier) const override {
    return std::chrono::duration<double>(time_ - static_cast<const HostEvent&>(earlier).time_)
        .count();
  }

 private:
  std::chrono::steady_clock::time_point time_ = std::chrono::steady_clock::now();
};

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    const size_t colon = line.find(": ");
    if (line.starts_with("model name") && colon != std::string::npos) return line.substr(colon + 2);
  }
  return "CPU";
}

class CpuBackend final : public Backend {
 public:
  CpuBackend()
      : Backend({.id = "cpu",
                 .model = fmt::format("{} ({})", processor_name(), instruction_set()),
                 .memory_bytes = host_memory_bytes()}) {}

  void run(const kernel::Any& kernel) override { run_kernel(kernel); }
  bool interleave(Out matrix, int64_t rows, int64_t columns) override {
    if (!panels::can_interleave(rows, columns)) return false;
    panels::interleave(matrix, rows, columns);
    return true;
  }
  Memory allocate_pinned(int64_t bytes) override { return allocate(bytes); }
  int64_t free_bytes() const override { return std::min(Backend::free_bytes(), host_free_bytes()); }
  void copy(const void* from, void* to, int64_t bytes) override {
    if (bytes > 0) std::memmove(to, from, bytes);
  }
  std::unique_ptr<Event> record() override { return std::make_unique<HostEvent>(); }

 private:
  void* acquire_slab(int64_t bytes) override {
    constexpr size_t kHugePage = 2 << 20;
    if (bytes_in_use() + bytes > info().memory_bytes) return nullptr;
    void* slab = std::aligned_alloc(kHugePage, bytes);
    if (slab != nullptr) madvise(slab, bytes, MADV_HUGEPAGE);
    return slab;
  }
  void release_slab(void* slab, int64_t /*bytes*/) override { std::free(slab); }
};

}  // namespace

Backend& backend() {
  static auto* const instance = new CpuBackend;  // Never destroyed: tensors may outlive main.
  return *instance;
}

}  // namespace backspool::cpu
