#include "cli/common/runtime.h"

#include <omp.h>

#include <utility>

#include "framework/backends/devices.h"
#include "framework/core/console.h"
#include "framework/data/files.h"

namespace backspool::cli {

void Runtime::add_options(Options& options) {
  options.add("device", &device, "auto, cpu, cuda[:N] or hip[:N]");
  options.add("dtype", &dtype, "the arithmetic").one_of({"auto", "float32", "bfloat16"});
  add_thread_option(options);
}

void Runtime::add_thread_option(Options& options) {
  options.add("threads", &threads, "CPU threads [OMP_NUM_THREADS, or all cores]")
      .alias("n")
      .between(1, 4096);
}

void Runtime::start_threads() const {
  static const int by_default = omp_get_max_threads();
  static bool has_warned = false;
  const int count = static_cast<int>(threads.value_or(by_default));
  omp_set_num_threads(count);
  if (count > omp_get_num_procs() && !std::exchange(has_warned, true)) {
    note("warning: {} threads share {} cores, which is slow", count, omp_get_num_procs());
  }
}

Device& Runtime::find() const { return open_device(device); }

Device& Runtime::open() const {
  static const Device* announced = nullptr;
  start_threads();
  Device& opened = find();
  if (std::exchange(announced, &opened) != &opened) {
    const DeviceInfo& info = opened.info();
    note("device: {}, {}{}", info.id, info.model,
         info.is_gpu ? "" : fmt::format(", {} threads", omp_get_max_threads()));
  }
  return opened;
}

DType Runtime::arithmetic(const DeviceInfo& info, bool prefers_speed) const {
  if (dtype != "auto") return dtype_named(dtype);
  return prefers_speed && info.is_gpu ? DType::bfloat16 : DType::float32;
}

DType dtype_named(std::string_view name) {
  return name == "bfloat16" ? DType::bfloat16 : name == "float16" ? DType::float16 : DType::float32;
}

}  // namespace backspool::cli
