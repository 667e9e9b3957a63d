// Deals the rows of a grouped product out to blocks, in tiles that never span two groups.
#pragma once

#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {

/// With so few rows for each group, a product's time goes into reading the weights.
inline bool has_thin_groups(const kernel::Matmul& k) {
  return k.b_transposed && k.m <= 16 * int64_t{k.groups.count};
}

/// The most tiles that any offsets give.
inline int64_t most_tiles(const kernel::Matmul& k, int64_t tile_rows) {
  return std::min(k.m, k.m / tile_rows + k.groups.count);
}

struct GroupTile {
  int group = -1;  ///< Negative past the last tile.
  int top = 0;     ///< Counted from the group's first row.

  /// A whole warp calls this. Each lane counts the tiles of a few groups.
  BACKSPOOL_DEVICE static GroupTile find(const kernel::Groups& groups, int index, int tile_rows) {
    const int lane = threadIdx.x % kWarp, each = (groups.count + kWarp - 1) / kWarp;
    const int first = min(lane * each, groups.count), end = min(first + each, groups.count);
    const auto tiles_of = [&](int group) {
      return (groups.offsets[group + 1] - groups.offsets[group] + tile_rows - 1) / tile_rows;
    };
    int own = 0;
#pragma unroll 4
    for (int group = first; group < end; ++group) own += tiles_of(group);
    int through = own;
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2) {
      const int other = shuffle(through, (lane + kWarp - step) % kWarp);
      if (lane >= step) through += other;
    }
    GroupTile found;
    if (int rest = index - (through - own); rest >= 0 && rest < own) {
      for (found.group = first; rest >= tiles_of(found.group); ++found.group)
        rest -= tiles_of(found.group);
      found.top = rest * tile_rows;
    }
    return {warp_reduce(found.group, Max()), warp_reduce(found.top, Max())};
  }
};

}  // namespace backspool::gpu
