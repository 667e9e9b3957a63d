// The ways in which Backspool fails, and the exit status that each one becomes.
#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

namespace backspool {

/// A failure while running, or a misuse of the library. Exit status 1.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Bad input: one line that names the file, key or value, and the cure. Exit status 2.
class InputError : public Error {
 public:
  using Error::Error;
};

/// A device has no room for an allocation. Exit status 1.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// Training met a number that is not finite. Exit status 1.
class Diverged : public Error {
 public:
  using Error::Error;
};

template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw InputError(fmt::format(message, std::forward<Args>(args)...));
}

/// Checks a function's contract. By convention the message starts with the function's name.
template <class... Args>
void require(bool condition, fmt::format_string<Args...> message, Args&&... args) {
  if (!condition) fail(message, std::forward<Args>(args)...);
}

}  // namespace backspool
