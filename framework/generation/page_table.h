// Who holds each page of the KV cache, and which tokens it has.
//
// A page's keys and values depend on all the tokens up to its end, and on the adapter. So pages
// form a trie, with a root for each adapter: each is listed under the page before it and its own
// tokens. A page that nobody holds stays listed until its room is needed, and the one that has been
// free longest goes first.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <vector>

namespace backspool {

/// Pages count from 1. Page 0 is left for a batch's padding.
class PageTable {
 public:
  /// One sequence's pages, or blocks, in order.
  struct BlockTable {
    std::vector<int32_t> pages;
    int64_t listed = 0;   ///< How many of its tokens others can find.
    uint64_t parent = 0;  ///< The node of the last whole page of those, or the root.
  };
  /// The longest start of some tokens that the cache has.
  struct Prefix {
    BlockTable whole;       ///< Pages that can be shared as they are.
    int64_t length = 0;     ///< What goes past those is at the start of
    int32_t last_page = 0;  ///< this one, and must be copied.
    int64_t held = 0;       ///< How many of the whole pages are not free.
  };

  explicit PageTable(int64_t pages);

  int64_t pages() const { return std::ssize(pages_) - 1; }
  int64_t free_pages() const { return std::ssize(free_); }

  Prefix find(std::span<const int32_t> tokens, int32_t adapter = 0) const;
  /// Holds its whole pages.
  BlockTable share(const Prefix& prefix);
  /// Adds pages until it has room for `tokens`. Returns false if they ran out first.
  bool grow(BlockTable& blocks, int64_t tokens);
  /// Lets others find the block table's first tokens, which are these.
  void list(BlockTable& blocks, std::span<const int32_t> tokens);
  void release(BlockTable& blocks);

 private:
  struct Node {
    int32_t page;
    uint64_t number;  ///< Never used again, unlike the page's.
  };
  using Trie = std::map<std::pair<uint64_t, std::vector<int32_t>>, Node>;
  struct Page {
    int64_t holders = 0;
    Trie::iterator node;                 ///< The trie's end, if it is not listed.
    std::list<int32_t>::iterator place;  ///< Among the free pages.
  };

  void hold(int32_t page);
  void unlist(int32_t page);

  Trie trie_;
  std::vector<Page> pages_;
  std::list<int32_t> free_;  ///< The next to be taken comes first.
  uint64_t nodes_ = 0;
};

}  // namespace backspool
