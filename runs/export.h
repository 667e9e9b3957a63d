// Writing a model out for other programs.
#pragma once

#include <string>

#include "runs/model.h"

namespace backspool {

/// Writes the model `name` as a plain Hugging Face folder, or as a GGUF file if `out` ends in
/// .gguf, with any adapter merged into its weights. `settings` are the options of `export`.
void export_model(const std::string& name, const std::string& out, const Settings& settings = {},
                  const Control& control = {});
/// Reads the model's files again, and refuses them if they have changed since it was loaded.
void export_model(const Model& model, const std::string& out, const Settings& settings = {},
                  const Control& control = {});

}  // namespace backspool
