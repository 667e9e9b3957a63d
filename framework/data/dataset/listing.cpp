#include "framework/data/dataset/listing.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <set>
#include <span>

#include "framework/core/reporting.h"
#include "framework/data/dataset/sniffing.h"
#include "framework/data/download.h"
#include "framework/data/hub.h"
#include "framework/data/text.h"

namespace backspool {
namespace {

using PathSet = std::set<fs::path>;

bool is_hidden(const fs::path& path) { return path.filename().string().starts_with('.'); }

bool leads_to_folder(const fs::path& path) {
  std::error_code broken;
  return fs::is_directory(path, broken);
}

/// An empty `folder` is the current one.
PathSet children_of(const fs::path& folder) {
  PathSet children;
  if (!folder.empty() && !leads_to_folder(folder)) return children;
  for (const fs::path& child : fs::directory_iterator(folder.empty() ? "." : folder))
    children.insert(folder / child.filename());
  return children;
}

bool holds_weights(const fs::path& folder) {
  return std::ranges::any_of(
      std::array{"model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"},
      [&](const char* name) { return is_present(folder / name); });
}

/// What a run writes beside its data, if that is its out_dir.
bool is_of_a_run(const fs::path& file) {
  static const PathSet kNames = {"log.txt", "metrics.jsonl", "samples.txt", "result.json"};
  return kNames.contains(file.filename()) && is_present(file.parent_path() / ".lock");
}

/// `top` and the folders below it that are not hidden, each once however many links lead to it.
/// Runs and models are left out, or their files would be in the data by the time that a run
/// resumed.
std::vector<fs::path> folders_from(const fs::path& top) {
  if (!top.empty() && !leads_to_folder(top)) return {};
  std::vector<fs::path> folders = {top};
  PathSet seen = {fs::canonical(top.empty() ? "." : top)};
  for (size_t i = 0; i < folders.size(); ++i) {
    for (const fs::path& child : children_of(folders[i])) {
      if (is_hidden(child) || !leads_to_folder(child)) continue;
      if (is_present(child / ".lock") || holds_weights(child)) {
        note_once(
            fmt::format("note: skipped {}, which is a run's folder or a model", child.string()));
      } else if (seen.insert(fs::canonical(child)).second) {
        folders.push_back(child);
      }
    }
  }
  return folders;
}

/// One level of a pattern. A name that exists is taken as it is, as the "[1]" in a copy's name is.
void add_matches(const fs::path& folder, const std::string& pattern, PathSet& found) {
  std::error_code missing;
  if (fs::exists(folder / pattern, missing)) {
    found.insert(folder / pattern);
  } else if (pattern.find_first_of("*?[\\") != std::string::npos) {
    for (const fs::path& child : children_of(folder)) {
      if (fnmatch(pattern.c_str(), child.filename().c_str(), FNM_PERIOD) == 0) found.insert(child);
    }
  }
}

PathSet matches_of(const fs::path& pattern) {
  if (is_present(pattern)) return {pattern};
  PathSet found = {pattern.root_path()};
  const fs::path levels = pattern.relative_path();
  bool is_deep = false;
  for (auto level = levels.begin(); level != levels.end(); ++level) {
    const std::string name = *level;
    const bool descends = name.starts_with("**");
    is_deep = is_deep || descends;
    for (const fs::path& parent : std::exchange(found, {})) {
      for (const fs::path& folder : descends ? folders_from(parent) : std::vector{parent}) {
        if (descends && name == "**" && std::next(level) != levels.end()) {
          found.insert(folder);
        } else {
          add_matches(folder, name, found);
        }
      }
    }
  }
  // What is under those folders has matched already.
  if (is_deep && pattern.string().ends_with('*')) std::erase_if(found, leads_to_folder);
  std::erase_if(found, is_of_a_run);
  if (found.empty()) refuse("the dataset {} does not exist; check the path", pattern.string());
  return found;
}

/// What a folder of token files has besides them, and is no loss to skip.
bool goes_with_tokens(const fs::path& file) {
  static const PathSet kNames = {"tokenizer.json",      "tokenizer_config.json",   "vocab.json",
                                 "merges.txt",          "added_tokens.json",       "meta.pkl",
                                 "chat_template.jinja", "special_tokens_map.json", ".prepare.lock"};
  return kNames.contains(file.filename());
}

/// What describes a dataset, and is not part of it.
bool is_description(const fs::path& file) {
  static const std::set<std::string> kStems = {"readme",          "license",       "licence",
                                               "dataset_info",    "dataset_infos", "dataset_dict",
                                               "dataset-metadata"};
  return is_hidden(file) || goes_with_tokens(file) ||
         kStems.contains(lowered(file.stem().string())) ||
         (file.filename().string().starts_with('_') && !file.has_extension());
}

/// Shards named for their split, such as train.bin or fineweb_val_000000.bin. False without any
/// to train on.
bool add_shards(const fs::path& folder, const DataRules& rules, DatasetEntry& entry) {
  std::vector<DataFile> train, validation;
  for (const fs::path& path : children_of(folder)) {
    const DataFile file = DataFile::named(path, rules);
    if (!file.holds_tokens() || data_extension(path) != ".bin") continue;
    if (is_hidden(path)) continue;
    const std::string name = replaced(lowered("_" + path.stem().string() + "_"), ".", "_");
    if (name.find("_val_") != std::string::npos) {
      validation.push_back(file);
    } else if (name.find("_train_") != std::string::npos) {
      train.push_back(file);
    }
  }
  if (train.empty()) return false;
  entry.files.insert(entry.files.end(), train.begin(), train.end());
  entry.validation.insert(entry.validation.end(), validation.begin(), validation.end());
  entry.tokenizer_folder = folder;
  return true;
}

/// The files whose names say that they are data, and token files only if there are no others.
/// With a `data_format`, those named for it or for nothing, or failing that, all.
std::vector<fs::path> data_among(std::vector<fs::path> files, const DataRules& rules) {
  std::erase_if(files, [](const fs::path& file) {
    std::error_code broken;
    return is_description(file) || is_of_a_run(file) || !fs::is_regular_file(file, broken);
  });
  const auto is_choice = [&](const fs::path& path, bool is_first) {
    const DataFile by_name = DataFile::named(path), file = DataFile::named(path, rules);
    if (!file.is_stated)
      return by_name.format != DataFormat::unsettled && by_name.holds_tokens() != is_first;
    return !is_first || by_name.format == file.format || data_extension(path).empty() ||
           (by_name.holds_tokens() && file.holds_tokens());
  };
  std::vector<fs::path> chosen;
  for (const bool is_first : {true, false}) {
    if (!chosen.empty()) break;
    std::ranges::copy_if(files, std::back_inserter(chosen),
                         [&](const fs::path& path) { return is_choice(path, is_first); });
  }
  return chosen;
}

void add_file(const fs::path& path, const DataRules& rules, DatasetEntry& entry) {
  if (entry.files.emplace_back(DataFile::named(path, rules)).holds_tokens())
    entry.tokenizer_folder = fs::absolute(path).parent_path();
}

void add_folder(const fs::path& top, const DataRules& rules, DatasetEntry& entry) {
  DatasetEntry own;
  PathSet all;
  if (add_shards(top, rules, own)) {
    all = children_of(top);
    std::erase_if(all, goes_with_tokens);
  } else {
    for (const fs::path& folder : folders_from(top)) all.merge(children_of(folder));
    std::erase_if(all, [](const fs::path& p) { return leads_to_folder(p) && !is_hidden(p); });
    for (const fs::path& path : data_among({all.begin(), all.end()}, rules))
      add_file(path, rules, own);
  }
  for (const DataFile& file : own.files) all.erase(entry.files.emplace_back(file).path);
  for (const DataFile& file : own.validation) all.erase(entry.validation.emplace_back(file).path);
  if (!own.tokenizer_folder.empty()) entry.tokenizer_folder = own.tokenizer_folder;
  std::vector<std::string> skipped;
  for (const fs::path& path : all) skipped.push_back(path.lexically_relative(top));
  if (skipped.empty()) return;
  note_once(fmt::format("note: skipped in {}: {}", top.string(), some_of(skipped)));
}

/// A public dataset's folder often holds all of its splits.
void note_mixed_splits(const DatasetEntry& entry) {
  enum class Split : uint8_t { unnamed, training, other };
  const auto split_of = [](const fs::path& path) {
    std::string words = " " + lowered(path.filename().string()) + " ";
    std::ranges::replace_if(
        words, [](char c) { return c < 'a' || c > 'z'; }, ' ');
    if (words.find(" train ") != std::string::npos) return Split::training;
    for (const char* word : {" val ", " valid ", " validation ", " dev ", " test "}) {
      if (words.find(word) != std::string::npos) return Split::other;
    }
    return Split::unnamed;
  };
  bool has_training = false;
  std::vector<std::string> others;
  for (const DataFile& file : entry.files) {
    Split split = split_of(file.path);
    if (split == Split::unnamed) split = split_of(file.path.parent_path());
    has_training = has_training || split == Split::training;
    if (split == Split::other) others.push_back(file.path.filename());
  }
  if (!has_training || others.empty()) return;
  note_once(fmt::format("note: {} has other splits, which are read with its training files: {}",
                        entry.name, some_of(others)));
}

/// Servers answer with a page, and call it a success, where a login or a click is wanted.
fs::path downloaded(const std::string& url, const DataRules& rules) {
  fs::path path = fetch_url(url);
  if (rules.format == "text" || !is_web_page(File::open(path).read(1024))) return path;
  fs::remove(path);  // The next try asks again.
  refuse("{} gave an HTML page, not data; link to the file itself, or set data_format to text",
         url);
}

}  // namespace

std::vector<DatasetEntry> find_dataset(const std::vector<std::string>& names,
                                       const DataRules& rules) {
  std::vector<DatasetEntry> entries;
  for (const std::string& name : names) {
    DatasetEntry& entry = entries.emplace_back(DatasetEntry{name});
    for (const fs::path& path :
         is_url(name) ? PathSet{downloaded(name, rules)} : matches_of(expand_home(name))) {
      (fs::is_directory(status_of(path)) ? add_folder : add_file)(path, rules, entry);
    }
    note_mixed_splits(entry);
    if (!entry.files.empty()) continue;
    refuse(
        "the folder {} has no train.bin, and no file whose name says that it is data; set "
        "data_format, or name the files",
        name);
  }
  if (entries.size() == 1 && entries[0].files.size() == 1) entries[0].files[0].is_alone = true;
  return entries;
}

std::vector<DataFile> files_in(const std::vector<DatasetEntry>& entries) {
  std::vector<DataFile> files;
  for (const DatasetEntry& entry : entries)
    files.insert(files.end(), entry.files.begin(), entry.files.end());
  return files;
}

std::string some_of(const std::vector<std::string>& names) {
  const size_t shown = std::min<size_t>(names.size(), 10);
  return fmt::format("{}{}", fmt::join(std::span(names).first(shown), ", "),
                     shown < names.size() ? fmt::format(" and {} more", names.size() - shown) : "");
}

}  // namespace backspool
