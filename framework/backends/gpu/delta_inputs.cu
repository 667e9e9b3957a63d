// What surrounds the delta rule: the convolution and the gates before it, and the norm after it.
// A warp takes one head of one token, so that a head's norm is a sum over its lanes.
#include "framework/backends/gpu/activation.cuh"

namespace backspool::gpu {
namespace {

using kernel::DeltaInputs;

constexpr int kHeadEach = DeltaShape::kLargestHead / kWarp, kTapBand = 64;

/// A lane's elements of a head, which move in packs of N. Those past the head's end are 0.
template <int N>
struct Share {
  float values[kHeadEach] = {};

  BACKSPOOL_DEVICE float& operator[](int n) { return values[n]; }

  /// Calls `body(its first register, its place in the head)` for each pack.
  template <class Body>
  BACKSPOOL_DEVICE static void each_pack(int size, Body body) {
#pragma unroll
    for (int n = 0; n < kHeadEach; n += N) {
      if (const int i = n * kWarp + threadIdx.x % kWarp * N; i < size) body(n, i);
    }
  }
  /// The same for each element.
  template <class Body>
  BACKSPOOL_DEVICE static void each(int size, Body body) {
    each_pack(size, [&](int n, int i) {
#pragma unroll
      for (int j = 0; j < N; ++j) body(n + j, i + j);
    });
  }

  template <class T>
  BACKSPOOL_DEVICE static Share at(const T* head, int size) {
    Share share;
    each_pack(size, [&](int n, int i) {
      const auto pack = Pack<T, N>::at(head, i);
#pragma unroll
      for (int j = 0; j < N; ++j) share[n + j] = pack[j];
    });
    return share;
  }
  template <class T>
  BACKSPOOL_DEVICE void put(T* head, int size) const {
    each_pack(size, [&](int n, int i) {
      float part[N];
#pragma unroll
      for (int j = 0; j < N; ++j) part[j] = values[n + j];
      Pack<T, N>::of(part).put(head, i);
    });
  }
};

/// Calls `body` with a value of the activation type, and how many elements to move at once.
template <class Body>
void with_head_packs(DType dtype, const DeltaShape& shape, bool aligned, Body body) {
  const bool is_packable = aligned && (shape.key_size | shape.value_size | shape.width()) % 4 == 0;
  with_type(dtype, [&](auto type) {
    if (is_packable) return body(type, Constant<4>());
    body(type, Constant<1>());
  });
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

/// The channels of the token that is `back` before a run's first.
BACKSPOOL_DEVICE float* kept_inputs(const DeltaInputs& k, const kernel::DeltaRows::Run& run,
                                    int back) {
  return run.state + k.shape.matrix_floats() + (k.shape.taps - 1 - back) * k.shape.channels();
}

template <class T, int N>
BACKSPOOL_DEVICE Share<N> convolve(const DeltaInputs& k, const ChannelHead& own) {
  const kernel::DeltaRows::Run run = k.rows.run_of(own.token);
  const int taps = k.shape.taps, channels = k.shape.channels(), width = k.shape.width();
  const int reach = min(int(k.rows.position_of(run, own.token)), taps - 1);
  const int fresh = own.token - run.first;  // Inputs further back are in the state.
  const T* x = k.x.as<T>() + own.token * width + own.first;
  const T* tap = k.taps.as<T>() + (taps - 1) * channels + own.first;
  Share<N> sums;
  for (int back = 0; back <= reach; ++back, x -= width, tap -= channels) {
    Share<N>::each_pack(own.size, [&](int n, int i) {
      const auto weights = Pack<T, N>::at(tap, i);
      if (back <= fresh) {
        const auto inputs = Pack<T, N>::at(x, i);
#pragma unroll
        for (int j = 0; j < N; ++j) sums[n + j] += weights[j] * inputs[j];
      } else {
        const float* inputs = kept_inputs(k, run, back - fresh) + own.first + i;
#pragma unroll
        for (int j = 0; j < N; ++j) sums[n + j] += weights[j] * inputs[j];
      }
    });
  }
  return sums;
}

/// The same for a sequence's one new token, which then joins the inputs that its state keeps. No
/// other warp reads those. Decoding waits for this, so what it needs is fetched before `pdl_wait`.
template <class T, int N>
BACKSPOOL_DEVICE Share<N> convolve_single(const DeltaInputs& k, const ChannelHead& own) {
  const kernel::DeltaRows::Run run = k.rows.run(own.token);
  const int taps = k.shape.taps;
  const auto tap = [&](int back) {
    return k.taps.as<T>() + (taps - 1 - back) * k.shape.channels() + own.first;
  };
  const auto kept = [&](int back) { return kept_inputs(k, run, back) + own.first; };
  for (int back = 0; back < taps; ++back) {
    Share<N>::each_pack(own.size, [&](int /*n*/, int i) {
      prefetch_to_l2(tap(back) + i);
      if (back > 0) prefetch_to_l2(kept(back) + i);
    });
  }
  if (const int head = own.head - 2 * k.shape.key_heads; head >= 0) {
    prefetch_to_l2(k.log_rate.as<T>() + head);
    prefetch_to_l2(k.step_bias.as<T>() + head);
  }
  pdl_wait_alone();
  const T* x = k.x.as<T>() + own.token * k.shape.width() + own.first;
  Share<N> sums, inputs = Share<N>::at(x, own.size);
  for (int back = 0; back < taps; ++back) {
    const bool has_older = back + 1 < taps;
    Share<N> weights = Share<N>::at(tap(back), own.size), older;
    if (has_older && back < run.position) older = Share<N>::at(kept(back + 1), own.size);
    sums.each(own.size, [&](int n, int /*i*/) { sums[n] += weights[n] * inputs[n]; });
    if (has_older && run.kept > 0) inputs.put(kept(back + 1), own.size);
    inputs = older;
  }
  return sums;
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

template <class T, int N>
__global__ void delta_inputs(DeltaInputs k) {
  pdl_launch_dependents();
  const ChannelHead own(k.shape);
  const bool is_single = own.token < k.rows.sequences.singles;
  if (!is_single) pdl_wait_alone();
  if (own.token >= k.rows.tokens()) return;
  Share<N> y = is_single ? convolve_single<T, N>(k, own) : convolve<T, N>(k, own);
  float squares = 0;
  y.each(own.size, [&](int n, int /*i*/) {
    y[n] = silu<T>(y[n]).value;
    squares += y[n] * y[n];
  });
  const float scale =
      own.is_value ? 1 : own.scale * rsqrtf(warp_reduce(squares) + DeltaInputs::kEps);
  y.each(own.size, [&](int n, int /*i*/) { y[n] *= scale; });
  y.put(k.qkv.as<T>() + own.token * k.shape.channels() + own.first, own.size);
  if (!own.is_value || threadIdx.x % kWarp != 0) return;
  const int head = own.head - 2 * k.shape.key_heads;
  const kernel::DeltaGates gates = gates_of(k, own.token, head);
  float* to = k.gates + 2 * (own.token * k.shape.value_heads + head);
  to[0] = gates.log_decay;
  to[1] = gates.beta;
}

/// A thread takes one channel of a sequence with several new tokens, which blockIdx.y picks.
template <class T>
__global__ void keep_latest_channels(DeltaInputs k) {
  pdl_wait();
  const int channel = thread_index(), count = k.shape.taps - 1;
  const kernel::DeltaRows::Run run = k.rows.run(k.rows.sequences.singles + blockIdx.y);
  if (channel >= k.shape.channels() || run.kept == 0) return;
  for (int back = count; back > 0; --back) {
    const int within = run.kept - back;
    kept_inputs(k, run, back)[channel] =
        within >= 0 ? float(k.x.as<T>()[(run.first + within) * k.shape.width() + channel])
        : run.position + within >= 0 ? kept_inputs(k, run, -within)[channel]
                                     : 0;
  }
}

/// Writes the gradient of the convolution's result, and those of the gates.
template <class T, int N>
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
  Share<N> dy = Share<N>::at(from, own.size), pre = convolve<T, N>(k.forward, own);
  for (int g = 1; !own.is_value && g < group; ++g) {
    Share<N> more = Share<N>::at(from + 2 * g * own.size, own.size);
    dy.each(own.size, [&](int n, int /*i*/) { dy[n] += more[n]; });
  }
  float squares = 0, along = 0;
  dy.each(own.size, [&](int n, int /*i*/) {
    const float y = silu<T>(pre[n]).value;
    squares += y * y;
    along += y * dy[n];
  });
  const float inverse = own.is_value ? 1 : rsqrtf(warp_reduce(squares) + DeltaInputs::kEps);
  along = own.is_value ? 0 : warp_reduce(along) * inverse * inverse;
  dy.each(own.size, [&](int n, int /*i*/) {
    const Activated y = silu<T>(pre[n]);
    dy[n] = (dy[n] - y.value * along) * inverse * own.scale * y.slope;
  });
  dy.put(dpre + own.token * shape.channels() + own.first, own.size);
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
template <class T, int N>
__global__ void gated_norm(kernel::GatedNormBackward k) {
  const kernel::GatedNorm& f = k.forward;
  if (thread_index() < f.shape.value_size) prefetch_to_l2(f.gain.as<T>() + thread_index());
  pdl_wait();
  const uint32_t item = thread_index() / kWarp, heads = f.shape.value_heads;
  const int size = f.shape.value_size;
  if (item / heads >= f.tokens) return;
  const int64_t at = int64_t{item} * size;
  const int64_t gate_at = item / heads * f.shape.width() + item % heads * size;
  Share<N> x = Share<N>::at(f.x.as<T>() + at, size), z = Share<N>::at(f.z.as<T>() + gate_at, size);
  Share<N> gain = Share<N>::at(f.gain.as<T>(), size);
  Share<N> d = k.dy ? Share<N>::at(k.dy.as<T>() + at, size) : Share<N>();
  float squares = 0, along = 0;
  x.each(size, [&](int n, int /*i*/) { squares += x[n] * x[n]; });
  const float inverse = rsqrtf(warp_reduce(squares) / size + f.eps);
  if (!k.dy) {
    x.each(size, [&](int n, int /*i*/) { x[n] = x[n] * inverse * gain[n] * silu<T>(z[n]).value; });
    return x.put(f.y.as<T>() + at, size);
  }
  Share<N> dz, gain_terms;
  x.each(size, [&](int n, int /*i*/) {
    const float normed = x[n] * inverse;
    const Activated gate = silu<T>(z[n]);
    dz[n] = d[n] * normed * gain[n] * gate.slope;
    gain_terms[n] = d[n] * normed * gate.value;
    d[n] *= gain[n] * gate.value * inverse;
    along += d[n] * x[n];
  });
  dz.put(k.dz.as<T>() + gate_at, size);
  if (k.gain_terms) gain_terms.put(k.gain_terms.as<T>() + at, size);
  along = warp_reduce(along) * inverse * inverse / size;
  x.each(size, [&](int n, int /*i*/) { d[n] -= x[n] * along; });
  d.put(k.dx.as<T>() + at, size);
}

}  // namespace

void run(Gpu& gpu, const DeltaInputs& k) {
  const bool aligned =
      is_aligned(k.x.data, k.taps.data, k.qkv.data, k.rows.states) && k.rows.stride % 4 == 0;
  const int64_t longer = k.rows.sequences.count - k.rows.sequences.singles;
  with_head_packs(k.x.dtype, k.shape, aligned, [&]<class T>(T, auto n) {
    launch_kernel(gpu, delta_inputs<T, n>, ChannelHead::grid(k), k);
    launch_kernel(gpu, keep_latest_channels<T>,
                  {dim3(ceil_div(k.shape.channels(), 256), longer), 256}, k);
  });
}

void run(Gpu& gpu, const kernel::DeltaInputsBackward& k) {
  const int64_t tokens = k.forward.rows.tokens(), channels = k.forward.shape.channels();
  const int64_t bands = ceil_div(tokens, kTapBand), all_taps = k.forward.shape.taps * channels;
  check_limit(bands, UINT16_MAX, "a delta net's bands of tokens");
  const Scratch<float> partial(gpu, k.dtaps ? bands * all_taps : 0);
  const Scratch<float> dpre(gpu, tokens * channels);
  const bool aligned = is_aligned(k.forward.x.data, k.forward.taps.data, k.d.dqk.data, k.d.dv.data);
  with_head_packs(k.dx.dtype, k.forward.shape, aligned, [&]<class T>(T, auto n) {
    launch_kernel(gpu, differentiate_channels<T, n>, ChannelHead::grid(k.forward), k, dpre.data());
    launch_kernel(gpu, convolution_backward<T>, {dim3(ceil_div(channels, 256), bands), 256}, k,
                  dpre.data(), k.dtaps ? partial.data() : nullptr);
  });
  if (k.dtaps) finish_column_sums(gpu, partial.data(), bands, all_taps, {k.dtaps});
}

void run(Gpu& gpu, const kernel::GatedNormBackward& k) {
  const kernel::GatedNorm& f = k.forward;
  const bool aligned = is_aligned(f.x.data, f.z.data, f.gain.data, f.y.data, k.dy.data, k.dx.data,
                                  k.dz.data, k.gain_terms.data);
  with_head_packs(f.x.dtype, f.shape, aligned, [&]<class T>(T, auto n) {
    launch_kernel(gpu, gated_norm<T, n>, grid_for(f.tokens * f.shape.value_heads * kWarp), k);
  });
}

void run(Gpu& gpu, const kernel::GatedNorm& k) { run(gpu, kernel::GatedNormBackward{k}); }

}  // namespace backspool::gpu
