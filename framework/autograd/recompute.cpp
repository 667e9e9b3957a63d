#include "framework/autograd/recompute.h"

#include <utility>

#include "framework/autograd/tape.h"

namespace backspool {

std::vector<Tensor> recompute(std::function<std::vector<Tensor>()> forward) {
  if (!is_recording()) return forward();
  std::vector<Tensor> outputs = [&] {
    const NoGrad paused;
    return forward();
  }();
  std::vector<Grad> grads;
  grads.reserve(outputs.size());
  for (Tensor& output : outputs) grads.push_back(track(output));
  on_backward([forward = std::move(forward), grads] {
    // The captured inputs still have their gradient slots, so a tape of its own reaches them.
    Tape inner;
    std::vector<Tensor> again = forward();
    for (size_t i = 0; i < again.size(); ++i) {
      if (const Tensor gradient = grads[i].take()) Grad(again[i]).add(gradient);
    }
    again.clear();
    inner.unwind();
  });
  return outputs;
}

void remake_in_backward(const Tensor& x, std::function<Tensor()> remake) {
  if (x.grad_slot) x.grad_slot->remake = std::move(remake);
}

Saved::Saved(const Tensor& x) : slot_(x.grad_slot) {
  if (!slot_ || !slot_->remake) kept_ = x;
}

Tensor Saved::get() const {
  if (kept_ || !slot_) return kept_;
  Tensor x = slot_->remake();
  x.grad_slot = slot_;
  return x;
}

}  // namespace backspool
