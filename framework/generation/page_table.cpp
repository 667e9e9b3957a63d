#include "framework/generation/page_table.h"

#include <algorithm>
#include <utility>

#include "framework/nn/kv_cache.h"

namespace backspool {
namespace {

constexpr int64_t kPage = KvCache::kPageSize;
/// Kernels may read, and then mask, the keys from a multiple of this before a window's start.
constexpr int64_t kLongestTile = 2 * kPage;
/// Beside its window, a group has room for a chunk of a prompt that is long enough to be fast.
constexpr int64_t kGoodChunk = 1024;

std::vector<int32_t> page_from(std::span<const int32_t> tokens, int64_t first) {
  return {tokens.begin() + first, tokens.begin() + std::min(first + kPage, std::ssize(tokens))};
}

}  // namespace

int64_t PageTable::BlockTable::capacity() const {
  return groups.empty() ? 0
                        : kPage * std::ssize(*std::ranges::min_element(groups, {}, &Pages::size));
}

PageTable::PageTable(int64_t pages, std::vector<int64_t> windows)
    : windows_(std::move(windows)), pages_(pages + 1) {
  for (int32_t page = 1; page <= pages; ++page)
    pages_[page] = {.node = trie_.end(), .place = free_.insert(free_.end(), page)};
}

int64_t PageTable::pages_for(std::span<const int64_t> windows, int64_t tokens) {
  int64_t pages = 0;
  for (const int64_t window : windows)
    pages +=
        ceil_div(window > 0 ? std::min(tokens, window + kLongestTile + kGoodChunk) : tokens, kPage);
  return pages;
}

int64_t PageTable::longest_sequence(int64_t most) const {
  int64_t blocks = ceil_div(most, kPage);
  while (pages_for(blocks * kPage) > pages()) --blocks;
  return std::min(most, blocks * kPage);
}

int64_t PageTable::first_needed(int64_t group, int64_t position) const {
  if (windows_[group] == 0) return 0;
  return std::max<int64_t>(position + 1 - windows_[group], 0) / kLongestTile * kLongestTile / kPage;
}

std::pair<const PageTable::Node*, int64_t> PageTable::best_child(const Trie::key_type& key) const {
  // In sorted order, what begins most like the key is right before it or right after.
  const auto after = trie_.lower_bound(key);
  std::pair<const Node*, int64_t> best;
  for (const auto node : {after, after == trie_.begin() ? trie_.end() : std::prev(after)}) {
    if (node == trie_.end() || node->first.first != key.first) continue;
    const int64_t alike =
        std::ranges::mismatch(key.second, node->first.second).in1 - key.second.begin();
    if (alike > best.second) best = {&node->second, alike};
  }
  return best;
}

PageTable::Prefix PageTable::find(std::span<const int32_t> tokens, int32_t adapter) const {
  const uint64_t root = UINT64_MAX - adapter;  // No node's number comes near.
  Prefix prefix;
  std::vector<const Node*> path;
  std::vector<int64_t> last_gap(groups(), -1);
  for (int64_t length = 0; length == std::ssize(path) * kPage;) {
    const auto [node, alike] =
        best_child({path.empty() ? root : path.back()->number, page_from(tokens, length)});
    if (node == nullptr) break;
    length += alike;
    bool is_usable = true;
    for (int64_t group = 0; group < groups(); ++group) {
      if (node->pages[group] == 0) last_gap[group] = std::ssize(path);
      is_usable = is_usable && last_gap[group] < first_needed(group, length);
    }
    path.push_back(node);
    if (is_usable) prefix.length = length;
  }

  const int64_t blocks = prefix.length / kPage;
  prefix.whole = {std::vector(groups(), Pages(blocks)), blocks * kPage,
                  blocks > 0 ? path[blocks - 1]->number : root};
  if (prefix.length > prefix.whole.listed) prefix.last_pages = path[blocks]->pages;
  for (int64_t group = 0; group < groups(); ++group) {
    for (int64_t block = first_needed(group, prefix.length); block < blocks; ++block) {
      const int32_t page = path[block]->pages[group];
      prefix.whole.groups[group][block] = page;
      prefix.held += pages_[page].holders > 0 ? 1 : 0;
    }
  }
  return prefix;
}

std::vector<std::pair<int32_t, int32_t>> PageTable::share(const Prefix& prefix,
                                                          BlockTable& blocks) {
  blocks = prefix.whole;
  for (const Pages& pages : blocks.groups) {
    for (const int32_t page : pages) hold(page);
  }
  // No page may be taken for one group's copy while another's is still to be made from it.
  for (const int32_t page : prefix.last_pages) hold(page);
  std::vector<std::pair<int32_t, int32_t>> copies;
  for (const int32_t from : prefix.last_pages) {
    let_go(from);
    const int32_t to = blocks.groups[copies.size()].emplace_back(take());
    copies.emplace_back(from, to);
  }
  return copies;
}

bool PageTable::grow(BlockTable& blocks, int64_t tokens) {
  for (int64_t room = blocks.capacity(); room < tokens; room += kPage) {
    const auto lacks_it = [&](const Pages& pages) { return std::ssize(pages) * kPage == room; };
    if (std::ranges::count_if(blocks.groups, lacks_it) > free_pages()) return false;
    for (Pages& pages : blocks.groups) {
      if (lacks_it(pages)) pages.push_back(take());
    }
  }
  return true;
}

void PageTable::reserve(BlockTable& blocks, int64_t tokens) {
  for (int64_t group = 0; group < groups() && windows_[group] == 0; ++group) {
    Pages& pages = blocks.groups[group];
    while (std::ssize(pages) * kPage < tokens && !free_.empty()) pages.push_back(take());
  }
}

void PageTable::slide(BlockTable& blocks, std::span<const int32_t> tokens) {
  for (int64_t group = 0; group < groups(); ++group) {
    Pages& pages = blocks.groups[group];
    for (int64_t end = first_needed(group, std::ssize(tokens)); end > 0 && pages[end - 1] != 0;
         --end) {
      list(blocks, tokens.first(end * kPage));
      let_go(std::exchange(pages[end - 1], 0));
    }
  }
}

void PageTable::list(BlockTable& blocks, std::span<const int32_t> tokens) {
  while (blocks.listed < std::ssize(tokens)) {
    const int64_t block = blocks.listed / kPage;
    for (const Pages& pages : blocks.groups) unlist(pages[block]);
    const auto node = trie_
                          .emplace(Trie::key_type{blocks.parent, page_from(tokens, block * kPage)},
                                   Node{Pages(groups()), ++nodes_})
                          .first;
    // A node that was there keeps its pages, and gets ours for those that it has lost.
    for (int64_t group = 0; group < groups(); ++group) {
      int32_t& page = node->second.pages[group];
      int32_t& own = blocks.groups[group][block];
      if (page == 0) {
        page = own;
        pages_[page].node = node;
      } else if (own != 0 && std::ssize(node->first.second) == kPage) {
        hold(page);  // A whole page never changes, so one copy serves all, and is read once.
        let_go(std::exchange(own, page));
      }
    }
    blocks.listed = block * kPage + std::ssize(node->first.second);
    if (blocks.listed == (block + 1) * kPage) blocks.parent = node->second.number;
  }
}

void PageTable::release(BlockTable& blocks) {
  // From the last block back, as a page is of no use without those before it.
  size_t block = 0;
  for (const Pages& pages : blocks.groups) block = std::max(block, pages.size());
  while (block-- > 0) {
    for (const Pages& pages : blocks.groups) {
      if (block < pages.size()) let_go(pages[block]);
    }
  }
  blocks = {};
}

int32_t PageTable::take() {
  const int32_t page = free_.front();
  hold(page);
  unlist(page);
  return page;
}

void PageTable::hold(int32_t page) {
  if (page != 0 && pages_[page].holders++ == 0) free_.erase(pages_[page].place);
}

void PageTable::let_go(int32_t page) {
  if (page == 0 || --pages_[page].holders > 0) return;
  pages_[page].place =
      free_.insert(pages_[page].node == trie_.end() ? free_.begin() : free_.end(), page);
}

void PageTable::unlist(int32_t page) {
  const Trie::iterator node = std::exchange(pages_[page].node, trie_.end());
  if (node == trie_.end()) return;
  Pages& listed = node->second.pages;
  if (page != listed[0]) {
    std::ranges::replace(listed, page, 0);
    return;
  }
  for (const int32_t other : listed) pages_[other].node = trie_.end();
  trie_.erase(node);
}

}  // namespace backspool
