// A gated delta net, as a mixer. Tensor-parallel ranks share its key heads, each with its value
// heads.
#include "framework/ops/gated_delta.h"
#include "models/layers/mixer.h"

namespace backspool {
namespace {

/// With these, a new head forgets over about 50 tokens, and heads differ severalfold.
constexpr Init kFirstLogRate{.deviation = 1}, kFirstStepBias{.value = -4};
constexpr Init kFirstTaps{.deviation = 0.3F};

class DeltaNet final : public Mixer, Module {
 public:
  DeltaNet(const Module& block, const DecoderSpec& spec, int64_t index, const DeltaShape& whole)
      : Module(block, "attention"),
        whole_(whole),
        index_(index),
        eps_(spec.layers[index].norm.eps),
        key_heads_(tensor_ranks().share({0, whole.key_heads})),
        value_heads_(key_heads_.scaled(whole.group())),
        shape_(whole.with_key_heads(key_heads_.count())),
        in_(*this, "in", spec.width, whole.width(), false, WeightStart::of(spec).reader,
            projection_rows(),
            {.heights = {whole.key_width(), whole.key_width(), whole.value_width(),
                         whole.value_width(), whole.value_heads, whole.value_heads}}),
        out_(*this, "out", whole.value_width(), spec.width, false, WeightStart::of(spec).writer,
             Cut::of_columns(value_heads_.scaled(whole.value_size))),
        taps_(parameter("taps", {whole.taps * whole.channels()}, kFirstTaps, tap_rows())),
        log_rate_(parameter("log_rate", {whole.value_heads}, kFirstLogRate,
                            Cut::of_rows({{value_heads_}}))),
        step_bias_(parameter("step_bias", {whole.value_heads}, kFirstStepBias,
                             Cut::of_rows({{value_heads_}}))),
        gain_(parameter(
            "norm.gain", {whole.value_size}, {.value = 1},
            Cut::of_rows({{.is_copy = !tensor_ranks().is_first(), .sharers = tensor_ranks()}}))) {}

  Delta operator()(const Tensor& x, const Pass& pass, LentKeys& /*lent*/) const override {
    const LayerStates states =
        pass.cache != nullptr ? pass.cache->states(index_, pass.sequences) : LayerStates();
    const Tensor& gain = pass.adapters.shared().value_of(gain_);
    const Tensor mixed =
        gated_delta(in_(x, pass), shape_, {taps_, log_rate_, step_bias_, gain, eps_}, pass.packing,
                    states.first ? &states : nullptr);
    return out_.delta(picked_rows(mixed, pass), pass);
  }

  CacheShape::Need cache_need() const override { return {.state_floats = shape_.state_floats()}; }

  /// Each token reads the state twice, and writes it once.
  double mixing_flops_per_token(int64_t length) const override {
    return length > 0 ? 18 * static_cast<double>(whole_.matrix_floats()) : 0;
  }

 private:
  std::vector<Piece> channels(int64_t first) const {
    const Range keys = key_heads_.scaled(whole_.key_size).shifted(first);
    return {{keys},
            {keys.shifted(whole_.key_width())},
            {value_heads_.scaled(whole_.value_size).shifted(first + 2 * whole_.key_width())}};
  }
  Cut projection_rows() const {
    std::vector<Piece> pieces = channels(0);
    pieces.push_back({value_heads_.scaled(whole_.value_size).shifted(whole_.channels())});
    pieces.push_back({value_heads_.shifted(whole_.gates_at())});
    pieces.push_back({value_heads_.shifted(whole_.gates_at() + whole_.value_heads)});
    return Cut::of_rows(pieces);
  }
  Cut tap_rows() const {
    std::vector<Piece> pieces;
    for (int64_t tap = 0; tap < whole_.taps; ++tap)
      std::ranges::copy(channels(tap * whole_.channels()), std::back_inserter(pieces));
    return Cut::of_rows(pieces);
  }

  DeltaShape whole_;
  int64_t index_;
  float eps_;
  Range key_heads_, value_heads_;
  DeltaShape shape_;  ///< Of this rank's heads.
  Linear in_, out_;
  const Tensor& taps_;
  const Tensor& log_rate_;
  const Tensor& step_bias_;
  const Tensor& gain_;
};

}  // namespace

std::unique_ptr<Mixer> make_delta_net(const Module& block, const DecoderSpec& spec, int64_t index,
                                      const DeltaShape& shape) {
  return std::make_unique<DeltaNet>(block, spec, index, shape);
}

}  // namespace backspool
