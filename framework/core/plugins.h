// Code that needs CUDA, ROCm, MPI or XRT is in plug-ins, so that one build starts on any machine.
#pragma once

#include <filesystem>
#include <string_view>

/// Marks a function that a plug-in exports, such as `backspool_plugin`.
#define BACKSPOOL_PLUGIN_ENTRY extern "C" __attribute__((visibility("default")))

namespace backspool {

/// The first of these that has it: $BACKSPOOL_PLUGINS, this library's folder, and `backspool`
/// within that. Throws an Error if none has.
std::filesystem::path find_plugin(std::string_view name);

/// What its `backspool_plugin` returns. Throws an Error that says why it cannot be loaded, as
/// when it was built against other headers than this library.
const void* open_plugin(std::string_view name);

template <class Interface>
const Interface& load_plugin(std::string_view name) {
  return *static_cast<const Interface*>(open_plugin(name));
}

}  // namespace backspool
