#include "cli/signals.h"

#include <atomic>

#include "framework/distributed/mesh.h"

namespace backspool::cli {
namespace {

std::atomic<int> latest_signal = 0;
std::stop_source signal_source;  // It has no callbacks, so a request is only an atomic write.

}  // namespace

DeferredSignals::DeferredSignals() {
  struct sigaction action {};
  action.sa_handler = [](int signal) {
    // Ctrl-C ends a pipe's reader too.
    if (signal != SIGPIPE || latest_signal == 0) latest_signal = signal;
    signal_source.request_stop();
  };
  action.sa_flags = SA_RESTART;
  for (const int signal : kSignals) sigaddset(&action.sa_mask, signal);
  for (size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals[i], nullptr, &earlier_[i]);
    const bool is_a_request = kSignals[i] == SIGINT || kSignals[i] == SIGTERM;
    if (is_a_request || earlier_[i].sa_handler != SIG_IGN) sigaction(kSignals[i], &action, nullptr);
  }
}

DeferredSignals::~DeferredSignals() {
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &earlier_[i], nullptr);
}

std::stop_token stop_by_signal() { return signal_source.get_token(); }

int stopping_signal() {
  std::array<double, NSIG> ranks_that_got{};
  ranks_that_got[latest_signal] = 1;
  Group::world().sum_on_host(ranks_that_got);
  for (const int signal : DeferredSignals::kSignals) {
    if (ranks_that_got[signal] > 0) return signal;
  }
  return 0;
}

}  // namespace backspool::cli
