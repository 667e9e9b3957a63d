#include "runs/feedback/reward_command.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <csignal>
#include <system_error>

#include "framework/core/reporting.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

constexpr size_t kLongestNumber = 1024;
/// A command that has been silent for so many seconds does not hold up a request to stop.
constexpr double kPatienceAtStop = 5;
constexpr double kPatienceAtEnd = 1;

int bytes_in_pipe(int pipe) {
  int count = 0;
  ioctl(pipe, FIONREAD, &count);
  return count;
}

/// Returns an error number, or 0.
int spawn_in_group(std::string command, int input, int output, pid_t& process) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, output, STDOUT_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigaddset(&signals, SIGPIPE);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);
  // Python would otherwise keep its numbers in a buffer.
  std::string unbuffered = "PYTHONUNBUFFERED=1", shell = "sh", flag = "-c";
  std::vector<char*> variables = {unbuffered.data()};
  for (char** variable = environ; *variable != nullptr; ++variable) variables.push_back(*variable);
  variables.push_back(nullptr);
  const std::array<char*, 4> arguments = {shell.data(), flag.data(), command.data(), nullptr};
  const int error =
      posix_spawn(&process, "/bin/sh", &files, &attributes, arguments.data(), variables.data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

}  // namespace

RewardCommand::RewardCommand(std::string command) : command_(std::move(command)) {
  std::array<int, 2> in = {-1, -1}, out = {-1, -1};
  const bool has_ends = pipe2(in.data(), O_CLOEXEC) == 0 && pipe2(out.data(), O_CLOEXEC) == 0 &&
                        fcntl(in[1], F_SETFL, O_NONBLOCK) == 0;
  const int error = has_ends ? spawn_in_group(command_, in[0], out[1], process_) : errno;
  close(out[1]);
  unread_ = in[0];
  input_ = in[1];
  output_ = out[0];
  if (error == 0) return;
  for (const int end : {unread_, input_, output_}) close(end);
  fail("{} cannot start: {}", name(), std::system_category().message(error));
}

RewardCommand::~RewardCommand() {
  close(input_);
  ending(kPatienceAtEnd);
  kill(-process_, SIGKILL);  // It has not been waited for, so that number is still its own.
  waitpid(process_, nullptr, 0);
  close(output_);
  close(unread_);
}

std::string RewardCommand::name() const { return "reward_command " + excerpt(command_); }

std::string RewardCommand::ending(double patience) const {
  for (const Stopwatch watch;; usleep(2000)) {
    siginfo_t info{};
    if (waitid(P_PID, process_, &info, WEXITED | WNOHANG | WNOWAIT) != 0) return "ended";
    if (info.si_pid != 0) {
      return (info.si_code == CLD_EXITED ? "ended with status " : "was ended by signal ") +
             std::to_string(info.si_status);
    }
    if (watch.seconds() >= patience) return "";
  }
}

double RewardCommand::number_in(std::string_view line) const {
  std::string_view word = trimmed(line);
  if (lowered(word) == "true") return 1;
  if (lowered(word) == "false") return 0;
  if (word.starts_with('+')) word.remove_prefix(1);
  double number = 0;
  const auto [end, error] = std::from_chars(word.begin(), word.end(), number);
  if (error != std::errc() || end != word.end()) {
    fail("{} wrote {}, which is not a number; write all else to standard error", name(),
         excerpt(repaired(line)));
  }
  return number;
}

// A stray line would pass for a reward, and move every later one to the wrong reply. So the last
// line is held back. Once the command has read all the others, it gets that line's first byte. When
// it has read that too, it has come back for more, so all that it wrote for the others is here to
// be counted, however slow it is.
std::vector<double> RewardCommand::ask(std::string_view lines, size_t count, double timeout) {
  const size_t last_line = lines.substr(0, lines.size() - 1).rfind('\n') + 1;
  const std::array<size_t, 3> stages = {last_line, last_line + 1, lines.size()};
  size_t stage = 0, sent = 0;
  std::vector<double> numbers;
  std::string unfinished;
  const auto fail_as = [&](const std::string& cause, std::string_view cure = "") {
    fail("{} {} after {} of {} numbers{}", name(), cause, numbers.size(), count, cure);
  };
  // It reads as it writes, or two full buffers would wait for each other.
  for (Stopwatch silence; numbers.size() < count || sent < lines.size();) {
    if (silence.seconds() > (stop_requested() ? std::min(timeout, kPatienceAtStop) : timeout)) {
      fail_as(fmt::format("was silent for {:.3g} s", silence.seconds()),
              "; answer each line as it comes and flush the output, or raise reward_timeout");
    }
    // These two are asked first, so that the poll finds whatever it wrote before.
    const std::string ended = ending(0);
    const bool is_held = sent == stages[stage] && sent < lines.size();
    const bool has_read_all = is_held && bytes_in_pipe(unread_) == 0;
    std::array<pollfd, 2> ends = {
        {{output_, POLLIN, 0}, {sent < stages[stage] ? input_ : -1, POLLOUT, 0}}};
    if (poll(ends.data(), ends.size(), has_read_all ? 0 : is_held ? 1 : 50) < 0) continue;
    if (ends[1].revents != 0)
      sent += std::max<ssize_t>(write(input_, &lines[sent], stages[stage] - sent), 0);
    if (ends[0].revents == 0) {
      if (!ended.empty()) fail_as(ended);  // A process that it started keeps its output open.
      if (has_read_all) ++stage;
      continue;
    }
    std::array<char, 4096> bytes{};
    const ssize_t got = read(output_, bytes.data(), bytes.size());
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) {
      const std::string how = ending(kPatienceAtEnd);
      fail_as(how.empty() ? "closed its output" : how);
    }
    unfinished.append(bytes.data(), got);
    for (size_t end = 0; (end = unfinished.find('\n')) != std::string::npos;) {
      numbers.push_back(number_in(std::string_view(unfinished).substr(0, end)));
      unfinished.erase(0, end + 1);
      silence = {};
    }
    if (unfinished.size() > kLongestNumber) fail_as("wrote a line that is too long");
    if (numbers.size() + (unfinished.empty() ? 0 : 1) > count - (sent > stages[1] ? 0 : 1))
      fail("{} wrote more than one line for each reply; write all else to standard error", name());
  }
  return numbers;
}

}  // namespace backspool
