// The life of this process among its ranks.
#pragma once

#include "framework/distributed/transport.h"

namespace backspool {

/// Starts MPI if a launcher such as mpirun or srun started this process. If the other ranks are
/// lost, another thread calls `on_lost` with a message. It must end the process, which is stuck.
void join_world(std::function<void(const std::string&)> on_lost);
const Placement& placement();
/// Every rank calls it when it has its device. They use NCCL if each has it, and a card of its own.
void connect_device(Device& device);
/// Whether every rank can capture its transfers in graphs.
bool ranks_can_capture();
/// After a failure: whether this rank should print it. Either way it then calls `leave_world`.
bool claim_report();
/// With a status other than 0, it ends the other ranks too.
void leave_world(int status);

/// What `Group` sends through, in a world of several ranks.
Cluster& world_cluster();
Transport& world_transport();
/// Each such call is made while one of these lives. The time limit starts with the first tensor:
/// before that, one rank may spend hours on a download or a corpus.
std::shared_ptr<void> waiting_for_ranks(bool moves_tensors = true);

}  // namespace backspool
