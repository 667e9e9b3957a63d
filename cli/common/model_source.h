// What a MODEL argument names: a model folder, a run's out_dir, or a name on the hub.
#pragma once

#include <memory>
#include <string>

#include "framework/data/hub.h"
#include "framework/data/tokenizer/tokenizer.h"
#include "framework/nn/language_model.h"
#include "models/decoder_spec.h"

namespace backspool::cli {

/// The folder with the model's files, of which only `part` need be there.
fs::path find_model(const std::string& name, ModelPart part);

/// "char" is not among these: it depends on the text. Refuses a model that has no tokenizer.
std::shared_ptr<const Tokenizer> find_tokenizer(const std::string& name);

struct ModelSource {
  /// Verifies the checksums, where there are any and `part` includes the weights.
  explicit ModelSource(const std::string& name, ModelPart part = ModelPart::weights);
  ModelSource() = default;

  std::unique_ptr<LanguageModel> load(Device& device, DType arithmetic,
                                      const Mesh& mesh = {}) const;

  fs::path folder;
  DecoderSpec spec;
  std::shared_ptr<const Tokenizer> tokenizer;  ///< Null if the model works on ids.
};

}  // namespace backspool::cli
