#include "runs/inference/text_stream.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "framework/data/text.h"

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

std::string TextStream::finish() {
  const std::string text = scan(repaired(std::exchange(unfinished_, "")));
  return text + std::exchange(unsure_, "");
}

std::string TextStream::scan(const std::string& text) {
  if (has_stopped_) return "";
  length_ += std::ssize(text);
  std::string all = unsure_ + text;
  size_t found = std::string::npos, sure = all.size();
  for (const std::string& stop : stops_) {
    if (stop.empty()) continue;
    found = std::min(found, all.find(stop));
    size_t from = all.size() - std::min(all.size(), stop.size());
    while (from < sure && !stop.starts_with(std::string_view(all).substr(from))) ++from;
    sure = std::min(sure, from);
  }
  has_stopped_ = found != std::string::npos;
  unsure_ = has_stopped_ ? "" : all.substr(sure);
  all.resize(has_stopped_ ? found : sure);
  return all;
}

}  // namespace backspool
