// A model's tokenizer, chat templates and stop tokens as GGUF's keys.
#pragma once

#include "runs/exporting/gguf/file.h"
#include "runs/loading/model_source.h"

namespace backspool::gguf {

struct Vocabulary {
  /// Refuses a tokenizer that llama.cpp cannot express, and notes the texts that it splits
  /// otherwise.
  explicit Vocabulary(const ModelSource& source);

  Keys keys;
  /// llama.cpp stops at an arbitrary token unless a file names an EOS. So a model that has none
  /// gets one more token for that, whose logit must never be the largest.
  bool adds_token = false;
};

}  // namespace backspool::gguf
