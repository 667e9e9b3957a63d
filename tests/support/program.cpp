#include "tests/support/program.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <thread>
#include <utility>

#include "framework/core/error.h"

namespace backspool {
namespace {

std::vector<std::string> environment_with(const std::map<std::string, std::string>& changes) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!changes.contains({*entry, std::strcspn(*entry, "=")})) entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : changes) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

std::vector<char*> null_terminated(std::vector<std::string>& strings) {
  std::vector<char*> pointers(strings.size() + 1);
  for (size_t i = 0; i < strings.size(); ++i) pointers[i] = strings[i].data();
  return pointers;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const ProgramResult& result) {
  return stream << "status " << result.status << "\nstandard output:\n"
                << result.out << "\nstandard error:\n"
                << result.err;
}

RunningProgram::RunningProgram(std::vector<std::string> arguments, const ProgramOptions& options) {
  const auto program =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("backspool");
  arguments.insert(arguments.begin(), program);
  std::vector<std::string> environment = environment_with(options.environment);

  // Files, unlike pipes, never fill up and block the program.
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  const auto redirect = [&](int stream, const char* name, std::string_view bytes, int mode) {
    posix_spawn_file_actions_addopen(&actions, stream, streams_.write(name, bytes).c_str(), mode,
                                     0);
  };
  redirect(STDIN_FILENO, "in", options.input, O_RDONLY);
  redirect(STDOUT_FILENO, "out", "", O_WRONLY);
  redirect(STDERR_FILENO, "err", "", O_WRONLY);
  if (!options.folder.empty()) {
    posix_spawn_file_actions_addchdir_np(&actions, options.folder.c_str());
  }
  const int error =
      posix_spawn(&pid_, program.c_str(), &actions, nullptr, null_terminated(arguments).data(),
                  null_terminated(environment).data());
  posix_spawn_file_actions_destroy(&actions);
  require(error == 0, "cannot start {}: {}", program.string(), std::strerror(error));
}

RunningProgram::~RunningProgram() {
  send_signal(SIGKILL);
  has_ended(0);
}

bool RunningProgram::wait_for_output(std::string_view text) {
  while (true) {
    const bool ended = has_ended(WNOHANG);
    for (const char* stream : {"out", "err"}) {
      if (contents_of(streams_ / stream).find(text) != std::string::npos) return true;
    }
    if (ended) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
}

void RunningProgram::send_signal(int signal) const {
  if (pid_ != 0) kill(pid_, signal);
}

ProgramResult RunningProgram::wait() {
  require(has_ended(0), "cannot wait for backspool: {}", std::strerror(errno));
  return {status_, contents_of(streams_ / "out"), contents_of(streams_ / "err")};
}

bool RunningProgram::has_ended(int wait_options) {
  int status = 0;
  if (pid_ != 0 && waitpid(pid_, &status, wait_options) == pid_) {
    pid_ = 0;
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
  }
  return pid_ == 0;
}

ProgramResult run_backspool(std::vector<std::string> arguments, const ProgramOptions& options) {
  return RunningProgram(std::move(arguments), options).wait();
}

testing::AssertionResult was_refused(const ProgramResult& result,
                                     std::initializer_list<std::string_view> words) {
  if (result.status != 2) return testing::AssertionFailure() << "expected status 2, got " << result;
  std::string_view line = result.err;
  if (line.ends_with('\n')) line.remove_suffix(1);
  line.remove_prefix(line.rfind('\n') + 1);
  for (const std::string_view word : words) {
    if (line.find(word) == std::string_view::npos) {
      return testing::AssertionFailure() << "\"" << word << "\" is missing from: " << line;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace backspool
