// XGrammar cannot be told to stop. But its debugging checks, which a release leaves out, stand in
// all of its loops, so the build makes each of them a call of `check_own_stop`. This is C++17.
#pragma once

#include <atomic>

namespace xgrammar {

struct CompilationStopped {};

/// How many compilations have been asked to stop and have yet to end. Masks pass the same checks,
/// and this is quicker to read than a thread's own variable.
inline std::atomic<int> stops_pending = 0;
/// Of the compilation that this thread works for, if any.
inline thread_local const std::atomic<bool>* own_stop = nullptr;

[[gnu::cold, gnu::noinline]] inline void throw_if_stopped() {
  if (own_stop != nullptr && *own_stop) throw CompilationStopped();
}

inline bool check_own_stop() {
  if (stops_pending.load(std::memory_order_relaxed) > 0) throw_if_stopped();
  return false;
}

}  // namespace xgrammar
