#include "runs/loading/public_paths.h"

#include <algorithm>

#include "framework/core/error.h"
#include "framework/io/download.h"
#include "runs/settings/config_file.h"

namespace backspool {
namespace {

std::string public_url(const std::string& url) {
  std::string plain = url.substr(0, url.find_first_of("?#"));
  const size_t host = plain.find("//") + 2, user = plain.rfind('@', plain.find('/', host));
  return user == std::string::npos ? plain : plain.erase(host, user + 1 - host);
}

bool leads_up(const fs::path& path) { return path.empty() || *path.begin() == ".."; }

std::string public_value(const std::string& value) {
  if (is_url(value)) return public_url(value);
  if (!value.starts_with('/') && !value.starts_with("~/") && !value.starts_with("../"))
    return value;
  std::error_code unknown;
  const fs::path here = fs::current_path(unknown);
  const fs::path path = (here / expand_home(value)).lexically_normal();
  const fs::path within = path.lexically_relative(here);
  // From above the home folder, a relative path would tell as much as an absolute one.
  const fs::path home = expand_home("~").lexically_relative(here);
  if (!leads_up(within) && here.has_relative_path() && (leads_up(home) || home == "."))
    return within;
  return (path.has_filename() ? path : path.parent_path()).filename();
}

/// Whether `published` can have come from `local`, from whatever working directory.
bool stands_for(const std::string& published, const std::string& local) {
  if (is_url(local)) return published == public_url(local);
  const std::string path = fs::path(local).lexically_normal();
  return published == "." || path.ends_with("/" + published) ||
         path.ends_with("/" + published + "/");
}

}  // namespace

RunState for_publishing(RunState state) {
  std::erase_if(state.config, [](const Setting& s) { return s.key == "reward_command"; });
  for (Setting& setting : state.config)
    std::ranges::transform(setting.values, setting.values.begin(), public_value);
  return state;
}

void restore_paths(Settings& config, const fs::path& checkpoint) {
  const fs::path folder = fs::weakly_canonical(checkpoint);
  const fs::path file = folder.parent_path() / "config.yaml";
  const std::string name = folder.filename();
  if (!(name.starts_with("best") || name.starts_with("step_")) || !is_present(file)) return;
  Settings locals;
  try {
    locals = read_config_file(file).settings;
  } catch (const InputError&) {  // It is not the run's own.
    return;
  }
  for (const Setting& local : locals) {
    const auto own = std::ranges::find(config, local.key, &Setting::key);
    if (own == config.end() || own->values.size() != local.values.size()) continue;
    for (size_t i = 0; i < local.values.size(); ++i) {
      if (stands_for(own->values[i], local.values[i])) own->values[i] = local.values[i];
    }
  }
}

void follow_own_datasets(Settings& config, const fs::path& checkpoint) {
  const fs::path run = fs::weakly_canonical(checkpoint).parent_path();
  for (Setting& setting : config) {
    if (!setting.key.ends_with("dataset") || setting.values.size() != 1) continue;
    const fs::path saved = setting.values[0];
    if (saved.parent_path().filename() != "datasets" || is_present(saved)) continue;
    for (const fs::path& folder : {run, run.parent_path()}) {
      const fs::path own = folder / "datasets" / saved.filename();
      if (is_present(own)) setting.values = {own};
    }
  }
}

}  // namespace backspool
