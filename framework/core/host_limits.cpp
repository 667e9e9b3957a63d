#include "framework/core/host_limits.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "framework/core/portable.h"

namespace backspool {
namespace {

/// Tests put imitations of /proc and /sys under another root.
std::filesystem::path system_file(const std::string& path) {
  const char* root = std::getenv("BACKSPOOL_SYSTEM_ROOT");
  return (root != nullptr ? root : "") + path;
}

/// The number after the word `key` in a file, or without a key the file's first word. There is none
/// if the file is missing, or has "max" there.
std::optional<int64_t> number_in_file(const std::filesystem::path& path,
                                      std::string_view key = "") {
  std::ifstream file(path);
  std::string word;
  while (word != key && file >> word) continue;
  int64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// In mountinfo, a space or a backslash is a backslash and three octal digits.
std::string unescaped_mount(std::string path) {
  for (size_t at = 0; (at = path.find('\\', at)) != std::string::npos; ++at) {
    const auto code = std::strtol(path.substr(at + 1, 3).c_str(), nullptr, 8);
    path.replace(at, 4, 1, static_cast<char>(code));
  }
  return path;
}

bool lists_controller(const std::string& list, const std::string& controller) {
  return ("," + list + ",").find("," + controller + ",") != std::string::npos;
}

/// This process's group for a controller of version 1, or with no name its group of version 2.
std::filesystem::path own_cgroup(const std::string& controller) {
  std::ifstream file(system_file("/proc/self/cgroup"));
  std::string number, controllers, path;
  while (std::getline(file, number, ':') && std::getline(file, controllers, ':') &&
         std::getline(file, path)) {
    if (lists_controller(controllers, controller)) return path;
  }
  return {};
}

/// The folders of this process's groups for a controller, and of those above that it can see. A
/// mount shows the tree from some group down: in a container, that is usually the container's.
std::vector<std::filesystem::path> cgroup_folders(const std::string& controller) {
  std::vector<std::filesystem::path> folders;
  std::ifstream mounts(system_file("/proc/self/mountinfo"));
  for (std::string line; std::getline(mounts, line);) {
    std::istringstream fields(line);
    std::string word, top, mount_point, type, options;
    fields >> word >> word >> word >> top >> mount_point;
    while (word != "-" && fields >> word) continue;
    fields >> type >> word >> options;
    if (type != "cgroup2" && (type != "cgroup" || !lists_controller(options, controller))) continue;
    const std::filesystem::path below =
        own_cgroup(type == "cgroup" ? controller : "").lexically_relative(unescaped_mount(top));
    if (below.empty() || *below.begin() == "..") continue;
    folders.push_back(system_file(unescaped_mount(mount_point)));
    for (const std::filesystem::path& part : below) {
      if (part != ".") folders.push_back(folders.back() / part);
    }
  }
  return folders;
}

/// Past `memory.high` a group is not killed, but it all but stops.
int64_t cgroup_memory_limit(const std::filesystem::path& group) {
  int64_t least = INT64_MAX;
  for (const char* file : {"memory.max", "memory.high", "memory.limit_in_bytes"})
    least = std::min(least, number_in_file(group / file).value_or(least));
  // Version 1 also tells of the groups that the mount hides.
  const auto inherited = number_in_file(group / "memory.stat", "hierarchical_memory_limit");
  return std::min(least, inherited.value_or(least));
}

/// Without cached files, which the kernel drops when it needs their room.
int64_t cgroup_memory_used(const std::filesystem::path& group) {
  const auto in_version_2 = number_in_file(group / "memory.current");
  int64_t used = in_version_2.value_or(number_in_file(group / "memory.usage_in_bytes").value_or(0));
  for (const std::string key : {"active_file", "inactive_file"})
    used -= number_in_file(group / "memory.stat", in_version_2 ? key : "total_" + key).value_or(0);
  return std::max<int64_t>(used, 0);
}

}  // namespace

int64_t host_memory_bytes() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const auto& group : cgroup_folders("memory"))
    bytes = std::min(bytes, cgroup_memory_limit(group));
  return bytes;
}

int64_t host_free_bytes() {
  const auto available = number_in_file(system_file("/proc/meminfo"), "MemAvailable:");
  int64_t bytes = available ? *available << 10 : host_memory_bytes();
  for (const auto& group : cgroup_folders("memory"))
    bytes = std::min(bytes, cgroup_memory_limit(group) - cgroup_memory_used(group));
  for (const auto& [resource, key] : {std::pair{RLIMIT_AS, "VmSize:"}, {RLIMIT_DATA, "VmData:"}}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur > INT64_MAX) continue;
    const int64_t used = number_in_file("/proc/self/status", key).value_or(0) << 10;
    bytes = std::min(bytes, static_cast<int64_t>(limit.rlim_cur) - used);
  }
  return std::max<int64_t>(bytes, 0);
}

int cpu_quota() {
  static const int kQuota = [] {
    int64_t cpus = INT32_MAX;
    for (const auto& group : cgroup_folders("cpu")) {
      int64_t quota = number_in_file(group / "cpu.cfs_quota_us").value_or(0);
      int64_t period = number_in_file(group / "cpu.cfs_period_us").value_or(0);
      std::ifstream(group / "cpu.max") >> quota >> period;
      if (quota > 0 && period > 0) cpus = std::min(cpus, ceil_div(quota, period));
    }
    return static_cast<int>(cpus);
  }();
  return kQuota;
}

}  // namespace backspool
