// How much of the machine this process may use. Docker, Kubernetes, Slurm and systemd all limit it
// through control groups, of version 1 or 2, and a limit on any group above its own holds too.
#pragma once

#include <cstdint>

namespace backspool {

/// The installed memory, or the least of the groups' limits.
int64_t host_memory_bytes();
/// About how much more can be allocated, given what other programs hold, in the machine and in each
/// group, and given `ulimit -v` and `-d`.
int64_t host_free_bytes();
/// How many CPUs' time the groups allow, rounded up; INT32_MAX if they set no quota.
int cpu_quota();

}  // namespace backspool
