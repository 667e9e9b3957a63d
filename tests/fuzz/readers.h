// Our readers of users' files and requests, as functions of their bytes.
#pragma once

#include <array>
#include <string_view>

namespace backspool {

/// Each has examples in seeds/<name>.
inline constexpr std::array kReaders = {"safetensors", "tokenizer",  "tokens", "config",   "state",
                                        "text",        "compressed", "jsonl",  "json",     "csv",
                                        "tsv",         "parquet",    "chat",   "template", "http",
                                        "request",     "form",       "reply",  "schema",   "regex"};

/// Reads the bytes, and uses what it found. False if they were refused as bad input; any other
/// failure is a bug. Where a reader takes two files, a zero byte divides them.
bool is_accepted(std::string_view reader, std::string_view bytes);

}  // namespace backspool
