// Ollama takes only the weights and the tokenizer from a GGUF file. It runs no Jinja and has its
// own sampling defaults, so a Modelfile beside the file gives it the rest.
#pragma once

#include <string>

#include "runs/loading/model_source.h"

namespace backspool::gguf {

/// The Modelfile for a model that has a tokenizer, whose GGUF file has this name in the same
/// folder. Notes what Ollama will do otherwise.
std::string modelfile_for(const ModelSource& source, const std::string& file_name);

}  // namespace backspool::gguf
