#include "cli/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <utility>

#include "framework/io/text.h"

namespace backspool::cli {
namespace {

bool is_silent = false;
bool has_bar = false;

void write_error(std::string_view text) { std::fwrite(text.data(), 1, text.size(), stderr); }

/// With a visible escape in place of each character that a terminal would obey, but those `kept`.
/// Past ASCII's, the escapes are JSON's, so that JSON stays valid.
std::string defused(std::string_view text, std::string_view kept) {
  std::string shown;
  for (size_t length = 1; !text.empty(); text.remove_prefix(std::max<size_t>(length, 1))) {
    length = character_length(text);
    const uint32_t code = length > 0 ? code_point(text.substr(0, length)) : 0;
    const bool turns_text =
        (code >= 0x202a && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    if (code < 0x20 && kept.find(text[0]) == std::string_view::npos) {
      shown += fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
    } else if ((code >= 0x7f && code <= 0x9f) || turns_text) {
      shown += fmt::format("\\u{:04x}", code);
    } else {
      shown += text.substr(0, length);
    }
  }
  return shown;
}

void erase_bar() {
  if (std::exchange(has_bar, false)) write_error("\r\033[K");
}

size_t terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string figures_of(const ProgressReport& p) {
  if (p.total <= 0 || p.rate <= 0) return fmt::format("{} {}, {:.1f}/s", p.done, p.unit, p.rate);
  const auto left = static_cast<int64_t>(static_cast<double>(p.total - p.done) / p.rate);
  return fmt::format("{}/{} {}, {:.1f}/s, {}:{:02}:{:02} left", p.done, p.total, p.unit, p.rate,
                     left / 3600, left / 60 % 60, left % 60);
}

}  // namespace

void print_note(std::string_view line) {
  if (is_silent) return;
  erase_bar();
  write_error(defused(line, "\n\t") + "\n");
}

void print_result(std::string_view text) {
  if (is_silent) return;
  erase_bar();
  static const bool is_terminal = isatty(STDOUT_FILENO) != 0;
  const std::string shown = is_terminal ? defused(text, "\n\t\r") : "";
  if (is_terminal) text = shown;
  if (std::fwrite(text.data(), 1, text.size(), stdout) < text.size() || std::fflush(stdout) != 0) {
    fail("cannot write to standard output: {}", std::strerror(errno));
  }
}

void silence_console(bool silent) { is_silent = silent; }

void Console::on_progress(const ProgressReport& progress) {
  constexpr int64_t kWidth = 20;
  constexpr double kSecondsBetweenLines = 30;
  static const bool is_terminal = isatty(STDERR_FILENO) != 0;
  if (is_silent || progress.has_ended) return erase_bar();
  if (!is_terminal) {
    if (std::min(progress.seconds, since_shown_.seconds()) < kSecondsBetweenLines) return;
    since_shown_ = {};
    return print_note(fmt::format("{}: {}", progress.label, figures_of(progress)));
  }
  const int64_t filled =
      progress.total > 0 ? std::clamp<int64_t>(kWidth * progress.done / progress.total, 0, kWidth)
                         : 0;
  const std::string bar = fmt::format("{} [{:{}}] {}", progress.label, std::string(filled, '='),
                                      kWidth, figures_of(progress));
  write_error("\r" + defused(bar, "").substr(0, terminal_width() - 1) + "\033[K");
  has_bar = true;
}

bool Console::echo(const LogEntry& entry) {
  try {
    if (echo_ != Echo::notes) print_result(echo_ == Echo::json ? entry.json : entry.text);
  } catch (const Error& error) {  // That is no reason to lose the run.
    note("note: {}; see log.txt", error.what());
    echo_ = Echo::notes;
  }
  return echo_ != Echo::notes;
}

void Console::on_step(const StepMetrics& metrics) { echo(LogEntry(metrics)); }

void Console::on_evaluation(const EvaluationMetrics& metrics) {
  const LogEntry entry(metrics);
  if (!echo(entry)) print_note(entry.text.substr(0, entry.text.size() - 1));
}

}  // namespace backspool::cli
