#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>
#include <vector>

namespace backspool {

/// A process that answers each line with a number. Only the user's command goes through the shell.
/// The lines reach it on its standard input, and its standard error is ours.
class RewardCommand {
 public:
  explicit RewardCommand(std::string command);
  RewardCommand(const RewardCommand&) = delete;
  RewardCommand& operator=(const RewardCommand&) = delete;
  /// Ends its input, gives it a moment, and then kills it and whatever it has started.
  ~RewardCommand();

  /// Throws an Error if it ends, writes anything else, or is silent for `timeout` seconds.
  std::vector<double> ask(std::string_view lines, size_t count, double timeout);
  /// For messages.
  std::string name() const;

 private:
  /// Waits so many seconds for it to end, and says how it did; nothing if it has not.
  std::string ending(double patience) const;
  double number_in(std::string_view line) const;

  std::string command_;
  pid_t process_ =
      0;  ///< It leads a group of its own, so that Ctrl-C leaves it to finish an update.
  int input_ = -1, output_ = -1;
  int unread_ = -1;  ///< Its own end of its input. While this is open, no write raises SIGPIPE.
};

}  // namespace backspool
