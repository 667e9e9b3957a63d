// Lets long work end at a good moment after Ctrl-C or SIGTERM.
#pragma once

#include <csignal>

#include "framework/core/error.h"

namespace backspool {

/// Work ended early because of a signal. Exit status 128 + `signal`.
class Interrupted : public Error {
 public:
  Interrupted(const std::string& message, int number) : Error(message), signal(number) {}
  int signal;
};

/// While it lives, these signals are only noted.
class DeferredSignals {
 public:
  DeferredSignals();
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals();

  /// The signal that arrived, or 0.
  static int received();

 private:
  struct sigaction interrupt_ {
  }, terminate_{};
};

}  // namespace backspool
