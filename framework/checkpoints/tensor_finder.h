// Which entry of a checkpoint's files is which of a model's tensors.
#pragma once

#include <map>
#include <span>
#include <string>

#include "framework/io/safetensors.h"
#include "framework/nn/language_model.h"

namespace backspool {

/// Looks past what wrappers add to names: a prefix, as from DistributedDataParallel or Lightning,
/// and parts such as `_orig_mod.`, which torch.compile and FSDP put at any depth.
class TensorFinder {
 public:
  using Entry = SafetensorsReader::Entry;

  TensorFinder(const SafetensorsReader& files, std::span<const StoredTensor> tensors);

  /// Null if there is none.
  const Entry* find(const std::string& name) const;
  /// The tensor itself, or its other form if the files have only that.
  std::vector<StoredTensor> parts_of(const StoredTensor& tensor) const;
  /// Refuses a tensor that is missing or has another shape.
  const Entry& entry_of(const StoredTensor& tensor) const;
  /// The weights in the files that are none of `tensors`, by name.
  std::map<std::string, const Entry*> unused(std::span<const StoredTensor> tensors) const;

 private:
  /// What comes before the one entry that ends with a name of `tensor`.
  std::string prefix_before(const StoredTensor& tensor) const;

  fs::path folder_;
  std::map<std::string, const Entry*> entries_;  ///< By their names without the wrappers' parts.
  std::string prefix_;
};

}  // namespace backspool
