#include "cli/common/runtime.h"

#include <omp.h>

#include <utility>

#include "framework/backends/devices.h"
#include "framework/core/console.h"
#include "framework/data/files.h"
#include "framework/distributed/world.h"
#include "models/layout.h"

namespace backspool::cli {

void Runtime::add_options(Options& options) {
  options.add("device", &device, "auto, cpu, cuda[:N] or hip[:N]");
  options.add("dtype", &dtype, "the arithmetic").one_of({"auto", "float32", "bfloat16"});
  add_thread_option(options);
  options.add("tensor_parallel", &tensor_parallel, "ranks that share each layer").between(1, 4096);
  options.add("pipeline_parallel", &pipeline_parallel, "stages that share the layers")
      .between(1, 4096);
}

void Runtime::add_thread_option(Options& options) {
  options.add("threads", &threads, "CPU threads [OMP_NUM_THREADS, or all cores]")
      .alias("n")
      .between(1, 4096);
}

void Runtime::start_threads() const {
  static const int by_default = std::getenv("OMP_NUM_THREADS") != nullptr
                                    ? omp_get_max_threads()
                                    : std::max(omp_get_num_procs() / placement().core_sharers, 1);
  static bool has_warned = false;
  const int count = static_cast<int>(threads.value_or(by_default));
  omp_set_num_threads(count);
  if (count * placement().core_sharers > omp_get_num_procs() && !std::exchange(has_warned, true)) {
    note("warning: {} threads share {} cores, which is slow{}", count * placement().core_sharers,
         omp_get_num_procs(),
         placement().size > 1 ? "; if the machine has more, give mpirun --bind-to none" : "");
  }
}

Device& Runtime::find() const { return open_device(device, placement().local_rank); }

Device& Runtime::open() const {
  static const Device* announced = nullptr;
  start_threads();
  Device& opened = find();
  if (std::exchange(announced, &opened) != &opened) {
    const DeviceInfo& info = opened.info();
    note("device: {}, {}{}", info.id, info.model,
         info.is_gpu ? "" : fmt::format(", {} threads", omp_get_max_threads()));
    connect_device(opened);
  }
  return opened;
}

Mesh Runtime::training_mesh(const Group& world) const {
  return {world, tensor_parallel.value_or(1), pipeline_parallel.value_or(1)};
}

Mesh Runtime::inference_mesh(const DecoderSpec& spec, const Group& world) const {
  const int64_t ranks = world.size();
  const auto rest = [&](int64_t part) { return std::max<int64_t>(ranks / part, 1); };
  if (tensor_parallel && pipeline_parallel && *tensor_parallel * *pipeline_parallel < ranks &&
      placement().size > 1) {
    note("note: this layout uses {} of the {} ranks, and the others repeat their work",
         *tensor_parallel * *pipeline_parallel, ranks);
  }
  if (tensor_parallel)
    return {world, *tensor_parallel, pipeline_parallel.value_or(rest(*tensor_parallel))};
  if (pipeline_parallel) return {world, rest(*pipeline_parallel), *pipeline_parallel};
  int64_t across = ranks;
  while (across > 1 && (ranks % across != 0 || !layout_problem(spec, across, rest(across)).empty()))
    --across;
  return {world, across, rest(across)};
}

DType Runtime::arithmetic(const DeviceInfo& info, bool prefers_speed) const {
  if (dtype != "auto") return dtype_named(dtype);
  return prefers_speed && info.is_gpu ? DType::bfloat16 : DType::float32;
}

DType dtype_named(std::string_view name) {
  return name == "bfloat16" ? DType::bfloat16 : name == "float16" ? DType::float16 : DType::float32;
}

}  // namespace backspool::cli
