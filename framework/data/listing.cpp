#include "framework/data/listing.h"

#include <fmt/ranges.h>
#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <set>
#include <span>

#include "framework/core/reporting.h"
#include "framework/data/sniffing.h"
#include "framework/data/splits.h"
#include "framework/io/download.h"
#include "framework/io/hub.h"
#include "framework/io/text.h"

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

Split split_of_shard(const fs::path& file, const DataRules& rules) {
  if (rules.split_names != SplitNames::of_shards) return split_named_by(file.filename());
  const std::string words = "_" + replaced(lowered(file.stem().string()), ".", "_") + "_";
  if (words.find("_val_") != std::string::npos) return Split::validation;
  return words.find("_train_") != std::string::npos ? Split::training : Split::unnamed;
}

/// Token files that are named for their split, such as train.bin or fineweb_val_000000.bin. None
/// without any to train on.
std::vector<fs::path> shards_in(const fs::path& folder, const DataRules& rules) {
  std::vector<fs::path> shards;
  bool has_training = false;
  for (const fs::path& path : children_of(folder)) {
    if (!DataFile::named(path, rules).holds_tokens() || data_extension(path) != ".bin") continue;
    const Split split = split_of_shard(path, rules);
    if (is_hidden(path) || split == Split::unnamed) continue;
    shards.push_back(path);
    has_training = has_training || split == Split::training;
  }
  return has_training ? shards : std::vector<fs::path>();
}

/// The files whose names say that they are data, and token files only if there are no others.
/// With a `data_format`, those named for it or for nothing, or failing that, all.
std::vector<fs::path> data_among(std::vector<fs::path> files, const DataRules& rules) {
  std::erase_if(files, is_description);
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

void add_file(const fs::path& path, const DataRules& rules, Split split, DatasetEntry& entry) {
  std::vector<DataFile>& files = split == Split::validation ? entry.validation
                                 : split == Split::test     ? entry.tests
                                                            : entry.files;
  if (files.emplace_back(DataFile::named(path, rules)).holds_tokens())
    entry.tokenizer_folder = fs::absolute(path).parent_path();
}

Split split_within(const fs::path& top, const fs::path& file, const DataRules& rules) {
  if (rules.split_names != SplitNames::all) return Split::unnamed;
  return split_named_by(file.lexically_relative(top));
}

void add_folder(const fs::path& top, const DataRules& rules, DatasetEntry& entry) {
  std::vector<fs::path> chosen = shards_in(top, rules);
  const bool has_shards = !chosen.empty();
  PathSet all;
  if (has_shards) {
    all = children_of(top);
    std::erase_if(all, goes_with_tokens);
  } else {
    for (const fs::path& folder : folders_from(top)) all.merge(children_of(folder));
    std::erase_if(all, [](const fs::path& p) { return leads_to_folder(p) && !is_hidden(p); });
    std::ranges::copy_if(all, std::back_inserter(chosen), [](const fs::path& file) {
      std::error_code broken;
      return !is_of_a_run(file) && fs::is_regular_file(file, broken);
    });
    chosen = data_among(std::move(chosen), rules);
  }
  for (const fs::path& path : chosen) {
    const bool is_named_shard = has_shards && rules.split_names != SplitNames::none;
    add_file(path, rules,
             is_named_shard ? split_of_shard(path, rules) : split_within(top, path, rules), entry);
    all.erase(path);
  }
  std::vector<std::string> skipped;
  for (const fs::path& path : all) skipped.push_back(path.lexically_relative(top));
  if (skipped.empty()) return;
  note_once(fmt::format("note: skipped in {}: {}", top.string(), some_of(skipped)));
}

std::string names_of(const std::vector<DataFile>& files) {
  std::vector<std::string> names;
  for (const DataFile& file : files) {
    const fs::path name = file.path.filename();
    names.push_back(
        split_named_by(name) != Split::unnamed ? name : file.path.parent_path().filename() / name);
  }
  return some_of(names, kManyNames);
}

/// A pattern means what it matches, but may match more than was meant.
void note_mixed_splits(const DatasetEntry& entry) {
  bool has_training = false;
  std::vector<DataFile> others;
  for (const DataFile& file : entry.files) {
    const Split split = split_named_by(file.path.parent_path().filename() / file.path.filename());
    has_training = has_training || split == Split::training;
    if (split > Split::training) others.push_back(file);
  }
  if (!has_training || others.empty()) return;
  note_once(fmt::format("note: {} has other splits, which are read with its training files: {}",
                        entry.name, names_of(others)));
}

/// Servers answer with a page, and call it a success, where a login or a click is wanted.
fs::path downloaded(const std::string& url, const DataRules& rules) {
  fs::path path = fetch_url(url);
  if (rules.format == "text" || !is_web_page(File::open(path).read(1024))) return path;
  fs::remove(path);  // The next try asks again.
  refuse("{} gave an HTML page, not data; link to the file itself, or set data_format to text",
         url);
}

/// Whether the levels of a relative path are those of a pattern, in which ** reaches any depth.
bool levels_match(std::span<const fs::path> pattern, std::span<const fs::path> path) {
  if (pattern.empty() || path.empty()) return pattern.empty() && path.empty();
  if (pattern[0].string().starts_with("**") && levels_match(pattern, path.subspan(1))) return true;
  if (pattern[0] == "**" && levels_match(pattern.subspan(1), path)) return true;
  return (pattern[0] == path[0] || fnmatch(pattern[0].c_str(), path[0].c_str(), FNM_PERIOD) == 0) &&
         levels_match(pattern.subspan(1), path.subspan(1));
}

/// The data among a hub dataset's files that are under `top`. Its subsets are often the same
/// records in several forms, so they are not mixed.
std::vector<fs::path> data_on_hub(std::vector<fs::path> files, const fs::path& top,
                                  const DataRules& rules, const std::string& name) {
  std::erase_if(files, [&](const fs::path& file) {
    return !top.empty() && !file.string().starts_with((top / "").string());
  });
  files = data_among(std::move(files), rules);
  std::set<std::string> subsets;
  for (const fs::path& file : files) {
    const fs::path folder = *file.begin();
    if (top.empty() && file.has_parent_path() && split_named_by(folder) == Split::unnamed &&
        split_named_by(file) == Split::training)
      subsets.insert(folder);
  }
  if (subsets.size() > 1) {
    refuse("{0} has several subsets ({1}); name one, as in {0}/{2}", name,
           some_of({subsets.begin(), subsets.end()}), *subsets.begin());
  }
  return files;
}

/// hf://datasets/OWNER/NAME[@REVISION][/PATTERN], where the pattern may also be a file or a folder.
void add_hub_dataset(const DataRules& rules, DatasetEntry& entry) {
  const fs::path address = entry.name.substr(kHubScheme.size());
  std::vector<fs::path> levels(address.begin(), address.end());
  std::erase(levels, "");
  const std::string name =
      levels.size() < 3 ? "" : replaced((levels[1] / levels[2]).string(), "%2F", "/");
  if (!is_hub_name(name) || levels[0] != "datasets")
    refuse("{} is no dataset's address; write hf://datasets/OWNER/NAME", excerpt(entry.name));
  const auto pattern = std::span(levels).subspan(3);
  fs::path top;
  for (const fs::path& level : pattern) top /= level;
  std::vector<fs::path> chosen;
  bool is_folder = false;
  const fs::path snapshot = fetch_dataset(name, [&](const std::vector<fs::path>& files) {
    std::ranges::copy_if(files, std::back_inserter(chosen), [&](const fs::path& file) {
      return levels_match(pattern, std::vector<fs::path>(file.begin(), file.end()));
    });
    is_folder = chosen.empty();
    if (is_folder) chosen = data_on_hub(files, top, rules, entry.name);
    if (chosen.empty()) {
      refuse("{} names no data; that dataset has {}", entry.name,
             files.empty() ? "no files" : some_of({files.begin(), files.end()}));
    }
    return chosen;
  });
  for (const fs::path& file : chosen) {
    const Split split =
        is_folder ? split_within(snapshot / top, snapshot / file, rules) : Split::unnamed;
    add_file(snapshot / file, rules, split, entry);
  }
}

void add_named(const DataRules& rules, DatasetEntry& entry) {
  if (entry.name.starts_with(kHubScheme)) return add_hub_dataset(rules, entry);
  if (is_url(entry.name))
    return add_file(downloaded(entry.name, rules), rules, Split::unnamed, entry);
  for (const fs::path& path : matches_of(expand_home(entry.name))) {
    if (fs::is_directory(status_of(path))) {
      add_folder(path, rules, entry);
    } else {
      add_file(path, rules, Split::unnamed, entry);
    }
  }
}

}  // namespace

std::vector<DatasetEntry> find_dataset(const std::vector<std::string>& names,
                                       const DataRules& rules) {
  std::vector<DatasetEntry> entries;
  for (const std::string& name : names) {
    DatasetEntry& entry = entries.emplace_back(DatasetEntry{name});
    add_named(rules, entry);
    note_mixed_splits(entry);
    if (!entry.files.empty() || !entry.validation.empty() || !entry.tests.empty()) continue;
    refuse(
        "the folder {} has no train.bin, and no file whose name says that it is data; set "
        "data_format, or name the files",
        name);
  }
  if (entries.size() != 1) return entries;
  for (auto* files : {&entries[0].files, &entries[0].validation, &entries[0].tests}) {
    if (files->size() == 1) files->front().is_alone = true;
  }
  return entries;
}

void check_training_files(const DatasetEntry& entry, std::string_view validation_use) {
  if (entry.files.empty()) {
    refuse("{} has only files that are named as other splits ({}); to learn from one, name it",
           entry.name, names_of(entry.tests.empty() ? entry.validation : entry.tests));
  }
  if (!entry.validation.empty()) {
    note_once(fmt::format("note: in {}, these are named for validation, and are {}: {}", entry.name,
                          validation_use, names_of(entry.validation)));
  }
  if (!entry.tests.empty()) {
    note_once(fmt::format("note: in {}, these are named for a test, and are left out: {}",
                          entry.name, names_of(entry.tests)));
  }
}

std::vector<DataFile> files_in(const std::vector<DatasetEntry>& entries) {
  std::vector<DataFile> files;
  for (const DatasetEntry& entry : entries)
    files.insert(files.end(), entry.files.begin(), entry.files.end());
  return files;
}

std::string some_of(const std::vector<std::string>& names, size_t most) {
  const size_t shown = std::min(names.size(), most);
  return fmt::format("{}{}", fmt::join(std::span(names).first(shown), ", "),
                     shown < names.size() ? fmt::format(" and {} more", names.size() - shown) : "");
}

}  // namespace backspool
