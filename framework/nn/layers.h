// The layers that networks are built from.
#pragma once

#include <cstdint>
#include <string_view>

#include "framework/nn/module.h"

namespace backspool {

/// A layer's output with its bias, if any, still to be added. A norm does that, and finds the
/// bias's gradient, at no cost.
struct Delta {
  Tensor value, bias;

  Tensor sum() const { return bias ? add(value, bias) : value; }
};

class Linear : public Module {
 public:
  /// The weights start as normal noise of that deviation, and the bias as zeros.
  Linear(const Module& parent, std::string_view name, int64_t inputs, int64_t outputs,
         bool has_bias = true, float deviation = 0.02F)
      : Module(parent, name),
        weight_(parameter("weight", {outputs, inputs}, {.deviation = deviation})),
        bias_(parameter_if(has_bias, "bias", {outputs})) {}

  Tensor operator()(const Tensor& x) const { return linear(x, weight_, bias_); }

  Delta delta(const Tensor& x) const { return {linear(x, weight_), bias_}; }
  const Tensor& weight() const { return weight_; }
  const Tensor& bias() const { return bias_; }

 private:
  const Tensor& weight_;
  const Tensor& bias_;
};

class Norm : public Module {
 public:
  Norm(const Module& parent, std::string_view name, int64_t width, NormKind kind, float eps,
       bool has_bias)
      : Module(parent, name),
        kind_(kind),
        eps_(eps),
        gain_(parameter("gain", {width}, {.value = 1})),
        bias_(parameter_if(has_bias, "bias", {width})) {}

  Tensor operator()(const Tensor& x) const { return add({}, {x}).normed; }

  /// residual + dropout(delta), and its norm.
  SumAndNorm add(const Tensor& residual, const Delta& delta, float dropout_rate = 0,
                 const Tensor& dropout_keys = {}) const {
    return add_norm(residual, delta.value, {kind_, eps_, gain_, bias_},
                    dropout(dropout_rate, dropout_keys), delta.bias);
  }

 private:
  NormKind kind_;
  float eps_;
  const Tensor& gain_;
  const Tensor& bias_;
};

class Mlp : public Module {
 public:
  Mlp(const Module& parent, std::string_view name, int64_t width, int64_t hidden,
      Activation activation, bool has_bias, float down_deviation = 0.02F)
      : Module(parent, name),
        activation_(activation),
        up_(*this, "up", width, hidden * inputs_per_output(activation), has_bias),
        down_(*this, "down", hidden, width, has_bias, down_deviation) {}

  Tensor operator()(const Tensor& x) const { return delta(x).sum(); }
  Delta delta(const Tensor& x) const {
    return {mlp(x, {up_.weight(), up_.bias(), down_.weight()}, activation_), down_.bias()};
  }
  const Tensor& output_bias() const { return down_.bias(); }

 private:
  Activation activation_;
  Linear up_, down_;
};

}  // namespace backspool
