// One layer of the decoder: its norms, its mixer and its feed-forward.
#pragma once

#include <memory>
#include <optional>

#include "models/layers/feed_forward.h"
#include "models/layers/layer_embeddings.h"
#include "models/layers/mixer.h"

namespace backspool {

/// The residual stream, which is (residual + delta) * scale. Leaving that to the next norm makes
/// them all one kernel.
struct Stream {
  Tensor residual;
  Delta delta;
  Tensor scale;  ///< One number. Optional.
};

/// What blocks read besides the stream, in the models that have such things.
struct SideInputs {
  Tensor layer_embeddings;
  LentKeys lent;
  bool has_only_picked = false;  ///< An earlier block has dropped the stream's other rows.
};

class Block : public Module {
 public:
  Block(const Module& root, const DecoderSpec& spec, int64_t index, bool is_held);

  Stream operator()(const Stream& in, SideInputs& side, const Pass& pass, Drops drops) const;
  /// It keeps one array, the sum that enters it, and backward skips its last product.
  Stream recomputed(const Stream& in, SideInputs& side, const Pass& pass) const;

  const Mixer& mixer() const { return *mixer_; }

 private:
  SumAndNorm add_into(const Norm& norm, const Stream& in, const Pass& pass,
                      bool drops_output) const;
  Stream after_first_norm(const SumAndNorm& first, SideInputs& side, const Pass& pass,
                          Drops drops) const;
  std::optional<Norm> post_norm(std::string_view name, const DecoderSpec& spec) const;
  Tensor output_scale() const;

  int64_t index_;
  float dropout_;
  Norm mixer_norm_;
  std::unique_ptr<Mixer> mixer_;
  std::optional<Norm> mixer_post_norm_;
  Norm feed_forward_norm_;
  std::unique_ptr<FeedForward> feed_forward_;
  std::optional<Norm> feed_forward_post_norm_;
  std::optional<LayerEmbeddingGate> embedding_gate_;
  const Tensor& output_scale_;
};

}  // namespace backspool
