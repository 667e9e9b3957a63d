// Turns the files that a user names into tokens.
#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "framework/data/tokenizer/tokenizer.h"
#include "framework/data/tokens.h"

namespace backspool {

struct CorpusFiles {
  std::vector<fs::path> files;
  std::vector<fs::path> validation;  ///< A folder's val.bin.
  fs::path tokenizer_folder;         ///< A folder of token files, which may hold their tokenizer.
};

/// Expands paths, globs, folders and URLs, downloading those. Refuses a name that gives no file.
CorpusFiles find_corpus(const std::vector<std::string>& names);

bool is_token_file(const fs::path& file);

/// The characters in those of the files that are text or JSON Lines.
std::set<char32_t> characters_in(const std::vector<fs::path>& files);

/// Streams a text or JSON Lines file through a tokenizer on all cores, handing over the tokens in
/// order. Text is one document, with nothing added. Each JSON Lines document ends with EOS, or if
/// there is none, with a newline. Returns the text's length in bytes.
int64_t encode_file(const fs::path& file, const Tokenizer& tokenizer,
                    const std::function<void(std::span<const int32_t>)>& use);

/// `tokenizer` may be null if all files hold tokens.
TokenStream load_corpus(const std::vector<fs::path>& files, const Tokenizer* tokenizer,
                        int64_t vocab_size);

}  // namespace backspool
