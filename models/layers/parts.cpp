#include "models/layers/parts.h"

#include <cmath>

#include "models/families/family.h"

namespace backspool {

WeightStart WeightStart::of(const DecoderSpec& spec) {
  switch (spec.init_style) {
    case InitStyle::nanogpt:  // Writers start smaller, as their outputs add up.
      return {0.02F, 0.02F, 0.02F / std::sqrt(2 * static_cast<float>(spec.depth())), 0.02F, 1};
    case InitStyle::modern:  // Logits start at 0. A tied head is not, so the gain before it is.
      return {1, 1 / std::sqrt(static_cast<float>(spec.width)), 0, 0,
              spec.tie_embeddings ? 0.0F : 1.0F};
  }
  __builtin_unreachable();
}

int64_t padding_row(const DecoderSpec& spec) {
  if (!spec.pad_token || !spec.family->freezes_padding) return -1;
  return *spec.pad_token + (*spec.pad_token < 0 ? spec.vocab_size : 0);
}

Norm make_norm(const Module& parent, std::string_view name, int64_t width, const NormSpec& norm,
               const Cut& cut, float first_gain, float output_scale) {
  return {parent,
          name,
          width,
          norm.kind,
          norm.eps,
          norm.bias,
          cut,
          first_gain - norm.gain_offset,
          {norm.gain_offset, output_scale}};
}

NormSpec for_stream(NormSpec norm, const DecoderSpec& spec) {
  norm.eps = static_cast<float>(norm.eps / (spec.residual_scale * spec.residual_scale));
  return norm;
}

Tensor picked_rows(const Tensor& x, const Pass& pass) {
  return pass.picked ? embedding(pass.picked, x.view_rows(0, x.rows()), x.dtype()) : x;
}

}  // namespace backspool
