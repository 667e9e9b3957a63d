// A model that also sees or hears is trained and run as its text model alone. Its other tensors go
// through each save as they came, so that the result loads with its original class.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "framework/io/safetensors.h"
#include "framework/nn/language_model.h"

namespace backspool {

/// Whether a tensor that `model` has no place for belongs to such a part.
bool is_of_another_part(const LanguageModel& model, const std::string& name);

/// It copies them, since a save may replace the files that they came from.
class OtherParts {
 public:
  OtherParts() = default;
  /// Only a process that will write them `needs_bytes`.
  OtherParts(const LanguageModel& model, const SafetensorsReader& files, bool needs_bytes);

  const std::vector<SafetensorsWriter::Verbatim>& tensors() const { return tensors_; }
  int64_t bytes() const;
  /// Versions of transformers lay such a model out in different ways. This is the name that goes
  /// with the other parts'.
  const std::string& name_of(const StoredTensor& tensor) const;

 private:
  std::vector<SafetensorsWriter::Verbatim> tensors_;
  std::map<std::string, std::string> names_;
};

}  // namespace backspool
