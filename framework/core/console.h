// What a command tells its user on standard error while it works.
#pragma once

#include <fmt/core.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace backspool {

/// Prints a line, above the progress bar if there is one.
void print_note(std::string_view line);

template <class... Args>
void note(fmt::format_string<Args...> message, Args&&... args) {
  print_note(fmt::format(message, std::forward<Args>(args)...));
}

/// Writes to standard output at once. Throws if that fails.
void print_result(std::string_view text);

/// Turns notes, results and progress off, for all ranks but the first.
void silence_console(bool silent);

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

/// A bar with the rate and the time left on a terminal, and a plain line now and then on a pipe.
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
  int64_t total_, first_;
  Stopwatch watch_;
  double shown_at_ = 0;
};

/// Such as "1.50 GiB".
std::string format_bytes(int64_t bytes);
/// Such as "124,439,808".
std::string format_count(int64_t count);
/// `text` between quotes and on one line, cut if it is long.
std::string excerpt(std::string_view text);

}  // namespace backspool
