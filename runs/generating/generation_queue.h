// A queue in front of one TextGenerator, so that any number of threads can use a model at once.
#pragma once

#include <condition_variable>
#include <functional>
#include <future>
#include <list>
#include <mutex>
#include <stop_token>
#include <unordered_map>

#include "runs/generating/text_generator.h"
#include "runs/loading/model_source.h"

namespace backspool {

/// The same requests may be taken later.
class QueueFull : public Error {
 public:
  using Error::Error;
};

/// One thread, the engine's, makes it and calls `run`. Under MPI that is each rank's main thread,
/// and only the first rank submits. Any thread may make the other calls.
class GenerationQueue {
 public:
  /// An update's `request` is the place of its request in the job. It is called on the engine's
  /// thread between steps, so it should only hand the update over.
  using Listener = std::function<void(TextUpdate)>;

  /// It holds `most_waiting` unfinished samples beyond those that can run at once.
  GenerationQueue(const LoadedModel& model, const SchedulerLimits& limits,
                  int64_t most_waiting = INT32_MAX);
  ~GenerationQueue();

  /// Takes all of the requests as one job, and returns its number, or takes none and throws.
  int64_t submit(std::vector<GenerationRequest> requests, Listener listener);
  /// Its listener may still hear of the step that is under way.
  void cancel(int64_t job);
  /// No more may be submitted.
  void close();

  /// Generates until the queue is closed and empty. It holds the device only while it has work.
  /// `on_stop` is called once, on every rank, when any rank is asked to stop. If this throws, each
  /// unfinished job hears of a sample that failed.
  void run(const std::function<void()>& on_stop = {});

  int64_t context() const { return context_; }
  int64_t capacity() const { return capacity_; }  ///< In samples.
  /// As of the latest step.
  SchedulerStats stats() const;

 private:
  /// A job to begin, or without requests one to cancel.
  struct Order {
    int64_t job = 0;
    std::vector<GenerationRequest> requests;
    Listener listener;
  };
  /// What all ranks act on before a step.
  struct News {
    std::vector<Order> orders;
    bool is_closed = false, should_stop = false;
  };
  /// An order whose grammars some rank has yet to compile.
  struct Held {
    Order order;
    std::future<void> compiled;
    std::stop_source cancellation;
  };
  struct Job {
    Listener listener;
    std::vector<int64_t> requests;  ///< By the generator's numbers.
    int64_t unfinished = 0;         ///< Samples.
  };
  struct Owner {
    int64_t job, place;
  };

  News take_news();
  /// Replaces every rank's news with the first's.
  static void share(News& news);
  /// Holds back the orders that have grammars, and adds those that every rank has now compiled.
  void hold_until_compiled(std::vector<Order>& orders);
  void compile_constraints(Held& held) const;
  void carry_out(Order& order);
  void deliver(TextUpdate update);
  void forget(int64_t job);
  /// With the exception that is being handled.
  void fail_all(std::vector<Order> orders);

  const LoadedModel& model_;
  // The engine's own.
  std::unique_ptr<TextGenerator> generator_;
  std::unordered_map<int64_t, Job> jobs_;
  std::unordered_map<int64_t, Owner> owners_;  ///< By the generator's numbers.
  std::list<Held> held_;
  int64_t context_ = 0, capacity_;

  std::atomic<int64_t> unfinished_ = 0;
  mutable std::mutex lock_;  ///< For the rest.
  std::condition_variable has_news_;
  std::vector<Order> orders_;
  int64_t submitted_ = 0;
  bool is_closed_ = false;
  SchedulerStats stats_;
};

}  // namespace backspool
