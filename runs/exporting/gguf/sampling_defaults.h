// How `sample` draws from a model, for programs whose own defaults differ.
#pragma once

#include "framework/generation/request.h"
#include "runs/exporting/gguf/file.h"
#include "runs/loading/model_source.h"

namespace backspool::gguf {

/// What `sample` would ask for, given no option.
GenerationRequest default_request(const ModelSource& source);

/// Every key that llama.cpp would otherwise set its own way. Notes what has no key.
Keys sampling_keys(const ModelSource& source);

}  // namespace backspool::gguf
