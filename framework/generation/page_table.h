// Who holds each page of the KV cache, and which tokens it has.
//
// A page's keys and values depend on all the tokens up to its end, and on the adapter. So pages
// form a trie, with a root for each adapter: each is listed under the page before it and its own
// tokens. A page that nobody holds stays listed until its room is needed, and the one that has been
// free longest goes first.
//
// A block is a run of positions, and has a page for each of the cache's groups of layers. A group
// with a window frees its pages as the window leaves them. They stay listed like any others, and a
// prefix can be used if the pages that its next token would see are all still there.
#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <span>
#include <utility>
#include <vector>

namespace backspool {

/// Pages count from 1. Page 0 is left for a batch's padding.
class PageTable {
 public:
  using Pages = std::vector<int32_t>;
  struct BlockTable {
    /// One sequence's pages for each group, by block. Those that a window has left are 0.
    std::vector<Pages> groups;
    int64_t listed = 0;   ///< How many of its tokens others can find.
    uint64_t parent = 0;  ///< The node of the last whole page of those, or the root.

    /// How many tokens all groups have room for.
    int64_t capacity() const;
  };
  /// The longest start of some tokens that the cache has.
  struct Prefix {
    BlockTable whole;    ///< Pages that can be shared as they are.
    int64_t length = 0;  ///< What goes past those is at the start of
    Pages last_pages;    ///< these, and must be copied.
    int64_t held = 0;    ///< How many of the whole pages are not free.
  };

  /// `windows` has one for each group, and those that are 0 come first.
  PageTable(int64_t pages, std::vector<int64_t> windows);

  /// How many pages a sequence of that length holds at once, with room to prefill a good chunk.
  static int64_t pages_for(std::span<const int64_t> windows, int64_t tokens);
  int64_t pages_for(int64_t tokens) const { return pages_for(windows_, tokens); }
  /// The longest sequence, up to `most`, that all the pages hold.
  int64_t longest_sequence(int64_t most) const;
  int64_t groups() const { return std::ssize(windows_); }

  int64_t pages() const { return std::ssize(pages_) - 1; }
  int64_t free_pages() const { return std::ssize(free_); }

  Prefix find(std::span<const int32_t> tokens, int32_t adapter = 0) const;
  /// Holds its whole pages, and new ones for what goes past those, which must be free. Returns the
  /// copies that fill the new ones, as (from, to), to be made in order.
  std::vector<std::pair<int32_t, int32_t>> share(const Prefix& prefix, BlockTable& blocks);
  /// Adds pages until it has room for `tokens`. Returns false if they ran out first.
  bool grow(BlockTable& blocks, int64_t tokens);
  /// The same for the groups without a window, which will need all of theirs at once.
  void reserve(BlockTable& blocks, int64_t tokens);
  /// Frees the pages that no token after these will see.
  void slide(BlockTable& blocks, std::span<const int32_t> tokens);
  /// Lets others find the block table's first tokens, which are these. For a whole page that is
  /// listed already, it gives up its own.
  void list(BlockTable& blocks, std::span<const int32_t> tokens);
  void release(BlockTable& blocks);

 private:
  struct Node {
    Pages pages;      ///< 0 where one has been taken. The node goes with the first.
    uint64_t number;  ///< Never used again, unlike the page's.
  };
  using Trie = std::map<std::pair<uint64_t, std::vector<int32_t>>, Node>;
  struct Page {
    int64_t holders = 0;
    Trie::iterator node;                 ///< The trie's end, if it is not listed.
    std::list<int32_t>::iterator place;  ///< Among the free pages.
  };

  /// The first block that a group needs for the token at a position.
  int64_t first_needed(int64_t group, int64_t position) const;
  /// The node that begins most like the key, if any, and how many of its tokens are the key's.
  std::pair<const Node*, int64_t> best_child(const Trie::key_type& key) const;
  int32_t take();
  void hold(int32_t page);
  void let_go(int32_t page);
  void unlist(int32_t page);

  std::vector<int64_t> windows_;
  Trie trie_;
  std::vector<Page> pages_;
  std::list<int32_t> free_;  ///< The next to be taken comes first.
  uint64_t nodes_ = 0;
};

}  // namespace backspool
