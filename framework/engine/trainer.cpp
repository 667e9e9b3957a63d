#include "framework/engine/trainer.h"

#include <cmath>

#include "framework/backends/backend.h"
#include "framework/core/error.h"

namespace backspool {
namespace {

bool is_finite(const Tensor& tensor) {
  const Tensor total = Tensor::empty(tensor.device(), {});
  launch(tensor.device(),
         kernel::Sum{.x = tensor, .out = {total}, .count = tensor.count(), .squares = true});
  return std::isfinite(total.item());
}

}  // namespace

Trainer::Trainer(ParameterStore& store, Optimizer& optimizer, Objective& objective)
    : store_(store),
      optimizer_(optimizer),
      objective_(objective),
      device_(store.device()),
      gradient_(store, optimizer),
      results_(device_.allocate_pinned((kAhead + 1) * gradient_.totals().bytes())) {}

float* Trainer::results_of(int64_t iter) const {
  return static_cast<float*>(results_.get()) + iter % (kAhead + 1) * gradient_.totals().count();
}

void Trainer::enqueue(int64_t iter, const UpdateScalars& scalars) {
  require(!is_busy(), "Trainer: collect a step before enqueuing another");
  std::shared_ptr<Event> begin = is_idle() ? device_.record() : pending_.back().end;
  UpdateReport report = objective_.add_gradient(iter, gradient_);
  const Tensor& totals = gradient_.totals();
  optimizer_.update(scalars, totals.view(1, {}));
  device_.convert(totals, {{results_of(iter)}}, totals.count());
  pending_.push_back({iter, std::move(report), std::move(begin), device_.record()});
}

StepReport Trainer::collect() {
  Pending step = std::move(pending_.front());
  pending_.pop_front();
  const double seconds = step.end->seconds_since(*step.begin);
  const float* totals = results_of(step.iter);
  StepReport report{std::move(step.report), step.iter, totals[0], std::sqrt(totals[1]), seconds};
  if (totals[3] > 0)
    report.metrics.insert(report.metrics.end(),
                          {{"router_loss", totals[2]}, {"expert_load", totals[3]}});
  if (std::isfinite(report.grad_norm)) return report;
  throw Diverged(fmt::format("training diverged at iter {}: the loss is {}{}", step.iter,
                             std::abs(report.loss), diagnosis(step.iter)));
}

std::string Trainer::diagnosis(int64_t iter) {
  objective_.add_gradient(iter, gradient_);
  return fmt::format(", and {}; {}", first_fault(),
                     iter > 0 ? "lower learning_rate" : "check the weights that it starts from");
}

std::string Trainer::first_fault() const {
  for (const Parameter& p : store_.parameters()) {
    if (!is_finite(p.value)) return fmt::format("the norm of {} is not finite", p.name);
  }
  for (auto p = store_.parameters().rbegin(); p != store_.parameters().rend(); ++p) {
    if (!is_finite(store_.gradient(*p)))
      return fmt::format("the gradient of {} is not finite", p->name);
  }
  return is_finite(gradient_.totals()) ? "the weights and the next gradient are finite"
                                       : "the gradient's norm is not finite";
}

}  // namespace backspool
