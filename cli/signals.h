// Lets long work end at a good moment after Ctrl-C or SIGTERM, or when its terminal or pipe closes.
#pragma once

#include <array>
#include <csignal>
#include <stop_token>

namespace backspool::cli {

/// While it lives, these signals only ask for a stop. The last two stay ignored if they were, as by
/// nohup.
class DeferredSignals {
 public:
  static constexpr std::array kSignals = {SIGINT, SIGTERM, SIGHUP, SIGPIPE};

  DeferredSignals();
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals();

 private:
  std::array<struct sigaction, kSignals.size()> earlier_{};
};

std::stop_token stop_by_signal();
/// The signal that stopped this rank or another. All ranks call it together.
int stopping_signal();

}  // namespace backspool::cli
