// Lets long work end at a good moment after Ctrl-C or SIGTERM, or when its terminal or pipe closes.
#pragma once

#include <array>
#include <csignal>

#include "framework/core/error.h"

namespace backspool {

/// Work ended early because of a signal. Exit status 128 + `signal`.
class Interrupted : public Error {
 public:
  Interrupted(const std::string& message, int number) : Error(message), signal(number) {}
  int signal;
};

/// While it lives, these signals are only noted. The last two stay ignored if they were, as by
/// nohup.
class DeferredSignals {
 public:
  static constexpr std::array kSignals = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};

  DeferredSignals();
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals();

  /// The signal that arrived, or 0.
  static int received();

 private:
  std::array<struct sigaction, kSignals.size()> earlier_{};
};

}  // namespace backspool
