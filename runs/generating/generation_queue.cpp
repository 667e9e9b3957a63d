#include "runs/generating/generation_queue.h"

#include <array>
#include <cmath>
#include <cstring>
#include <utility>

#include "framework/core/reporting.h"
#include "framework/grammar/compiler.h"
#include "runs/generating/sampling.h"

namespace backspool {
namespace {

/// Values in the form that ranks can share: a double for each four bytes. The same calls fill a
/// parcel on one rank and empty it on the others.
struct Parcel {
  template <class T>
  requires std::is_trivially_copyable_v<T>
  void pass(T& value) {
    std::array<uint32_t, (sizeof(T) + 3) / 4> bits{};
    std::memcpy(bits.data(), &value, sizeof(T));
    for (uint32_t& word : bits) {
      if (is_filling) words.push_back(word);
      word = static_cast<uint32_t>(words[next++]);
    }
    std::memcpy(static_cast<void*>(&value), bits.data(), sizeof(T));
  }

  template <class List>
  void pass_size(List& list) {
    size_t size = list.size();
    pass(size);
    list.resize(size);
  }

  template <class List>
  requires requires(List list) { list.resize(0); }
  void pass(List& list) {
    pass_size(list);
    for (auto& item : list) pass(item);
  }

  void pass(std::map<int32_t, float>& map) {
    std::vector<std::pair<int32_t, float>> entries(map.begin(), map.end());
    pass_size(entries);
    for (auto& [key, value] : entries) {
      pass(key);
      pass(value);
      map[key] = value;
    }
  }

  void pass(GenerationRequest& request) {
    // A new field does not compile until it is passed too.
    // Each rank compiles its own constraint, and only the first reads the reply.
    auto& [a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, constraint, reply, adapter] = request;
    [this](auto&... fields) { (this->pass(fields), ...); }(a, b, c, d, e, f, g, h, i, j, k, l, m, n,
                                                           o, p, adapter);
  }

  bool is_filling = false;
  std::vector<double> words;
  size_t next = 0;
};

int64_t samples_in(const std::vector<GenerationRequest>& requests) {
  int64_t samples = 0;
  for (const GenerationRequest& request : requests) samples += request.samples;
  return samples;
}

}  // namespace

GenerationQueue::GenerationQueue(const LoadedModel& model, const SchedulerLimits& limits,
                                 int64_t most_waiting)
    : model_(model), capacity_(limits.sequences + most_waiting) {
  const ComputeScope compute(model.runtime);
  generator_ =
      std::make_unique<TextGenerator>(*model.network, model.source.tokenizer.get(), limits);
  for (const ModelSource& adapter : model.adapters)
    generator_->add_tokenizer(adapter.tokenizer.get());
  context_ = generator_->context();
  stats_ = generator_->stats();
}

GenerationQueue::~GenerationQueue() {
  const auto turn = model_.network->store().device().take_turn();
  generator_.reset();
}

int64_t GenerationQueue::submit(std::vector<GenerationRequest> requests, Listener listener) {
  require(!requests.empty() && listener, "GenerationQueue::submit: the job is empty");
  for (const GenerationRequest& request : requests)
    request.check(model_.network->vocab_size(), context_);
  const int64_t samples = samples_in(requests);
  if (samples > capacity_)
    refuse("{} samples are more than the queue's {}; ask for fewer at once", samples, capacity_);
  const std::scoped_lock lock(lock_);
  require(!is_closed_, "the model has stopped generating");
  if (unfinished_ + samples > capacity_)
    throw QueueFull(fmt::format("the queue of {} samples is full; try again later", capacity_));
  unfinished_ += samples;
  orders_.push_back({submitted_, std::move(requests), std::move(listener)});
  has_news_.notify_one();
  return submitted_++;
}

void GenerationQueue::cancel(int64_t job) {
  const std::scoped_lock lock(lock_);
  orders_.push_back({job});
  has_news_.notify_one();
}

void GenerationQueue::close() {
  const std::scoped_lock lock(lock_);
  is_closed_ = true;
  has_news_.notify_one();
}

SchedulerStats GenerationQueue::stats() const {
  const std::scoped_lock lock(lock_);
  return stats_;
}

void GenerationQueue::run(const std::function<void()>& on_stop) {
  std::optional<ComputeScope> compute;
  News news;
  try {
    for (bool has_stopped = false; !news.is_closed || !generator_->is_idle() || !held_.empty();) {
      if (generator_->is_idle()) compute.reset();
      news = take_news();
      share(news);
      hold_until_compiled(news.orders);
      if (news.should_stop && !std::exchange(has_stopped, true) && on_stop) on_stop();
      if (news.orders.empty() && generator_->is_idle()) continue;
      if (!compute) compute.emplace(model_.runtime);
      for (Order& order : news.orders) carry_out(order);
      const SparedCores spared;
      std::vector<TextUpdate> updates = generator_->step();
      {
        const std::scoped_lock lock(lock_);
        stats_ = generator_->stats();
      }
      for (TextUpdate& update : updates) deliver(std::move(update));
    }
  } catch (...) {
    fail_all(std::move(news.orders));
    throw;
  }
}

// A rank that waits inside MPI spins, and in the end times out. So idle ranks all sleep for the
// same short while, and meet after each. A process alone wakes only to look at its stop token.
GenerationQueue::News GenerationQueue::take_news() {
  static const std::chrono::milliseconds kNap(Group::world().size() > 1 ? 10 : 100);
  std::unique_lock lock(lock_);
  if (generator_->is_idle())
    has_news_.wait_for(lock, kNap,
                       [&] { return !orders_.empty() || (is_closed_ && held_.empty()); });
  return {std::exchange(orders_, {}), is_closed_, stop_requested()};
}

void GenerationQueue::share(News& news) {
  const Group world = Group::world();
  if (world.size() == 1) return;
  Parcel parcel{.is_filling = world.is_first()};
  const auto pass_orders = [&] {
    parcel.pass_size(news.orders);
    for (Order& order : news.orders) {
      parcel.pass(order.job);
      parcel.pass(order.requests);
    }
  };
  if (world.is_first() && !news.orders.empty()) pass_orders();
  std::array sums = {static_cast<double>(parcel.words.size()), news.is_closed ? 1.0 : 0,
                     news.should_stop ? 1.0 : 0};
  world.sum_on_host(sums);
  news.is_closed = sums[1] > 0;
  news.should_stop = sums[2] > 0;
  if (sums[0] == 0) return;
  parcel.words.resize(static_cast<size_t>(sums[0]));
  world.sum_on_host(parcel.words);
  if (!world.is_first()) pass_orders();
}

// A grammar comes to the other ranks as text. They compile it while the batch goes on.
void GenerationQueue::hold_until_compiled(std::vector<Order>& orders) {
  if (Group::world().size() == 1) return;
  for (Order& order : std::exchange(orders, {})) {
    const auto cancelled =
        std::ranges::find(held_, order.job, [](const Held& held) { return held.order.job; });
    if (cancelled != held_.end()) {
      cancelled->cancellation.request_stop();
    } else if (std::ranges::all_of(order.requests, &std::string::empty,
                                   &GenerationRequest::grammar)) {
      orders.push_back(std::move(order));
    } else {
      Held& held = held_.emplace_back(Held{std::move(order)});
      held.compiled = std::async(std::launch::async, [this, &held] { compile_constraints(held); });
    }
  }
  if (held_.empty()) return;
  std::vector<double> busy_ranks;
  for (const Held& held : held_) {
    const auto status = held.compiled.wait_for(std::chrono::seconds(0));
    busy_ranks.push_back(status == std::future_status::ready ? 0 : 1);
  }
  Group::world().sum_on_host(busy_ranks);
  auto held = held_.begin();
  for (const double busy : busy_ranks) {
    if (busy > 0) {
      ++held;
      continue;
    }
    if (held->cancellation.stop_requested()) {
      unfinished_ -= samples_in(held->order.requests);
    } else {
      held->compiled.get();
      orders.push_back(std::move(held->order));
    }
    held = held_.erase(held);
  }
}

// The first rank kept to the limit of time. A slower one must not refuse what that has taken.
void GenerationQueue::compile_constraints(Held& held) const {
  const ControlScope scope({.stop = held.cancellation.get_token()});
  for (GenerationRequest& request : held.order.requests) {
    if (request.grammar.empty() || request.constraint) continue;
    const ModelSource& source =
        request.adapter == 0 ? model_.source : model_.adapters[request.adapter - 1];
    request.constraint =
        compile_grammar(source.tokenizer, source.spec.vocab_size, request.grammar, HUGE_VAL);
  }
}

void GenerationQueue::carry_out(Order& order) {
  if (!order.requests.empty()) {
    Job& job = jobs_[order.job];
    job = {.listener = std::exchange(order.listener, nullptr),
           .unfinished = samples_in(order.requests)};
    for (GenerationRequest& request : order.requests) {
      const int64_t number = generator_->submit(std::move(request));
      owners_[number] = {order.job, std::ssize(job.requests)};
      job.requests.push_back(number);
    }
  } else if (const auto job = jobs_.find(order.job); job != jobs_.end()) {
    for (const int64_t number : job->second.requests) generator_->cancel(number);
    unfinished_ -= job->second.unfinished;
    forget(order.job);
  }
}

void GenerationQueue::deliver(TextUpdate update) {
  const Owner owner = owners_.at(update.request);
  Job& job = jobs_.at(owner.job);
  if (update.finish != Finish::not_yet) {
    --job.unfinished;
    --unfinished_;
  }
  update.request = owner.place;
  if (job.listener) job.listener(std::move(update));
  if (job.unfinished == 0) forget(owner.job);
}

void GenerationQueue::forget(int64_t job) {
  for (const int64_t number : jobs_.at(job).requests) owners_.erase(number);
  jobs_.erase(job);
}

void GenerationQueue::fail_all(std::vector<Order> orders) {
  close();
  {
    const std::scoped_lock lock(lock_);
    std::ranges::move(std::exchange(orders_, {}), std::back_inserter(orders));
  }
  for (auto& [number, job] : jobs_) orders.push_back({.listener = std::move(job.listener)});
  for (Held& held : held_) {
    held.cancellation.request_stop();
    orders.push_back({.listener = std::move(held.order.listener)});
  }
  TextUpdate failure;
  failure.finish = Finish::failed;
  failure.failure = std::current_exception();
  for (const Order& order : orders) {
    if (order.listener) order.listener(failure);
  }
}

}  // namespace backspool
