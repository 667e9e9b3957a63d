#include "runs/sweeps/folder_names.h"

#include <utf8proc.h>

#include <algorithm>

#include "framework/core/reporting.h"
#include "framework/io/text.h"
#include "runs/settings/config_file.h"

namespace backspool {
namespace {

constexpr size_t kLongestName = 200, kHashLength = 17;

bool suits_a_name(std::string_view character, bool only_ascii) {
  if (character.empty() || (only_ascii && character.size() > 1)) return false;
  const auto category = utf8proc_category(static_cast<int32_t>(code_point(character)));
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NO) ||
         character.find_first_of(".-+") == 0;
}

std::string with_hash(const std::string& name, std::string_view of) {
  const std::string start = name.substr(0, kLongestName - kHashLength);
  return fmt::format("{}_{:016x}", start.substr(0, valid_length(start)), checksum(of));
}

/// Each byte that does not suit a name becomes `_`.
std::string folder_name(const Settings& swept, bool only_ascii) {
  std::string name;
  for (const Setting& setting : swept) {
    name += (name.empty() ? "" : ",") + setting.key;
    for (std::string_view rest = setting.values[0]; !rest.empty();) {
      const std::string_view character = rest.substr(0, character_length(rest));
      const std::string_view shown = suits_a_name(character, only_ascii) ? character : "_";
      name += shown;
      rest.remove_prefix(shown.size());
    }
  }
  return name.size() > kLongestName ? with_hash(name, name) : name;
}

/// Only free text, such as a path, can be spelled like another value. A path that is gone has
/// moved with its project.
bool has_values_of(const fs::path& saved, const Settings& swept, TrainConfig config) {
  const Options options = config.options();
  return std::ranges::all_of(read_config_file(saved).settings, [&](const Setting& then) {
    if (std::ranges::count(swept, then.key, &Setting::key) == 0) return true;
    const Option& now = options.at(then.key);
    const auto is_gone = [](const std::string& old) {
      return old.starts_with('/') && !is_present(old);
    };
    return !now.takes_any_text() || now.values() == then.values ||
           std::ranges::any_of(then.values, is_gone);
  });
}

/// The same for every spelling of the swept values, such as 1e-3 and 0.001.
std::string meaning_of(const Settings& swept, const Settings& all) {
  Settings own;
  for (const Setting& setting : swept) {
    const auto found = std::ranges::find(all, canonical_key(setting.key), &Setting::key);
    if (found != all.end()) own.push_back(*found);
  }
  // To set batch_size is also to say that an update is a number of rows.
  const bool counts_examples = has_value(all, "examples_per_update");
  return to_yaml(own) + (counts_examples ? "by examples" : "");
}

bool is_named_by(const std::string& name, const Settings& swept) {
  return std::ranges::all_of(split_list(name), [&](const std::string& part) {
    return std::ranges::any_of(swept, [&](const Setting& s) { return part.starts_with(s.key); });
  });
}

/// The folders of the runs over some or all of these keys that have begun, by the meaning of their
/// values.
std::map<std::string, std::string> begun_runs(const fs::path& out_dir, const Settings& swept) {
  std::map<std::string, std::string> names;
  std::error_code none;
  for (const fs::path& folder : fs::directory_iterator(out_dir, none)) {
    if (!is_named_by(folder.filename().string(), swept) || !is_present(folder / "config.yaml"))
      continue;
    names.emplace(meaning_of(swept, read_config_file(folder / "config.yaml").settings),
                  folder.filename());
  }
  return names;
}

}  // namespace

std::string FolderNames::take(const Settings& swept, const TrainConfig& config) {
  const std::string plain = folder_name(swept, false), written = to_yaml(swept);
  if (!seen_.insert(written).second)
    refuse("the sweep has the run {} twice; remove a value", plain);
  if (!begun_) begun_ = begun_runs(out_dir_, swept);
  // The third is for sweeps that were begun when names were ASCII.
  std::vector names = {plain, with_hash(plain, written), folder_name(swept, true)};
  const auto respelled = begun_->find(meaning_of(swept, config.settings()));
  if (respelled != begun_->end()) names.push_back(respelled->second);
  for (const bool has_begun : {true, false}) {
    for (const std::string& name : names) {
      const fs::path saved = out_dir_ / name / "config.yaml";
      if (is_present(saved) != has_begun || (has_begun && !has_values_of(saved, swept, config)))
        continue;
      if (taken_.insert(lowered(name)).second) return name;
    }
  }
  refuse("{} holds another run; move it, or choose another out_dir",
         (out_dir_ / names[1]).string());
}

}  // namespace backspool
