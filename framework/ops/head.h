// The ops on a model's head that objectives other than plain cross-entropy are made of. The logits
// exist only a chunk at a time.
#pragma once

#include "framework/ops/ops.h"

namespace backspool {

/// log softmax(x weight^T)[target] for each row, in float32 and in the shape of `targets`. It is 0
/// where the target is negative. Backward makes the logits again.
Tensor log_probabilities(Tensor x, const Head& head, const Tensor& targets);

/// The ops that give these compute their gradients there and then, as `linear_cross_entropy` does.
/// So backward must start from the total.
struct RowLosses {
  Tensor each;   ///< float32 [rows], with no gradient.
  Tensor total;  ///< Their sum, times any weights or factor.
};

/// Each row's cross-entropy, and its float32 weight in the total. Where the weights are known
/// beforehand, it saves the second product that `log_probabilities` makes.
RowLosses weighted_cross_entropy(Tensor x, const Head& head, const Tensor& targets,
                                 const Tensor& weights);

/// How a student's prediction is compared with its teacher's.
struct KlTerms {
  float temperature = 1;
  bool is_reverse = false;  ///< KL(student || teacher), and otherwise KL(teacher || student).
  float target_weight = 0;  ///< Of the student's cross-entropy, which is added.
};

/// temperature^2 times the KL divergence between the softmaxes of two models' logits over that
/// temperature, for each row whose target is not negative. Only the classes that both have count,
/// and ranks may not share them.
RowLosses linear_kl_divergence(Tensor x, const Head& head, const Tensor& teacher_x,
                               const Head& teacher, const Tensor& targets, const KlTerms& terms,
                               const Tensor& factor = {});

}  // namespace backspool
