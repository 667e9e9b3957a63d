// Streams and events on the CPU, with just what the NCCL plug-in calls. Work runs at once, unless
// it is being captured, but a stream knows which of NCCL's calls a real one would have waited for.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

struct StandInStream {
  using Graph = std::vector<std::function<void()>>;

  int calls_awaited = 0;
  std::weak_ptr<Graph> capture;

  void enqueue(const std::function<void()>& work) const {
    const std::shared_ptr<Graph> graph = capture.lock();
    graph ? graph->push_back(work) : work();
  }
};

using cudaStream_t = StandInStream*;
using cudaEvent_t = StandInStream*;  // The stream as it was.
enum cudaError_t { cudaSuccess, cudaErrorStreamCaptureIsolation };
constexpr unsigned cudaStreamNonBlocking = 1, cudaEventDisableTiming = 2;

inline const char* cudaGetErrorString(cudaError_t /*status*/) {
  return "a capture waits for work outside it";
}
inline cudaError_t cudaSetDevice(int /*index*/) { return cudaSuccess; }
inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = new StandInStream;
  return cudaSuccess;
}
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new StandInStream;
  return cudaSuccess;
}
inline cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *event = *stream;
  return cudaSuccess;
}
inline cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event) {
  if (!stream->capture.expired() && event->capture.expired())
    return cudaErrorStreamCaptureIsolation;
  *stream = {std::max(stream->calls_awaited, event->calls_awaited), event->capture};
  return cudaSuccess;
}
