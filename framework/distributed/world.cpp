#include "framework/distributed/world.h"

#include <unistd.h>

#include <cstdlib>
#include <set>
#include <utility>

#include "framework/core/error.h"
#include "framework/core/random.h"
#include "framework/core/reporting.h"
#include "framework/distributed/mesh.h"

namespace backspool {
namespace {

Cluster* cluster = nullptr;
Transport* transport = nullptr;  // Never destroyed: its device lasts as long as the process.
bool is_connected = false;

bool was_launched() {
  const char* tasks = std::getenv("SLURM_STEP_NUM_TASKS");
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (const char* size = std::getenv(name)) tasks = size;
  }
  return tasks != nullptr && std::atoi(tasks) > 1;
}

/// Whether each rank has an NVIDIA card of its own.
bool suits_nccl(const DeviceInfo& device) {
  std::string host(256, '\0');
  gethostname(host.data(), host.size());
  std::vector<double> cards(placement().size);
  if (device.id.starts_with("cuda")) {
    cards[placement().rank] = static_cast<double>(random_key(0, host + device.address) >> 12);
  }
  Group::world().sum_on_host(cards);
  const std::set<double> distinct(cards.begin(), cards.end());
  return distinct.size() == cards.size() && !distinct.contains(0);
}

}  // namespace

Cluster& world_cluster() { return *cluster; }
Transport& world_transport() { return *transport; }

void join_world() {
  if (!was_launched()) return;
  try {
    transport = cluster = &load_plugin<MpiPlugin>("mpi").join();
  } catch (const Error& error) {
    refuse("several ranks were started, but MPI is unavailable: {}", error.what());
  }
}

const Placement& placement() {
  static const Placement alone;
  return cluster != nullptr ? cluster->placement : alone;
}

void connect_device(Device& device) {
  if (placement().size == 1 || std::exchange(is_connected, true)) return;
  if (!suits_nccl(device.info())) return note("{} ranks, through MPI", placement().size);
  const auto sum_on_host = [](const Ranks& ranks, std::span<double> values) {
    cluster->sum_on_host(ranks, values);
  };
  transport =
      load_plugin<NcclPlugin>("nccl").connect(device, placement().rank, sum_on_host).release();
  note("{} ranks, through NCCL", placement().size);
}

bool claim_report() {
  if (cluster == nullptr || cluster->claim_report()) return true;
  sleep(10);  // The rank that reports ends this one sooner.
  return false;
}

void leave_world(int status) {
  if (cluster == nullptr) return;
  status == 0 ? cluster->leave() : cluster->abort(status);
}

}  // namespace backspool
