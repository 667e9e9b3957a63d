#include "cli/commands.h"
#include "cli/common/model_source.h"
#include "cli/common/runtime.h"
#include "framework/core/console.h"
#include "framework/data/corpus.h"

namespace backspool::cli {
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

void prepare_command(const Invocation& invocation) {
  std::string tokenizer_name, out;
  bool overwrite = false, json = false;
  Runtime runtime;
  Options options;
  options.add("tokenizer", &tokenizer_name, "char, byte, a tokenizer.json or a model");
  options.add("out_dir", &out, "gets train.bin and the tokenizer").alias("o").alias("output");
  options.add("overwrite", &overwrite, "replace token files that are there");
  options.add("json", &json, "print a JSON object");
  runtime.add_thread_option(options);
  const std::vector<std::string> inputs = invocation.parse(options, 1, SIZE_MAX);
  if (tokenizer_name.empty() || out.empty()) refuse("prepare needs --tokenizer and -o");
  const fs::path folder = expand_home(out);
  if (fs::exists(folder / "config.json")) refuse("{} holds a model; choose another folder", out);
  for (const char* name : {"train.bin", "tokenizer.json"}) {
    if (!overwrite && fs::exists(folder / name))
      refuse("{} already has {}; choose another folder, or add --overwrite", out, name);
  }
  runtime.start_threads();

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
  print_result(json ? JsonObject()
                          .add("tokens", tokens)
                          .add("bytes", bytes)
                          .add("seconds", watch.seconds())
                          .line()
                    : fmt::format("{} tokens from {} of text in {:.2f} s, in {}\n",
                                  format_count(tokens), format_bytes(bytes), watch.seconds(), out));
}

}  // namespace backspool::cli
