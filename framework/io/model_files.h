// The names that transformers gives to the files in a model's folder.
#pragma once

#include <array>

namespace backspool {

inline constexpr std::array kTokenizerFiles = {
    "tokenizer.json",    "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "chat_template.jinja",   "vocab.json",
    "merges.txt"};

/// A model that also sees or hears has some of these.
inline constexpr std::array kProcessorFiles = {"preprocessor_config.json", "processor_config.json",
                                               "video_preprocessor_config.json", "tokenizer.model"};

/// Where it keeps chat templates besides chat_template.jinja and tokenizer_config.json.
inline constexpr const char* kNamedTemplates = "additional_chat_templates/";
inline constexpr const char* kProcessorTemplate = "chat_template.json";

}  // namespace backspool
