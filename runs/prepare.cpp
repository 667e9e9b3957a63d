#include "runs/prepare.h"

#include "framework/core/reporting.h"
#include "framework/data/corpus.h"
#include "runs/inference/model_source.h"

namespace backspool {
namespace {

/// Token files that stay in the folder would be read with the new tokenizer.
void check_others(const fs::path& folder, const Tokenizer& tokenizer) {
  std::error_code missing;
  for (const fs::path& file : fs::directory_iterator(folder, missing)) {
    const std::string name = file.stem();
    if (!is_token_file(file) || name == "train" || name.starts_with("train_0")) continue;
    const auto earlier = Tokenizer::load(folder);
    if (earlier && earlier->fingerprint() == tokenizer.fingerprint()) return;
    refuse("{} may hold another tokenizer's ids; move it, or choose another folder", file.string());
  }
}

}  // namespace

void PrepareOptions::add_options(Options& options) {
  options.add("tokenizer", &tokenizer, "char, byte, a tokenizer.json or a model");
  options.add("out_dir", &out_dir, "gets train.bin and the tokenizer").alias("o").alias("output");
  options.add("overwrite", &overwrite, "replace token files that are there");
}

Prepared prepare(const std::vector<std::string>& inputs, const PrepareOptions& options,
                 const Runtime& runtime) {
  const std::string &tokenizer_name = options.tokenizer, &out = options.out_dir;
  if (tokenizer_name.empty() || out.empty()) refuse("prepare needs --tokenizer and -o");
  const fs::path folder = expand_home(out);
  if (fs::exists(folder / "config.json")) refuse("{} holds a model; choose another folder", out);
  for (const char* name : {"train.bin", "tokenizer.json"}) {
    if (!options.overwrite && fs::exists(folder / name))
      refuse("{} already has {}; choose another folder, or add --overwrite", out, name);
  }
  const ThreadScope threads(runtime);

  const std::vector<fs::path> files = find_corpus(inputs).files;
  for (const fs::path& file : files) {
    if (is_token_file(file)) refuse("{} already holds tokens", file.string());
  }
  const Stopwatch watch;
  const auto tokenizer = tokenizer_name == "char" ? Tokenizer::of_characters(characters_in(files))
                                                  : find_tokenizer(tokenizer_name);
  check_others(folder, *tokenizer);
  make_folder(folder);
  TokenFileWriter writer(folder / "train", tokenizer->size(), tokenizer->fingerprint());
  int64_t tokens = 0, bytes = 0;
  for (const fs::path& file : files) {
    bytes += encode_file(file, *tokenizer, [&](std::span<const int32_t> ids) {
      writer.append(ids);
      tokens += std::ssize(ids);
    });
  }
  if (tokens == 0) refuse("{} has no text", inputs[0]);
  writer.finish();
  tokenizer->save(folder);
  return {tokens, bytes, watch.seconds()};
}

}  // namespace backspool
