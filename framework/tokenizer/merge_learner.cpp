// The distinct words lie end to end in one array, with a slot for each byte and a gap between
// words. A token's id is in its first slot and in its last, so both of its neighbours are a step
// away. Each pair lists the places where it has appeared, and a merge visits only those. A word of
// n bytes is merged at most n times, so all merges together take time in proportion to the array.
#include "framework/tokenizer/merge_learner.h"

#include <algorithm>
#include <queue>
#include <unordered_map>

#include "framework/core/reporting.h"
#include "framework/tokenizer/bpe.h"

namespace backspool {
namespace {

class MergeLearner {
 public:
  explicit MergeLearner(std::span<const CountedWord> words) : words_(words) {
    for (int byte = 0; byte < 256; ++byte) learnt_.tokens.emplace_back(1, static_cast<char>(byte));
    std::ranges::sort(learnt_.tokens, {}, [](const std::string& t) { return spell_byte(t[0]); });
    std::array<int32_t, 256> ids{};
    for (int32_t id = 0; id < 256; ++id) ids[static_cast<uint8_t>(learnt_.tokens[id][0])] = id;

    size_t size = 1;
    for (const CountedWord& word : words) size += word.bytes.size() + 1;
    if (size > UINT32_MAX)
      refuse("the text has over 4 GiB of distinct words; learn from less of it");
    slots_.reserve(size);
    slots_.push_back({kGap});
    for (uint32_t word = 0; word < words.size(); ++word) {
      for (const char byte : words[word].bytes) {
        const int32_t id = ids[static_cast<uint8_t>(byte)];
        add(slots_.back().id, id, slots_.size() - 1, words[word].count);
        slots_.push_back({id, word});
      }
      slots_.push_back({kGap});
    }
  }

  LearntMerges learn(int64_t size) && {
    Progress progress("merging", "tokens", size);
    while (std::ssize(learnt_.tokens) < size) {
      for (const Key key : std::exchange(fresh_, {})) offer(key);
      if (queue_.empty()) break;
      // Counts only fall once a pair is in the queue, so one that is out of date just goes back.
      const auto [count, inverse] = queue_.top();
      queue_.pop();
      pairs_.at(~inverse).count == count ? merge(~inverse) : offer(~inverse);
      check_stop();
      progress.update(std::ssize(learnt_.tokens));
    }
    return std::move(learnt_);
  }

 private:
  using Key = uint64_t;  ///< The left id, then the right.
  static constexpr int32_t kGap = -1, kInside = -2;

  struct Slot {
    int32_t id;
    uint32_t word = 0;
  };
  struct Pair {
    int64_t count = 0;
    std::vector<uint32_t> places;  ///< Ascending. Some have since been merged away.
  };

  static Key key_of(int32_t left, int32_t right) { return static_cast<Key>(left) << 32 | right; }
  size_t length_of(int32_t id) const { return learnt_.tokens[id].size(); }

  void add(int32_t left, int32_t right, size_t place, int64_t count) {
    if (left == kGap || right == kGap) return;
    const auto [entry, is_new] = pairs_.try_emplace(key_of(left, right));
    if (is_new) fresh_.push_back(entry->first);
    entry->second.count += count;
    entry->second.places.push_back(static_cast<uint32_t>(place));
  }

  void subtract(int32_t left, int32_t right, int64_t count) {
    if (left != kGap && right != kGap) pairs_.at(key_of(left, right)).count -= count;
  }

  void offer(Key key) {
    const int64_t count = pairs_.at(key).count;
    if (count > 0) return queue_.emplace(count, ~key);
    pairs_.erase(key);
  }

  void merge(Key key) {
    const auto left = static_cast<int32_t>(key >> 32), right = static_cast<int32_t>(key),
               both = static_cast<int32_t>(learnt_.tokens.size());
    learnt_.merges.emplace_back(left, right);
    learnt_.tokens.push_back(learnt_.tokens[left] + learnt_.tokens[right]);
    for (const size_t start : pairs_.at(key).places) {
      const size_t middle = start + length_of(left), end = start + length_of(both);
      if (slots_[start].id != left || slots_[middle].id != right) continue;
      const int64_t count = words_[slots_[start].word].count;
      const int32_t before = slots_[start - 1].id, after = slots_[end].id;
      subtract(before, left, count);
      subtract(right, after, count);
      if (before != kGap) add(before, both, start - length_of(before), count);
      add(both, after, start, count);
      slots_[middle].id = kInside;
      slots_[start].id = slots_[end - 1].id = both;
    }
    pairs_.erase(key);
  }

  std::span<const CountedWord> words_;
  LearntMerges learnt_;
  std::vector<Slot> slots_;
  std::unordered_map<Key, Pair> pairs_;
  std::vector<Key> fresh_;  ///< Pairs that are not yet in the queue.
  std::priority_queue<std::pair<int64_t, Key>>
      queue_;  ///< Counts, and keys with their bits flipped.
};

}  // namespace

LearntMerges learn_merges(std::span<const CountedWord> words, int64_t size) {
  return MergeLearner(words).learn(size);
}

}  // namespace backspool
