// Notices when another rank has died or hung. The threads that wait for it are then stuck inside
// MPI or a GPU's driver, so the news has to come from a thread of its own.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

namespace backspool {

class Watchdog {
 public:
  /// Calls `on_lost` with the cause, once, when a wait has lasted `seconds`; 0 is for no limit.
  Watchdog(int seconds, std::function<void(const std::string&)> on_lost);

  /// A wait for other ranks, which lasts as long as the result.
  std::shared_ptr<void> waiting();
  /// From now on, also times `drain` again and again, and polls `fault` for a message. They are for
  /// a transport whose calls return before they are done.
  void follow(std::function<void()> drain, std::function<std::string()> fault);
  /// This rank has a failure of its own to report.
  void silence() { timer_.request_stop(); }

 private:
  /// False if the thread should end instead.
  bool pause(const std::stop_token& stop, int ticks);
  std::string look();

  int seconds_;
  std::mutex lock_;
  std::condition_variable_any woken_;
  /// The ticks that each wait has lasted. A clock would also count the time a job is suspended.
  std::list<int64_t> waits_;
  std::function<std::string()> fault_;
  std::jthread timer_, drainer_;
};

}  // namespace backspool
