#include "framework/core/reporting.h"

#include <algorithm>
#include <array>
#include <utility>

namespace backspool {
namespace {

thread_local ControlScope* current_scope = nullptr;

}  // namespace

ControlScope::ControlScope(const Control& control) : outer_(current_scope), control_(control) {
  if (control_.observer == nullptr) control_.observer = &observer();
  if (!control_.reward) control_.reward = reward_function();
  current_scope = this;
}

ControlScope::~ControlScope() { current_scope = outer_; }

Observer& observer() {
  static Observer nobody;
  return current_scope != nullptr ? *current_scope->control_.observer : nobody;
}

const RewardFunction& reward_function() {
  static const RewardFunction kNoFunction;
  return current_scope != nullptr ? current_scope->control_.reward : kNoFunction;
}

bool stop_requested() {
  for (const ControlScope* scope = current_scope; scope != nullptr; scope = scope->outer_) {
    if (scope->control_.stop.stop_requested()) return true;
  }
  return false;
}

void check_stop() {
  if (stop_requested()) throw Stopped("interrupted");
}

void note_once(const std::string& line) {
  ControlScope* first = current_scope;
  if (first == nullptr) return;
  while (first->outer_ != nullptr && first->outer_->control_.observer == &observer())
    first = first->outer_;
  if (first->notes_.insert(line).second) observer().on_note(line);
}

Progress::Progress(std::string label, std::string unit, int64_t total, int64_t done)
    : label_(std::move(label)),
      unit_(std::move(unit)),
      first_(done),
      latest_{.label = label_, .unit = unit_, .done = done, .total = total} {}

Progress::~Progress() {
  latest_.has_ended = true;
  if (latest_.seconds > 0) observer().on_progress(latest_);
}

void Progress::update(int64_t done) {
  latest_.done = done;
  const double now = watch_.seconds();
  if (now - latest_.seconds < 0.1) return;
  latest_.seconds = now;
  latest_.rate = static_cast<double>(done - first_) / now;
  observer().on_progress(latest_);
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
    digits.insert(at, 1, ',');
  return digits;
}

std::string format_count(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", format_count(count), noun, count == 1 ? "" : "s");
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
