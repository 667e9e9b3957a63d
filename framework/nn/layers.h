// The layers that networks are built from.
#pragma once

#include <cstdint>
#include <string_view>

#include "framework/autograd/tape.h"
#include "framework/distributed/ops.h"
#include "framework/nn/module.h"
#include "framework/nn/pass.h"

namespace backspool {

/// A layer's output with its bias, if any, still to be added. A norm does that, and finds the
/// bias's gradient, at no cost.
struct Delta {
  Tensor value, bias;
  NormWeights post_norm = {};  ///< In place of the bias, a norm may be left to do.

  Tensor sum() const {
    if (post_norm.gain) return add_norm({}, value, post_norm).normed;
    return bias ? add(value, bias) : value;
  }
};

class Linear : public Module {
 public:
  /// The weights start as normal noise of that deviation, and the bias as zeros. With a `cut`,
  /// this rank makes some of the outputs, or takes some of the inputs. Several projections of
  /// one input may be fused into one, whose outputs are theirs in turn: `purpose` has their sizes.
  Linear(const Module& parent, std::string_view name, int64_t inputs, int64_t outputs,
         bool has_bias = true, float deviation = 0.02F, const Cut& cut = {},
         const Purpose& purpose = {})
      : Module(parent, name),
        weight_(declare("weight", {outputs, inputs}, {.deviation = deviation}, cut, 1, purpose)),
        bias_(parameter_if(has_bias, "bias", {outputs}, {}, cuts_inputs(cut) ? Cut() : cut)),
        sums_parts_(cuts_inputs(cut)),
        fans_out_(cut.pieces && !sums_parts_) {}

  Tensor operator()(const Tensor& x, const Pass& pass = {}) const {
    return sums_parts_ ? delta(x, pass).sum() : linear(input(x), matrix(x, pass), bias_);
  }

  Delta delta(const Tensor& x, const Pass& pass = {}) const {
    return output(linear(input(x), matrix(x, pass)));
  }

  /// The same, for an op that will find the bias's gradient itself.
  Tensor with_untracked_bias(const Tensor& x, const Pass& pass = {}) const {
    return linear(input(x), matrix(x, pass), bias_ ? bias_.view(0, bias_.shape()) : Tensor());
  }

  // For fused ops, which do the product between these two themselves.
  Tensor input(const Tensor& x) const { return fans_out_ ? fan_out(x, tensor_ranks()) : x; }
  Delta output(Tensor y) const {
    return {sums_parts_ ? sum_over(std::move(y), tensor_ranks()) : y, bias_};
  }
  /// For the rows of `x`.
  Matrix matrix(const Tensor& x, const Pass& pass = {}) const {
    Matrix all(weight_.value, pass.adapters.low_rank(weight_.value), pass.dropout_keys,
               pass.is_training ? weight_.float8.get() : nullptr);
    all.adapter_ids = pass.adapters.ids_of(x);
    return all;
  }
  const Tensor& weight() const { return weight_.value; }
  const Tensor& bias() const { return bias_; }

 private:
  static bool cuts_inputs(const Cut& cut) { return cut.columns != Range::everything(); }

  const Parameter& weight_;
  const Tensor& bias_;
  bool sums_parts_, fans_out_;
};

class Norm : public Module {
 public:
  Norm(const Module& parent, std::string_view name, int64_t width, NormKind kind, float eps,
       bool has_bias, const Cut& cut = {}, float first_gain = 1, GainForm gain_form = {})
      : Module(parent, name),
        kind_(kind),
        eps_(eps),
        gain_form_(gain_form),
        gain_(parameter("gain", {width}, {.value = first_gain}, cut)),
        bias_(parameter_if(has_bias, "bias", {width}, {}, cut)) {}

  Tensor operator()(const Tensor& x, const Pass& pass = {}) const {
    return add({}, {x}, 0, pass).normed;
  }

  /// (residual + dropout(delta)) * sum_scale, and its norm.
  SumAndNorm add(const Tensor& residual, const Delta& delta, float dropout_rate = 0,
                 const Pass& pass = {}, const Tensor& sum_scale = {}) const {
    const auto with = [&](const Adaptation& adapter) {
      return add_norm(residual, delta.value, weights(adapter),
                      dropout(dropout_rate, pass.dropout_keys), delta.bias, sum_scale,
                      delta.post_norm);
    };
    SumAndNorm out = with(pass.adapters.shared());
    for (const auto& [index, adapter] : pass.adapters.mixed()) {
      if (adapter->replaces(gain_))
        out.normed = pass.adapters.select(index, with(*adapter).normed, out.normed);
    }
    return out;
  }

  /// The norm of a part's output. Where it can, it leaves the work to the `add` that takes the
  /// result, which spares decoding a kernel.
  Delta after(const Delta& delta, const Pass& pass) const {
    const NormWeights own = weights(pass.adapters.shared());
    bool can_wait =
        kind_ == NormKind::rms && !own.bias && !delta.bias && !needs_grad(delta.value, own.gain);
    for (const auto& [index, adapter] : pass.adapters.mixed())
      can_wait &= !adapter->replaces(gain_);
    return can_wait ? Delta{delta.value, {}, own} : Delta{add({}, delta, 0, pass).normed};
  }

 private:
  NormWeights weights(const Adaptation& adapter) const {
    return {kind_, eps_, adapter.value_of(gain_), adapter.value_of(bias_), gain_form_};
  }

  NormKind kind_;
  float eps_;
  GainForm gain_form_;
  const Tensor& gain_;
  const Tensor& bias_;
};

class Mlp : public Module {
 public:
  Mlp(const Module& parent, std::string_view name, int64_t width, int64_t hidden,
      Activation activation, bool has_bias, float down_deviation = 0.02F,
      float up_deviation = 0.02F)
      : Module(parent, name),
        activation_(activation),
        up_(*this, "up", width, hidden * inputs_per_output(activation), has_bias, up_deviation,
            up_rows(hidden), {.heights = std::vector(inputs_per_output(activation), hidden)}),
        down_(*this, "down", hidden, width, has_bias, down_deviation,
              Cut::of_columns(own_part(hidden))) {}

  Tensor operator()(const Tensor& x) const { return delta(x).sum(); }
  Delta delta(const Tensor& x, const Pass& pass = {}, bool recomputes = false,
              bool only_for_backward = false) const {
    const MlpWeights weights{up_.matrix(x, pass), up_.bias(), down_.matrix(x, pass)};
    return down_.output(mlp(up_.input(x), weights, activation_, recomputes, only_for_backward));
  }
  const Tensor& output_bias() const { return down_.bias(); }

 private:
  /// Of the hidden columns, in quantisation's blocks where it can be, or else in eights, as the
  /// fast kernels want.
  Range own_part(int64_t hidden) const {
    int64_t unit = 1;
    for (const int64_t size : {int64_t{8}, kBlockWidth})
      if (hidden % size == 0 && hidden / size >= tensor_ranks().size()) unit = size;
    return tensor_ranks().share({0, hidden / unit}).scaled(unit);
  }
  Cut up_rows(int64_t hidden) const {
    std::vector<Piece> pieces(inputs_per_output(activation_));
    for (int64_t i = 0; i < std::ssize(pieces); ++i)
      pieces[i].rows = own_part(hidden).shifted(i * hidden);
    return Cut::of_rows(pieces);
  }

  Activation activation_;
  Linear up_, down_;
};

}  // namespace backspool
