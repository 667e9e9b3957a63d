#include "framework/generation/page_table.h"

#include <algorithm>
#include <utility>

#include "framework/nn/kv_cache.h"

namespace backspool {
namespace {

constexpr int64_t kPage = KvCache::kPageSize;

std::vector<int32_t> page_from(std::span<const int32_t> tokens, int64_t first) {
  return {tokens.begin() + first, tokens.begin() + std::min(first + kPage, std::ssize(tokens))};
}

}  // namespace

PageTable::PageTable(int64_t pages) : pages_(pages + 1) {
  for (int32_t page = 1; page <= pages; ++page)
    pages_[page] = {.node = trie_.end(), .place = free_.insert(free_.end(), page)};
}

PageTable::Prefix PageTable::find(std::span<const int32_t> tokens, int32_t adapter) const {
  Prefix prefix;
  prefix.whole.parent = UINT64_MAX - adapter;  // No node's number comes near.
  for (BlockTable& whole = prefix.whole;; whole.listed += kPage) {
    // In sorted order, what begins most like the key is right before it or right after.
    const Trie::key_type key{whole.parent, page_from(tokens, whole.listed)};
    const auto after = trie_.lower_bound(key);
    const Node* best = nullptr;
    int64_t most = 0;
    for (const auto node : {after, after == trie_.begin() ? trie_.end() : std::prev(after)}) {
      if (node == trie_.end() || node->first.first != whole.parent) continue;
      const int64_t alike =
          std::ranges::mismatch(key.second, node->first.second).in1 - key.second.begin();
      if (alike <= most) continue;
      most = alike;
      best = &node->second;
    }
    if (best == nullptr) return prefix;
    prefix.length += most;
    prefix.last_page = best->page;
    if (most < kPage) return prefix;
    prefix.held += pages_[best->page].holders > 0 ? 1 : 0;
    whole.pages.push_back(best->page);
    whole.parent = best->number;
  }
}

PageTable::BlockTable PageTable::share(const Prefix& prefix) {
  for (const int32_t page : prefix.whole.pages) hold(page);
  return prefix.whole;
}

bool PageTable::grow(BlockTable& blocks, int64_t tokens) {
  while (std::ssize(blocks.pages) * kPage < tokens) {
    if (free_.empty()) return false;
    const int32_t page = blocks.pages.emplace_back(free_.front());
    hold(page);
    unlist(page);
  }
  return true;
}

void PageTable::list(BlockTable& blocks, std::span<const int32_t> tokens) {
  while (blocks.listed < std::ssize(tokens)) {
    const int64_t first = blocks.listed / kPage * kPage;
    const int32_t page = blocks.pages[first / kPage];
    unlist(page);
    const auto [node, is_new] = trie_.emplace(
        Trie::key_type{blocks.parent, page_from(tokens, first)}, Node{page, ++nodes_});
    if (is_new) pages_[page].node = node;
    blocks.listed = first + std::ssize(node->first.second);
    if (blocks.listed == first + kPage) blocks.parent = node->second.number;
  }
}

void PageTable::release(BlockTable& blocks) {
  // From the last page back, as a page is of no use without those before it.
  for (; !blocks.pages.empty(); blocks.pages.pop_back()) {
    Page& page = pages_[blocks.pages.back()];
    if (--page.holders > 0) continue;
    page.place =
        free_.insert(page.node == trie_.end() ? free_.begin() : free_.end(), blocks.pages.back());
  }
  blocks = {};
}

void PageTable::hold(int32_t page) {
  if (pages_[page].holders++ == 0) free_.erase(pages_[page].place);
}

void PageTable::unlist(int32_t page) {
  if (pages_[page].node != trie_.end()) trie_.erase(std::exchange(pages_[page].node, trie_.end()));
}

}  // namespace backspool
