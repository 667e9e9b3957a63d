#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace backspool {

struct AddedToken {
  std::string text;
  int32_t id = 0;
  bool single_word = false;  ///< It counts only if no letter or digit touches it.
  bool strips_left = false, strips_right = false;  ///< It swallows the white space on that side.
};

/// Tokens such as <|endoftext|>, which are found in text before it is cut into words.
class AddedTokens {
 public:
  void add(AddedToken token);

  /// Hands over all of `text` in order, as tokens (leftmost, then longest) and as the text between
  /// them, whose id is -1.
  void split(std::string_view text,
             const std::function<void(std::string_view, int32_t id)>& use) const;
  /// The longest that `text` starts with, or null.
  const AddedToken* at_start_of(std::string_view text) const;

 private:
  std::map<std::string, AddedToken, std::less<>> by_text_;
  std::array<bool, 256> is_first_byte_{};
};

}  // namespace backspool
