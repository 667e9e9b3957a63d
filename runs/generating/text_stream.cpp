#include "runs/generating/text_stream.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "framework/io/text.h"

namespace backspool {

std::string TextStream::add(int32_t token) {
  if (tokenizer_ == nullptr) return scan(fmt::format(" {}", token));
  unfinished_ += std::exchange(is_at_start_, false) ? tokenizer_->decode({&token, 1})
                                                    : std::string(tokenizer_->bytes_of(token));
  const size_t whole = unfinished_.size() - unfinished_length(unfinished_);
  const std::string text = repaired(unfinished_.substr(0, whole));
  unfinished_.erase(0, whole);
  return scan(text);
}

std::string TextStream::add_hidden(int32_t token) {
  return scan(std::string(tokenizer_->bytes_of(token)), true);
}

std::string TextStream::finish() {
  const std::string text = scan(repaired(std::exchange(unfinished_, "")));
  return text + take(unsure_.size());
}

std::string TextStream::scan(const std::string& text, bool is_hidden) {
  if (has_stopped_) return "";
  if (!is_hidden) length_ += std::ssize(text);
  unsure_ += text;
  is_hidden_.resize(unsure_.size(), is_hidden);
  const std::string_view all = unsure_;
  size_t found = std::string::npos, sure = all.size();
  for (const std::string& stop : stops_) {
    if (stop.empty()) continue;
    found = std::min(found, all.find(stop));
    size_t from = all.size() - std::min(all.size(), stop.size());
    while (from < sure && !stop.starts_with(all.substr(from))) ++from;
    sure = std::min(sure, from);
  }
  has_stopped_ = found != std::string::npos;
  std::string shown = take(has_stopped_ ? found : sure);
  if (has_stopped_) take(unsure_.size());
  return shown;
}

std::string TextStream::take(size_t count) {
  std::string shown;
  for (size_t i = 0; i < count; ++i) {
    if (!is_hidden_[i]) shown += unsure_[i];
  }
  unsure_.erase(0, count);
  is_hidden_.erase(is_hidden_.begin(), is_hidden_.begin() + static_cast<int64_t>(count));
  return shown;
}

}  // namespace backspool
