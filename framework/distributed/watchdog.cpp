#include "framework/distributed/watchdog.h"

#include <utility>

#include "framework/core/error.h"

namespace backspool {
namespace {

constexpr int kTicksInSecond = 10;

}  // namespace

Watchdog::Watchdog(int seconds, std::function<void(const std::string&)> on_lost)
    : seconds_(seconds), timer_([this, on_lost = std::move(on_lost)](const std::stop_token& stop) {
        while (pause(stop, 1)) {
          if (const std::string cause = look(); !cause.empty()) return on_lost(cause);
        }
      }) {}

std::shared_ptr<void> Watchdog::waiting() {
  const std::scoped_lock lock(lock_);
  return {nullptr, [this, wait = waits_.insert(waits_.end(), 0)](void* /*none*/) {
            const std::scoped_lock ending(lock_);
            waits_.erase(wait);
          }};
}

void Watchdog::follow(std::function<void()> drain, std::function<std::string()> fault) {
  const std::scoped_lock lock(lock_);
  fault_ = std::move(fault);
  drainer_ = std::jthread([this, drain = std::move(drain)](const std::stop_token& stop) {
    try {
      while (pause(stop, kTicksInSecond)) {
        const std::shared_ptr<void> wait = waiting();
        drain();
      }
    } catch (const Error&) {  // The thread that uses the device meets this too, and reports it.
    }
  });
}

bool Watchdog::pause(const std::stop_token& stop, int ticks) {
  std::unique_lock lock(lock_);
  const std::chrono::milliseconds time(ticks * 1000 / kTicksInSecond);
  return !woken_.wait_for(lock, stop, time, [&] { return stop.stop_requested(); });
}

std::string Watchdog::look() {
  const std::scoped_lock lock(lock_);
  for (int64_t& ticks : waits_) {
    if (seconds_ > 0 && ++ticks > int64_t{seconds_} * kTicksInSecond)
      return fmt::format("no answer in {} s, which BACKSPOOL_RANK_TIMEOUT sets", seconds_);
  }
  return fault_ ? fault_() : "";
}

}  // namespace backspool
