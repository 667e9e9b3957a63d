#include "runs/datasets/prepare.h"

#include "framework/checkpoints/checkpoint.h"
#include "framework/core/reporting.h"
#include "framework/data/corpus.h"
#include "framework/data/documents.h"
#include "framework/data/learnt_tokenizer.h"
#include "framework/data/listing.h"
#include "framework/data/token_file.h"
#include "framework/io/model_files.h"
#include "runs/loading/model_source.h"
#include "runs/settings/data_keys.h"

namespace backspool {
namespace {

void check_free(const fs::path& folder, const PrepareOptions& options, bool writes_val = false) {
  const std::string& out = options.out_dir;
  if (holds_model(folder)) refuse("{} holds a model; choose another folder", out);
  for (const char* name : {"train.bin", "tokenizer.json", "val.bin"}) {
    if (!writes_val && std::string_view(name) == "val.bin") continue;
    if (!options.overwrite && fs::exists(folder / name))
      refuse("{} already has {}; choose another folder, or add --overwrite", out, name);
  }
}

std::shared_ptr<const Tokenizer> tokenizer_for(const std::vector<DataFile>& files,
                                               const std::vector<DataFile>& all,
                                               const PrepareOptions& options) {
  const std::string& name = options.tokenizer;
  if (name == "bpe") return learn_bpe({{files}}, options.data_rules, options.vocab_size);
  if (options.vocab_size)
    refuse("vocab_size is for the bpe tokenizer, and this is {}; remove it", name);
  return name == "char" ? Tokenizer::of_characters(characters_in(all, options.data_rules))
                        : find_tokenizer(name);
}

/// Token files that stay in the folder would be read with the new tokenizer.
void check_others(const fs::path& folder, const Tokenizer& tokenizer, bool writes_val) {
  for (const fs::path& file : fs::directory_iterator(folder)) {
    const std::string name = file.stem();
    if (!DataFile::named(file).holds_tokens() || name == "train" || name.starts_with("train_0"))
      continue;
    if (writes_val && (name == "val" || name.starts_with("val_0"))) continue;
    const auto earlier = Tokenizer::load(folder);
    if (earlier && earlier->fingerprint() == tokenizer.fingerprint()) return;
    refuse("{} may hold another tokenizer's ids; move it, or choose another folder", file.string());
  }
}

/// An earlier tokenizer's settings would be read as this one's.
void replace_tokenizer(const fs::path& folder, const Tokenizer& tokenizer) {
  const bool has_earlier = fs::exists(folder / "tokenizer.json");
  for (const std::string name : kTokenizerFiles) {
    const bool is_read = name != "vocab.json" && name != "merges.txt";
    if (has_earlier && is_read && !tokenizer.files().contains(name)) fs::remove(folder / name);
  }
  tokenizer.save(folder);
}

}  // namespace

void PrepareOptions::add_options(Options& options) {
  options.add("tokenizer", &tokenizer, "char, byte, bpe, a tokenizer.json or a model");
  options.add("vocab_size", &vocab_size, "the tokens for bpe to learn")
      .between(1, DecoderSpec::kMaxSize);
  options.add("out_dir", &out_dir, "gets train.bin and the tokenizer").alias("o").alias("output");
  options.add("overwrite", &overwrite, "replace token files that are there");
  add_data_options(data_rules, options);
}

Prepared prepare(const std::vector<std::string>& inputs, const PrepareOptions& given,
                 const Runtime& runtime) {
  PrepareOptions options = given;
  options.data_rules.prefers_text = true;  // A token file cannot hold a conversation.
  if (options.tokenizer.empty() || options.out_dir.empty())
    refuse("prepare needs --tokenizer and -o");
  const fs::path folder = expand_home(options.out_dir);
  check_free(folder, options);
  const ThreadScope threads(runtime);

  const DataRules& rules = options.data_rules;
  const std::vector<DatasetEntry> entries = find_dataset(inputs, rules);
  const std::vector<DataFile> files = files_in(entries);
  std::vector<DataFile> all = files;
  for (const DatasetEntry& entry : entries) {
    check_training_files(entry, "written to val.bin");
    all.insert(all.end(), entry.validation.begin(), entry.validation.end());
  }
  const auto validation = std::span(all).subspan(files.size());
  for (const DataFile& file : all) {
    if (file.holds_tokens()) refuse("{} already holds tokens", file.path.string());
  }
  const Stopwatch watch;
  const auto tokenizer = tokenizer_for(files, all, options);
  make_folder(folder);
  const File lock = File::edit(folder / ".prepare.lock");
  if (!lock.try_lock())
    refuse("{} is in use by another prepare; wait for it, or choose another folder",
           options.out_dir);
  check_free(folder, options, !validation.empty());  // Another may have finished since.
  check_others(folder, *tokenizer, !validation.empty());

  Prepared done{0, 0, std::ssize(all), 0, 0};
  const auto write = [&](std::span<const DataFile> split, TokenFileWriter& writer) {
    const TextCount text =
        encode_files(split, *tokenizer, rules, [&](std::span<const int32_t> ids) {
          writer.append(ids);
          done.tokens += std::ssize(ids);
        });
    done.bytes += text.bytes;
    done.documents += text.documents;
  };
  TokenFileWriter train(folder / "train", tokenizer->size(), tokenizer->fingerprint());
  TokenFileWriter val(folder / "val", tokenizer->size(), tokenizer->fingerprint());
  write(files, train);
  if (done.tokens == 0) refuse("{} has no text", inputs[0]);
  if (!validation.empty()) {
    write(validation, val);
    val.finish();
  }
  train.finish();
  replace_tokenizer(folder, *tokenizer);
  done.seconds = watch.seconds();
  return done;
}

}  // namespace backspool
