// Runs the `backspool` program that lies beside the test program, as a user would.
#pragma once

#include <gtest/gtest.h>
#include <sys/types.h>

#include <filesystem>
#include <initializer_list>
#include <map>
#include <ostream>
#include <string>
#include <string_view>
#include <vector>

#include "tests/support/files.h"

namespace backspool {

struct ProgramOptions {
  std::string input;                               ///< Its standard input.
  std::map<std::string, std::string> environment;  ///< Set on top of the test's own.
  std::filesystem::path folder;                    ///< Its working directory; empty is the test's.
};

struct ProgramResult {
  int status = 0;  ///< The exit status, or minus the signal that killed it.
  std::string out, err;
};

/// So that `EXPECT_EQ(result.status, 0) << result` shows what went wrong.
std::ostream& operator<<(std::ostream& stream, const ProgramResult& result);

/// The program in the background. It is killed if it is still running when this is destroyed.
class RunningProgram {
 public:
  explicit RunningProgram(std::vector<std::string> arguments, const ProgramOptions& options = {});
  RunningProgram(const RunningProgram&) = delete;
  RunningProgram& operator=(const RunningProgram&) = delete;
  ~RunningProgram();

  /// Blocks until either output holds `text`. False if the program ends first.
  bool wait_for_output(std::string_view text);
  void send_signal(int signal) const;
  ProgramResult wait();

 private:
  bool has_ended(int wait_options);

  TempFolder streams_;
  pid_t pid_ = 0;  ///< 0 once it has ended.
  int status_ = 0;
};

ProgramResult run_backspool(std::vector<std::string> arguments, const ProgramOptions& options = {});

/// Whether the program exited with 2, and the last line of its standard error holds every word.
testing::AssertionResult was_refused(const ProgramResult& result,
                                     std::initializer_list<std::string_view> words);

}  // namespace backspool
