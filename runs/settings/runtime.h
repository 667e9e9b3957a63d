#pragma once

#include <optional>
#include <string>

#include "framework/core/device.h"
#include "framework/distributed/mesh.h"
#include "models/decoder_spec.h"
#include "runs/settings/options.h"

namespace backspool {

/// Where and how work is computed.
struct Runtime {
  std::string device = "auto";
  std::string dtype = "auto";
  std::optional<int64_t> threads, tensor_parallel, pipeline_parallel;
  std::string base_model;
  std::string weights;  ///< Empty: as they are stored.
  /// No key. Products with quantised weights round as in training, though that is slower.
  bool rounds_as_training = false;

  void add_options(Options& options);
  /// Without `weights`, which a training config has in its own way.
  void add_training_options(Options& options);
  void add_thread_option(Options& options);

  Device& find() const;
  /// Ranks that the two keys leave over share the data.
  Mesh training_mesh(const Group& world = Group::world()) const;
  /// Without the two keys: the widest tensor split that the model allows, and stages for the rest.
  Mesh inference_mesh(const DecoderSpec& spec, const Group& world = Group::world()) const;
  /// What `dtype` means there. Only float32 arithmetic can use float32 or float16 `weights`.
  DType arithmetic(const DeviceInfo& info, bool prefers_speed) const;
  std::optional<DType> weight_type() const;
};

/// While it lives, this thread's parallel work has the runtime's number of threads.
class ThreadScope {
 public:
  explicit ThreadScope(const Runtime& runtime);
  ThreadScope(const ThreadScope&) = delete;
  ThreadScope& operator=(const ThreadScope&) = delete;
  ~ThreadScope();

 private:
  int earlier_;
};

/// The same, and it is also this thread's turn at the runtime's device.
class ComputeScope {
 public:
  explicit ComputeScope(const Runtime& runtime);

  Device& device() const { return device_; }
  /// The device, after a note that says which it is. All ranks call it together.
  Device& announced() const;

 private:
  ThreadScope threads_;
  Device& device_;
  std::unique_lock<std::recursive_mutex> turn_;
};

/// The type that a `dtype`-like option names.
DType dtype_named(std::string_view name);

}  // namespace backspool
