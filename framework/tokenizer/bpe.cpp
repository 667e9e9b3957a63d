#include "framework/tokenizer/bpe.h"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <cstring>

#include "framework/core/reporting.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

/// Printable bytes spell themselves, and the others take the characters from U+0100 on.
constexpr std::array<char32_t, 256> kSpelling = [] {
  std::array<char32_t, 256> codes{};
  for (char32_t byte = 0, next = 256; byte < 256; ++byte) {
    const bool is_printable = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
    codes[byte] = is_printable ? byte : next++;
  }
  return codes;
}();

constexpr std::array<int16_t, 324> kSpelled = [] {
  std::array<int16_t, 324> bytes{};
  bytes.fill(-1);
  for (int16_t byte = 0; byte < 256; ++byte) bytes[kSpelling[byte]] = byte;
  return bytes;
}();

uint64_t pair_key(int32_t left, int32_t right) {
  return uint64_t{static_cast<uint32_t>(left)} << 32 | right;
}

/// Most of a text is a few thousand short words. Each fills one cache line here.
struct alignas(64) CachedWord {
  uint32_t serial = 0;
  uint8_t length = 0, count = 0;
  std::array<char, 26> bytes{};
  std::array<int32_t, 8> ids{};
};

CachedWord& cache_slot(std::string_view word) {
  thread_local std::vector<CachedWord> cache(1 << 15);
  return cache[checksum(word) % cache.size()];
}

uint32_t next_serial() {
  static std::atomic<uint32_t> serial = 0;
  return ++serial;
}

}  // namespace

UnknownCharacter::UnknownCharacter(std::string_view text)
    : InputError(fmt::format("the tokenizer has no token for {} (U+{:04X})",
                             excerpt(repaired(text)), uint32_t{code_point(repaired(text))})),
      character(text) {}

std::string spell_byte(uint8_t byte) { return to_utf8(kSpelling[byte]); }

std::string bytes_of_spelling(std::string_view token) {
  std::string bytes;
  for (std::string_view rest = token; !rest.empty();) {
    const size_t length = character_length(rest);
    const char32_t code = length > 0 ? code_point(rest.substr(0, length)) : 0;
    if (code >= kSpelled.size() || kSpelled[code] < 0) return std::string(token);
    bytes += static_cast<char>(kSpelled[code]);
    rest.remove_prefix(length);
  }
  return bytes;
}

int fallback_byte(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || !token.ends_with('>')) return -1;
  uint8_t byte = 0;
  return std::from_chars(&token[3], &token[5], byte, 16).ptr == &token[5] ? byte : -1;
}

int32_t Bpe::id_in(const Json& value, size_t count) {
  constexpr int64_t kMostUnused = 1 << 16;
  return static_cast<int32_t>(
      value.integer(0, std::min(static_cast<int64_t>(count) + kMostUnused, kMostTokens) - 1));
}

Bpe::Bpe(const Json& model, bool is_byte_level)
    : is_byte_level_(is_byte_level),
      ignores_merges_(model["ignore_merges"].boolean(false)),
      fuses_unknown_(model["fuse_unk"].boolean(false)),
      serial_(next_serial()) {
  if (model["type"].string("BPE") != "BPE") model["type"].refuse_value("only BPE is supported");
  if (model["dropout"].number(0) != 0) model["dropout"].refuse_value("that is not supported");
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!model[key].string("").empty()) model[key].refuse_value("that is not supported");
  }
  const auto vocab = model["vocab"].members();
  for (const auto& [token, number] : vocab) {
    const size_t id = id_in(number, vocab.size());
    tokens_.resize(std::max(tokens_.size(), id + 1));
    tokens_[id] = is_byte_level ? bytes_of_spelling(token) : std::string(token);
    // Text can reach only those tokens of a byte-level vocabulary that are spelled in bytes.
    const bool is_reachable = !is_byte_level || tokens_[id] != token ||
                              std::ranges::all_of(token, [](char c) { return c > 32 && c < 127; });
    if (is_reachable) ids_.emplace(tokens_[id], id);
  }
  if (tokens_.empty()) model["vocab"].refuse_value("it must hold tokens");
  for (const Json& merge : model["merges"].items()) add_merge(merge);
  const bool falls_back = model["byte_fallback"].boolean(false);
  for (int byte = 0; byte < 256; ++byte) {
    single_bytes_[byte] = find(std::string(1, static_cast<char>(byte)));
    fallbacks_[byte] = falls_back ? find(fmt::format("<0x{:02X}>", byte)) : -1;
  }
  if (model["unk_token"]) unknown_ = find(model["unk_token"].string());
}

void Bpe::add_merge(const Json& merge) {
  std::string left, right;
  if (merge.is_string()) {
    const std::string both = merge.string();
    left = both.substr(0, both.find(' '));
    right = both.substr(std::min(left.size() + 1, both.size()));
  } else if (const std::vector<Json> parts = merge.items(); parts.size() == 2) {
    left = parts[0].string();
    right = parts[1].string();
  }
  if (is_byte_level_) {
    left = bytes_of_spelling(left);
    right = bytes_of_spelling(right);
  }
  const int32_t first = find(left), second = find(right), result = find(left + right);
  if (first < 0 || second < 0 || result < 0)
    merge.refuse_value("the vocabulary lacks its parts or its result");
  merges_.insert_or_assign(pair_key(first, second),
                           Merge{static_cast<int32_t>(merges_.size()), result});
}

int32_t Bpe::find(std::string_view token) const {
  const auto found = ids_.find(token);
  return found != ids_.end() ? found->second : -1;
}

bool Bpe::always_breaks_before(std::string_view marker) const {
  if (ignores_merges_ || find(marker) < 0) return false;
  return std::ranges::none_of(tokens_, [&](std::string_view token) {
    while (token.starts_with(marker)) token.remove_prefix(marker.size());
    return token.find(marker) != std::string_view::npos;
  });
}

void Bpe::encode(std::string_view word, std::vector<int32_t>& ids) const {
  if (merges_.empty() && !ignores_merges_) return append_symbols(word, ids);
  CachedWord& slot = cache_slot(word);
  if (slot.serial == serial_ && word == std::string_view(slot.bytes.data(), slot.length)) {
    ids.insert(ids.end(), slot.ids.begin(), slot.ids.begin() + slot.count);
    return;
  }
  const size_t first = ids.size();
  if (const int32_t whole = ignores_merges_ ? find(word) : -1; whole >= 0) {
    ids.push_back(whole);
  } else {
    append_symbols(word, ids);
    merge_symbols(ids, first);
  }
  if (word.size() > slot.bytes.size() || ids.size() - first > slot.ids.size()) return;
  slot = {serial_, static_cast<uint8_t>(word.size()), static_cast<uint8_t>(ids.size() - first)};
  std::ranges::copy(word, slot.bytes.begin());
  std::copy_n(ids.data() + first, slot.count, slot.ids.begin());
}

void Bpe::append_symbols(std::string_view word, std::vector<int32_t>& ids) const {
  bool follows_unknown = false;
  for (size_t at = 0, length = 1; at < word.size(); at += length) {
    const auto lead = static_cast<uint8_t>(word[at]);
    length =
        is_byte_level_ || lead < 0x80 ? 1 : std::max<size_t>(character_length(word.substr(at)), 1);
    const std::string_view symbol = word.substr(at, length);
    const int32_t id = length == 1 ? single_bytes_[lead] : find(symbol);
    const bool was_unknown = std::exchange(follows_unknown, false);
    if (id >= 0) {
      ids.push_back(id);
    } else if (std::ranges::all_of(symbol, [&](uint8_t byte) { return fallbacks_[byte] >= 0; })) {
      for (const char byte : symbol) ids.push_back(fallbacks_[static_cast<uint8_t>(byte)]);
    } else if (unknown_ >= 0) {
      if (!was_unknown || !fuses_unknown_) ids.push_back(unknown_);
      follows_unknown = true;
    } else if (!is_byte_level_) {  // A byte that has no token is dropped, as transformers does.
      throw UnknownCharacter(symbol);
    }
  }
}

/// The symbols form a linked list, and a heap holds the merges that were possible when they were
/// noted, lowest rank and then leftmost first. Those that are outdated by their turn are skipped.
void Bpe::merge_symbols(std::vector<int32_t>& ids, size_t first) const {
  struct Link {
    int32_t previous, next;
  };
  require(ids.size() - first < INT32_MAX, "a single word is longer than 2 GB");
  const auto count = static_cast<int32_t>(ids.size() - first);
  int32_t* symbols = ids.data() + first;
  thread_local std::vector<Link> links;
  thread_local std::vector<uint64_t> heap;
  const auto merge_at = [&](int32_t left) -> const Merge* {
    if (left < 0 || symbols[left] < 0 || links[left].next == count) return nullptr;
    const auto found = merges_.find(pair_key(symbols[left], symbols[links[left].next]));
    return found != merges_.end() ? &found->second : nullptr;
  };
  const auto consider = [&](int32_t left) {
    if (const Merge* merge = merge_at(left)) {
      heap.push_back(pair_key(merge->rank, left));
      std::ranges::push_heap(heap, std::greater());
    }
  };
  links.resize(count);
  for (int32_t i = 0; i < count; ++i) links[i] = {i - 1, i + 1};
  for (int32_t i = 0; i < count; ++i) consider(i);
  while (!heap.empty()) {
    std::ranges::pop_heap(heap, std::greater());
    const auto rank = static_cast<int32_t>(heap.back() >> 32),
               left = static_cast<int32_t>(heap.back());
    heap.pop_back();
    const Merge* merge = merge_at(left);
    if (merge == nullptr || merge->rank != rank) continue;
    const int32_t right = links[left].next;
    symbols[left] = merge->result;
    symbols[right] = -1;
    links[left].next = links[right].next;
    if (links[left].next < count) links[links[left].next].previous = left;
    consider(links[left].previous);
    consider(left);
  }
  ids.resize(std::remove(symbols, symbols + count, -1) - ids.data());
}

}  // namespace backspool
