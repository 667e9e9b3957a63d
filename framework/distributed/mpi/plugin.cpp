// Ranks through MPI. A GPU's tensors take a detour through the host.
#include <malloc.h>
#include <mpi.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <map>

#include "framework/core/error.h"
#include "framework/distributed/transport.h"

namespace backspool {
namespace {

constexpr int64_t kMostAtOnce = 1 << 26;  // Elements: MPI counts in an int.
constexpr int kDataTag = 1, kFailureTag = 2;

void check(int status) {
  if (status == MPI_SUCCESS) return;
  std::string text(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail("MPI failed: {}", text.substr(0, length));
}

/// Open MPI allocates a buffer for each background sum. Keeping freed memory spares each step their
/// page faults.
void keep_freed_memory() {
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, INT32_MAX);
}

/// A tensor in host memory: its own, or a copy.
class OnHost {
 public:
  OnHost(const Tensor& x, bool is_read) : x_(x) {
    if (!x || !x.device().info().is_gpu) return;
    copy_.resize(x.bytes());
    if (is_read) x.download(copy_.data());
  }
  void write_back() const {
    if (!copy_.empty()) x_.upload(copy_.data());
  }
  /// Calls `body(address, count)` for runs of elements that are `size` bytes long.
  template <class Body>
  void in_runs(int64_t size, Body body) {
    char* data = copy_.empty() ? x_.data<char>() : copy_.data();
    for (int64_t first = 0; x_ && first * size < x_.bytes(); first += kMostAtOnce) {
      body(data + first * size, static_cast<int>(std::min(kMostAtOnce, x_.bytes() / size - first)));
    }
  }

 private:
  const Tensor& x_;
  std::vector<char> copy_;
};

class Mpi final : public Cluster {
 public:
  Mpi() {
    int provided = 0;
    check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided));
    check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN));
    check(MPI_Comm_rank(MPI_COMM_WORLD, &placement.rank));
    check(MPI_Comm_size(MPI_COMM_WORLD, &placement.size));
    MPI_Comm machine{};
    check(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine));
    check(MPI_Comm_rank(machine, &placement.local_rank));
    check(MPI_Comm_size(machine, &placement.local_size));
    cpu_set_t own{};
    sched_getaffinity(0, sizeof(own), &own);
    std::vector<cpu_set_t> all(placement.local_size);
    check(MPI_Allgather(&own, sizeof(own), MPI_BYTE, all.data(), sizeof(own), MPI_BYTE, machine));
    placement.core_sharers = std::ranges::count_if(all, [&](cpu_set_t cores) {
      CPU_AND(&cores, &cores, &own);
      return CPU_COUNT(&cores) > 0;
    });
  }

  void sum(const Ranks& ranks, const Tensor& x, bool in_background) override {
    const bool is_int = x.dtype() == DType::int32;
    const Tensor wide = is_int ? x : x.to(DType::float32);
    const bool data_is_own = wide.dtype() == x.dtype() && !x.device().info().is_gpu;
    OnHost host(wide, true);
    host.in_runs(4, [&](void* data, int count) {
      MPI_Datatype type = is_int ? MPI_INT32_T : MPI_FLOAT;
      if (in_background && data_is_own) {
        if (sums_.empty()) keep_freed_memory();
        check(MPI_Iallreduce(MPI_IN_PLACE, data, count, type, MPI_SUM, communicator(ranks),
                             &sums_.emplace_back()));
        int are_done = 0;  // Asking is what moves them on.
        check(MPI_Testall(static_cast<int>(sums_.size()), sums_.data(), &are_done,
                          MPI_STATUSES_IGNORE));
      } else {
        check(MPI_Allreduce(MPI_IN_PLACE, data, count, type, MPI_SUM, communicator(ranks)));
      }
    });
    host.write_back();
    if (wide.dtype() != x.dtype()) x.copy_from(wide);
  }

  void finish_sums() override { wait_for(sums_); }

  void broadcast(const Ranks& ranks, const Tensor& x, int root) override {
    const bool sends = ranks[root] == placement.rank;
    OnHost host(x, sends);
    host.in_runs(1, [&](void* data, int count) {
      check(MPI_Bcast(data, count, MPI_BYTE, root, communicator(ranks)));
    });
    if (!sends) host.write_back();
  }

  void exchange(int peer, const Tensor& out, const Tensor& in) override {
    OnHost sent(out, true), received(in, false);
    std::vector<MPI_Request> requests;
    sent.in_runs(1, [&](void* data, int count) {
      check(MPI_Isend(data, count, MPI_BYTE, peer, kDataTag, MPI_COMM_WORLD,
                      &requests.emplace_back()));
    });
    received.in_runs(1, [&](void* data, int count) {
      check(MPI_Irecv(data, count, MPI_BYTE, peer, kDataTag, MPI_COMM_WORLD,
                      &requests.emplace_back()));
    });
    wait_for(requests);
    received.write_back();
  }

  void sum_on_host(const Ranks& ranks, std::span<double> values) override {
    check(MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_DOUBLE,
                        MPI_SUM, communicator(ranks)));
  }

  /// A rank that has heard of a failure stays quiet. Among ranks that fail at the same moment, the
  /// lowest reports.
  bool claim_report() override {
    if (lowest_failed() < placement.size) return false;
    for (int rank = 0; rank < placement.size; ++rank) {
      if (rank == placement.rank) continue;
      MPI_Request request{};
      MPI_Isend(nullptr, 0, MPI_BYTE, rank, kFailureTag, MPI_COMM_WORLD, &request);
      MPI_Request_free(&request);
    }
    for (int look = 0; look < 30; ++look, usleep(10'000)) {
      if (lowest_failed() < placement.rank) return false;
    }
    return true;
  }

  void abort(int status) override { MPI_Abort(MPI_COMM_WORLD, status); }
  void leave() override { MPI_Finalize(); }

 private:
  static void wait_for(std::vector<MPI_Request>& requests) {
    check(MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE));
    requests.clear();
  }

  /// The world's size if none has.
  int lowest_failed() const {
    int rank = 0;
    for (int has_failed = 0; rank < placement.size; ++rank) {
      for (int look = 0; look < 2; ++look) {  // The first may only fetch the message.
        MPI_Iprobe(rank, kFailureTag, MPI_COMM_WORLD, &has_failed, MPI_STATUS_IGNORE);
      }
      if (has_failed != 0) break;
    }
    return rank;
  }

  MPI_Comm communicator(const Ranks& ranks) {
    const auto [known, is_new] = communicators_.try_emplace(ranks);
    if (is_new) {
      MPI_Group all{}, some{};
      check(MPI_Comm_group(MPI_COMM_WORLD, &all));
      check(MPI_Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &some));
      // The tag tells apart groups that overlap and are made at the same time.
      unsigned tag = 0;
      for (const int rank : ranks) tag = (tag * 131 + rank + 1) % 30011;
      check(
          MPI_Comm_create_group(MPI_COMM_WORLD, some, static_cast<int>(tag) + 16, &known->second));
    }
    return known->second;
  }

  std::map<Ranks, MPI_Comm> communicators_;
  std::vector<MPI_Request> sums_;
};

}  // namespace

BACKSPOOL_PLUGIN_ENTRY const void* backspool_plugin() {
  static const MpiPlugin plugin{[]() -> Cluster& {
    static Mpi mpi;
    return mpi;
  }};
  return &plugin;
}

}  // namespace backspool
