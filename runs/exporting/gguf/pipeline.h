// A GGUF file does not describe how text is split into words, as a tokenizer.json does. It names
// one of the ways that llama.cpp has built in, so a tokenizer must be recognised as one of those.
#pragma once

#include <string>

#include "framework/tokenizer/tokenizer.h"

namespace backspool::gguf {

struct Pipeline {
  /// Refuses, by its name, a stage or a setting that llama.cpp lacks. `place` is what that calls
  /// the tokenizer.json.
  Pipeline(const Tokenizer& tokenizer, const std::string& place);

  enum class Kind : uint8_t {
    bytes,         ///< A byte-level BPE.
    characters,    ///< A token for each character, and no merges.
    sentencepiece  ///< A BPE of characters that marks spaces, and falls back on bytes.
  };
  /// Where `sentencepiece` puts a space before text.
  enum class Prefix : uint8_t {
    never,
    everywhere,    ///< At the start and after each added token, which is llama.cpp's way.
    unless_there,  ///< The same, unless the text has its own.
    at_start       ///< At the start alone, unless the text has its own.
  };

  Json model;  ///< The vocabulary and the merges.
  Kind kind = Kind::bytes;
  std::string splitter;  ///< The value of `tokenizer.ggml.pre`.
  Prefix prefix = Prefix::never;
};

/// What a refusal of a tokenizer ends with.
constexpr std::string_view kNotInGguf = "GGUF cannot express that, so export the model as a folder";

}  // namespace backspool::gguf
