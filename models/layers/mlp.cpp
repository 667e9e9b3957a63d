#include "models/layers/feed_forward.h"

namespace backspool {
namespace {

class DenseFeedForward final : public FeedForward {
 public:
  DenseFeedForward(const Module& block, const DecoderSpec& spec, const MlpSpec& own)
      : mlp_(block, "mlp", spec.width, own.hidden, own.activation, own.bias,
             WeightStart::of(spec).writer, WeightStart::of(spec).reader) {}

  Delta operator()(const SumAndNorm& x, const Pass& pass, Drops drops) const override {
    return mlp_.delta(x.normed, pass, drops.mlp, drops.result);
  }
  Tensor output_bias() const override { return mlp_.output_bias(); }

 private:
  Mlp mlp_;
};

}  // namespace

std::unique_ptr<FeedForward> make_mlp(const Module& block, const DecoderSpec& spec, int64_t index) {
  return std::make_unique<DenseFeedForward>(block, spec, spec.layers[index].feed_forward);
}

}  // namespace backspool
