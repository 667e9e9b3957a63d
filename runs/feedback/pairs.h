// Preference pairs, as trl, UltraFeedback, LlamaFactory and OpenAI spell them.
#pragma once

#include "framework/objectives/dpo.h"
#include "runs/feedback/records.h"
#include "runs/loading/model_source.h"

namespace backspool {

bool is_pair(const EditableRecord& record);
/// Refuses data in whose first file each record labels one reply as good or bad.
void refuse_unpaired(const DataSpec& spec);

struct PairData {
  /// A pair that is longer than the spec's `block_size` is left out. `saved` is as in
  /// `DataLoader::load`.
  PairData(const DataSpec& spec, const ModelSource& model, std::string_view saved = {});

  std::shared_ptr<PairSplits> splits = std::make_shared<PairSplits>();
  TrainingData data;  ///< For reports, and for its fingerprint.
  LeftOut left_out;
};

}  // namespace backspool
