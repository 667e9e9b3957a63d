#pragma once

#include <functional>
#include <vector>

#include "framework/autograd/grad.h"

namespace backspool {

/// While a Tape lives, the ops of its thread record their backward passes on it. Without one, the
/// same code is inference, and keeps nothing. To a tape, the results of other tapes are constants.
///
///     Tape tape;
///     Tensor loss = mean(linear(x, weight));
///     tape.backward(loss);
class Tape {
 public:
  Tape();
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;
  ~Tape();

  /// Ends the recording early, so that another tape can record before this one runs.
  void stop();
  /// Runs the recorded closures, last first, freeing each one's tensors as it goes. `loss` has one
  /// element. A tape runs once.
  void backward(const Tensor& loss);
  /// The same, from gradients that are already in place.
  void unwind();

 private:
  friend void on_backward(std::function<void()> closure);

  std::vector<std::function<void()>> closures_;
  Tape* outer_;
  bool spent_ = false;
};

/// Stops recording while it lives.
class NoGrad {
 public:
  NoGrad();
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;
  ~NoGrad();

 private:
  Tape* paused_;
};

// For writing ops.

bool is_recording();

/// Whether an op with these inputs has to record its backward pass.
template <class... Tensors>
bool needs_grad(const Tensors&... inputs) {
  return is_recording() && (... || (inputs.grad_slot != nullptr));
}

/// Gives an op's output a gradient of its own.
Grad track(Tensor& output);

void on_backward(std::function<void()> closure);

}  // namespace backspool
