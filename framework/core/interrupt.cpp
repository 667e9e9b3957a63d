#include "framework/core/interrupt.h"

#include <atomic>

namespace backspool {
namespace {

std::atomic<int> latest = 0;

}  // namespace

DeferredSignals::DeferredSignals() {
  struct sigaction action {};
  action.sa_handler = [](int signal) {
    if (signal != SIGPIPE || latest == 0) latest = signal;  // Ctrl-C ends a pipe's reader too.
  };
  action.sa_flags = SA_RESTART;
  for (size_t i = 0; i < kSignals.size(); ++i) {
    sigaction(kSignals[i], nullptr, &earlier_[i]);
    const bool is_a_request = kSignals[i] == SIGINT || kSignals[i] == SIGTERM;
    if (is_a_request || earlier_[i].sa_handler != SIG_IGN) sigaction(kSignals[i], &action, nullptr);
  }
}

DeferredSignals::~DeferredSignals() {
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &earlier_[i], nullptr);
}

int DeferredSignals::received() { return latest; }

}  // namespace backspool
