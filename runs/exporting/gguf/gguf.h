// Writing a model as one GGUF file, for llama.cpp and the programs that are built on it.
#pragma once

#include "runs/loading/merged_weights.h"

namespace backspool::gguf {

/// The matrices are of `dtype`, as far as `weight_type` allows, and the rest is float32. Whatever
/// GGUF cannot express is refused before the file is made. `name` is what programs call the model.
void write(const ModelSource& source, const MergedWeights& weights, DType dtype,
           const fs::path& path, const std::string& name);

}  // namespace backspool::gguf
