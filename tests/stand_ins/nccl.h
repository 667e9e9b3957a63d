// NCCL over MPI, with just what the plug-in calls. It fails where NCCL's guide says that the real
// one may hang. Files in the current folder steer it: with `broken`, it reports a lost connection,
// and it writes `captured` once a call has been.
#pragma once

#include <cuda_runtime.h>
#include <mpi.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include "framework/core/error.h"

enum ncclResult_t { ncclSuccess, ncclRemoteError, ncclInProgress };
enum ncclDataType_t { ncclInt8, ncclInt32, ncclBfloat16, ncclFloat32 };
enum ncclRedOp_t { ncclSum };
using ncclComm_t = MPI_Comm;
struct ncclUniqueId {
  char internal[2];  // The first member's rank, and a tag.
};

namespace stand_in {

constexpr int kTransferTag = 3;
inline std::vector<MPI_Request> transfers;
inline cudaStream_t transfer_stream = nullptr;

/// `call` is told whether it was captured.
inline void enqueue(cudaStream_t stream, const std::function<void(int)>& call) {
  static int calls = 0;
  backspool::require(stream->calls_awaited++ == calls++, "two of NCCL's calls may overlap");
  const int is_captured = stream->capture.expired() ? 0 : 1;
  if (is_captured != 0) std::ofstream("captured") << calls;
  stream->enqueue([=] { call(is_captured); });
}

inline ncclResult_t collective(ncclComm_t ranks, cudaStream_t stream,
                               const std::function<void()>& call) {
  enqueue(stream, [=](int is_captured) {
    std::array some = {is_captured, 1 - is_captured};
    MPI_Allreduce(MPI_IN_PLACE, some.data(), 2, MPI_INT, MPI_MAX, ranks);
    backspool::require(some[0] != some[1], "only some ranks captured a call");
    call();
  });
  return ncclSuccess;
}

template <class Start, class Data>
ncclResult_t transfer(Start start, Data* data, int count, int peer, ncclComm_t ranks,
                      cudaStream_t stream) {
  transfer_stream = stream;
  enqueue(stream, [=](int is_captured) {
    start(data, count, MPI_BYTE, peer, kTransferTag + is_captured, ranks,
          &transfers.emplace_back());
  });
  return ncclSuccess;
}

}  // namespace stand_in

inline const char* ncclGetErrorString(ncclResult_t /*status*/) { return "a peer has gone"; }

inline ncclResult_t ncclCommGetAsyncError(ncclComm_t /*ranks*/, ncclResult_t* status) {
  *status = access("broken", F_OK) == 0 ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

inline ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static char tag = 10;
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  *id = {{static_cast<char>(rank), tag++}};
  return ncclSuccess;
}

inline ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int own) {
  const int first = static_cast<unsigned char>(id.internal[0]),
            tag = static_cast<unsigned char>(id.internal[1]);
  std::vector<int> members(size, first);
  if (own > 0) {
    MPI_Send(&own, 1, MPI_INT, first, tag, MPI_COMM_WORLD);
    MPI_Recv(members.data(), size, MPI_INT, first, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  } else {
    for (int i = 1, number = 0; i < size; ++i) {
      MPI_Status from{};
      MPI_Recv(&number, 1, MPI_INT, MPI_ANY_SOURCE, tag, MPI_COMM_WORLD, &from);
      members[number] = from.MPI_SOURCE;
    }
    for (int i = 1; i < size; ++i)
      MPI_Send(members.data(), size, MPI_INT, members[i], tag, MPI_COMM_WORLD);
  }
  MPI_Group all{}, some{};
  MPI_Comm_group(MPI_COMM_WORLD, &all);
  MPI_Group_incl(all, size, members.data(), &some);
  MPI_Comm_create_group(MPI_COMM_WORLD, some, 31000 + 128 * first + tag, made);
  return ncclSuccess;
}

inline ncclResult_t ncclAllReduce(const void* /*from*/, void* x, int count, ncclDataType_t type,
                                  ncclRedOp_t /*op*/, ncclComm_t ranks, cudaStream_t stream) {
  backspool::require(type != ncclBfloat16, "MPI cannot sum bfloat16");
  return stand_in::collective(ranks, stream, [=] {
    MPI_Allreduce(MPI_IN_PLACE, x, count, type == ncclInt32 ? MPI_INT : MPI_FLOAT, MPI_SUM, ranks);
  });
}

inline ncclResult_t ncclBroadcast(const void* /*from*/, void* x, int count, ncclDataType_t /*type*/,
                                  int root, ncclComm_t ranks, cudaStream_t stream) {
  return stand_in::collective(ranks, stream, [=] { MPI_Bcast(x, count, MPI_BYTE, root, ranks); });
}

inline ncclResult_t ncclSend(const void* x, int count, ncclDataType_t /*type*/, int peer,
                             ncclComm_t ranks, cudaStream_t stream) {
  return stand_in::transfer(MPI_Isend, x, count, peer, ranks, stream);
}

inline ncclResult_t ncclRecv(void* x, int count, ncclDataType_t /*type*/, int peer,
                             ncclComm_t ranks, cudaStream_t stream) {
  return stand_in::transfer(MPI_Irecv, x, count, peer, ranks, stream);
}

inline ncclResult_t ncclGroupStart() { return ncclSuccess; }

inline ncclResult_t ncclGroupEnd() {
  stand_in::transfer_stream->enqueue([] {
    auto& all = stand_in::transfers;
    MPI_Waitall(static_cast<int>(all.size()), all.data(), MPI_STATUSES_IGNORE);
    all.clear();
  });
  return ncclSuccess;
}
