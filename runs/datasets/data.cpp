#include "runs/datasets/data.h"

#include <algorithm>
#include <charconv>
#include <set>

#include "framework/chat/chat_template.h"
#include "framework/core/reporting.h"
#include "framework/data/documents.h"
#include "framework/data/splits.h"
#include "framework/distributed/world.h"
#include "framework/io/text.h"
#include "runs/loading/model_source.h"
#include "runs/loading/named_template.h"

namespace backspool {
namespace {

/// Tokenizers with the same ids may still cut a text or end a document differently.
uint64_t identity_of(const Tokenizer* tokenizer) {
  if (tokenizer == nullptr) return 0;
  uint64_t hash = tokenizer->eos();
  for (const auto& [name, contents] : tokenizer->files()) hash = checksum(contents, hash);
  return hash;
}

int64_t kept_of(int64_t tokens, double val_fraction) {
  return static_cast<int64_t>(static_cast<double>(tokens) * (1 - val_fraction));
}

void note_overlap(const std::vector<DataFile>& training, const std::vector<DataFile>& held_out) {
  std::error_code unknown;  // A pipe has no such name.
  std::set<fs::path> trained;
  std::vector<std::string> twice, both;
  for (const DataFile& file : training) {
    if (!trained.insert(fs::canonical(file.path, unknown)).second && !unknown)
      twice.push_back(file.path.filename());
  }
  if (!twice.empty())
    note_once(fmt::format("note: in dataset more than once, so read again: {}", some_of(twice)));
  for (const DataFile& file : held_out) {
    if (trained.contains(fs::canonical(file.path, unknown)) && !unknown)
      both.push_back(file.path.filename());
  }
  if (!both.empty())
    note_once(
        fmt::format("note: in both dataset and val_dataset, so trained on: {}", some_of(both)));
}

/// Token files without a header cannot say what made them, but a tokenizer beside them may.
void note_other_tokenizer(const DatasetEntry& entry, const Tokenizer& used) try {
  const fs::path& folder = entry.tokenizer_folder;
  if (folder.empty() || !is_present(folder / "tokenizer.json")) return;
  if (used.has_fingerprint(find_tokenizer(folder)->fingerprint())) return;
  note_once(fmt::format(
      "warning: the tokenizer beside {} is not the one in use, so its ids may be misread",
      entry.name));
} catch (const InputError&) {  // Nothing else needs that one.
  return;
}

std::string files_read(const std::vector<DataFile>& files) {
  std::vector<std::string> names;
  names.reserve(files.size());
  for (const DataFile& file : files) names.push_back(file.path.filename());
  return fmt::format("read {} ({})", format_count(std::ssize(files), "file"), some_of(names));
}

std::string summary_of(const TrainingData& data, const std::vector<DataFile>& files,
                       int64_t documents, const std::string& tokenizer) {
  const bool has_text = !std::ranges::all_of(files, &DataFile::holds_tokens);
  return fmt::format("{}{}: {} training tokens and {} validation tokens, {}", files_read(files),
                     has_text ? " with " + format_count(documents, "document") : "",
                     format_count(data.train.size()), format_count(data.validation.size()),
                     tokenizer.empty() ? "with no tokenizer" : "by the tokenizer " + tokenizer);
}

/// Of an entry of `val_dataset`: its validation split, or else all that is not named for training.
std::vector<DataFile> files_to_validate_on(const DatasetEntry& entry) {
  if (!entry.validation.empty()) return entry.validation;
  if (entry.tests.empty()) return entry.files;
  std::vector<DataFile> files = entry.tests;
  for (const DataFile& file : entry.files) {
    const fs::path name = file.path.parent_path().filename() / file.path.filename();
    if (split_named_by(name) != Split::training) files.push_back(file);
  }
  for (DataFile& file : files) file.is_alone = file.is_alone && files.size() == 1;
  return files;
}

/// Without its rule, the + of old splits and its time.
std::string digests_in(std::string_view fingerprint) {
  if (fingerprint.find(':') == 1) fingerprint.remove_prefix(2);
  return std::string(fingerprint.substr(0, fingerprint.find_first_of("+@")));
}

}  // namespace

int64_t time_for_template(std::string_view saved, std::time_t now) {
  std::tm local{};
  uint32_t seconds =
      Group::world().from_first(static_cast<uint32_t>(timegm(localtime_r(&now, &local))));
  if (const size_t at = saved.find('@'); at != std::string_view::npos)
    std::from_chars(saved.data() + at + 1, saved.data() + saved.size(), seconds);
  return seconds;
}

std::vector<DatasetEntry> find_data(const std::vector<std::string>& names, const DataRules& rules) {
  std::vector<DatasetEntry> entries = find_dataset(names, rules);
  for (const DataFile& file : files_in(entries)) {
    if (placement().size > 1 && !fs::is_regular_file(file.path))
      refuse("{} is not a file that every rank can read; save it to one", file.path.string());
  }
  return entries;
}

RunFiles::RunFiles(const DataSpec& spec) {
  if (spec.dataset.empty())
    refuse("dataset is not set; name a text or token file, as in --dataset=input.txt");
  entries = find_data(spec.dataset, spec.data_rules);
  const std::vector<DatasetEntry> others = find_data(spec.val_dataset, spec.data_rules);
  for (const DatasetEntry& entry : others) {
    std::ranges::copy(files_to_validate_on(entry), std::back_inserter(held_out));
  }
  for (const DatasetEntry& entry : entries)
    check_training_files(entry, held_out.empty() ? "used for that" : "replaced by val_dataset");
  note_overlap(files_in(entries), held_out);
  if (held_out.empty()) return;
  for (DatasetEntry& entry : entries) entry.validation.clear();
}

std::vector<DataFile> RunFiles::all() const {
  std::vector<DataFile> files = files_in(entries);
  for (const DatasetEntry& entry : entries)
    files.insert(files.end(), entry.validation.begin(), entry.validation.end());
  files.insert(files.end(), held_out.begin(), held_out.end());
  return files;
}

int rule_of_fingerprint(std::string_view fingerprint) {
  if (fingerprint.find(':') == 1) return fingerprint[0] - '0';
  return std::ranges::count(fingerprint, '-') == 1 ? 1 : 2;
}

bool tells_of_old_splits(std::string_view fingerprint) {
  return !fingerprint.empty() &&
         (rule_of_fingerprint(fingerprint) <= 2 || fingerprint.find('+') != std::string_view::npos);
}

std::string TrainingData::fingerprint() const {
  const std::string_view splits = has_old_splits ? "+" : "";
  if (conversations || records_digest) {
    return fmt::format("{}:{:016x}{}{}", kRule,
                       records_digest ? *records_digest : conversations->digest, splits,
                       template_time ? fmt::format("@{}", *template_time) : "");
  }
  return fmt::format("{}:{:016x}-{:016x}-{:016x}-{:016x}{}", kRule, train.fingerprint(),
                     validation.fingerprint(), train.digest(), validation.digest(), splits);
}

bool TrainingData::has_fingerprint(std::string_view saved) const {
  const std::string own = digests_in(fingerprint()), other = digests_in(saved);
  return other == own || (!conversations && other == own.substr(0, own.size() / 2));
}

bool TrainingData::excuses_change_from(std::string_view saved) const {
  const int rule = rule_of_fingerprint(saved);
  if (rule >= kRule || (rule == 2 && !conversations)) return false;
  note_once(
      "note: the run began under an earlier release's data rule; its data is now read under "
      "today's, which gives other tokens or splits");
  return true;
}

std::shared_ptr<const Tokenizer> DataLoader::tokenizer_for(DataSpec& spec) {
  if (keeps_old_splits_) spec.data_rules.split_names = SplitNames::of_shards;
  if (spec.tokenizer == "bpe") {
    const RunFiles found(spec);
    std::vector<TrainingText> texts;
    texts.reserve(found.entries.size());
    for (const DatasetEntry& entry : found.entries)
      texts.push_back({entry.files,
                       found.held_out.empty() && entry.validation.empty() ? spec.val_fraction : 0});
    auto& known = learnt_[{texts, spec.data_rules, spec.vocab_size}];
    return known ? known : known = learn_bpe(texts, spec.data_rules, spec.vocab_size);
  }
  std::vector<DataFile> files;
  if (spec.tokenizer.empty() || spec.tokenizer == "char") {
    const RunFiles found(spec);
    files = found.all();
    spec.tokenizer = std::ranges::any_of(files, &DataFile::holds_tokens) ? "" : "char";
    for (const DatasetEntry& entry : found.entries) {
      const fs::path& folder = entry.tokenizer_folder;
      if (!folder.empty() && fs::exists(folder / "tokenizer.json")) spec.tokenizer = folder;
    }
  }
  if (spec.tokenizer.empty()) return nullptr;
  auto& known = tokenizers_[{spec.tokenizer + '\0' + spec.chat_template, files, spec.data_rules}];
  if (known) return known;
  if (spec.tokenizer != "char") return known = find_tokenizer(spec.tokenizer);
  std::set<char32_t> characters = characters_in(files, spec.data_rules);
  if (characters.empty()) refuse("the dataset {} is empty", spec.dataset[0]);
  const auto templated = with_chat_template(Tokenizer::of_bytes(), spec.chat_template);
  for (const auto& [name, written] : templated->chat_settings().templates) {
    const std::string source = replaced(written, "\\n", "\\n\n");  // As it reads, and as it prints.
    for (std::string_view rest = source; !rest.empty(); rest.remove_prefix(character_length(rest)))
      characters.insert(code_point(rest));
  }
  return known = Tokenizer::of_characters(characters);
}

TrainingData DataLoader::load(DataSpec spec, const std::shared_ptr<const Tokenizer>& tokenizer,
                              int64_t vocab_size, std::string_view saved) {
  // A run that began on documents goes on with them.
  if (saved.find('-') != std::string_view::npos) spec.data_rules.prefers_text = true;
  if (keeps_old_splits_ || tells_of_old_splits(saved))
    spec.data_rules.split_names = SplitNames::of_shards;
  const RunFiles found(spec);
  const bool expects_pairs = tokenizer && !spec.data_rules.prompt_fields.empty();
  try {
    // Any record may be the first conversation, and only reading finds it.
    if (!expects_pairs) return load_stream(spec, found, tokenizer.get(), vocab_size);
  } catch (const UnexpectedConversation&) {
    for (const DataFile& file : found.all()) {
      if (fs::is_fifo(file.path))
        refuse("{} is a pipe, and data with conversations is read twice; save it to a file",
               file.path.string());
    }
  }
  return load_examples(spec, found, tokenizer, vocab_size, saved);
}

TrainingData DataLoader::load_examples(const DataSpec& spec, const RunFiles& found,
                                       const std::shared_ptr<const Tokenizer>& tokenizer,
                                       int64_t vocab_size, std::string_view saved) {
  TrainingData data{.has_old_splits = spec.data_rules.split_names == SplitNames::of_shards};
  const bool has_template = !tokenizer->chat_settings().templates.empty();
  if (has_template) {
    const ChatTemplate format(tokenizer);
    data.end_of_turn = format.end_of_turn();
    if (format.reads_clock()) data.template_time = time_for_template(saved, made_);
  }
  const std::time_t seconds = data.template_time.value_or(0);
  std::tm time{};
  gmtime_r(&seconds, &time);
  const auto examples_of = [&](const std::vector<DataFile>& files) -> const Examples& {
    Examples& known =
        examples_[{files, spec.data_rules, identity_of(tokenizer.get()), vocab_size, seconds}];
    if (known.empty()) known = read_examples(files, tokenizer, spec.data_rules, vocab_size, time);
    return known;
  };
  std::vector<EntryExamples> entries;
  bool has_conversations = false;
  for (const DatasetEntry& entry : found.entries) {
    EntryExamples& read = entries.emplace_back();
    for (const DataFile& file : entry.files) {
      const Examples& examples = read.files.emplace_back(examples_of({file}));
      has_conversations =
          has_conversations || !std::ranges::all_of(examples, &Example::is_document);
    }
    if (!entry.validation.empty()) read.validation = examples_of(entry.validation);
  }
  if (!spec.data_rules.prompt_fields.empty() && !has_conversations) {
    refuse("no record of {} has the field {}; check prompt_field and completion_field",
           spec.dataset[0], excerpt(spec.data_rules.prompt_fields[0]));
  }
  const auto chats = std::make_shared<ConversationData>(
      spec, entries, found.held_out.empty() ? nullptr : &examples_of(found.held_out));
  chats->has_begun = !saved.empty();
  data.conversations = chats;
  // The fingerprint is of the examples before they are cut.
  if (chats->has_begun && chats->train.cut + chats->validation.cut > 0)
    data.excuses_change_from(saved);
  data.train = data.conversations->train.tokens(false);
  data.validation = data.conversations->validation.tokens(true);
  data.summary = data.conversations->summary(*tokenizer);
  data.summary.insert(
      data.summary.begin(),
      fmt::format("{}, by the tokenizer {} {} a chat template", files_read(found.all()),
                  spec.tokenizer, has_template ? "with" : "without"));
  if ((has_template ? data.end_of_turn : tokenizer->eos()) < 0) {
    data.summary.emplace_back(
        has_template ? "note: the chat template ends a reply with no special token, so the model "
                       "cannot learn to stop; use its eos_token"
                     : "note: the tokenizer has no EOS, so the model cannot learn to stop");
  }
  return data;
}

TrainingData DataLoader::load_stream(const DataSpec& spec, const RunFiles& found,
                                     const Tokenizer* tokenizer, int64_t vocab_size) {
  const DataRules& rules = spec.data_rules;
  const uint64_t identity = identity_of(tokenizer);
  int64_t documents = 0;
  const auto tokens_of = [&](const std::vector<DataFile>& files) {
    Corpus& known = corpora_[{files, rules, identity, vocab_size}];
    if (known.tokens.size() == 0) known = load_corpus(files, tokenizer, rules, vocab_size);
    documents += known.documents;
    return known.tokens;
  };

  TrainingData data{.has_old_splits = spec.data_rules.split_names == SplitNames::of_shards};
  for (const DatasetEntry& entry : found.entries) {
    if (tokenizer != nullptr) note_other_tokenizer(entry, *tokenizer);
    TokenStream& tokens = data.entries.emplace_back(tokens_of(entry.files));
    if (tokens.size() == 0) note_once(fmt::format("note: the dataset {} is empty", entry.name));
    const std::vector<DataFile>& own = entry.validation;
    const double fraction = own.empty() && found.held_out.empty() ? spec.val_fraction : 0;
    const int64_t kept = kept_of(tokens.size(), fraction);
    data.validation.append(tokens.slice(kept, tokens.size() - kept));
    if (!own.empty()) data.validation.append(tokens_of(own));
    tokens = tokens.slice(0, kept);
    data.train.append(tokens);
  }
  if (!found.held_out.empty()) data.validation = tokens_of(found.held_out);
  data.is_lone_text = std::ranges::all_of(found.all(), [](const DataFile& file) {
    return file.is_alone && !file.holds_records() && !file.holds_tokens();
  });
  data.summary = {summary_of(data, found.all(), documents, spec.tokenizer)};
  return data;
}

}  // namespace backspool
