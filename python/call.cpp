#include "python/call.h"
// That comes first, since it has the caster for strings.
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <atomic>
#include <csignal>
#include <exception>
#include <set>
#include <thread>

#include "framework/core/reporting.h"
#include "runs/training/run_folder.h"

namespace backspool::python {
namespace {

/// Python only notes a signal, and runs its handler when the main thread next has the GIL. While
/// this lives, SIGINT also asks for a stop at once. A call from a callback shares the outer one's.
class StopOnCtrlC {
 public:
  explicit StopOnCtrlC(std::stop_source& source) : is_outermost_(source_ == nullptr) {
    if (!is_outermost_) return;
    source_ = &source;
    sigaction(SIGINT, nullptr, &pythons_);
    struct sigaction ours = pythons_;
    ours.sa_flags = SA_RESTART | SA_ONSTACK;
    ours.sa_handler = [](int signal) {
      if (std::stop_source* const current = source_) current->request_stop();
      PyErr_SetInterruptEx(signal);  // It is safe in a handler, and needs no GIL.
    };
    sigaction(SIGINT, &ours, nullptr);
  }
  StopOnCtrlC(const StopOnCtrlC&) = delete;
  StopOnCtrlC& operator=(const StopOnCtrlC&) = delete;
  ~StopOnCtrlC() {
    if (!is_outermost_) return;
    sigaction(SIGINT, &pythons_, nullptr);
    source_ = nullptr;
  }

 private:
  /// It has no callbacks, so a request is only an atomic write.
  static inline std::atomic<std::stop_source*> source_ = nullptr;
  bool is_outermost_;
  struct sigaction pythons_ {};
};

class Relay final : public Observer {
 public:
  explicit Relay(nb::handle listener) : listener_(listener) {}

  void on_note(std::string_view line) override { tell("note", std::string(line)); }
  void on_progress(const ProgressReport& p) override {
    if (p.has_ended) return tell("end_progress");
    tell("progress", std::string(p.label), std::string(p.unit), p.done, p.total, p.seconds, p.rate);
  }
  void on_step(const StepMetrics& metrics) override {
    if (!failure) tell("step", LogEntry(metrics).json);
  }
  void on_evaluation(const EvaluationMetrics& metrics) override {
    const LogEntry entry(metrics);
    on_note(entry.text.substr(0, entry.text.size() - 1));
    if (!failure) tell("evaluation", entry.json);
  }

  /// Empty unless the listener has rewards. They give their numbers, or say why they cannot.
  RewardFunction rewards() {
    if (listener_.attr("rewards").is_none()) return {};
    return [this](const RewardRequest& request) {
      const nb::gil_scoped_acquire gil;
      if (!gil) fail("the interpreter is ending");
      std::variant<std::string, std::vector<double>> answer;
      try {
        nb::list replies;
        for (const Rollout& r : request.replies)
          replies.append(nb::make_tuple(r.record, r.prompt, r.completion, r.ids));
        answer = nb::cast<decltype(answer)>(listener_.attr("rewards")(replies, request.timeout));
      } catch (
          const std::exception&) {  // Such as KeyboardInterrupt, which is raised after the save.
        if (!failure) failure = std::current_exception();
        answer = "it was interrupted";
      }
      if (const auto* cause = std::get_if<std::string>(&answer)) throw Error(*cause);
      return std::get<std::vector<double>>(answer);
    };
  }

  std::stop_source source;
  std::exception_ptr failure;

 private:
  template <class... Args>
  void tell(const char* method, const Args&... args) noexcept {
    const nb::gil_scoped_acquire gil;
    if (!gil) return;  // The interpreter is ending.
    try {
      listener_.attr(method)(args...);
    } catch (const std::exception&) {
      if (!failure) failure = std::current_exception();
      source.request_stop();
    }
  }

  nb::handle listener_;
};

/// Lists a call while it runs. Python kills a daemon thread that wants the GIL after the exit, and
/// C++ code cannot survive that. So once the exit has begun, such a thread sleeps here for good.
class RunningCall {
 public:
  explicit RunningCall(std::stop_source& source) : source_(&source) {
    sleep_if_left_behind();
    ++depth_;
    all_.insert(source_);
  }
  RunningCall(const RunningCall&) = delete;
  RunningCall& operator=(const RunningCall&) = delete;
  ~RunningCall() {
    all_.erase(source_);
    --depth_;
    sleep_if_left_behind();
  }

  static void end_all() {
    exiting_ = std::this_thread::get_id();
    while (!all_.empty() && PyErr_CheckSignals() == 0) {
      for (std::stop_source* source : all_) source->request_stop();
      const nb::gil_scoped_release released;
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
    if (PyErr_Occurred() != nullptr) throw nb::python_error();
  }

 private:
  static void sleep_if_left_behind() {
    if (!exiting_ || exiting_ == std::this_thread::get_id() || depth_ > 0) return;
    const nb::gil_scoped_release released;
    while (true) std::this_thread::sleep_for(std::chrono::hours(1));
  }

  // The GIL guards these.
  static inline std::set<std::stop_source*> all_;
  static inline std::optional<std::thread::id> exiting_;
  static inline thread_local int depth_ = 0;  ///< A callback may make a call of its own.
  std::stop_source* source_;
};

}  // namespace

void end_calls() { RunningCall::end_all(); }

void run_for(nb::handle listener, const std::function<void()>& work) {
  Relay relay(listener);
  const RunningCall running(relay.source);
  std::exception_ptr thrown;
  {
    std::optional<StopOnCtrlC> ctrl_c;
    if (nb::cast<bool>(listener.attr("stops_on_ctrl_c")())) ctrl_c.emplace(relay.source);
    const Control control{&relay, relay.source.get_token(), relay.rewards()};
    const nb::gil_scoped_release released;
    const ControlScope scope(control);
    try {
      work();
    } catch (const Stopped& stopped) {
      thrown = std::current_exception();
      if (stopped.what() != std::string_view("interrupted")) relay.on_note(stopped.what());
    } catch (const std::exception& error) {
      thrown = std::current_exception();
      // A failed save must not hide behind what asked for it.
      if (relay.source.stop_requested()) relay.on_note(error.what());
    }
  }
  if (relay.failure) std::rethrow_exception(relay.failure);
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
  if (thrown) std::rethrow_exception(thrown);
}

}  // namespace backspool::python
