// One call into the library. It runs on the caller's thread without the GIL, so it uses that
// thread's OpenMP team, and callbacks run where the caller expects them.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "python/conversions.h"

namespace backspool::python {

/// Passes what the library reports to a `backspool._listener.Listener`. The first exception from
/// that, or a Ctrl-C, asks the work to stop, and is raised when it has.
void run_for(nb::handle listener, const std::function<void()>& work);

/// For the interpreter's exit. It stops the calls of daemon threads and waits for them, so that a
/// run is saved.
void end_calls();

template <class Work>
auto call(nb::handle listener, const Work& work) {
  std::optional<decltype(work())> result;
  run_for(listener, [&] { result.emplace(work()); });
  return std::move(*result);  // NOLINT(bugprone-unchecked-optional-access): it ran, or threw.
}

/// Holds what waits for its turn at a GPU when it is destroyed. It does so without the GIL, since
/// the thread whose turn it is may need that.
template <class T>
class Held {
 public:
  explicit Held(T value) : value_(std::make_unique<T>(std::move(value))) {}
  Held(Held&&) noexcept = default;
  ~Held() {
    if (!value_) return;
    const nb::gil_scoped_release released;
    value_.reset();
  }

  T& operator*() const { return *value_; }
  T* operator->() const { return value_.get(); }

 private:
  std::unique_ptr<T> value_;
};

}  // namespace backspool::python
