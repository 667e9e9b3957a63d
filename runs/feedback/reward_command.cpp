#include "runs/feedback/reward_command.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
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
  // Its input is a socket, as a write to that can fail without a signal.
  std::array<int, 2> in = {-1, -1}, out = {-1, -1};
  const bool has_ends = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, in.data()) == 0 &&
                        pipe2(out.data(), O_CLOEXEC) == 0;
  const int error = has_ends ? spawn_in_group(command_, in[1], out[1], process_) : errno;
  close(in[1]);
  close(out[1]);
  input_ = in[0];
  output_ = out[0];
  if (error == 0) return;
  close(input_);
  close(output_);
  fail("{} cannot start: {}", name(), std::system_category().message(error));
}

RewardCommand::~RewardCommand() {
  close(input_);
  ending();
  kill(-process_, SIGKILL);  // It has not been waited for, so that number is still its own.
  waitpid(process_, nullptr, 0);
  close(output_);
}

std::string RewardCommand::name() const { return "reward_command " + excerpt(command_); }

std::string RewardCommand::ending() const {
  for (const Stopwatch watch; watch.seconds() < 1; usleep(2000)) {
    siginfo_t info{};
    if (waitid(P_PID, process_, &info, WEXITED | WNOHANG | WNOWAIT) != 0) return "ended";
    if (info.si_pid == 0) continue;
    return (info.si_code == CLD_EXITED ? "ended with status " : "was ended by signal ") +
           std::to_string(info.si_status);
  }
  return "";
}

double RewardCommand::number_in(std::string_view line) const {
  const std::string_view word = trimmed(line);
  double number = 0;
  const auto [end, error] = std::from_chars(word.begin(), word.end(), number);
  if (error != std::errc() || end != word.end())
    fail("{} wrote {}, which is not a number", name(), excerpt(repaired(line)));
  return number;
}

std::vector<double> RewardCommand::ask(std::string_view lines, size_t count, double timeout) {
  std::vector<double> numbers;
  std::string unfinished;
  const auto fail_as = [&](const std::string& cause, std::string_view cure = "") {
    fail("{} {} after {} of {} numbers{}", name(), cause, numbers.size(), count, cure);
  };
  // It reads as it writes, or two full buffers would wait for each other.
  for (Stopwatch silence; numbers.size() < count || !lines.empty();) {
    if (silence.seconds() > (stop_requested() ? std::min(timeout, kPatienceAtStop) : timeout)) {
      fail_as(fmt::format("was silent for {:.3g} s", silence.seconds()),
              "; flush its output after each line, or raise reward_timeout");
    }
    std::array<pollfd, 2> ends = {
        {{output_, POLLIN, 0}, {lines.empty() ? -1 : input_, POLLOUT, 0}}};
    if (poll(ends.data(), ends.size(), 50) <= 0) continue;
    if (ends[1].revents != 0) {
      const ssize_t sent = send(input_, lines.data(), lines.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
      if (sent > 0) lines.remove_prefix(sent);
      if (sent < 0 && errno != EAGAIN && errno != EINTR) lines = {};  // Its output will tell why.
    }
    if (ends[0].revents == 0) continue;
    std::array<char, 4096> bytes{};
    const ssize_t got = read(output_, bytes.data(), bytes.size());
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) {
      const std::string how = ending();
      fail_as(how.empty() ? "closed its output" : how);
    }
    unfinished.append(bytes.data(), got);
    for (size_t end = 0; (end = unfinished.find('\n')) != std::string::npos;) {
      numbers.push_back(number_in(std::string_view(unfinished).substr(0, end)));
      unfinished.erase(0, end + 1);
      silence = {};
    }
    if (unfinished.size() > kLongestNumber) fail_as("wrote a line that is too long");
    if (numbers.size() + (unfinished.empty() ? 0 : 1) > count)
      fail("{} wrote more than one line for each reply", name());
  }
  return numbers;
}

}  // namespace backspool
