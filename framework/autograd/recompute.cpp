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

}  // namespace backspool
