#include "framework/core/plugins.h"

#include <dlfcn.h>

#include <cstdlib>
#include <vector>

#include "framework/core/error.h"

namespace backspool {

std::filesystem::path find_plugin(std::string_view name) {
  Dl_info library{};
  dladdr(reinterpret_cast<const void*>(&open_plugin), &library);
  static const auto beside = std::filesystem::canonical(library.dli_fname).parent_path();
  std::vector folders = {beside, beside / "backspool"};
  if (const char* own = std::getenv("BACKSPOOL_PLUGINS")) folders.insert(folders.begin(), own);
  for (const std::filesystem::path& folder : folders) {
    std::filesystem::path file = folder / fmt::format("libbackspool_{}.so", name);
    if (std::filesystem::exists(file)) return file;
  }
  fail("this build has no {} plug-in", name);
}

const void* open_plugin(std::string_view name) {
  const std::filesystem::path file = find_plugin(name);
  // Open MPI's own plug-ins look for its symbols in the global scope.
  void* library = dlopen(file.c_str(), RTLD_NOW | (name == "mpi" ? RTLD_GLOBAL : 0));
  void* entry = library != nullptr ? dlsym(library, "backspool_plugin") : nullptr;
  if (entry == nullptr) fail("{}", dlerror());
  const auto stamp = reinterpret_cast<const char* (*)()>(dlsym(library, "backspool_plugin_stamp"));
  if (stamp == nullptr || stamp() != std::string_view(BACKSPOOL_PLUGIN_STAMP))
    fail("{} is from another version of Backspool; build it again", file.string());
  return reinterpret_cast<const void* (*)()>(entry)();
}

}  // namespace backspool
