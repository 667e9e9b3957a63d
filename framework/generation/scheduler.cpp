#include "framework/generation/scheduler.h"

#include <omp.h>

#include <algorithm>
#include <utility>

#include "framework/backends/delta_kernels.h"
#include "framework/core/host_limits.h"

namespace backspool {
namespace {

constexpr int64_t kPageTokens = KvCache::kPageSize;
/// Rows of logits that a pass may have beyond one for each sequence, to score prompts and drafts.
constexpr int64_t kSpareRows = 256;
static_assert(2 * GenerationRequest::kLongestDraft + 1 <= kernel::DeltaRows::kMostDrafted);
/// A shared start of this many tokens is worth a step's wait.
constexpr int64_t kWorthWaiting = 16;

/// How many tokens a pass prefills. This keeps the activations' memory fixed.
int64_t prefill_budget(const LanguageModel& model) {
  return model.store().device().info().is_gpu ? 8192 : 512;
}

/// A prompt is prefilled in even chunks. They also keep several of a pipeline's stages busy at
/// once.
int64_t chunk_length(const LanguageModel& model, int64_t prompt) {
  const int64_t overlapped = std::min<int64_t>(4 * (model.mesh().pipeline.size() - 1), prompt / 64);
  return ceil_div(prompt, std::max(ceil_div(prompt, prefill_budget(model)), overlapped));
}

/// A cache in a GPU's own memory leaves room for activations and logits. One in the host's leaves
/// most for other programs. A GPU that shares that memory counts cached files as used, so the host
/// is asked.
int64_t room_for_cache(const LanguageModel& model) {
  Device& device = model.store().device();
  const bool is_shared = device.info().shares_host_memory;
  const int64_t free = is_shared ? host_free_bytes() : device.free_bytes();
  return device.info().is_gpu && !is_shared
             ? std::max(free / 2, free - free / 20 - (int64_t{4} << 30))
             : free / 4 / model.mesh().world.size();
}

/// How many things of `each` bytes every rank has room for, and at least one.
int64_t count_that_fits(const LanguageModel& model, int64_t bytes, int64_t each) {
  const Group& ranks = model.mesh().model;
  std::vector<double> of_rank(ranks.size());
  of_rank[ranks.rank()] =
      static_cast<double>(std::max<int64_t>(bytes / std::max<int64_t>(each, 1), 1));
  ranks.sum_on_host(of_rank);
  std::erase(of_rank, 0);  // A dry run hears from no other rank.
  return static_cast<int64_t>(std::ranges::min(of_rank));
}

/// Beside a GPU, some cores stay free, since a thread that must wait for one holds up the step.
int mask_threads(const LanguageModel& model) {
  const int all = omp_get_max_threads();
  return model.store().device().info().is_gpu ? std::clamp(all * 3 / 4, 1, 16) : all;
}

/// A token that is still on the device is not among them.
std::span<const int32_t> computed_tokens(const Sequence& s) {
  return std::span(s.tokens()).first(std::min(s.computed, std::ssize(s.tokens())));
}

int64_t context_within(const LanguageModel& model, const SchedulerLimits& limits) {
  return std::min(limits.context > 0 ? limits.context : INT64_MAX, model.context_length());
}

/// One for each sequence, and as many for snapshots, in at most half of the cache's room.
int64_t states_for(const LanguageModel& model, const SchedulerLimits& limits) {
  constexpr int64_t kSpareStates = 4;
  const CacheShape shape = model.cache_shape();
  if (!shape.is_recurrent) return 0;
  return std::min(count_that_fits(model, room_for_cache(model) / 2, 4 * shape.state_floats),
                  2 * limits.sequences + kSpareStates);
}

int64_t pages_for(const LanguageModel& model, const SchedulerLimits& limits, int64_t states) {
  const CacheShape shape = model.cache_shape();
  if (limits.cache_tokens > 0) return shape.groups() * ceil_div(limits.cache_tokens, kPageTokens);
  const int64_t each = PageTable::pages_for(shape.windows, context_within(model, limits));
  const int64_t room = room_for_cache(model) - states * 4 * shape.state_floats;
  return std::clamp(count_that_fits(model, room, kPageTokens * shape.token_bytes()),
                    limits.context > 0 ? each : shape.groups(), limits.sequences * each);
}

}  // namespace

Scheduler::Scheduler(const LanguageModel& model, const SchedulerLimits& limits)
    : model_(model),
      limits_(limits),
      states_(states_for(model, limits)),
      pages_(pages_for(model, limits, states_.slots()), model.cache_shape().windows),
      context_(pages_.longest_sequence(context_within(model, limits))),
      runner_(model, pages_.pages(), states_.slots(), context_, limits.sequences + kSpareRows,
              limits.temperature) {}

int64_t Scheduler::submit(GenerationRequest request) {
  request.check(model_.vocab_size(), context_);
  require(Range{0, model_.adapter_choices()}.contains(request.adapter),
          "Scheduler::submit: there is no adapter {}", request.adapter);
  const bool has_work =
      request.max_new_tokens > 0 || (request.scores_prompt && request.prompt.size() > 1);
  const auto shared = std::make_shared<const GenerationRequest>(std::move(request));
  for (int64_t sample = 0; sample < shared->samples; ++sample) {
    if (has_work) {
      waiting_.push_back(std::make_shared<Sequence>(shared, submitted_, sample));
    } else {
      updates_.push_back({.request = submitted_, .sample = sample, .finish = Finish::length});
    }
  }
  return submitted_++;
}

void Scheduler::cancel(int64_t request, std::optional<int64_t> sample) {
  const auto is_meant = [&](const SampleUpdate& update) {
    return update.request == request && update.sample == sample.value_or(update.sample);
  };
  const auto drop = [&](const Shared& sequence) {
    if (is_meant(sequence->blank_update())) {
      release(*sequence);
      sequence->is_done = true;
    }
    return sequence->is_done;
  };
  std::erase_if(running_, drop);
  std::erase_if(waiting_, drop);
  std::erase_if(updates_, is_meant);
}

std::vector<SampleUpdate> Scheduler::step() {
  Batch batch = plan();
  if (!batch.segments.empty()) {
    try {
      batch.results = runner_.launch(batch.segments, [&] { fill_masks(batch); });
    } catch (const std::exception&) {
      if (model_.mesh().world.size() > 1) throw;
      abandon(batch, std::current_exception());
      return std::exchange(updates_, {});
    }
    for (size_t i = 0; i < batch.segments.size(); ++i)
      batch.sequences[i]->row = batch.segments[i].first_row;
    ++stats_.steps;
  }
  if (in_flight_) collect(*std::exchange(in_flight_, std::nullopt));
  // The next pass can be planned before this one ends, if it needs nothing but a token for each
  // sequence, which it then takes from the device.
  const bool overlaps =
      model_.store().device().info().is_gpu &&
      std::ranges::all_of(batch.segments, &Segment::only_decodes) &&
      std::ranges::all_of(batch.sequences, [](auto& s) { return s->request().speculate == 0; });
  if (!batch.segments.empty() && overlaps)
    in_flight_ = std::move(batch);
  else if (!batch.segments.empty())
    collect(batch);
  return std::exchange(updates_, {});
}

Scheduler::Batch Scheduler::plan() {
  for (size_t i = running_.size(); i-- > 0;) {
    if (std::ssize(running_[i]->tokens()) > context_) preempt(i);
  }
  for (const Shared& s : running_) pages_.slide(s->blocks, computed_tokens(*s));
  // Each sequence needs room for its next token. When there is none, the youngest is preempted.
  const size_t before = running_.size();
  for (size_t i = 0; i < running_.size();) {
    if (pages_.grow(running_[i]->blocks, std::min(running_[i]->computed + 1, context_))) {
      ++i;
    } else {
      preempt(running_.size() - 1);
      ++stats_.preemptions;
    }
  }
  // A long chunk would hold up those that decode.
  const bool any_decodes =
      std::ranges::any_of(running_, [](auto& s) { return s->computed >= s->prefill_length; });
  Batch batch{.spare_tokens = prefill_budget(model_) / (any_decodes ? 4 : 1),
              .spare_rows = kSpareRows};
  for (const Shared& sequence : running_) add(batch, sequence);
  // One that was preempted may still have a token on the device.
  if (running_.size() == before) admit_waiting(batch);
  return batch;
}

void Scheduler::add(Batch& batch, const Shared& sequence) {
  Sequence& s = *sequence;
  Segment segment{.position = s.computed, .adapter = s.request().adapter, .state = s.state};
  int64_t first_wanted = std::max(s.first_wanted(), s.computed);
  if (s.computed == std::ssize(s.tokens())) {  // Its next token is being drawn.
    if (s.room() <= 1 || s.computed == context_) return;
    segment.ids = {~s.row};
  } else {
    int64_t count = std::min(s.needed(), first_wanted + 1 + batch.spare_rows) - s.computed;
    if (!s.snapshots.empty()) count = std::min(count, *s.snapshots.begin() - s.computed);
    if (count > 1) {
      if (s.computed < s.prefill_length)
        count = std::min({count, chunk_length(model_, s.prefill_length), batch.spare_tokens});
      // Groups with a window get their pages a chunk at a time.
      if (!pages_.grow(s.blocks, s.computed + count)) count = s.blocks.capacity() - s.computed;
      batch.spare_tokens -= count;
    }
    if (count == 0) return;
    segment.ids.assign(s.tokens().begin() + s.computed, s.tokens().begin() + s.computed + count);
    if (s.computed < s.prefill_length) stats_.prompt_tokens += count;
  }
  s.computed += std::ssize(segment.ids);
  segment.kept = static_cast<int32_t>(segment.ids.size());
  if (s.request().speculate > 0 && s.computed > s.prefill_length &&
      s.computed == std::ssize(s.tokens())) {
    std::vector<int32_t> draft = s.propose_draft(
        std::min({s.request().speculate, s.room() - 1, context_ - s.computed, batch.spare_rows}));
    if (!pages_.grow(s.blocks, s.computed + std::ssize(draft))) draft.clear();
    segment.ids.insert(segment.ids.end(), draft.begin(), draft.end());
    s.computed += std::ssize(draft);
    stats_.draft_tokens += std::ssize(draft);
  }
  for (; first_wanted < s.computed; ++first_wanted)
    segment.draws.push_back(s.draw_at(first_wanted));
  batch.spare_rows -= std::max<int64_t>(std::ssize(segment.draws) - 1, 0);
  segment.pages = s.blocks.groups;
  segment.adjustments = s.adjustments();
  batch.segments.push_back(std::move(segment));
  batch.sequences.push_back(sequence);
}

void Scheduler::admit_waiting(Batch& batch) {
  const auto may_grow = [&](const Shared& s) {
    return std::min(std::ssize(s->tokens()) + s->room(), context_) > s->blocks.capacity();
  };
  int64_t growing = std::ranges::count_if(running_, may_grow);
  for (int64_t i = 0; i < std::ssize(waiting_) && batch.spare_tokens > 0 &&
                      std::ssize(running_) + i < limits_.sequences;) {
    Sequence& s = *waiting_[i];
    s.begin(model_.vocab_size(), context_);
    const int32_t adapter = s.request().adapter;
    PageTable::Prefix prefix = pages_.find(std::span(s.tokens()).first(s.first_wanted()), adapter);
    const int64_t known = prefix.length;
    const bool is_recurrent = states_.slots() > 0;
    const StateTable::Snapshot snapshot = states_.find(std::span(s.tokens()).first(known), adapter);
    if (is_recurrent) prefix = pages_.find(std::span(s.tokens()).first(snapshot.length), adapter);
    if (should_wait(s, prefix.length)) {
      ++i;
      continue;
    }
    // Some pages stay free for those that run, or this one would soon be preempted.
    const int64_t wanted = pages_.pages_for(s.needed()) - prefix.held;
    if (wanted + growing / 4 * pages_.groups() > pages_.free_pages()) return;
    if (is_recurrent && states_.free_slots() == 0) return;
    for (const auto& [from, to] : pages_.share(prefix, s.blocks))
      runner_.cache().copy_page(from, to);
    pages_.reserve(s.blocks, s.needed());
    pages_.grow(s.blocks, prefix.length + 1);
    s.computed = prefix.length;
    s.prefill_length = s.needed();
    if (is_recurrent) {
      s.state = states_.take();
      if (snapshot.length > 0) runner_.cache().copy_state(snapshot.slot, s.state);
      plan_snapshots(s, known);
    }
    if (s.cached < 0) s.cached = prefix.length;
    stats_.cached_tokens += prefix.length;
    running_.push_back(std::move(waiting_[i]));
    waiting_.erase(waiting_.begin() + i);
    growing += may_grow(running_.back()) ? 1 : 0;
    add(batch, running_.back());
  }
}

bool Scheduler::should_wait(const Sequence& sequence, int64_t cached) const {
  const auto usable = std::span(sequence.tokens()).first(sequence.first_wanted());
  const int64_t enough = std::min(cached + kWorthWaiting, std::ssize(usable));
  return enough > cached && std::ranges::any_of(running_, [&](const Shared& other) {
           // A recurrent model can start only from a snapshot.
           const auto snapshot = other->snapshots.lower_bound(enough);
           if (other->state != 0 && snapshot == other->snapshots.end()) return false;
           const int64_t length = other->state != 0 ? *snapshot : enough;
           return other->request().adapter == sequence.request().adapter &&
                  other->blocks.listed < length && length <= other->prefill_length &&
                  length <= std::ssize(usable) &&
                  std::equal(usable.begin(), usable.begin() + length, other->tokens().begin());
         });
}

// Each costs a pass. A chat's first turn is usually its system prompt, and its next prompt repeats
// the turns that have ended, whatever its template makes of the reply.
void Scheduler::plan_snapshots(Sequence& s, int64_t known) const {
  const auto usable = std::span(s.tokens()).first(s.first_wanted());
  int64_t shared = 0, first_turn = 0, last_turn = 0;
  for (int64_t i = 0; i < std::min(std::ssize(waiting_), limits_.sequences); ++i) {
    const GenerationRequest& other = waiting_[i]->request();
    if (waiting_[i].get() == &s || other.adapter != s.request().adapter) continue;
    const auto its_start = std::span(other.prompt).first(other.prompt.size() - 1);
    shared = std::max(shared, std::ranges::mismatch(usable, its_start).in1 - usable.begin());
  }
  for (int64_t i = 0; i < std::ssize(usable); ++i) {
    if (std::ranges::count(s.request().stop_tokens, usable[i]) == 0) continue;
    last_turn = i + 1;
    if (first_turn == 0) first_turn = last_turn;
  }
  for (const int64_t length : {known, shared}) {
    if (length >= s.computed + kWorthWaiting) s.snapshots.insert(length);
  }
  for (const int64_t length : {first_turn, last_turn}) {
    if (length > s.computed) s.snapshots.insert(length);
  }
}

void Scheduler::leave_snapshot(Sequence& s) {
  if (s.snapshots.erase(s.computed) == 0 || states_.free_slots() == 0) return;
  const int32_t slot = states_.take();
  runner_.cache().copy_state(s.state, slot);
  states_.release(slot, computed_tokens(s), s.request().adapter);
}

// A mask depends on the token before it, which the pass in flight is drawing. The device has the
// next pass's layers to run meanwhile.
void Scheduler::fill_masks(const Batch& batch) {
  if (in_flight_) collect(*std::exchange(in_flight_, std::nullopt));
  std::vector<size_t> masked;
  for (size_t i = 0; i < batch.segments.size(); ++i) {
    if (!batch.segments[i].masks.empty() && !batch.sequences[i]->is_done) masked.push_back(i);
  }
  const size_t words = kernel::Sample::mask_words(model_.vocab_size());
#pragma omp parallel for schedule(dynamic) num_threads(mask_threads(model_)) if (masked.size() > 2)
  for (const size_t i : masked) {
    const Segment& segment = batch.segments[i];
    batch.sequences[i]->fill_masks(std::span(segment.ids).last(segment.masks.size() / words - 1),
                                   segment.masks);
  }
}

void Scheduler::collect(const Batch& batch) {
  batch.results.done->wait();
  for (size_t i = 0; i < batch.segments.size(); ++i) {
    const Segment& segment = batch.segments[i];
    Sequence& s = *batch.sequences[i];
    if (s.is_done) continue;
    SampleUpdate update = s.blank_update();
    update.cached_tokens = s.cached;
    // Each row was drawn as if the tokens before it were right. So a draft token is accepted just
    // when it is what would have been drawn anyway, and the rows after a rejected one are void.
    auto input = segment.ids.end() - std::ssize(segment.draws);
    for (const kernel::Draw& draw : segment.draws) {
      const ScoredToken token = batch.results.of(draw);
      s.take(token, update);
      if (update.finish != Finish::not_yet || ++input == segment.ids.end() || *input != token.id)
        break;
    }
    stats_.drawn_tokens += std::ssize(update.tokens);
    if (segment.position < s.prefill_length) {
      pages_.list(s.blocks, std::span(s.tokens()).first(std::min(s.computed, s.prefill_length)));
      leave_snapshot(s);
    } else if (segment.kept < std::ssize(segment.ids)) {
      // A state has none of the draft, so the next pass takes in the accepted tokens.
      s.computed = s.state != 0 ? segment.position + segment.kept : std::ssize(s.tokens()) - 1;
      s.record_draft(update.tokens.size() > 1);
      stats_.accepted_tokens += std::max<int64_t>(std::ssize(update.tokens) - 1, 0);
    }
    if (update.finish != Finish::not_yet) {
      if (s.blocks.groups.empty()) std::erase(waiting_, batch.sequences[i]);
      release(s);
      s.is_done = true;
    }
    if (!segment.draws.empty()) updates_.push_back(std::move(update));
  }
  std::erase_if(running_, [](const Shared& sequence) { return sequence->is_done; });
}

void Scheduler::abandon(const Batch& batch, const std::exception_ptr& failure) {
  model_.store().device().synchronize();
  // No later request may find the positions that this pass was to write.
  for (size_t i = 0; i < batch.segments.size(); ++i) {
    Sequence& s = *batch.sequences[i];
    s.computed = batch.segments[i].position;
    s.snapshots.clear();
    if (s.state != 0) states_.release(std::exchange(s.state, 0));
  }
  if (in_flight_) collect(*std::exchange(in_flight_, std::nullopt));
  for (const Shared& sequence : batch.sequences) {
    if (std::exchange(sequence->is_done, true)) continue;
    release(*sequence);
    SampleUpdate& update = updates_.emplace_back(sequence->blank_update());
    update.finish = Finish::failed;
    update.failure = failure;
  }
  std::erase_if(running_, [](const Shared& sequence) { return sequence->is_done; });
}

void Scheduler::preempt(size_t index) {
  release(*running_[index]);
  waiting_.push_front(std::move(running_[index]));
  running_.erase(running_.begin() + static_cast<int64_t>(index));
}

void Scheduler::release(Sequence& s) {
  pages_.list(s.blocks, computed_tokens(s));
  pages_.release(s.blocks);
  if (s.state != 0) {
    const bool has_only_known = s.computed <= std::ssize(s.tokens());
    states_.release(std::exchange(s.state, 0),
                    computed_tokens(s).first(has_only_known ? s.computed : 0), s.request().adapter);
  }
  s.snapshots.clear();
  s.computed = 0;
}

SchedulerStats Scheduler::stats() const {
  SchedulerStats now = stats_;
  now.running = std::ssize(running_);
  now.waiting = std::ssize(waiting_);
  now.pages = pages_.pages();
  now.free_pages = pages_.free_pages();
  return now;
}

}  // namespace backspool
