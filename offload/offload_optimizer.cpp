// The offload pipeline. An update is elementwise,
//
//   (weight, state) = rule(weight, state, gradient * clip),
//
// so it can run anywhere, a chunk at a time, and give the same bits. With AdamW, the float32 master
// weight and its two moments (a chunk's record) are 12 bytes a weight, read and written once a
// step. Running the rule where they rest keeps those 24 bytes off the device's link, which carries
// only the gradient out (4) and the new weight in (2, in bfloat16). With bfloat16 state the record
// is only the two moments, 4 bytes, and the old weight comes out beside the gradient (2 and 2).
//
// `clip` depends on the whole gradient's norm, so no chunk can start before backward ends. All that
// can be hidden is around that point:
//
//   device    | backward ............ | norm | next forward, waiting block by block ...
//   link      |   gradients stream out       | new weights stream in
//   workers   |                              | chunk, chunk, chunk, in forward's order
//
// - `take_gradients` runs during backward, as each block's gradients become final.
// - `update` starts the workers and returns. Each takes whole chunks through `work`.
// - `wait_for_weights` runs before forward uses a block. A GPU that would wait there updates chunks
//   itself (host/gpu_helper.h).
// - `finish` joins the workers, before the next update or any look at the state.
#include "offload/offload_optimizer.h"

#include <omp.h>

#include <cmath>
#include <numeric>

#include "framework/backends/backend.h"
#include "framework/core/error.h"
#include "framework/io/files.h"
#include "offload/fpga/cards.h"
#include "offload/host/host.h"
#include "offload/nvme/disk_store.h"
#include "optimizers/device_optimizer.h"

namespace backspool {
namespace {

constexpr int kMatrices = ParameterStore::kMatrices, kVectors = ParameterStore::kVectors;
constexpr int64_t kChunkWeights = offload::Chunk::kMostWeights;

/// The store lays matrices out in the order of backward, so forward needs the last ones first.
std::vector<offload::Chunk> cut_into_chunks(const ParameterStore& store,
                                            const std::vector<Span>& spans, int64_t states) {
  std::vector<offload::Chunk> chunks;
  for (auto span = spans.rbegin(); span != spans.rend(); ++span) {
    const Range all = span->elements;
    const DType dtype = store.groups()[span->group].grads.dtype();
    for (int64_t i = ceil_div(all.count(), kChunkWeights) - 1; i >= 0; --i) {
      const Range own = Range{i, i + 1}.scaled(kChunkWeights).shifted(all.first).within(all);
      chunks.push_back(
          {.index = std::ssize(chunks),
           .group = span->group,
           .first = own.first,
           .count = own.count(),
           .arrays = dtype == DType::float32 ? 1 + states : states,
           .rate_factor = span->treatment.rate_factor,
           .weight_decay = span->treatment.weight_decay,
           .dtype = dtype,
           .rounding_key = span->rounding_key + static_cast<uint32_t>(own.first - all.first)});
    }
  }
  return chunks;
}

/// Memory needs every core. A drive needs only enough requests at once.
int64_t host_workers(const OffloadSettings& where) {
  return where.folders.empty() ? omp_get_max_threads()
                               : std::clamp<int64_t>(4 * std::ssize(where.folders), 8, 32);
}

offload::Updaters make_updaters(UpdateRule rule, const OffloadSettings& where) {
  if (!where.xclbin.empty())
    return offload::Xclbin(where.xclbin).open(offload::kernel_name(rule, where.is_sparse));
  offload::Updaters updaters(host_workers(where));
  std::ranges::generate(updaters, offload::make_host_updater);
  return updaters;
}

}  // namespace

OffloadOptimizer::OffloadOptimizer(ParameterStore& store, const OptimizerSettings& settings,
                                   const OffloadSettings& where, const GroupRanges& ranges)
    : store_(store),
      device_(store.device()),
      settings_(settings),
      ranges_(ranges),
      is_sparse_(where.is_sparse),
      no_graphs_(device_.suspend_graphs()),
      chunks_(cut_into_chunks(store, spans_of(store, settings, ranges),
                              std::ssize(state_names(settings.rule)))),
      norm_(device_.allocate_pinned(sizeof(float))),
      is_sent_(chunks_.size(), true) {
  offload::Updaters updaters = make_updaters(settings.rule, where);
  next_in_queue_.resize(where.xclbin.empty() ? 1 : updaters.size() / 2);
  for (auto& updater : updaters) {
    if (!workers_.empty() && workers_.size() >= chunks_.size()) break;
    workers_.push_back({std::move(updater),
                        device_.allocate_pinned(kChunkWeights * (is_sparse_ ? 8 : 4)),
                        device_.allocate_pinned(kChunkWeights * 4), device_.open_lane()});
  }
  records_ = where.folders.empty() ? offload::keep_in_memory(chunks_)
                                   : offload::keep_on_disk(chunks_, where.folders);
  for (size_t i = 0; i <= state_names(settings.rule).size(); ++i) arrays_.emplace_back(*this, i);
  if (where.folders.empty() && !is_sparse_ && store.mesh().world.size() == 1) {
    staged_ = device_.allocate_pinned(store.groups()[kMatrices].grads.bytes());
    staging_lane_ = device_.open_lane();
  }
  if (where.xclbin.empty() && environment("BACKSPOOL_GPU_HELPS") != "0" && records_->pin(device_)) {
    helper_.emplace(store, settings.rule);
    if (workers_.size() > 1) workers_.pop_back();  // This thread drives it, and needs a core.
  }
  store.before_use = [this](int64_t first) { wait_for_weights(first); };
}

OffloadOptimizer::~OffloadOptimizer() {
  for (const Worker& worker : workers_) {
    if (worker.ending.valid()) worker.ending.wait();
  }
  store_.before_use = nullptr;
}

int64_t OffloadOptimizer::host_bytes(int64_t weights, UpdateRule rule, DType state,
                                     const OffloadSettings& where) {
  const int64_t size = size_of(state);
  const int64_t record = size * std::ssize(state_names(rule)) + (state == DType::float32 ? 4 : 0);
  const int64_t at_once = std::min(weights, host_workers(where) * kChunkWeights);
  // A record and a gradient, for all weights or for those under way, and the latter's new values.
  return (record + size) * (where.folders.empty() ? weights : at_once) + 4 * at_once;
}

void OffloadOptimizer::fetch_early() {
  finish();
  for (bool has_room = true; has_room && helper_->early_chunks() < chunks_.size() / 2;) {
    const Chunk& chunk = chunks_[helper_->early_chunks()];
    records_->visit(chunk, 0, chunk.record_floats(), false, nullptr,
                    [&](const float* record) { has_room = helper_->fetch_early(chunk, record); });
  }
}

void OffloadOptimizer::take_gradients(int64_t end) {
  if (helper_) {
    fetch_early();
    // The GPU's own chunks need no gradients on the host.
    const Chunk& next = chunks_[helper_->early_chunks()];
    if (next.group == kMatrices) end = std::min(end, next.first + next.count);
  }
  if (!staged_ || end <= staging_.end) return;
  const Tensor grads = store_.groups()[kMatrices].grads.view(staging_.end, {end - staging_.end});
  char* to = static_cast<char*>(staged_.get()) + bytes_of(grads.dtype(), staging_.end);
  staging_ = {end, staging_lane_->copy(grads.data(), to, grads.bytes(), device_.record().get())};
}

void OffloadOptimizer::compact_gradients() {
  // Two passes: one counts each chunk's entries, and one writes them where those counts put them.
  const auto compact = [&](const Tensor& counts, const Tensor& starts) {
    // The kernel goes through a span from first to last, so it numbers the chunks the other way.
    int64_t done = 0;
    for (const Span& span : spans_of(store_, settings_, ranges_)) {
      const auto own = [&](const Tensor& numbers) {
        return numbers ? numbers.data<int32_t>() + done : nullptr;
      };
      launch(device_, kernel::Compact{.x = store_.groups()[span.group].grads.data<float>() +
                                           span.elements.first,
                                      .counts = own(counts),
                                      .starts = own(starts),
                                      .entries = entries_.data<SparseEntry>(),
                                      .count = span.elements.count(),
                                      .chunk = kChunkWeights});
      done += ceil_div(span.elements.count(), kChunkWeights);
    }
  };
  entries_ = {};
  const Tensor counts = Tensor::empty(device_, {std::ssize(chunks_)}, DType::int32);
  compact(counts, {});
  std::vector<int32_t> starts;
  entries_of_.clear();
  int64_t total = 0;
  for (const int32_t count : counts.to_ints()) {
    starts.push_back(static_cast<int32_t>(total));
    entries_of_.push_back({total, total + count});
    total += count;
  }
  require(total <= INT32_MAX, "{} gradients are kept, which is past 2^31; lower grad_keep_fraction",
          total);
  std::ranges::reverse(entries_of_);
  entries_ = Tensor::empty(device_, {total, 2});
  compact({}, Tensor::from_ints(device_, counts.shape(), starts));
}

void OffloadOptimizer::update(const UpdateScalars& scalars, const Tensor& squared_norm) {
  finish();
  if (is_sparse_) compact_gradients();
  device_.copy(squared_norm.data(), norm_.get(), sizeof(float));
  if (helper_) helper_->begin(scalars, squared_norm);
  ready_ = device_.record();
  staged_for_update_ = std::exchange(staging_, {});
  is_sent_.assign(chunks_.size(), false);
  const size_t early = helper_ ? helper_->early_chunks() : 0;
  std::iota(next_in_queue_.begin(), next_in_queue_.end(), early);
  before_update_ = {.disk_bytes = records_->bytes_moved(), .card_bytes = card_bytes()};
  for (size_t number = 0; number < workers_.size(); ++number) {
    workers_[number].ending = std::async(std::launch::async, [=, this] {
      try {
        work(number, scalars);
      } catch (...) {
        const std::scoped_lock lock(mutex_);
        has_failed_ = true;
        progress_.notify_all();
        throw;
      }
      return Clock::now();
    });
  }
  for (size_t i = 0; i < early; ++i) update_on_gpu(chunks_[i]);
}

std::shared_ptr<Event> OffloadOptimizer::fetch(const Worker& worker, offload::Job& job) const {
  const Chunk& chunk = job.chunk;
  if (is_sparse_) {
    const Range own = entries_of_[chunk.index];
    job.entries = static_cast<const SparseEntry*>(worker.grads.get());
    job.entry_count = own.count();
    return worker.lane->copy(entries_.data<SparseEntry>() + own.first, worker.grads.get(),
                             own.count() * sizeof(SparseEntry));
  }
  if (chunk.group == kMatrices && chunk.first + chunk.count <= staged_for_update_.end) {
    job.grads = static_cast<const char*>(staged_.get()) + bytes_of(chunk.dtype, chunk.first);
    return staged_for_update_.arrival;
  }
  job.grads = worker.grads.get();
  const Tensor grads = store_.groups()[chunk.group].grads.view(chunk.first, {chunk.count});
  return worker.lane->copy(grads.data(), worker.grads.get(), grads.bytes());
}

void OffloadOptimizer::work(size_t number, const UpdateScalars& scalars) {
  const Worker& worker = workers_[number];
  // The workers are the parallelism. This setting is only for the calling thread, which is ours.
  omp_set_num_threads(1);
  ready_->wait();
  if (number == 0) started_ = Clock::now();
  const float squared_norm = *static_cast<const float*>(norm_.get());
  if (!std::isfinite(squared_norm)) return mark_sent({0, std::ssize(chunks_)});
  const size_t queues = next_in_queue_.size();
  for (size_t i = 0; (i = next_in_queue_[number % queues].fetch_add(queues)) < chunks_.size();) {
    const Chunk& chunk = chunks_[i];
    const Tensor values = store_.groups()[chunk.group].values.view(chunk.first, {chunk.count});
    offload::Job job{.rule = settings_.rule,
                     .scalars = scalars,
                     .squared_norm = squared_norm,
                     .weight_decay = chunk.weight_decay,
                     .chunk = chunk,
                     .weights = {worker.weights.get(), values.dtype()}};
    job.scalars.learning_rate *= chunk.rate_factor;
    const std::shared_ptr<Event> arrival = fetch(worker, job);
    const std::unique_ptr<Event> old_weights =
        chunk.has_master() ? nullptr
                           : worker.lane->copy(values.data(), job.weights.data, values.bytes());
    records_->visit(chunk, 0, chunk.record_floats(), true, worker.updater->record_buffer(),
                    [&](float* record) {
                      job.record = record;
                      arrival->wait();
                      if (old_weights) old_weights->wait();
                      worker.updater->run(job);
                      worker.lane->copy(job.weights.data, values.data(), values.bytes())->wait();
                      // Forward may go on before the record is written back.
                      mark_sent({chunk.index, chunk.index + 1});
                    });
  }
}

void OffloadOptimizer::update_on_gpu(const Chunk& chunk) {
  records_->visit(chunk, 0, chunk.record_floats(), true, nullptr,
                  [&](float* record) { helper_->run(chunk, record); });
  traffic_.weights_on_gpu += chunk.count;
  mark_sent({chunk.index, chunk.index + 1});
}

bool OffloadOptimizer::help() {
  if (!helper_) return false;
  helper_->wait_for_room();
  const size_t index = next_in_queue_[0]++;
  if (index < chunks_.size()) update_on_gpu(chunks_[index]);
  return index < chunks_.size();
}

void OffloadOptimizer::mark_sent(Range chunks) {
  const std::scoped_lock lock(mutex_);
  std::fill_n(is_sent_.begin() + chunks.first, chunks.count(), true);
  progress_.notify_all();
}

void OffloadOptimizer::wait_for_weights(int64_t first) {
  if (helper_) helper_->repay();
  // Every chunk before `later` is needed: the vectors, and the matrices from element `first` on.
  const auto later = std::ranges::partition_point(
      chunks_, [&](const Chunk& c) { return c.group == kVectors || c.first + c.count > first; });
  const auto end = is_sent_.begin() + (later - chunks_.begin());
  const auto is_over = [&] {
    return has_failed_ || std::find(is_sent_.begin(), end, false) == end;
  };
  std::unique_lock lock(mutex_);
  for (bool helps = true; helps && !is_over(); lock.lock()) {
    lock.unlock();
    helps = help();
  }
  progress_.wait(lock, is_over);
  if (!has_failed_) return;
  lock.unlock();
  finish();
}

void OffloadOptimizer::finish() {
  if (!workers_[0].ending.valid()) return require(!has_failed_, "an offloaded update has failed");
  Clock::time_point ended;
  for (const Worker& worker : workers_) worker.ending.wait();
  for (Worker& worker : workers_) ended = std::max(ended, worker.ending.get());
  if (helper_) helper_->finish();
  traffic_.weights += ranges_[kMatrices].count() + ranges_[kVectors].count();
  traffic_.disk_bytes += records_->bytes_moved() - before_update_.disk_bytes;
  traffic_.card_bytes += card_bytes() - before_update_.card_bytes;
  traffic_.seconds += std::chrono::duration<double>(ended - started_).count();
}

int64_t OffloadOptimizer::card_bytes() const {
  int64_t total = 0;
  for (const Worker& worker : workers_) total += worker.updater->bytes_moved();
  return total;
}

OffloadOptimizer::Traffic OffloadOptimizer::traffic() {
  finish();
  return traffic_;
}

std::map<std::string, WeightArray*> OffloadOptimizer::state() {
  std::map<std::string, WeightArray*> named;
  for (size_t i = 1; i < arrays_.size(); ++i)
    named[state_names(settings_.rule)[i - 1]] = &arrays_[i];
  return named;
}

bool OffloadOptimizer::Array::is_in_store(int group) const {
  return number_ == 0 && owner_.store_.groups()[group].grads.dtype() != DType::float32;
}

void OffloadOptimizer::Array::visit(int group, Range range, bool changes,
                                    const std::function<void(Out, int64_t, int64_t)>& use) const {
  owner_.finish();
  if (is_in_store(group)) return;
  float* buffer = owner_.workers_[0].updater->record_buffer();
  for (const Chunk& chunk : owner_.chunks_) {
    const Range own = range.within({chunk.first, chunk.first + chunk.count});
    if (chunk.group != group || own.count() == 0) continue;
    // Records are addressed in floats, and a run of bfloat16 may start or end within one.
    const int64_t array = chunk.has_master() ? number_ : number_ - 1;
    const Range bytes = own.shifted(-chunk.first).scaled(size_of(chunk.dtype));
    const Range floats{bytes.first / 4, ceil_div(bytes.end, 4)};
    owner_.records_->visit(chunk, array * chunk.stride() + floats.first, floats.count(), changes,
                           buffer, [&](float* start) {
                             use({reinterpret_cast<char*>(start) + bytes.first % 4, chunk.dtype},
                                 own.first - range.first, own.count());
                           });
  }
}

void OffloadOptimizer::Array::read(int group, int64_t first, float* to, int64_t count) const {
  visit(group, {first, first + count}, false, [&](Out elements, int64_t done, int64_t size) {
    convert_on_host(elements, {to + done}, size);
  });
  if (is_in_store(group)) TensorArray(owner_.store_).read(group, first, to, count);
}

void OffloadOptimizer::Array::write(int group, int64_t first, In from, int64_t count) {
  const Worker& worker = owner_.workers_[0];
  const int64_t each = size_of(from.dtype);
  visit(group, {first, first + count}, true, [&](Out elements, int64_t done, int64_t size) {
    owner_.device_.copy(from.as<char>() + done * each, worker.weights.get(), size * each);
    owner_.device_.synchronize();
    convert_on_host({worker.weights.get(), from.dtype}, elements, size);
  });
  if (number_ == 0) TensorArray(owner_.store_).write(group, first, from, count);
}

}  // namespace backspool
