#include "framework/autograd/tape.h"

#include <utility>

#include "framework/core/error.h"

namespace backspool {
namespace {

thread_local Tape* current_tape = nullptr;

}  // namespace

Tape::Tape() : outer_(std::exchange(current_tape, this)) {}

Tape::~Tape() { stop(); }

void Tape::stop() {
  if (current_tape == this) current_tape = outer_;
}

void Tape::backward(const Tensor& loss) {
  require(!spent_, "backward: this tape has already run");
  require(loss.count() == 1, "backward: the loss is {}, not one element", loss.shape());
  require(loss.grad_slot != nullptr, "backward: the loss depends on nothing that needs a gradient");
  loss.grad_slot->is_root = true;
  Grad(loss).add(Tensor::full(loss.device(), loss.shape(), 1, loss.dtype()));
  unwind();
  require(loss.grad_slot->is_leaf || !Grad(loss).take(),
          "backward: the loss was computed on another tape");
}

void Tape::unwind() {
  require(!std::exchange(spent_, true), "backward: this tape has already run");
  const NoGrad paused;
  for (; !closures_.empty(); closures_.pop_back()) closures_.back()();
}

NoGrad::NoGrad() : paused_(std::exchange(current_tape, nullptr)) {}

NoGrad::~NoGrad() { current_tape = paused_; }

bool is_recording() { return current_tape != nullptr; }

Grad track(Tensor& output) {
  output.grad_slot = std::make_shared<GradSlot>();
  return Grad(output);
}

void on_backward(std::function<void()> closure) {
  require(is_recording(), "on_backward: no tape is recording");
  current_tape->closures_.push_back(std::move(closure));
}

}  // namespace backspool
