#include "framework/engine/trainer.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "framework/autograd/tape.h"
#include "framework/backends/backend.h"
#include "framework/core/error.h"
#include "framework/distributed/pipeline.h"
#include "framework/engine/gradient_sums.h"

namespace backspool {
namespace {

bool is_finite(const Tensor& tensor) {
  const Tensor total = Tensor::empty(tensor.device(), {});
  launch(tensor.device(),
         kernel::Sum{.x = tensor, .out = {total}, .count = tensor.count(), .squares = true});
  return std::isfinite(total.item());
}

int64_t counted_in(const BatchSource& data, Range rows) {
  int64_t total = 0;
  for (int64_t row = rows.first; row < rows.end; ++row) total += data.counted(row);
  return std::max<int64_t>(total, 1);
}

/// On a GPU, the first pass of each kind stands for the later ones, which differ only in their
/// data.
template <class Kind>
void replay(std::map<Kind, Replay>& passes, const std::type_identity_t<Kind>& kind, Device& device,
            const std::function<void()>& pass) {
  device.info().is_gpu ? passes.try_emplace(kind, device, pass).first->second() : pass();
}

/// A batch between its forward pass and its backward.
struct InFlight {
  Tape tape;
  Grad dinput;
  Tensor output;
};

}  // namespace

Trainer::Trainer(LanguageModel& model, Optimizer& optimizer,
                 std::shared_ptr<const BatchSource> data, const Batching& batching)
    : model_(model),
      optimizer_(optimizer),
      device_(model.store().device()),
      mesh_(model.mesh()),
      data_(std::move(data)),
      batching_(batching),
      feeder_(
          Tensor::empty(device_, {batching.batch * (4 * batching.length + 1) + 1}, DType::int32)),
      totals_(Tensor::full(device_, {2}, 0)),
      estimate_(Tensor::empty(device_, {})),
      results_(device_.allocate_pinned((kAhead + 1) * totals_.bytes())) {
  if (batching.sequences() >= mesh_.data.size()) return;
  refuse(
      "{} data-parallel ranks cannot share an update of {} sequences; raise batch_size, or "
      "examples_per_update if it is set",
      mesh_.data.size(), batching.sequences());
}

Range Trainer::sequences_of(int64_t iter) const {
  const Range all = Range{iter, iter + 1}.scaled(batching_.sequences());
  Range rows = all;
  while (rows.count() > mesh_.data.size() && data_->counted(rows.end - 1) == 0) --rows.end;
  if (!device_.info().is_gpu) return rows;
  // A GPU keeps to whole batches, and to their length: a new shape is tuned and captured first.
  rows.end = rows.first + round_up(rows.count(), batching_.batch * mesh_.data.size());
  return rows.within(all);
}

Shape Trainer::shape_of(const BatchSource& data, Range sequences) const {
  const int64_t used = device_.info().is_gpu ? INT64_MAX : data.places_used(sequences.first);
  return {sequences.count(), std::min(used, batching_.length)};
}

std::vector<Range> Trainer::batches_of(Range sequences) const {
  const Range own = mesh_.data.share(sequences);
  // With 4 (stages - 1) micro-batches, the pipeline bubble is a fifth of the time.
  const int64_t overlapped = std::min<int64_t>(own.count(), 4 * (mesh_.pipeline.size() - 1));
  std::vector<Range> batches(std::max(ceil_div(own.count(), batching_.batch), overlapped));
  for (int64_t i = 0; i < std::ssize(batches); ++i) batches[i] = own.share(i, std::ssize(batches));
  return batches;
}

// A batch is one upload: the four arrays of its rows, a dropout key for each row, and the scale.
void Trainer::feed(const BatchSource& data, Range sequences) {
  const int64_t batch = sequences.count(), length = shape_of(data, sequences)[1];
  feeder_.send([&](void* host) {
    const std::span words(static_cast<int32_t*>(host), feeder_.tensor().count());
    for (int64_t i = 0; i < batch; ++i) {
      const auto array = [&](int n) { return words.subspan((n * batch + i) * length, length); };
      const Row row{array(0), array(1), array(2), array(3)};
      std::iota(row.positions.begin(), row.positions.end(), 0);
      std::iota(row.following.rbegin(), row.following.rend(), 0);
      data.read(sequences.first + i, row);
      words[4 * batch * length + i] = static_cast<int32_t>(
          random_bits(random_key(batching_.seed, "dropout"), sequences.first + i));
    }
    words.back() = std::bit_cast<int32_t>(scale_);
  });
}

Trainer::Batch Trainer::fed(const Shape& shape, bool is_packed) const {
  // A pipeline feeds the next batch before this one's backward.
  const Tensor words = mesh_.pipeline.size() > 1 ? feeder_.tensor().clone() : feeder_.tensor();
  const auto array = [&](int n) { return words.view(n * shape.count(), shape); };
  return {.ids = array(0),
          .targets = array(1),
          .dropout_keys = words.view(4 * shape.count(), {shape[0]}),
          .scale = words.view(words.count() - 1, {}).bits_as(DType::float32),
          .packing = is_packed ? Packing{array(2), array(3)} : Packing{}};
}

void Trainer::add_gradient(const std::vector<Range>& batches, bool is_first, bool is_last) {
  ParameterStore& store = model_.store();
  const Group& stages = mesh_.pipeline;
  GradientSums sums(store);
  std::deque<InFlight> flying;
  const auto forward = [&](int64_t i, Tensor input) {
    if (stages.size() > 1) feed(*data_, batches[i]);
    const Batch batch = fed(shape_of(*data_, batches[i]), data_->is_packed());
    InFlight& pass = flying.emplace_back();
    if (input) pass.dinput = track(input);
    pass.output = model_.run_stage(batch.ids, input,
                                   {.dropout_keys = batch.dropout_keys,
                                    .recompute = batching_.recompute,
                                    .packing = batch.packing,
                                    .is_training = true});
    if (stages.is_last()) {
      pass.output = model_.loss(std::move(pass.output), batch.targets, 1, batch.scale);
      if (mesh_.tensor.is_first()) device_.convert(pass.output, {totals_, true}, 1);
    }
    pass.tape.stop();
    return pass.output;
  };
  const auto backward = [&](int64_t i, const Tensor& gradient) {
    if (is_last && i + 1 == std::ssize(batches)) {
      store.after_gradients = [&](int64_t end) {
        mesh_.world.size() > 1 ? sums.start(end) : optimizer_.take_gradients(end);
      };
    }
    InFlight& pass = flying.front();
    if (gradient) Grad(pass.output).add(gradient);
    gradient ? pass.tape.unwind() : pass.tape.backward(pass.output);
    store.after_gradients = nullptr;
    Tensor dinput = pass.dinput.take();
    flying.pop_front();
    return dinput;
  };
  const auto blank = [&](int64_t i) { return model_.blank_boundary(shape_of(*data_, batches[i])); };

  if (is_first) totals_.view(0, {}).fill(0);
  store.begin_gradients(!is_first);
  run_1f1b(stages, std::ssize(batches), {.blank = blank, .forward = forward, .backward = backward});
  store.end_gradients();
  if (!is_last) return;
  sums.finish();
  find_totals();
}

void Trainer::find_totals() {
  mesh_.world.sum(totals_.view(0, {}));
  // The norm starts from 0 times the loss and the previous norm. So if either is not finite,
  // neither is this norm or any later one, and the updates already enqueued do nothing.
  const Tensor norm = totals_.view(1, {});
  launch(device_, kernel::Sum{.x = totals_, .out = {norm}, .count = 2, .scale = 0});
  for (const ParameterGroup& group : model_.store().groups()) {
    for (const Range owned : group.owned) {
      launch(device_, kernel::Sum{.x = group.grads.view(owned.first, {owned.count()}),
                                  .out = {norm, true},
                                  .count = owned.count(),
                                  .squares = true});
    }
  }
  mesh_.model.sum(norm);
}

void Trainer::enqueue_gradient(int64_t iter) {
  const Range sequences = sequences_of(iter);
  const std::vector<Range> batches = batches_of(sequences);
  scale_ = 1 / static_cast<float>(counted_in(*data_, sequences));
  if (mesh_.pipeline.size() > 1)
    return Replay(device_, [&] { add_gradient(batches, true, true); })();
  // Otherwise each batch is fed first, so that the rest repeats and can be a graph.
  for (const Range& batch : batches) {
    feed(*data_, batch);
    const bool is_first = &batch == &batches.front(), is_last = &batch == &batches.back();
    const auto pass = [=, this] { add_gradient({batch}, is_first, is_last); };
    replay(passes_, {batch.count(), is_first, is_last}, device_, pass);
  }
}

float* Trainer::results_of(int64_t iter) const {
  return static_cast<float*>(results_.get()) + iter % (kAhead + 1) * totals_.count();
}

void Trainer::enqueue(int64_t iter, const UpdateScalars& scalars) {
  require(!is_busy(), "Trainer: collect a step before enqueuing another");
  std::shared_ptr<Event> begin = is_idle() ? device_.record() : pending_.back().end;
  enqueue_gradient(iter);
  optimizer_.update(scalars, totals_.view(1, {}));
  device_.convert(totals_, {{results_of(iter)}}, totals_.count());
  const int64_t tokens = shape_of(*data_, sequences_of(iter)).count();
  pending_.push_back({iter, tokens, std::move(begin), device_.record()});
}

StepReport Trainer::collect() {
  const Pending step = pending_.front();
  pending_.pop_front();
  const double seconds = step.end->seconds_since(*step.begin);
  const StepReport report{step.iter, results_of(step.iter)[0], std::sqrt(results_of(step.iter)[1]),
                          seconds, step.tokens};
  if (std::isfinite(report.grad_norm)) return report;
  throw Diverged(fmt::format("training diverged at iter {}: the loss is {}{}", step.iter,
                             std::abs(report.loss), diagnosis(step.iter)));
}

std::string Trainer::diagnosis(int64_t iter) {
  enqueue_gradient(iter);
  return fmt::format(", and {}; {}", first_fault(),
                     iter > 0 ? "lower learning_rate" : "check the weights that it starts from");
}

std::string Trainer::first_fault() const {
  const ParameterStore& store = model_.store();
  for (const Parameter& p : store.parameters()) {
    if (!is_finite(p.value)) return fmt::format("the norm of {} is not finite", p.name);
  }
  for (auto p = store.parameters().rbegin(); p != store.parameters().rend(); ++p) {
    if (!is_finite(store.gradient(*p)))
      return fmt::format("the gradient of {} is not finite", p->name);
  }
  return is_finite(totals_) ? "the weights and the next gradient are finite"
                            : "the gradient's norm is not finite";
}

double Trainer::estimate_loss(const BatchSource& data, int64_t rows) {
  estimate_.fill(0);
  const int64_t sequences = std::min(rows, data.distinct_rows());
  for (int64_t first = 0; first < sequences; first += batching_.sequences()) {
    for (const Range own :
         batches_of({first, std::min(sequences, first + batching_.sequences())})) {
      feed(data, own);
      const auto pass = [this, shape = shape_of(data, own), is_packed = data.is_packed()] {
        const Batch batch = fed(shape, is_packed);
        const Tensor hidden = model_.hidden_states(batch.ids, {.packing = batch.packing});
        const Tensor losses = model_.score(hidden, batch.targets).losses;
        launch(device_,
               kernel::Sum{.x = losses, .out = {estimate_, true}, .count = losses.count()});
      };
      replay(estimate_passes_, {own.count(), data.is_packed()}, device_, pass);
    }
  }
  mesh_.data.sum(estimate_);
  return estimate_.item() / static_cast<double>(counted_in(data, {0, sequences}));
}

}  // namespace backspool
