// A model's weights as `export` writes them: read from its files a part at a time, with any
// adapter added in, so that a model need not fit in memory.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "framework/checkpoints/other_parts.h"
#include "framework/checkpoints/tensor_io.h"
#include "models/lora.h"
#include "runs/loading/model_source.h"

namespace backspool {

class MergedWeights {
 public:
  /// Refuses files that do not fit the model. `source` must outlive this. With `blocks`, the
  /// base is first rounded as a run with those `weights` holds it.
  explicit MergedWeights(const ModelSource& source, std::optional<DType> blocks = {});

  /// Of the merged model, whose head is untied if the adapter has made it so.
  const DecoderSpec& spec() const { return spec_; }

  /// As transformers names them.
  const std::vector<StoredTensor>& tensors() const { return tensors_; }
  /// Refuses an adapter that changes them, which would be lost.
  OtherParts other_parts() const;
  /// The type that holds all of the base's matrices exactly.
  DType stored_type() const { return stored_type_; }
  /// That type if it keeps what any adapter has learnt, or else float16 if that does and the family
  /// fits it, or else float32. It reads the weights to find out.
  DType keeping_type() const;

  /// Some rows of a tensor, as its parameter has them. Refuses a weight that `dtype` cannot hold.
  std::vector<float> read(const StoredTensor& tensor, Range rows, DType dtype) const;
  bool is_adapted(const StoredTensor& tensor) const { return changes_.contains(tensor.name); }
  /// A tensor's rows, in runs of a few megabytes.
  static std::vector<Range> bands_of(const StoredTensor& tensor);

 private:
  std::vector<float> unmerged(const StoredTensor& tensor, Range rows) const;
  void add_adapter(const StoredTensor& tensor, Range rows, std::vector<float>& values) const;

  const ModelSource& source_;
  std::optional<DType> blocks_;
  DecoderSpec spec_;
  std::unique_ptr<LanguageModel> adapted_, model_;  ///< Before and after. Neither is allocated.
  std::vector<StoredTensor> tensors_;
  std::map<std::string, TensorReader> readers_;  ///< The adapter's too.
  std::map<std::string, AdaptedModel::Change> changes_;
  DType stored_type_;
};

}  // namespace backspool
