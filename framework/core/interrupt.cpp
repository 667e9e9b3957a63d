#include "framework/core/interrupt.h"

#include <atomic>

namespace backspool {
namespace {

std::atomic<int> latest = 0;

}  // namespace

DeferredSignals::DeferredSignals() {
  struct sigaction action {};
  action.sa_handler = [](int signal) { latest = signal; };
  action.sa_flags = SA_RESTART;
  sigaction(SIGINT, &action, &interrupt_);
  sigaction(SIGTERM, &action, &terminate_);
}

DeferredSignals::~DeferredSignals() {
  sigaction(SIGINT, &interrupt_, nullptr);
  sigaction(SIGTERM, &terminate_, nullptr);
}

int DeferredSignals::received() { return latest; }

}  // namespace backspool
