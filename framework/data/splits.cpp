#include "framework/data/splits.h"

#include <algorithm>
#include <array>

#include "framework/io/text.h"

namespace backspool {

Split split_named_by(const fs::path& path) {
  // Of two in one name, the first counts: train_val.txt is for training.
  constexpr std::array<std::pair<std::string_view, Split>, 12> kWords = {
      {{" train ", Split::training},
       {" training ", Split::training},
       {" validation ", Split::validation},
       {" valid ", Split::validation},
       {" val ", Split::validation},
       {" dev ", Split::validation},
       {" test ", Split::test},
       {" testing ", Split::test},
       {" eval ", Split::test},
       {" evaluation ", Split::test},
       {" heldout ", Split::test},
       {" holdout ", Split::test}}};
  for (auto level = path.end(); level != path.begin();) {
    std::string words = " " + lowered((--level)->string()) + " ";
    // The bytes of other scripts' letters are within a word.
    std::ranges::replace_if(
        words, [](char c) { return (c & 0x80) == 0 && (c < 'a' || c > 'z'); }, ' ');
    for (const auto& [word, split] : kWords) {
      if (words.find(word) != std::string::npos) return split;
    }
  }
  return Split::unnamed;
}

}  // namespace backspool
