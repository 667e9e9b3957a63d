// Which rows of a frozen base's embedding and head a new adapter trains.
#pragma once

#include "runs/training/plan.h"

namespace backspool {

/// Puts the tokens that `lora_train_tokens` means into the plan's adapter. It needs the data and
/// the weights.
void choose_train_tokens(Plan& plan);

}  // namespace backspool
