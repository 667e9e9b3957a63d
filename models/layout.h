// How a decoder is shared among the ranks of a mesh.
#pragma once

#include <string>

#include "framework/nn/parameter.h"
#include "models/decoder_spec.h"

namespace backspool {

/// Why the model cannot be split so, with the cure; empty if it can.
std::string layout_problem(const DecoderSpec& spec, int64_t tensor_parallel,
                           int64_t pipeline_parallel);

/// This rank's layers. Stages hold about as many bytes each, the embedding and the head included.
Range stage_layers(const DecoderSpec& spec, const Group& stages);

/// This rank's attention heads. Where ranks outnumber the key heads, several hold copies of one.
struct HeadShare {
  Range query_heads, kv_heads;
  Group kv_holders;

  HeadShare(const AttentionShape& whole, const Group& ranks);
  AttentionShape of(AttentionShape whole) const;
  /// Of the projection that makes all queries, then any keys, then any values.
  Cut projection_rows(const AttentionSpec& mixer) const;
};

}  // namespace backspool
