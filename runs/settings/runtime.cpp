#include "runs/settings/runtime.h"

#include <omp.h>

#include "framework/backends/devices.h"
#include "framework/core/host_limits.h"
#include "framework/core/reporting.h"
#include "framework/distributed/world.h"
#include "framework/io/files.h"
#include "models/layout.h"

namespace backspool {

void Runtime::add_options(Options& options) {
  add_training_options(options);
  const Heading heading(options, "Device");
  options.add("weights", &weights, "their type in memory [as they are stored]")
      .one_of({"float32", "bfloat16", "float16", "q8_0", "q4_0"});
}

void Runtime::add_training_options(Options& options) {
  const Heading heading(options, "Device");
  options.add("device", &device, "auto, cpu, cuda[:N] or hip[:N]");
  options.add("dtype", &dtype, "the arithmetic; outside training, float8 is bfloat16")
      .one_of({"auto", "float32", "bfloat16", "float8"});
  add_thread_option(options);
  options.add("tensor_parallel", &tensor_parallel, "ranks that share each layer").between(1, 4096);
  options.add("pipeline_parallel", &pipeline_parallel, "stages that share the layers")
      .between(1, 4096);
  options.add("base_model", &base_model, "where an adapter's base has moved").alias("base");
}

void Runtime::add_thread_option(Options& options) {
  options.add("threads", &threads, "CPU threads [OMP_NUM_THREADS, or all that may run]")
      .alias("n")
      .between(1, 4096);
}

Device& Runtime::find() const {
  static std::mutex opening;
  const std::lock_guard lock(opening);
  return open_device(device, placement().local_rank);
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
  if (weights == "float32" || weights == "float16") return DType::float32;
  if (dtype == "float8") return DType::bfloat16;
  if (dtype != "auto") return dtype_named(dtype);
  return prefers_speed && info.is_gpu ? DType::bfloat16 : DType::float32;
}

std::optional<DType> Runtime::weight_type() const {
  return weights.empty() ? std::nullopt : std::optional(dtype_named(weights));
}

ThreadScope::ThreadScope(const Runtime& runtime) : earlier_(omp_get_max_threads()) {
  const int cores = omp_get_num_procs(), sharers = placement().core_sharers;
  // A quota of CPU time is usually the job's, so the machine's ranks share it.
  const int ranks = placement().local_size;
  const int share = std::max(std::min(cores / sharers, cpu_quota() / ranks), 1);
  const int usual = environment("OMP_NUM_THREADS").empty() ? share : earlier_;
  const int count = static_cast<int>(runtime.threads.value_or(usual));
  if (count * sharers > cores) {
    note_once(fmt::format(
        "warning: {} threads share {} cores, which is slow{}", count * sharers, cores,
        placement().size > 1 ? "; if the machine has more, give mpirun --bind-to none" : ""));
  } else if (count * ranks > cpu_quota()) {
    note_once(fmt::format("warning: {} threads share a quota of {}, which is slow", count * ranks,
                          format_count(cpu_quota(), "CPU")));
  }
  omp_set_num_threads(count);  // OpenMP keeps this number for each thread apart.
}

ThreadScope::~ThreadScope() { omp_set_num_threads(earlier_); }

ComputeScope::ComputeScope(const Runtime& runtime)
    : threads_(runtime), device_(runtime.find()), turn_(device_.take_turn()) {}

Device& ComputeScope::announced() const {
  const DeviceInfo& info = device_.info();
  note_once(fmt::format("device: {}, {}{}", info.id, info.model,
                        info.is_gpu ? "" : ", " + format_count(omp_get_max_threads(), "thread")));
  connect_device(device_);
  return device_;
}

DType dtype_named(std::string_view name) {
  for (const DType dtype :
       {DType::float32, DType::bfloat16, DType::float16, DType::q8_0, DType::q4_0}) {
    if (name == name_of(dtype)) return dtype;
  }
  fail("dtype_named: {} is not a type of weights", excerpt(name));
}

}  // namespace backspool
