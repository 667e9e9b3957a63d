// Embeddings for each layer, as the small Gemma 4 models have. A token has a short vector for every
// layer, part of it looked up and part projected from its usual embedding. After its feed-forward,
// each block adds its own vector to the stream, through a gate that reads the stream.
#pragma once

#include "models/layers/parts.h"

namespace backspool {

class LayerEmbeddings : public Module {
 public:
  /// The ranks share the table's rows as they do the embedding's: this one has the `held` tokens.
  LayerEmbeddings(const Module& root, const DecoderSpec& spec, Range held, bool is_held);

  /// [batch, length, the layers' vectors side by side]
  Tensor operator()(const Tensor& ids, const Tensor& embedded, const Pass& pass) const;

 private:
  Range held_;
  int64_t padding_row_, width_;
  const Tensor& table_;
  Linear projection_;
  Norm norm_;
};

/// A block's part.
class LayerEmbeddingGate : public Module {
 public:
  LayerEmbeddingGate(const Module& block, const DecoderSpec& spec, int64_t index);

  /// What to add to the stream, which has only the pass's picked rows.
  Tensor operator()(const Tensor& stream, const Tensor& layer_embeddings, const Pass& pass) const;

 private:
  int64_t index_, width_;
  Linear gate_, out_;
  Norm norm_;
};

}  // namespace backspool
