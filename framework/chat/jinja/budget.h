// A template comes with a model, so it is not trusted. These bound its time, memory and stack.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace backspool::jinja {

struct Limits {
  /// For `bytes`, where values outlive the budget.
  static constexpr int64_t kUncounted = -1;

  int64_t steps = 20'000'000;  ///< Expressions, statements, and the items and text that they pass.
  int64_t bytes = 128 << 20;   ///< Held at one time, by values and output.
  int64_t depth = 1000;        ///< Of expressions, statements and macros within each other.
};

/// While it lives, this thread's work is charged to it. Without one, nothing is charged.
class Budget {
 public:
  explicit Budget(const Limits& limits);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

 private:
  friend void spend(int64_t steps);
  friend class Held;
  friend class Deeper;

  Limits limits_, used_{0, 0, 0};
  Budget* outer_;
};

void spend(int64_t steps);
/// For looking at each of the text's characters.
inline void spend_on(std::string_view text) { spend(1 + std::ssize(text) / 8); }

/// Memory that counts against the budget for as long as this lives.
class Held {
 public:
  explicit Held(int64_t bytes = 0);
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held();

  void add(int64_t bytes);

 private:
  Budget* budget_;
  int64_t bytes_ = 0;
};

/// One level of recursion.
class Deeper {
 public:
  Deeper();
  Deeper(const Deeper&) = delete;
  Deeper& operator=(const Deeper&) = delete;
  ~Deeper();
};

/// A text that grows within the budget.
class Buffer {
 public:
  Buffer& operator<<(std::string_view more) {
    held_.add(std::ssize(more));
    text_ += more;
    return *this;
  }
  size_t size() const { return text_.size(); }
  std::string take() { return std::move(text_); }

 private:
  Held held_;
  std::string text_;
};

}  // namespace backspool::jinja
