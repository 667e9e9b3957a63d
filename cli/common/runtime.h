#pragma once

#include <optional>
#include <string>

#include "cli/common/options.h"
#include "framework/core/device.h"
#include "framework/distributed/mesh.h"
#include "models/decoder_spec.h"

namespace backspool::cli {

/// Where and how a command computes.
struct Runtime {
  std::string device = "auto";
  std::string dtype = "auto";
  std::optional<int64_t> threads, tensor_parallel, pipeline_parallel;

  void add_options(Options& options);
  void add_thread_option(Options& options);

  /// Sets the number of threads.
  void start_threads() const;
  Device& find() const;
  /// Both, and prints the choice once.
  Device& open() const;
  /// Ranks that the two keys leave over share the data.
  Mesh training_mesh(const Group& world = Group::world()) const;
  /// Without the two keys: the widest tensor split that the model allows, and stages for the rest.
  Mesh inference_mesh(const DecoderSpec& spec, const Group& world = Group::world()) const;
  /// What `dtype` means there.
  DType arithmetic(const DeviceInfo& info, bool prefers_speed) const;
};

/// The type that a `dtype`-like option names.
DType dtype_named(std::string_view name);

}  // namespace backspool::cli
