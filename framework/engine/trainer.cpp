#include "framework/engine/trainer.h"

#include <cmath>

#include "framework/autograd/tape.h"
#include "framework/backends/backend.h"
#include "framework/core/error.h"

namespace backspool {
namespace {

bool is_finite(const Tensor& tensor) {
  const Tensor total = Tensor::empty(tensor.device(), {});
  launch(tensor.device(), kernel::Sum{tensor, {total}, tensor.count(), true});
  return std::isfinite(total.item());
}

}  // namespace

Trainer::Trainer(LanguageModel& model, Optimizer& optimizer, TokenStream data,
                 const Batching& batching)
    : model_(model),
      optimizer_(optimizer),
      device_(model.store().device()),
      data_(std::move(data)),
      batching_(batching),
      sampler_(data_.size(), batching.length, random_key(batching.seed, "batches")),
      feeder_(Tensor::empty(device_, {batching.batch * (2 * batching.length + 1)}, DType::int32)),
      totals_(Tensor::full(device_, {2}, 0)),
      estimate_(Tensor::empty(device_, {})),
      results_(device_.allocate_pinned((kAhead + 1) * totals_.bytes())),
      estimate_pass_(device_, [this] {
        const Batch batch = fed();
        const Tensor losses = score_tokens(model_.hidden_states(batch.ids), model_.head(),
                                           model_.vocab_size(), batch.targets)
                                  .losses;
        launch(device_, kernel::Sum{losses,
                                    {estimate_, true},
                                    losses.count(),
                                    false,
                                    1 / static_cast<float>(losses.count())});
      }) {}

void Trainer::feed(const TokenStream& data, const Sampler& sampler, int64_t first) {
  const int64_t batch = batching_.batch, length = batching_.length;
  feeder_.send([&](void* host) {
    const std::span words(static_cast<int32_t*>(host), feeder_.tensor().count());
    for (int64_t i = 0; i < batch; ++i) {
      const int64_t start = sampler.start_of(first + i);
      data.read(start, words.subspan(i * length, length));
      data.read(start + 1, words.subspan((batch + i) * length, length));
      words[2 * batch * length + i] =
          static_cast<int32_t>(random_bits(random_key(batching_.seed, "dropout"), first + i));
    }
  });
}

Trainer::Batch Trainer::fed() const {
  const Shape shape{batching_.batch, batching_.length};
  const Tensor& words = feeder_.tensor();
  return {words.view(0, shape), words.view(shape.count(), shape),
          words.view(2 * shape.count(), {shape[0]})};
}

void Trainer::add_gradient(bool is_first, bool is_last) {
  ParameterStore& store = model_.store();
  const Batch batch = fed();
  store.begin_gradients(!is_first);
  Tape tape;
  const Tensor loss = linear_cross_entropy(
      model_.hidden_states(batch.ids, {batch.dropout_keys, batching_.recompute}), model_.head(),
      model_.vocab_size(), batch.targets, 1 / static_cast<float>(batching_.tokens()));
  tape.backward(loss);
  store.end_gradients();
  device_.convert(loss, {totals_, !is_first}, 1);
  if (!is_last) return;
  // The norm starts from 0 times the loss and the previous norm. So if either is not finite,
  // neither is this norm or any later one, and the updates already enqueued do nothing.
  const Tensor norm = totals_.view(1, {});
  launch(device_, kernel::Sum{totals_, {norm}, 2, false, 0});
  for (const ParameterGroup& group : store.groups()) {
    launch(device_, kernel::Sum{group.grads, {norm, true}, group.count, true});
  }
}

void Trainer::enqueue_gradient(int64_t iter) {
  for (int64_t i = 0; i < batching_.accumulation; ++i) {
    feed(data_, sampler_, iter * batching_.sequences() + i * batching_.batch);
    const std::pair kind(i == 0, i + 1 == batching_.accumulation);
    passes_.try_emplace(kind, device_, [this, kind] { add_gradient(kind.first, kind.second); })
        .first->second();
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
  pending_.push_back({iter, std::move(begin), device_.record()});
}

StepReport Trainer::collect() {
  const Pending step = pending_.front();
  pending_.pop_front();
  const double seconds = step.end->seconds_since(*step.begin);
  const StepReport report{step.iter, results_of(step.iter)[0], std::sqrt(results_of(step.iter)[1]),
                          seconds};
  if (std::isfinite(report.grad_norm)) return report;
  throw Diverged(
      fmt::format("training diverged at iter {}: the loss is {}, and {}; lower learning_rate",
                  step.iter, std::abs(report.loss), first_fault(step.iter)));
}

std::string Trainer::first_fault(int64_t iter) {
  const ParameterStore& store = model_.store();
  for (const Parameter& p : store.parameters()) {
    if (!is_finite(p.value)) return fmt::format("the norm of {} is not finite", p.name);
  }
  enqueue_gradient(iter);
  for (auto p = store.parameters().rbegin(); p != store.parameters().rend(); ++p) {
    if (!is_finite(store.gradient(*p)))
      return fmt::format("the gradient of {} is not finite", p->name);
  }
  return "the gradient's norm is not finite";
}

double Trainer::estimate_loss(const TokenStream& data, int64_t batches) {
  const Sampler sampler(data.size(), batching_.length, random_key(batching_.seed, "evaluation"));
  estimate_.fill(0);
  for (int64_t i = 0; i < batches; ++i) {
    feed(data, sampler, i * batching_.batch);
    estimate_pass_();
  }
  return estimate_.item() / static_cast<double>(batches);
}

}  // namespace backspool
