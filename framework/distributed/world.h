// The life of this process among its ranks.
#pragma once

#include "framework/distributed/transport.h"

namespace backspool {

/// Starts MPI if a launcher such as mpirun or srun started this process.
void join_world();
const Placement& placement();
/// Every rank calls it when it has its device. GPUs use NCCL unless some ranks share one.
void connect_device(Device& device);
/// After a failure: whether this rank should print it. Either way it then calls `leave_world`.
bool claim_report();
/// With a status other than 0, it ends the other ranks too.
void leave_world(int status);

/// What `Group` sends through, in a world of several ranks.
Cluster& world_cluster();
Transport& world_transport();

}  // namespace backspool
