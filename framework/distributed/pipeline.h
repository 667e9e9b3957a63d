#pragma once

#include <functional>

#include "framework/distributed/mesh.h"

namespace backspool {

/// One stage's work on micro-batch i. The first stage gets no input, and the last no gradient.
struct StageWork {
  std::function<Tensor(int64_t i)> blank;  ///< Room for what passes between stages.
  std::function<Tensor(int64_t i, Tensor input)> forward;
  std::function<Tensor(int64_t i, const Tensor& gradient)> backward;
};

/// The 1F1B schedule. After a warm-up that fills the pipeline, each stage alternates one forward
/// and one backward, so it holds no more micro-batches than there are stages from it on.
inline void run_1f1b(const Group& stages, int64_t batches, const StageWork& work) {
  // Each sends `out`, and returns what comes the other way for batch i, if there is such a batch.
  const auto trade = [&](int peer, const Tensor& out, int64_t i) {
    Tensor in =
        peer >= 0 && peer < stages.size() && i >= 0 && i < batches ? work.blank(i) : Tensor();
    stages.exchange(peer, out, in);
    return in;
  };
  const int before = stages.rank() - 1, after = stages.rank() + 1;
  const int64_t warm_up = std::min<int64_t>(stages.size() - after, batches);
  Tensor input = trade(before, {}, 0);
  for (int64_t i = 0; i < batches + warm_up; ++i) {
    const Tensor output = i < batches ? work.forward(i, std::exchange(input, {})) : Tensor();
    const Tensor gradient = trade(after, output, i - warm_up);
    input = trade(before, i >= warm_up ? work.backward(i - warm_up, gradient) : Tensor(), i + 1);
  }
}

}  // namespace backspool
