#include "framework/distributed/world.h"

#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <set>
#include <utility>

#include "framework/backends/plugin.h"
#include "framework/core/error.h"
#include "framework/core/random.h"
#include "framework/core/reporting.h"
#include "framework/distributed/mesh.h"
#include "framework/distributed/watchdog.h"

namespace backspool {
namespace {

Cluster* cluster = nullptr;
Transport* transport = nullptr;  // Never destroyed: its device lasts as long as the process.
Watchdog* watchdog = nullptr;    // Destroyed only after a success: its threads may be stuck.
bool is_connected = false, can_capture = false, has_moved_tensors = false;

/// 0 if the variable is not set.
int number_in(const char* name) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::atoi(text) : 0;
}

/// How many ranks a launcher has started, if this process is one of them.
int launched_ranks() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (number_in(name) > 0) return number_in(name);
  }
  // Whatever runs inside one of srun's tasks has its variables. A rank is the task itself, or is
  // started by a script that passes PMIx on, and not from the shell of `srun --pty`.
  const bool is_rank = number_in("SLURM_TASK_PID") == getpid() ||
                       (std::getenv("PMIX_RANK") != nullptr && number_in("SLURM_PTY_PORT") == 0);
  return is_rank ? number_in("SLURM_STEP_NUM_TASKS") : 1;
}

int seconds_of_patience() {
  const char* setting = std::getenv("BACKSPOOL_RANK_TIMEOUT");
  const std::string_view text = setting != nullptr && *setting != '\0' ? setting : "1800";
  int seconds = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), seconds);
  if (error == std::errc() && end == text.end() && seconds >= 0) return seconds;
  refuse("BACKSPOOL_RANK_TIMEOUT is {}; give whole seconds, or 0 for no limit", excerpt(text));
}

bool holds_on_every_rank(bool condition) {
  double exceptions = condition ? 0 : 1;
  Group::world().sum_on_host({&exceptions, 1});
  return exceptions == 0;
}

/// Empty if every rank can load it.
std::string why_no_nccl() {
  std::string why = "another rank cannot load NCCL";
  bool is_loaded = false;
  try {
    is_loaded = open_plugin("nccl") != nullptr;
  } catch (const Error& error) {
    why = error.what();
  }
  return holds_on_every_rank(is_loaded) ? "" : why;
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

std::shared_ptr<void> waiting_for_ranks(bool moves_tensors) {
  has_moved_tensors = has_moved_tensors || moves_tensors;
  return has_moved_tensors ? watchdog->waiting() : nullptr;
}

void join_world(std::function<void(const std::string&)> on_lost) {
  const int launched = launched_ranks();
  if (launched <= 1) return;
  try {
    transport = cluster = &load_plugin<MpiPlugin>("mpi").join();
  } catch (const Error& error) {
    refuse("several ranks were started, but MPI is unavailable: {}", error.what());
  }
  if (placement().size != launched) {
    refuse(
        "{} ranks were started, but MPI joined {}; give srun --mpi=pmix, or use the mpirun of the "
        "MPI that this was built with",
        launched, placement().size);
  }
  watchdog = new Watchdog(seconds_of_patience(), [on_lost = std::move(on_lost)](auto& cause) {
    on_lost(fmt::format("rank {} has lost the others: {}; any checkpoint is whole, and resumes",
                        placement().rank, cause));
  });
}

const Placement& placement() {
  static const Placement alone;
  return cluster != nullptr ? cluster->placement : alone;
}

void connect_device(Device& device) {
  if (placement().size == 1 || std::exchange(is_connected, true)) return;
  if (!suits_nccl(device.info())) return note("{} ranks, through MPI", placement().size);
  if (const std::string why = why_no_nccl(); !why.empty())
    return note("{} ranks, through MPI, which is slower than NCCL: {}", placement().size, why);
  // NCCL needs every rank to capture a call, or none.
  can_capture = holds_on_every_rank(device.graphs_enabled);
  const auto sum_on_host = [](const Ranks& ranks, std::span<double> values) {
    cluster->sum_on_host(ranks, values);
  };
  transport =
      load_plugin<NcclPlugin>("nccl").connect(device, placement().rank, sum_on_host).release();
  watchdog->follow([&device, drain = load_plugin<GpuPlugin>("cuda").drain] { drain(device); },
                   [] { return transport->fault(); });
  note("{} ranks, through NCCL", placement().size);
}

bool ranks_can_capture() { return can_capture; }

bool claim_report() {
  if (watchdog != nullptr) watchdog->silence();
  if (cluster == nullptr || cluster->claim_report()) return true;
  sleep(10);  // The rank that reports ends this one sooner.
  return false;
}

void leave_world(int status) {
  if (cluster == nullptr) return;
  if (status != 0) return cluster->abort(status);
  delete std::exchange(watchdog, nullptr);
  cluster->leave();
}

}  // namespace backspool
