// The MLP's activations on packs. Each is x * gate(x), for a gate that rises from 0 to 1.
#pragma once

#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {

template <class Body>
void with_activation(Activation kind, Body body) {
  using A = Activation;
  switch (kind) {
    case A::swiglu:
      return body(std::integral_constant<A, A::swiglu>());
    case A::geglu:
      return body(std::integral_constant<A, A::geglu>());
    case A::clamped_swiglu:
      return body(std::integral_constant<A, A::clamped_swiglu>());
    case A::gelu_tanh:
      return body(std::integral_constant<A, A::gelu_tanh>());
    case A::gelu_erf:
      return body(std::integral_constant<A, A::gelu_erf>());
  }
}

/// (1 + tanh(u)) / 2.
template <class T>
BACKSPOOL_DEVICE float rising(float u) {
  if constexpr (std::is_same_v<T, float>) {
    return 1 / (1 + expf(-2 * u));
  } else {
    return 0.5F * fast_tanh(u) + 0.5F;
  }
}

/// cap * tanh(x / cap). The hardware's tanh is too coarse, as the cap magnifies its error.
template <class T>
BACKSPOOL_DEVICE float capped(float x, float cap) {
  if constexpr (std::is_same_v<T, float>) {
    return cap * tanhf(x / cap);
  } else {
    return cap - __fdividef(2 * cap, fast_exp2(x * (2 * kLog2e / cap)) + 1);
  }
}

/// The derivative of `capped`, from its output.
BACKSPOOL_DEVICE float cap_slope(float y, float cap) { return 1 - y * y * (1 / (cap * cap)); }

struct Activated {
  float value, slope;
};

template <Activation kKind, class T>
BACKSPOOL_DEVICE Activated activate(float x) {
  if constexpr (kKind == Activation::swiglu) {
    const float gate = rising<T>(0.5F * x), y = x * gate;
    return {y, (y - y * gate) + gate};
  } else if constexpr (kKind == Activation::clamped_swiglu) {
    const bool is_past = x > kSwigluLimit;
    const Activated silu =
        activate<Activation::swiglu, T>((is_past ? kSwigluLimit : x) * kSwigluSteepness);
    return {silu.value * (1 / kSwigluSteepness), is_past ? 0 : silu.slope};
  } else if constexpr (kKind == Activation::gelu_tanh || kKind == Activation::geglu) {
    constexpr float kLinear = 0.7978845608F, kCubic = kLinear * 0.044715F;
    const float gate = rising<T>(x * (x * x * kCubic + kLinear)), y = x * gate;
    return {y, (y - y * gate) * (x * x * (6 * kCubic) + 2 * kLinear) + gate};
  } else {
    static_assert(kKind == Activation::gelu_erf);
    const float gate = 0.5F * erfcf(-0.7071067812F * x);
    return {x * gate, x * 0.3989422804F * expf(-0.5F * x * x) + gate};
  }
}

/// What a gated activation makes of its value.
template <Activation kKind>
BACKSPOOL_DEVICE Activated gated_value(float x) {
  if constexpr (kKind != Activation::clamped_swiglu) return {x, 1};
  const bool is_past = fabsf(x) > kSwigluLimit;
  return {(is_past ? copysignf(kSwigluLimit, x) : x) + 1, is_past ? 0.0F : 1.0F};
}

/// For epilogues that learn the kind at run time. Only a gated one uses `value`. Both are rounded
/// as if they had been stored, so that a pass that keeps them gets the same bits.
BACKSPOOL_DEVICE float activated(Activation kind, float x, float value) {
  x = float(bf16(x));
  switch (kind) {
    case Activation::swiglu:
      return activate<Activation::swiglu, bf16>(x).value * float(bf16(value));
    case Activation::geglu:
      return activate<Activation::geglu, bf16>(x).value * float(bf16(value));
    case Activation::clamped_swiglu:
      return activate<Activation::clamped_swiglu, bf16>(x).value *
             gated_value<Activation::clamped_swiglu>(float(bf16(value))).value;
    case Activation::gelu_tanh:
      return activate<Activation::gelu_tanh, bf16>(x).value;
    case Activation::gelu_erf:
      return activate<Activation::gelu_erf, bf16>(x).value;
  }
  __builtin_unreachable();
}

/// The inputs of N neighbouring outputs: one pack, or for a gated activation, gates and values.
template <Activation kKind, class T, int N>
struct ActivationInputs {
  using P = Pack<T, N>;
  static constexpr int kParts = inputs_per_output(kKind);
  P parts[kParts];

  BACKSPOOL_DEVICE static ActivationInputs at(const void* pre, int64_t row, int64_t column,
                                              int64_t hidden) {
    ActivationInputs inputs;
#pragma unroll
    for (int i = 0; i < kParts; ++i)
      inputs.parts[i] = P::at(pre, (row * kParts + i) * hidden + column);
    return inputs;
  }
  BACKSPOOL_DEVICE void put(void* pre, int64_t row, int64_t column, int64_t hidden) const {
#pragma unroll
    for (int i = 0; i < kParts; ++i) parts[i].put(pre, (row * kParts + i) * hidden + column);
  }

  BACKSPOOL_DEVICE P output() const {
    float y[N];
#pragma unroll
    for (int j = 0; j < N; ++j) y[j] = activate<kKind, T>(parts[0][j]).value * factor(j).value;
    return P::of(y);
  }

  /// Replaces the inputs with their gradients, adds those to `sums`, and returns the output.
  BACKSPOOL_DEVICE P differentiate(const P& dout, float (&sums)[kParts][N]) {
    float y[N], grads[kParts][N];
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const Activated a = activate<kKind, T>(parts[0][j]);
      y[j] = a.value * factor(j).value;
      sums[0][j] += grads[0][j] = dout[j] * factor(j).value * a.slope;
      if constexpr (kParts == 2) sums[1][j] += grads[1][j] = dout[j] * a.value * factor(j).slope;
    }
#pragma unroll
    for (int i = 0; i < kParts; ++i) parts[i] = P::of(grads[i]);
    return P::of(y);
  }

 private:
  BACKSPOOL_DEVICE Activated factor(int j) const {
    return kParts == 2 ? gated_value<kKind>(parts[kParts - 1][j]) : Activated{1, 0};
  }
};

}  // namespace backspool::gpu
