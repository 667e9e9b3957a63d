// What the decoder's parts share.
#pragma once

#include "framework/nn/layers.h"
#include "models/decoder_spec.h"

namespace backspool {

/// How the weights start: the deviations of their noise, and the last norm's gain.
struct WeightStart {
  float embedding, reader, writer, head;  ///< Readers and writers are of the residual stream.
  float last_gain;

  static WeightStart of(const DecoderSpec& spec);
};

/// The row of an embedding that its lookup does not train, or -1.
int64_t padding_row(const DecoderSpec& spec);

Norm make_norm(const Module& parent, std::string_view name, int64_t width, const NormSpec& norm,
               const Cut& cut = {}, float first_gain = 1, float output_scale = 1);

/// A model with a `residual_scale` r computes x += r * part(norm(x)). We hold x / r instead, which
/// takes each part's output as it is. Only norms read it, and with eps / r^2 they give the same.
NormSpec for_stream(NormSpec norm, const DecoderSpec& spec);

/// The rows of `x` whose hidden states the pass wants.
Tensor picked_rows(const Tensor& x, const Pass& pass);

}  // namespace backspool
