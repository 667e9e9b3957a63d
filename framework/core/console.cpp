#include "framework/core/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <utility>

#include "framework/core/error.h"

namespace backspool {
namespace {

bool is_silent = false;
bool has_bar = false;

void write_error(std::string_view text) { std::fwrite(text.data(), 1, text.size(), stderr); }

void erase_bar() {
  if (std::exchange(has_bar, false)) write_error("\r\033[K");
}

size_t terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

}  // namespace

void print_note(std::string_view line) {
  if (is_silent) return;
  erase_bar();
  write_error(std::string(line) + "\n");
}

void print_result(std::string_view text) {
  if (is_silent) return;
  erase_bar();
  if (std::fwrite(text.data(), 1, text.size(), stdout) < text.size() || std::fflush(stdout) != 0) {
    fail("cannot write to standard output: {}", std::strerror(errno));
  }
}

void silence_console(bool silent) { is_silent = silent; }

Progress::Progress(std::string label, std::string unit, int64_t total, int64_t done)
    : label_(std::move(label)), unit_(std::move(unit)), total_(total), first_(done) {}

Progress::~Progress() { erase_bar(); }

void Progress::update(int64_t done) {
  static const bool is_terminal = isatty(STDERR_FILENO) != 0;
  const double now = watch_.seconds();
  if (is_silent || now - shown_at_ < (is_terminal ? 0.1 : 30)) return;
  shown_at_ = now;
  const double rate = static_cast<double>(done - first_) / now;
  std::string figures = fmt::format("{} {}, {:.1f}/s", done, unit_, rate);
  if (total_ > 0 && rate > 0) {
    const auto left = static_cast<int64_t>(static_cast<double>(total_ - done) / rate);
    figures = fmt::format("{}/{} {}, {:.1f}/s, {}:{:02}:{:02} left", done, total_, unit_, rate,
                          left / 3600, left / 60 % 60, left % 60);
  }
  if (!is_terminal) return note("{}: {}", label_, figures);
  constexpr int64_t kWidth = 20;
  const int64_t filled = total_ > 0 ? std::clamp<int64_t>(kWidth * done / total_, 0, kWidth) : 0;
  const std::string bar =
      fmt::format("{} [{:{}}] {}", label_, std::string(filled, '='), kWidth, figures);
  write_error("\r" + bar.substr(0, terminal_width() - 1) + "\033[K");
  has_bar = true;
}

std::string format_bytes(int64_t bytes) {
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return fmt::format("{:.2f} {}", amount, kUnits[unit]);
}

std::string format_count(int64_t count) {
  std::string digits = std::to_string(count);
  for (int64_t at = std::ssize(digits) - 3; at > (count < 0 ? 1 : 0); at -= 3)
    digits.insert(at, ",");
  return digits;
}

std::string excerpt(std::string_view text) {
  size_t end = std::min<size_t>(text.size(), 80);
  while (end < text.size() && end > 0 && (text[end] & 0xc0) == 0x80) --end;
  std::string shown = "'";
  for (const char c : text.substr(0, end)) {
    const bool is_control = static_cast<unsigned char>(c) < 0x20 || c == 0x7f;
    shown += c == '\n' ? "\\n" : is_control ? fmt::format("\\x{:02x}", int{c}) : std::string(1, c);
  }
  return shown + (end < text.size() ? "...'" : "'");
}

}  // namespace backspool
