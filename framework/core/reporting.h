// How code at any depth reaches the observer and the stop token of the work that it is part of.
#pragma once

#include <fmt/format.h>

#include <chrono>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>

#include "framework/core/observer.h"

namespace backspool {

/// While it lives, this thread's work is under `control`. Scopes nest as tapes do, and what a
/// control leaves out comes from the scope around it.
class ControlScope {
 public:
  explicit ControlScope(const Control& control);
  ControlScope(const ControlScope&) = delete;
  ControlScope& operator=(const ControlScope&) = delete;
  ~ControlScope();

 private:
  friend Observer& observer();
  friend const RewardFunction& reward_function();
  friend bool stop_requested();
  friend void note_once(const std::string& line);

  ControlScope* outer_;
  Control control_;
  std::set<std::string> notes_;
};

/// Outside any scope, one that ignores everything.
Observer& observer();
/// Empty unless the caller has given one.
const RewardFunction& reward_function();
bool stop_requested();
/// Throws Stopped if a stop was requested.
void check_stop();

template <class... Args>
void note(fmt::format_string<Args...> message, Args&&... args) {
  observer().on_note(fmt::format(message, std::forward<Args>(args)...));
}
/// Unless this observer has had the same line from the same work.
void note_once(const std::string& line);

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

/// Tells the observer how far some work has come.
class Progress {
 public:
  /// A `total` of 0 is unknown.
  Progress(std::string label, std::string unit, int64_t total, int64_t done = 0);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void update(int64_t done);

 private:
  std::string label_, unit_;
  int64_t first_;
  Stopwatch watch_;
  ProgressReport latest_;
};

/// Such as "1.50 GiB".
std::string format_bytes(int64_t bytes);
/// Such as "124,439,808".
std::string format_count(int64_t count);
/// Such as "1 row" or "2,048 rows".
std::string format_count(int64_t count, std::string_view noun);
/// `text` between quotes and on one line, cut if it is long.
std::string excerpt(std::string_view text);

}  // namespace backspool
