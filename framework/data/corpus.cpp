#include "framework/data/corpus.h"

#include <glob.h>
#include <omp.h>

#include <algorithm>
#include <exception>

#include "framework/core/reporting.h"
#include "framework/data/download.h"
#include "framework/data/hub.h"
#include "framework/data/text.h"

namespace backspool {
namespace {

constexpr size_t kPartBytes = 256 << 10;
/// Text with no safe place to cut is cut anyway at this length.
constexpr size_t kLongestPart = 64 << 20;

bool is_json_lines(const fs::path& file) {
  const fs::path extension = file.extension();
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".json" ||
         extension == ".JSONL";
}

void add_folder(const fs::path& folder, CorpusFiles& found) {
  std::set<fs::path> shards;
  for (const fs::path& file : fs::directory_iterator(folder)) {
    if (is_token_file(file)) shards.insert(file);
  }
  const size_t before = found.files.size();
  for (const fs::path& shard : shards) {
    const std::string name = "_" + shard.stem().string() + "_";
    const bool is_validation = name.find("_val_") != std::string::npos;
    if (is_validation || name.find("_train_") != std::string::npos) {
      (is_validation ? found.validation : found.files).push_back(shard);
    }
  }
  if (found.files.size() == before) {
    refuse("the folder {} has no train.bin; to use text files, name them, as in '{}'",
           folder.string(), (folder / "*.txt").string());
  }
  found.tokenizer_folder = folder;
}

std::vector<fs::path> matches_of(const fs::path& pattern) {
  if (is_present(pattern)) return {pattern};
  glob_t found{};
  glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found);
  std::vector<fs::path> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  std::ranges::sort(paths);
  if (paths.empty()) refuse("the dataset {} does not exist; check the path", pattern.string());
  return paths;
}

/// Text that is encoded by itself.
struct Part {
  std::string text;
  Origin origin = Origin::start;
  bool ends_document = false;
};

/// The first safe place to cut `text`, from `first` on; its size if there is none.
size_t find_cut(std::string_view text, size_t first, const Tokenizer& tokenizer) {
  constexpr std::string_view kSpace = " \t\r\n";
  constexpr size_t kMargin = 1024;
  const auto is_space = [&](size_t at) { return kSpace.find(text[at]) != std::string_view::npos; };
  for (size_t at = first, tries = 0; at + kMargin < text.size() && tries < 1000; ++at) {
    // Before or after a lone white space, no pattern looks far.
    const bool is_likely = is_space(at) ? !is_space(at - 1) && !is_space(at + 1)
                                        : text[at - 1] == '\n' && !is_space(at - 2);
    if (!is_likely && at < kLongestPart) continue;
    if (++tries; tokenizer.can_cut(text, at)) return at;
  }
  return text.size();
}

void for_each_part(const fs::path& file, const Tokenizer& tokenizer,
                   const std::function<void(Part)>& use) {
  if (is_json_lines(file)) {
    return for_each_json_line(file, [&](const Json& line) {
      use({line["text"].string(), Origin::start, true});
      return true;
    });
  }
  TextReader reader(file, {tokenizer.takes_any_bytes(), tokenizer.takes_any_bytes()});
  Part part;
  for (std::string piece; !(piece = reader.next()).empty();) {
    size_t first = std::max(part.text.size(), kPartBytes);
    part.text += piece;
    for (size_t cut = 0; (cut = find_cut(part.text, first, tokenizer)) < part.text.size();
         first = kPartBytes) {
      use({part.text.substr(0, cut), std::exchange(part.origin, Origin::continued)});
      part.text.erase(0, cut);
    }
  }
  use(std::move(part));
}

void encode_parts(const std::vector<Part>& parts, const Tokenizer& tokenizer,
                  const std::function<void(std::span<const int32_t>)>& use) {
  std::vector<std::vector<int32_t>> results(parts.size());
  std::vector<std::exception_ptr> failures(parts.size());
#pragma omp parallel for schedule(dynamic)
  for (size_t i = 0; i < parts.size(); ++i) {
    try {
      std::vector<int32_t> ids;
      tokenizer.encode_part(parts[i].text, parts[i].origin, ids);
      if (parts[i].ends_document && tokenizer.eos() >= 0) {
        ids.push_back(tokenizer.eos());
      } else if (parts[i].ends_document) {
        tokenizer.encode_part("\n", Origin::continued, ids);
      }
      results[i] = std::move(ids);
    } catch (...) {
      failures[i] = std::current_exception();
    }
  }
  std::vector<int32_t> all;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (failures[i]) std::rethrow_exception(failures[i]);
    all.insert(all.end(), results[i].begin(), results[i].end());
  }
  use(all);
}

/// "path:line" of the first line that holds `character`.
std::string place_of(const fs::path& file, const std::string& character) {
  TextReader reader(file, {.any_bytes = true});
  while (const std::optional<std::string> line = reader.next_line()) {
    if (line->find(character) != std::string::npos) return reader.place();
  }
  return file.string();
}

}  // namespace

CorpusFiles find_corpus(const std::vector<std::string>& names) {
  CorpusFiles found;
  for (const std::string& name : names) {
    for (const fs::path& path :
         is_url(name) ? std::vector{fetch_url(name)} : matches_of(expand_home(name))) {
      const fs::path extension = path.extension();
      if (fs::is_directory(status_of(path))) {
        add_folder(path, found);
      } else if (extension == ".parquet" || extension == ".arrow" || extension == ".npy") {
        refuse("{} is not text, JSON Lines or a token file; export it as JSON Lines",
               path.string());
      } else {
        found.files.push_back(path);
        if (is_token_file(path)) found.tokenizer_folder = fs::absolute(path).parent_path();
      }
    }
  }
  return found;
}

bool is_token_file(const fs::path& file) { return file.extension() == ".bin"; }

std::set<char32_t> characters_in(const std::vector<fs::path>& files) {
  std::vector<uint8_t> seen(0x110000);
  const auto mark = [&](std::string_view text) {
    for (size_t at = 0, length = 1; at < text.size(); at += length) {
      length = (text[at] & 0x80) == 0 ? 1 : character_length(text.substr(at));
      seen[length == 1 ? text[at] : code_point(text.substr(at, length))] = 1;
    }
    return !text.empty();
  };
  for (const fs::path& file : files) {
    if (fs::is_fifo(file)) {
      refuse("{} is a pipe, and the char tokenizer reads its text twice; save it to a file",
             file.string());
    }
    if (is_json_lines(file)) {
      for_each_json_line(file,
                         [&](const Json& line) { return mark(line["text"].string() + "\n"); });
    } else if (!is_token_file(file)) {
      for (TextReader reader(file); mark(reader.next());) {
      }
    }
  }
  std::set<char32_t> characters;
  for (char32_t code = 0; code < seen.size(); ++code) {
    if (seen[code] != 0) characters.insert(code);
  }
  return characters;
}

int64_t encode_file(const fs::path& file, const Tokenizer& tokenizer,
                    const std::function<void(std::span<const int32_t>)>& use) try {
  std::error_code unknown;
  const auto size = static_cast<int64_t>(fs::file_size(file, unknown));
  Progress progress("tokenizing", "MiB", unknown ? 0 : size >> 20);
  const auto batch_bytes = static_cast<int64_t>(8 * kPartBytes * omp_get_max_threads());
  std::vector<Part> batch;
  int64_t bytes = 0, held = 0;
  for_each_part(file, tokenizer, [&](Part part) {
    bytes += std::ssize(part.text);
    held += std::ssize(part.text) + int64_t{sizeof(Part)};
    batch.push_back(std::move(part));
    if (held < batch_bytes) return;
    encode_parts(std::exchange(batch, {}), tokenizer, use);
    held = 0;
    check_stop();
    progress.update(bytes >> 20);
  });
  encode_parts(batch, tokenizer, use);
  return bytes;
} catch (const UnknownCharacter& error) {
  refuse("{}: {}; remove it, or use another tokenizer", place_of(file, error.character),
         error.what());
}

TokenStream load_corpus(const std::vector<fs::path>& files, const Tokenizer* tokenizer,
                        int64_t vocab_size) {
  TokenStream tokens;
  for (const fs::path& file : files) {
    if (is_token_file(file)) {
      tokens.append_file(file, vocab_size, tokenizer != nullptr ? tokenizer->fingerprint() : 0);
      continue;
    }
    if (tokenizer == nullptr)
      refuse("{} is text, but the model has no tokenizer; use token files", file.string());
    encode_file(file, *tokenizer, [&](std::span<const int32_t> ids) {
      if (!ids.empty() && std::ranges::max(ids) >= vocab_size) {
        refuse("{} gives token id {}, past the model's vocabulary of {}", file.string(),
               std::ranges::max(ids), vocab_size);
      }
      tokens.append(ids);
    });
  }
  return tokens;
}

}  // namespace backspool
