#include "framework/tokenizer/bpe_learner.h"

#include <omp.h>

#include <exception>
#include <memory_resource>

#include "framework/core/reporting.h"
#include "framework/tokenizer/merge_learner.h"

namespace backspool {
namespace {

constexpr size_t kCountedAtOnce = 256 << 10, kPartsForEachThread = 8;

/// Where white space begins, which always ends a word. Text with none is cut between characters.
size_t piece_length(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  const std::string_view window = text.substr(0, 2 * kCountedAtOnce);
  size_t at = window.find_first_of(kSpace, window.find_first_not_of(kSpace, kCountedAtOnce));
  if (at != std::string_view::npos) return at;
  for (at = window.size() - 1; at > kCountedAtOnce && (window[at] & 0xc0) == 0x80;) --at;
  return at;
}

}  // namespace

BpeLearner::BpeLearner()
    : splitter_(Json::parse(R"({"type": "ByteLevel", "add_prefix_space": false})", "bpe")) {}

void BpeLearner::add(std::string_view text) {
  for (size_t first = 0; first < text.size(); first += kCountedAtOnce) {
    document_ += text.substr(first, kCountedAtOnce);
    if (document_.size() >= 2 * kCountedAtOnce) end_piece(piece_length(document_));
  }
}

void BpeLearner::end_document() { end_piece(document_.size()); }

void BpeLearner::end_piece(size_t length) {
  if (parts_.empty() || last_part_bytes_ >= kCountedAtOnce) {
    if (parts_.size() >= kPartsForEachThread * omp_get_max_threads()) count_parts();
    parts_.emplace_back();
    last_part_bytes_ = 0;
  }
  parts_.back().push_back(document_.substr(0, length));
  last_part_bytes_ += length + sizeof(std::string);
  document_.erase(0, length);
}

void BpeLearner::count_parts() {
  std::exception_ptr failure;
#pragma omp parallel for schedule(dynamic)
  for (const std::vector<std::string>& part : parts_) {
    try {
      count(part);
    } catch (...) {
#pragma omp critical
      failure = std::current_exception();
    }
  }
  parts_.clear();
  if (failure) std::rethrow_exception(failure);
  check_stop();
}

/// A part has several times fewer distinct words than words, and only those take a lock.
void BpeLearner::count(const std::vector<std::string>& pieces) {
  std::pmr::monotonic_buffer_resource memory;
  std::pmr::unordered_map<std::string_view, int64_t> own(kCountedAtOnce / 16, &memory);
  const Splitter::Sink take = [&](std::string_view word, Origin) { ++own[word]; };
  for (std::string_view rest : pieces) {
    for (size_t end = 0; end != std::string_view::npos;) {
      end = rest.find(kEndOfText);
      splitter_(rest.substr(0, end), Origin::start, take);
      if (end != std::string_view::npos) rest.remove_prefix(end + kEndOfText.size());
    }
  }
  for (const auto& [word, times] : own) {
    Shard& shard = shards_[checksum(word) % shards_.size()];
    const std::scoped_lock lock(shard.mutex);
    shard.counts[std::string(word)] += times;
  }
}

std::shared_ptr<const Tokenizer> BpeLearner::learn(int64_t size) {
  require(size >= kFewestTokens, "BpeLearner: {} tokens leave no room for the bytes and EOS", size);
  end_document();
  count_parts();
  std::vector<CountedWord> words;
  for (const Shard& shard : shards_) {
    for (const auto& [word, times] : shard.counts) words.push_back({word, times});
  }
  const LearntMerges learnt = learn_merges(words, size - 1);
  return Tokenizer::of_merges(learnt.tokens, learnt.merges, std::string(kEndOfText));
}

}  // namespace backspool
