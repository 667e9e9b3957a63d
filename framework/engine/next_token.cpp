#include "framework/engine/next_token.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <numeric>

#include "framework/autograd/tape.h"
#include "framework/backends/backend.h"
#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/distributed/pipeline.h"

namespace backspool {
namespace {

// A batch is one upload: these arrays, each with a word for every token, then a dropout key for
// each row, and last the share and the scale.
enum BatchArray : uint8_t { kIds, kTargets, kPositions, kFollowing, kPicked, kReal, kBatchArrays };

int64_t counted_in(const BatchSource& data, Range rows) {
  int64_t total = 0;
  for (int64_t row = rows.first; row < rows.end; ++row) total += data.counted(row);
  return std::max<int64_t>(total, 1);
}

/// Moves the targets that count to the front, and lists where they were. The rest is padding.
void pick_counted(std::span<int32_t> targets, std::span<int32_t> picked) {
  size_t count = 0;
  for (size_t at = 0; at < targets.size(); ++at) {
    if (targets[at] < 0) continue;
    require(count < picked.size(), "BatchSource: a row has more targets than `counted` says");
    targets[count] = targets[at];
    picked[count++] = static_cast<int32_t>(at);
  }
  std::ranges::fill(targets.subspan(count), -1);
  std::ranges::fill(picked.subspan(count), -1);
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

NextToken::NextToken(const LanguageModel& model, Rows data, const Batching& batching,
                     Samples samples)
    : model_(model),
      device_(model.store().device()),
      mesh_(model.mesh()),
      data_(std::move(data)),
      batching_(batching),
      samples_(std::move(samples)),
      feeder_(Tensor::empty(device_, {batching.batch * (kBatchArrays * batching.length + 1) + 2},
                            DType::int32)),
      estimate_(Tensor::empty(device_, {})) {
  if (batching.sequences() >= mesh_.data.size()) return;
  refuse(
      "{} data-parallel ranks cannot share an update of {} sequences; raise batch_size, or "
      "examples_per_update if it is set",
      mesh_.data.size(), batching.sequences());
}

Tensor NextToken::loss(Tensor hidden, const Batch& batch) const {
  return model_.loss(std::move(hidden), batch.targets, 1, batch.scale, batch.picked);
}

Tensor NextToken::token_losses(Tensor hidden, const Batch& batch) const {
  return model_.score(std::move(hidden), batch.targets, batch.picked).losses;
}

Range NextToken::sequences_of(int64_t iter) const {
  const Range all = Range{iter, iter + 1}.scaled(batching_.sequences());
  Range rows = all;
  while (rows.count() > mesh_.data.size() && data_->counted(rows.end - 1) == 0) --rows.end;
  if (!device_.info().is_gpu) return rows;
  // A GPU keeps to whole batches, and to their length: a new shape is tuned and captured first.
  rows.end = rows.first + round_up(rows.count(), batching_.batch * mesh_.data.size());
  return rows.within(all);
}

std::vector<Range> NextToken::split(Range sequences, int rank) const {
  const Range own = sequences.share(rank, mesh_.data.size());
  // With 4 (stages - 1) micro-batches, the pipeline bubble is a fifth of the time.
  const int64_t overlapped = std::min<int64_t>(own.count(), 4 * (mesh_.pipeline.size() - 1));
  std::vector<Range> batches(std::max(ceil_div(own.count(), batching_.batch), overlapped));
  for (int64_t i = 0; i < std::ssize(batches); ++i) batches[i] = own.share(i, std::ssize(batches));
  return batches;
}

std::vector<NextToken::MicroBatch> NextToken::batches_of(const BatchSource& data,
                                                         Range sequences) const {
  std::vector<MicroBatch> batches;
  if (!device_.info().is_gpu) {
    for (const Range rows : split(sequences, mesh_.data.rank())) {
      const int64_t length = std::min(data.places_used(rows.first), batching_.length);
      batches.push_back({rows, {rows.count(), length}, counted_in(data, rows)});
    }
    return batches;
  }
  // The picks are a part of the shape, so a GPU takes them in eighths of a batch. All ranks take
  // the same number, because they must capture a sum over ranks at the same time.
  int64_t most = 0;
  for (int rank = 0; rank < mesh_.data.size(); ++rank) {
    for (const Range rows : split(sequences, rank)) most = std::max(most, counted_in(data, rows));
  }
  const int64_t eighth = round_up(ceil_div(batching_.batch * batching_.length, 8), 128);
  for (const Range rows : split(sequences, mesh_.data.rank()))
    batches.push_back({rows, {rows.count(), batching_.length}, round_up(most, eighth)});
  return batches;
}

void NextToken::feed(const BatchSource& data, const MicroBatch& batch) {
  const int64_t tokens = batch.shape.count(), length = batch.shape[1];
  feeder_.send([&](void* host) {
    const std::span words(static_cast<int32_t*>(host), feeder_.tensor().count());
    for (int64_t i = 0; i < batch.rows.count(); ++i) {
      const auto array = [&](int n) { return words.subspan(n * tokens + i * length, length); };
      const Row row{array(kIds), array(kTargets), array(kPositions), array(kFollowing),
                    array(kReal)};
      std::ranges::fill(row.real, 1);
      std::iota(row.positions.begin(), row.positions.end(), 0);
      std::iota(row.following.rbegin(), row.following.rend(), 0);
      data.read(batch.rows.first + i, row);
      words[kBatchArrays * tokens + i] = static_cast<int32_t>(
          random_bits(random_key(batching_.seed, "dropout"), batch.rows.first + i));
    }
    if (batch.picks < tokens) {
      pick_counted(words.subspan(kTargets * tokens, tokens),
                   words.subspan(kPicked * tokens, batch.picks));
    }
    words.end()[-2] =
        std::bit_cast<int32_t>(scale_ * static_cast<float>(counted_in(data, batch.rows)));
    words.back() = std::bit_cast<int32_t>(scale_);
  });
}

NextToken::Batch NextToken::fed(const MicroBatch& batch, bool is_packed) const {
  // A pipeline feeds the next batch before this one's backward.
  const Tensor words = mesh_.pipeline.size() > 1 ? feeder_.tensor().clone() : feeder_.tensor();
  const Shape& shape = batch.shape;
  const auto array = [&](int n, const Shape& as) { return words.view(n * shape.count(), as); };
  const bool picks = batch.picks < shape.count();
  const Shape scored = picks ? Shape{1, batch.picks} : shape;
  return {.ids = array(kIds, shape),
          .dropout_keys = array(kBatchArrays, {shape[0]}),
          .packing =
              is_packed ? Packing{array(kPositions, shape), array(kFollowing, shape)} : Packing{},
          .picked = picks ? array(kPicked, scored) : Tensor(),
          .targets = array(kTargets, scored),
          .scale = words.view(words.count() - 1, {}).bits_as(DType::float32),
          .share = words.view(words.count() - 2, {}).bits_as(DType::float32),
          .real = is_packed ? array(kReal, shape) : Tensor()};
}

Balancing NextToken::balancing(const Batch& batch) const {
  const RouterShape routers = model_.routers();
  if (routers.own_sparse_layers == 0) return {};
  return {Tensor::full(device_, {routers.layers, 2, routers.experts}, 0), batch.real,
          Tensor::empty(device_, {routers.experts})};
}

// Each pipeline stage balances its own layers.
void NextToken::balance(const Balancing& loads, const Batch& batch,
                        const Gradient& gradient) const {
  if (!loads.loads || !mesh_.tensor.is_first()) return;
  const RouterShape routers = model_.routers();
  launch(device_, kernel::Balance{.loads = loads.loads.data<float>(),
                                  .share = batch.share.data<float>(),
                                  .pull = loads.pull.data<float>(),
                                  .totals = gradient.balance().data<float>(),
                                  .layers = routers.layers,
                                  .experts = routers.experts,
                                  .used = routers.used,
                                  .weight = static_cast<float>(routers.own_sparse_layers) /
                                            static_cast<float>(routers.sparse_layers),
                                  .coefficient = batching_.router_loss});
}

void NextToken::run_passes(const std::vector<MicroBatch>& batches, bool is_last,
                           Gradient& gradient) {
  const Group& stages = mesh_.pipeline;
  std::deque<InFlight> flying;
  const auto forward = [&](int64_t i, Tensor input) {
    if (stages.size() > 1) feed(*data_, batches[i]);
    const Batch batch = fed(batches[i], data_->is_packed());
    InFlight& pass = flying.emplace_back();
    if (input) pass.dinput = track(input);
    const Balancing loads = balancing(batch);
    pass.output = model_.run_stage(batch.ids, input,
                                   {.dropout_keys = batch.dropout_keys,
                                    .recompute = batching_.recompute,
                                    .packing = batch.packing,
                                    .is_training = true,
                                    .balance = loads});
    balance(loads, batch, gradient);
    if (stages.is_last()) {
      pass.output = loss(std::move(pass.output), batch);
      gradient.add_loss(pass.output);
    }
    pass.tape.stop();
    return pass.output;
  };
  const auto backward = [&](int64_t i, const Tensor& doutput) {
    if (is_last && i + 1 == std::ssize(batches)) gradient.begin_last_backward();
    InFlight& pass = flying.front();
    if (doutput) Grad(pass.output).add(doutput);
    doutput ? pass.tape.unwind() : pass.tape.backward(pass.output);
    Tensor dinput = pass.dinput.take();
    flying.pop_front();
    return dinput;
  };
  const auto blank = [&](int64_t i) { return model_.blank_boundary(batches[i].shape); };
  run_1f1b(stages, std::ssize(batches), {.blank = blank, .forward = forward, .backward = backward});
}

UpdateReport NextToken::add_gradient(int64_t iter, Gradient& gradient) {
  const Range sequences = sequences_of(iter);
  const std::vector<MicroBatch> batches = batches_of(*data_, sequences);
  scale_ = 1 / static_cast<float>(counted_in(*data_, sequences));
  const auto passes_over = [&](const std::vector<MicroBatch>& some, bool is_first, bool is_last) {
    return [=, this, &gradient] {
      gradient.accumulate(is_first, is_last, [&] { run_passes(some, is_last, gradient); });
    };
  };
  if (mesh_.pipeline.size() > 1) {
    Replay(device_, passes_over(batches, true, true))();
  } else {
    // Each batch is fed first, so that the rest repeats and can be a graph.
    for (const MicroBatch& batch : batches) {
      feed(*data_, batch);
      const bool is_first = &batch == &batches.front(), is_last = &batch == &batches.back();
      replay(passes_, {batch.rows.count(), batch.picks, is_first, is_last}, device_,
             passes_over({batch}, is_first, is_last));
    }
  }
  return {.tokens = sequences.count() * batches[0].shape[1]};
}

Estimate NextToken::estimate(bool is_held_out, int64_t count) {
  return {estimate_loss(*(samples_ ? samples_(is_held_out, count) : data_), count)};
}

double NextToken::estimate_loss(const BatchSource& data, int64_t rows) {
  estimate_.fill(0);
  const int64_t sequences = std::min(rows, data.distinct_rows());
  for (int64_t first = 0; first < sequences; first += batching_.sequences()) {
    const Range some{first, std::min(sequences, first + batching_.sequences())};
    for (const MicroBatch& own : batches_of(data, some)) {
      if (mesh_.world.size() == 1) check_stop();  // Ranks would not all stop at the same batch.
      feed(data, own);
      const auto pass = [this, own, is_packed = data.is_packed()] {
        const Batch batch = fed(own, is_packed);
        const Tensor losses =
            token_losses(model_.hidden_states(batch.ids, {.packing = batch.packing}), batch);
        launch(device_,
               kernel::Sum{.x = losses, .out = {estimate_, true}, .count = losses.count()});
      };
      replay(estimate_passes_, {own.rows.count(), own.picks, data.is_packed()}, device_, pass);
    }
  }
  mesh_.data.sum(estimate_);
  return estimate_.item() / static_cast<double>(counted_in(data, {0, sequences}));
}

}  // namespace backspool
