// State in host memory, and updates on the host's cores.
#pragma once

#include <vector>

#include "offload/parts.h"

namespace backspool::offload {

std::unique_ptr<StateStore> keep_in_memory(const std::vector<Chunk>& chunks);

/// It runs on the calling thread alone.
std::unique_ptr<Updater> make_host_updater();

}  // namespace backspool::offload
