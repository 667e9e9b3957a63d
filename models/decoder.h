#pragma once

#include <memory>

#include "framework/nn/language_model.h"
#include "models/decoder_spec.h"

namespace backspool {

/// The pre-norm transformer that every supported family is a spec of. Its store is not yet
/// allocated. Parameters, with matrices as [outputs, inputs]:
///
///     tokens, places, head, norm.{gain,bias}
///     blocks.N.{attention,mlp}_{norm,post_norm}.{gain,bias}
///     blocks.N.attention.{qkv,out}.{weight,bias}, blocks.N.attention.{query,key}_norm.gain
///     blocks.N.mlp.{up,down}.{weight,bias}    (a gated `up` holds the gates, then the values)
///     layer_embeddings.{table,projection.weight,rms.gain}
///     blocks.N.embedding.{gate.weight,out.weight,post_norm.gain}, blocks.N.output_scale
std::unique_ptr<LanguageModel> make_decoder(const DecoderSpec& spec, const Mesh& mesh = {});

}  // namespace backspool
