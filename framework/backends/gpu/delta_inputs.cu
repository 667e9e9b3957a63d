// What surrounds the delta rule: the convolution and the gates before it, and the norm after it.
// A warp takes one head of one token, so that a head's norm is a sum over its lanes.
#include "framework/backends/gpu/activation.cuh"

namespace backspool::gpu {
namespace {

using kernel::DeltaInputs;

constexpr int kHeadEach = DeltaShape::kLargestHead / kWarp, kTapBand = 64;

/// Calls `body(its register, its place in the head)` for each of this lane's elements.
template <class Body>
BACKSPOOL_DEVICE void each_element(int size, Body body) {
#pragma unroll
  for (int n = 0; n < kHeadEach; ++n) {
    if (const int i = n * kWarp + threadIdx.x % kWarp; i < size) body(n, i);
  }
}

/// Heads are counted across queries, keys and values.
struct ChannelHead {
  int64_t token;
  int head, size, first;  ///< `first` is its first channel.
  bool is_value;
  float scale;

  BACKSPOOL_DEVICE explicit ChannelHead(const DeltaShape& shape) {
    const int normed = 2 * shape.key_heads, all = normed + shape.value_heads;
    const uint32_t item = thread_index() / kWarp;
    token = item / all;
    head = item % all;
    is_value = head >= normed;
    size = is_value ? shape.value_size : shape.key_size;
    first = is_value ? 2 * shape.key_width() + (head - normed) * size : head * size;
    scale = head < shape.key_heads ? rsqrtf(size) : 1;
  }
  static Grid grid(const DeltaInputs& k) {
    const int64_t warps = k.rows.tokens() * (2 * k.shape.key_heads + k.shape.value_heads);
    check_limit(warps, INT32_MAX, "a delta net's tokens times its heads");
    return grid_for(warps * kWarp);
  }
};

/// A channel's input, `back` tokens before one that has at least so many before it.
template <class T>
BACKSPOOL_DEVICE float earlier_input(const DeltaInputs& k, const kernel::DeltaRows::Run& run,
                                     int64_t token, int back, int channel) {
  const int64_t within = token - back - run.first;
  if (within >= 0) return float(k.x.as<T>()[(token - back) * k.shape.width() + channel]);
  const int64_t row = k.shape.taps - 1 + within;
  return run.state[k.shape.matrix_floats() + row * k.shape.channels() + channel];
}

template <class T>
BACKSPOOL_DEVICE void convolve(const DeltaInputs& k, const ChannelHead& own,
                               float (&sums)[kHeadEach]) {
  const kernel::DeltaRows::Run run = k.rows.run_of(own.token);
  const int64_t position = k.rows.position_of(run, own.token);
#pragma unroll 4
  for (int back = 0; back < k.shape.taps; ++back) {
    if (back > position) continue;
    const T* taps = k.taps.as<T>() + (k.shape.taps - 1 - back) * k.shape.channels() + own.first;
    each_element(own.size, [&](int n, int i) {
      sums[n] += float(taps[i]) * earlier_input<T>(k, run, own.token, back, own.first + i);
    });
  }
}

template <class T>
BACKSPOOL_DEVICE Activated silu(float x) {
  return activate<Activation::swiglu, T>(x);
}

BACKSPOOL_DEVICE kernel::DeltaGates gates_of(const DeltaInputs& k, int64_t token, int head) {
  const int64_t b = token * k.shape.width() + k.shape.gates_at() + head;
  return kernel::DeltaGates::of(load(k.x, b), load(k.x, b + k.shape.value_heads),
                                load(k.log_rate, head), load(k.step_bias, head));
}

template <class T>
__global__ void delta_inputs(DeltaInputs k) {
  pdl_wait();
  const ChannelHead own(k.shape);
  if (own.token >= k.rows.tokens()) return;
  float y[kHeadEach] = {}, squares = 0;
  convolve<T>(k, own, y);
  each_element(own.size, [&](int n, int /*i*/) {
    y[n] = silu<T>(y[n]).value;
    squares += y[n] * y[n];
  });
  const float scale =
      own.is_value ? 1 : own.scale * rsqrtf(warp_reduce(squares) + DeltaInputs::kEps);
  T* out = k.qkv.as<T>() + own.token * k.shape.channels() + own.first;
  each_element(own.size, [&](int n, int i) { out[i] = T(y[n] * scale); });
  if (!own.is_value || threadIdx.x % kWarp != 0) return;
  const int head = own.head - 2 * k.shape.key_heads;
  const kernel::DeltaGates gates = gates_of(k, own.token, head);
  float* to = k.gates + 2 * (own.token * k.shape.value_heads + head);
  to[0] = gates.log_decay;
  to[1] = gates.beta;
}

/// A thread takes one channel of sequence blockIdx.y.
template <class T>
__global__ void keep_latest_channels(DeltaInputs k) {
  pdl_wait();
  const int channel = thread_index(), count = k.shape.taps - 1;
  const kernel::DeltaRows::Run run = k.rows.run(blockIdx.y);
  if (channel >= k.shape.channels() || run.kept == 0) return;
  for (int i = 0, back = count - 1; i < count; ++i, --back) {
    run.state[k.shape.matrix_floats() + i * k.shape.channels() + channel] =
        back < run.position + run.kept
            ? earlier_input<T>(k, run, run.first + run.kept - 1, back, channel)
            : 0;
  }
}

/// Writes the gradient of the convolution's result, and those of the gates.
template <class T>
__global__ void differentiate_channels(kernel::DeltaInputsBackward k, float* dpre) {
  pdl_wait();
  const DeltaShape& shape = k.forward.shape;
  const ChannelHead own(shape);
  const int64_t tokens = k.forward.rows.tokens();
  if (own.token >= tokens) return;
  const int heads = shape.value_heads, keys = shape.key_heads, group = heads / keys;
  const int head = own.is_value ? own.head - 2 * keys : own.head % keys * group;
  const int64_t item = own.token * heads + head;
  const T* from = own.is_value ? k.d.dv.as<T>() + item * own.size
                               : k.d.dqk.as<T>() + (2 * item + own.head / keys) * own.size;
  float pre[kHeadEach] = {}, dy[kHeadEach] = {}, squares = 0, along = 0;
  for (int g = 0; g < (own.is_value ? 1 : group); ++g)
    each_element(own.size, [&](int n, int i) { dy[n] += float(from[2 * g * own.size + i]); });
  convolve<T>(k.forward, own, pre);
  each_element(own.size, [&](int n, int /*i*/) {
    const float y = silu<T>(pre[n]).value;
    squares += y * y;
    along += y * dy[n];
  });
  const float inverse = own.is_value ? 1 : rsqrtf(warp_reduce(squares) + DeltaInputs::kEps);
  along = own.is_value ? 0 : warp_reduce(along) * inverse * inverse;
  each_element(own.size, [&](int n, int i) {
    const Activated y = silu<T>(pre[n]);
    dpre[own.token * shape.channels() + own.first + i] =
        (dy[n] - y.value * along) * inverse * own.scale * y.slope;
  });
  if (!own.is_value || threadIdx.x % kWarp != 0) return;
  const kernel::DeltaGates gates = gates_of(k.forward, own.token, head);
  const float* d = k.d.dgates + 2 * item;
  T* db = k.dx.as<T>() + own.token * shape.width() + shape.gates_at() + head;
  db[0] = T(d[1] * (1 - gates.beta));
  db[heads] = T(d[0] * gates.slope);
  k.terms[item] = d[0] * gates.log_decay;
  k.terms[tokens * heads + item] = d[0] * gates.slope;
}

/// A thread takes one channel through band blockIdx.y of the tokens, from its end. It keeps the
/// gradients of the later tokens that read the one at hand.
template <class T>
__global__ void convolution_backward(kernel::DeltaInputsBackward k, const float* dpre,
                                     float* partial) {
  constexpr int kTaps = DeltaShape::kMostTaps;
  pdl_wait();
  const kernel::DeltaRows& rows = k.forward.rows;
  const int channel = thread_index(), channels = k.forward.shape.channels();
  const int taps = k.forward.shape.taps, width = k.forward.shape.width(), length = rows.length;
  if (channel >= channels) return;
  float weights[kTaps], later[kTaps] = {}, sums[kTaps] = {};
#pragma unroll
  for (int j = 0; j < kTaps; ++j)
    weights[j] = j < taps ? float(k.forward.taps.as<T>()[(taps - 1 - j) * channels + channel]) : 0;
  const int top = blockIdx.y * kTapBand, end = min(top + kTapBand + taps - 1, int(rows.tokens()));
  const T* __restrict__ x = k.forward.x.as<T>() + channel;
  T* __restrict__ dx = k.dx.as<T>() + channel;
#pragma unroll 4
  for (int token = end - 1; token >= top; --token) {
    later[0] = dpre[int64_t{token} * channels + channel];
    const bool is_own = token < top + kTapBand;
    const float input = is_own && partial != nullptr ? float(x[int64_t{token} * width]) : 0;
    const bool begins = (rows.positions != nullptr ? rows.positions[token] : token % length) == 0;
    float sum = 0;
#pragma unroll
    for (int j = kTaps - 1; j >= 0; --j) {
      sum += weights[j] * later[j];
      sums[j] += input * later[j];
      if (j > 0) later[j] = begins ? 0 : later[j - 1];
    }
    if (is_own) dx[int64_t{token} * width] = T(sum);
  }
#pragma unroll
  for (int j = 0; j < kTaps; ++j) {
    if (j < taps && partial != nullptr)
      partial[(int64_t{blockIdx.y} * taps + taps - 1 - j) * channels + channel] = sums[j];
  }
}

/// Without `dy`, it is forward.
template <class T>
__global__ void gated_norm(kernel::GatedNormBackward k) {
  pdl_wait();
  const kernel::GatedNorm& f = k.forward;
  const uint32_t item = thread_index() / kWarp, heads = f.shape.value_heads;
  const int size = f.shape.value_size;
  if (item / heads >= f.tokens) return;
  const int64_t at = int64_t{item} * size;
  const int64_t gate_at = item / heads * f.shape.width() + item % heads * size;
  float x[kHeadEach], z[kHeadEach], d[kHeadEach], squares = 0, along = 0;
  each_element(size, [&](int n, int i) {
    x[n] = float(f.x.as<T>()[at + i]);
    z[n] = float(f.z.as<T>()[gate_at + i]);
    d[n] = k.dy ? float(k.dy.as<T>()[at + i]) : 0;
    squares += x[n] * x[n];
  });
  const float inverse = rsqrtf(warp_reduce(squares) / size + f.eps);
  each_element(size, [&](int n, int i) {
    const float normed = x[n] * inverse, gain = float(f.gain.as<T>()[i]);
    const Activated gate = silu<T>(z[n]);
    if (!k.dy) {
      f.y.as<T>()[at + i] = T(normed * gain * gate.value);
      return;
    }
    k.dz.as<T>()[gate_at + i] = T(d[n] * normed * gain * gate.slope);
    if (k.gain_terms) k.gain_terms.as<T>()[at + i] = T(d[n] * normed * gate.value);
    d[n] *= gain * gate.value * inverse;
    along += d[n] * x[n];
  });
  if (!k.dy) return;
  along = warp_reduce(along) * inverse * inverse / size;
  each_element(size, [&](int n, int i) { k.dx.as<T>()[at + i] = T(d[n] - x[n] * along); });
}

}  // namespace

void run(Gpu& gpu, const DeltaInputs& k) {
  with_type(k.x.dtype, [&]<class T>(T) {
    launch_kernel(gpu, delta_inputs<T>, ChannelHead::grid(k), k);
    launch_kernel(gpu, keep_latest_channels<T>,
                  {dim3(ceil_div(k.shape.channels(), 256), k.rows.sequences.count), 256}, k);
  });
}

void run(Gpu& gpu, const kernel::DeltaInputsBackward& k) {
  const int64_t tokens = k.forward.rows.tokens(), channels = k.forward.shape.channels();
  const int64_t bands = ceil_div(tokens, kTapBand), all_taps = k.forward.shape.taps * channels;
  check_limit(bands, UINT16_MAX, "a delta net's bands of tokens");
  const Scratch<float> partial(gpu, k.dtaps ? bands * all_taps : 0);
  const Scratch<float> dpre(gpu, tokens * channels);
  with_type(k.dx.dtype, [&]<class T>(T) {
    launch_kernel(gpu, differentiate_channels<T>, ChannelHead::grid(k.forward), k, dpre.data());
    launch_kernel(gpu, convolution_backward<T>, {dim3(ceil_div(channels, 256), bands), 256}, k,
                  dpre.data(), k.dtaps ? partial.data() : nullptr);
  });
  if (k.dtaps) finish_column_sums(gpu, partial.data(), bands, all_taps, {k.dtaps});
}

void run(Gpu& gpu, const kernel::GatedNormBackward& k) {
  const int64_t warps = k.forward.tokens * k.forward.shape.value_heads;
  with_type(k.forward.x.dtype,
            [&]<class T>(T) { launch_kernel(gpu, gated_norm<T>, grid_for(warps * kWarp), k); });
}

void run(Gpu& gpu, const kernel::GatedNorm& k) { run(gpu, kernel::GatedNormBackward{k}); }

}  // namespace backspool::gpu
