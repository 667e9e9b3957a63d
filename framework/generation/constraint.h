// Constrained decoding: before each draw, a mask says which tokens may come next.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

namespace backspool {

/// Follows one sample's tokens. One thread uses it at a time.
class Matcher {
 public:
  virtual ~Matcher() = default;

  /// Returns false, and stays as it was, if the token may not come next or is a stop token.
  virtual bool accept(int32_t token) = 0;
  /// Whether the reply may end here.
  virtual bool is_complete() const = 0;
  /// Takes back the latest tokens that it accepted.
  virtual void roll_back(int64_t count) = 0;
  /// Sets bit t % 32 of word t / 32 if token t may come next, and clears it otherwise.
  virtual void fill(std::span<int32_t> mask) = 0;
};

/// What a reply must be, such as a compiled grammar. Any number of threads may use one.
class Constraint {
 public:
  virtual ~Constraint() = default;

  /// The stop tokens are allowed just where the reply may end.
  virtual std::unique_ptr<Matcher> start(std::span<const int32_t> stop_tokens) const = 0;
};

}  // namespace backspool
