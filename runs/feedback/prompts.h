// Records whose replies the model is to write.
#pragma once

#include "framework/generation/request.h"
#include "runs/feedback/records.h"
#include "runs/loading/model_source.h"

namespace backspool {

/// Whether the record has a prompt, and neither a reply to it nor a text.
bool is_bare_prompt(const EditableRecord& record, const DataRules& rules);

struct PromptRecord {
  GenerationRequest request;  ///< For one reply, with no top-k, top-p or penalty.
  std::string place;
  std::string record, prompt;  ///< As in `Rollout`.
};

/// For training, and then those that are held out.
using PromptSplits = std::array<std::vector<PromptRecord>, 2>;

struct PromptData {
  /// A reply ends where the spec's `block_size` does, and a prompt that fills that is left out.
  /// `saved` is as in `DataLoader::load`.
  PromptData(const DataSpec& spec, const ModelSource& model, int64_t max_new_tokens,
             std::string_view saved = {});

  std::shared_ptr<PromptSplits> splits = std::make_shared<PromptSplits>();
  TrainingData data;  ///< For reports, and for its fingerprint.
  LeftOut left_out;
};

}  // namespace backspool
