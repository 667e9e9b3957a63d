// Tensors between NVIDIA cards, through NCCL, on the device's own stream. Calls that overlap on two
// communicators can deadlock, so each waits for the one before it, whichever stream that was on.
#include <cuda_runtime.h>
#include <nccl.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "framework/core/error.h"
#include "framework/distributed/transport.h"

namespace backspool {
namespace {

void check(ncclResult_t status) {
  if (status != ncclSuccess) fail("NCCL failed: {}", ncclGetErrorString(status));
}
void check(cudaError_t status) {
  if (status != cudaSuccess) fail("cuda failed for NCCL: {}", cudaGetErrorString(status));
}

class Nccl final : public Transport {
 public:
  Nccl(Device& device, int rank, NcclPlugin::HostSum sum_on_host)
      : rank_(rank),
        sum_on_host_(std::move(sum_on_host)),
        stream_(static_cast<cudaStream_t>(device.native_stream())) {
    check(cudaSetDevice(std::stoi(device.info().id.substr(device.info().id.find(':') + 1))));
    check(cudaStreamCreateWithFlags(&background_, cudaStreamNonBlocking));
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming));
  }

  void sum(const Ranks& ranks, const Tensor& x, bool in_background) override {
    const ncclDataType_t type = x.dtype() == DType::int32      ? ncclInt32
                                : x.dtype() == DType::bfloat16 ? ncclBfloat16
                                                               : ncclFloat32;
    in_background ? follow(stream_, background_) : finish_sums();
    has_background_sums_ = in_background;
    check(ncclAllReduce(x.data(), x.data(), x.count(), type, ncclSum, communicator(ranks),
                        in_background ? background_ : stream_));
  }

  void finish_sums() override {
    // A capture may wait only for a stream that has joined it.
    if (std::exchange(has_background_sums_, false)) follow(background_, stream_);
  }

  void broadcast(const Ranks& ranks, const Tensor& x, int root) override {
    finish_sums();
    check(
        ncclBroadcast(x.data(), x.data(), x.bytes(), ncclInt8, root, communicator(ranks), stream_));
  }

  void exchange(int peer, const Tensor& out, const Tensor& in) override {
    finish_sums();
    ncclComm_t pair = communicator(
        peer == rank_ ? Ranks{peer} : Ranks{std::min(rank_, peer), std::max(rank_, peer)});
    const int other = peer > rank_ ? 1 : 0;
    check(ncclGroupStart());
    if (out) check(ncclSend(out.data(), out.bytes(), ncclInt8, other, pair, stream_));
    if (in) check(ncclRecv(in.data(), in.bytes(), ncclInt8, other, pair, stream_));
    check(ncclGroupEnd());
  }

  std::string fault() override {
    const std::scoped_lock lock(communicators_lock_);
    for (const auto& [ranks, communicator] : communicators_) {
      ncclResult_t status = ncclSuccess;
      ncclCommGetAsyncError(communicator, &status);
      if (status != ncclSuccess && status != ncclInProgress)
        return fmt::format("NCCL failed: {}", ncclGetErrorString(status));
    }
    return "";
  }

 private:
  /// Makes `second` wait for what is now in `first`.
  void follow(cudaStream_t first, cudaStream_t second) const {
    check(cudaEventRecord(event_, first));
    check(cudaStreamWaitEvent(second, event_));
  }

  ncclComm_t communicator(const Ranks& ranks) {
    if (const auto known = communicators_.find(ranks); known != communicators_.end())
      return known->second;
    // The first member makes the id. The others add zeros to it.
    ncclUniqueId id{};
    if (ranks[0] == rank_) check(ncclGetUniqueId(&id));
    std::vector<double> bytes(std::begin(id.internal), std::end(id.internal));
    sum_on_host_(ranks, bytes);
    std::ranges::copy(bytes, id.internal);
    const auto own = static_cast<int>(std::ranges::find(ranks, rank_) - ranks.begin());
    ncclComm_t made = nullptr;
    check(ncclCommInitRank(&made, static_cast<int>(ranks.size()), id, own));
    const std::scoped_lock lock(communicators_lock_);
    return communicators_[ranks] = made;
  }

  int rank_;
  NcclPlugin::HostSum sum_on_host_;
  cudaStream_t stream_, background_ = nullptr;
  cudaEvent_t event_ = nullptr;
  bool has_background_sums_ = false;
  std::mutex communicators_lock_;  ///< Against `fault`; only one thread adds to them.
  std::map<Ranks, ncclComm_t> communicators_;
};

}  // namespace

BACKSPOOL_PLUGIN_ENTRY const void* backspool_plugin() {
  static const NcclPlugin plugin{
      [](Device& device, int rank, NcclPlugin::HostSum sum) -> std::unique_ptr<Transport> {
        return std::make_unique<Nccl>(device, rank, std::move(sum));
      }};
  return &plugin;
}

}  // namespace backspool
