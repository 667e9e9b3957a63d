#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

namespace backspool {

/// A tokenizer's regular expression. Any number of threads may use one.
class Pattern {
 public:
  /// Refuses an expression that does not compile.
  explicit Pattern(const std::string& expression, bool is_literal = false);

  /// Hands over all of `text` in order, as matches and the gaps between them. A byte that is not
  /// UTF-8 is a gap of its own.
  void split(std::string_view text,
             const std::function<void(std::string_view, bool is_match)>& use) const;

 private:
  std::shared_ptr<void> code_;
};

}  // namespace backspool
