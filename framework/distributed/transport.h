// What the MPI and NCCL plug-ins provide.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "framework/core/plugins.h"
#include "framework/core/tensor.h"

namespace backspool {

/// Numbers within the world. All of these ranks make a call together, and in the same order.
using Ranks = std::vector<int>;

/// Moves tensors between ranks, in the order of their device's other work.
class Transport {
 public:
  virtual ~Transport() = default;
  /// Replaces `x` with its sum over the ranks. A background sum lasts until `finish_sums`.
  virtual void sum(const Ranks& ranks, const Tensor& x, bool in_background) = 0;
  virtual void finish_sums() = 0;
  /// From ranks[root].
  virtual void broadcast(const Ranks& ranks, const Tensor& x, int root) = 0;
  /// Sends and receives at once, so that two ranks never wait for each other. Either may be absent.
  virtual void exchange(int peer, const Tensor& out, const Tensor& in) = 0;
  /// What has gone wrong behind the calls above; empty if nothing has. Any thread may ask.
  virtual std::string fault() { return ""; }
};

/// This process among the others that were started with it.
struct Placement {
  int rank = 0, size = 1;
  int local_rank = 0;  ///< On this machine.
  int local_size = 1;
  int core_sharers = 1;  ///< The ranks that may run on the same cores, this one included.
};

class Cluster : public Transport {
 public:
  Placement placement;

  virtual void sum_on_host(const Ranks& ranks, std::span<double> values) = 0;
  /// After a failure, true on just one of the ranks that call it. It never waits for the others.
  virtual bool claim_report() = 0;
  /// Ends every rank.
  virtual void abort(int status) = 0;
  virtual void leave() = 0;
};

struct MpiPlugin {
  Cluster& (*join)();
};

struct NcclPlugin {
  using HostSum = std::function<void(const Ranks&, std::span<double>)>;
  std::unique_ptr<Transport> (*connect)(Device& device, int rank, HostSum sum_on_host);
};

}  // namespace backspool
