// The gated delta rule, a token at a time, for any type and size. Decoding uses it on every card.
//
// The state stays in registers. Its rows do not depend on each other, so eight lanes take one, and
// there is no barrier. Backward needs no earlier states. Given each token's u and its gradient,
// the state's columns do not depend on each other either, so the same eight lanes then take a
// column, forward through the state and back through its gradient.
#include "framework/backends/gpu/common.cuh"
#include "framework/backends/gpu/vendor.h"

namespace backspool::gpu {
namespace {

using kernel::DeltaRule;

constexpr int kLineLanes = 8, kLines = 16;

/// This lane's part of a row or a column of a state. It moves in packs of N.
template <int kEach, int N = 1>
struct Line {
  float x[kEach] = {};

  template <class T>
  BACKSPOOL_DEVICE static Line at(const T* from, int size) {
    Line line;
#pragma unroll
    for (int n = 0, i = threadIdx.x % kLineLanes * N; n < kEach; n += N, i += kLineLanes * N) {
      const auto pack = i < size ? Pack<T, N>::at(from, i) : Pack<T, N>{};
#pragma unroll
      for (int j = 0; j < N; ++j) line.x[n + j] = pack[j];
    }
    return line;
  }
  BACKSPOOL_DEVICE void put(float* to, int size) const {
#pragma unroll
    for (int n = 0, i = threadIdx.x % kLineLanes * N; n < kEach; n += N, i += kLineLanes * N) {
      float part[N];
#pragma unroll
      for (int j = 0; j < N; ++j) part[j] = x[n + j];
      if (i < size) Pack<float, N>::of(part).put(to, i);
    }
  }
  BACKSPOOL_DEVICE float dot(const Line& other) const {
    float sum = 0;
#pragma unroll
    for (int n = 0; n < kEach; ++n) sum += x[n] * other.x[n];
    return warp_reduce(sum, Add(), kLineLanes);
  }
  /// It becomes kept * itself + factor * other.
  BACKSPOOL_DEVICE void blend(float kept, float factor, const Line& other) {
#pragma unroll
    for (int n = 0; n < kEach; ++n) x[n] = kept * x[n] + factor * other.x[n];
  }
};

/// blockIdx.x is a run and a value head, and blockIdx.y picks its lines.
template <class T>
struct Sweep {
  const DeltaRule& k;
  kernel::DeltaRows::Run run;
  int head, line;
  bool exists, writes;  ///< Lanes past the last line repeat it, so that whole warps shuffle.

  BACKSPOOL_DEVICE Sweep(const DeltaRule& rule, int lines)
      : k(rule),
        run(k.rows.run(blockIdx.x / int(k.shape.value_heads))),
        head(blockIdx.x % int(k.shape.value_heads)),
        line(blockIdx.y * kLines + threadIdx.x / kLineLanes),
        exists(line < lines),
        writes(exists && threadIdx.x % kLineLanes == 0),
        key_at_(head / int(k.shape.group()) * k.shape.key_size) {
    line = min(line, lines - 1);
  }
  BACKSPOOL_DEVICE int64_t end() const { return run.first + run.length; }
  BACKSPOOL_DEVICE int64_t item(int64_t token) const { return token * k.shape.value_heads + head; }
  BACKSPOOL_DEVICE const T* channels(int64_t token) const {
    return k.qkv.as<T>() + token * k.shape.channels();
  }
  BACKSPOOL_DEVICE const T* query(int64_t token) const { return channels(token) + key_at_; }
  BACKSPOOL_DEVICE const T* key(int64_t token) const { return query(token) + k.shape.key_width(); }
  BACKSPOOL_DEVICE float value(int64_t token) const {
    return float(channels(token)[2 * k.shape.key_width() + head * k.shape.value_size + line]);
  }
  BACKSPOOL_DEVICE float decay(int64_t token) const {
    return k.rows.position_of(run, token) > 0 ? expf(k.gates[2 * item(token)]) : 0;
  }
  BACKSPOOL_DEVICE float beta(int64_t token) const { return k.gates[2 * item(token) + 1]; }

 private:
  int key_at_;
};

/// With `updates`, it writes each u there in place of the output. Longer runs are left alone.
template <class T, int kEach, int N>
__global__ void __launch_bounds__(kLines* kLineLanes)
    delta_forward(DeltaRule k, int64_t longest, float* updates) {
  using L = Line<kEach, N>;
  pdl_launch_dependents();
  const int keys = k.shape.key_size, values = k.shape.value_size;
  const Sweep<T> own(k, values);
  float* slot = own.run.state + (own.head * values + own.line) * keys;
  if (own.run.position > 0) prefetch_to_l2(slot + threadIdx.x % kLineLanes * keys / kLineLanes);
  pdl_wait_alone();
  if (own.run.length > longest) return;
  L state = own.run.position > 0 ? L::at(slot, keys) : L{};
  for (int64_t token = own.run.first; token < own.end(); ++token) {
    const L key = L::at(own.key(token), keys), query = L::at(own.query(token), keys);
    const float decay = own.decay(token);
    const float u = own.beta(token) * (own.value(token) - decay * state.dot(key));
    state.blend(decay, u, key);
    if (token + 1 == own.run.first + own.run.kept && own.exists) state.put(slot, keys);
    const int64_t at = own.item(token) * values + own.line;
    if (updates != nullptr) {
      if (own.writes) updates[at] = u;
      continue;
    }
    const float out = state.dot(query);
    if (own.writes) k.out.as<T>()[at] = T(out);
  }
}

/// What backward passes between its kernels, for each token and value head.
struct Passed {
  float *u, *du;        ///< [value_size]
  float *dq, *reading;  ///< [key_size]. The first then holds the terms of the decays' gradient.
};

template <class T, int kEach>
__global__ void __launch_bounds__(kLines* kLineLanes)
    delta_rows_backward(kernel::DeltaRuleBackward k, Passed passed) {
  using L = Line<kEach>;
  pdl_wait();
  const int keys = k.forward.shape.key_size, values = k.forward.shape.value_size;
  const Sweep<T> own(k.forward, values);
  L dstate;
  for (int64_t token = own.end(); token-- > own.run.first;) {
    const int64_t at = own.item(token) * values + own.line;
    const L key = L::at(own.key(token), keys);
    dstate.blend(1, float(k.dout.as<T>()[at]), L::at(own.query(token), keys));
    const float du = dstate.dot(key), dv = own.beta(token) * du, decay = own.decay(token);
    dstate.blend(decay, -decay * dv, key);
    if (!own.writes) continue;
    passed.du[at] = du;
    k.d.dv.as<T>()[at] = T(dv);
  }
}

/// A key both reads the state and writes it, and its gradient is the sum of those two.
template <class T, int kEach>
__global__ void __launch_bounds__(kLines* kLineLanes)
    delta_columns_backward(kernel::DeltaRuleBackward k, Passed passed) {
  using L = Line<kEach>;
  pdl_wait();
  const int keys = k.forward.shape.key_size, values = k.forward.shape.value_size;
  const Sweep<T> own(k.forward, keys);
  const auto row = [&](const auto* array, int64_t token) {
    return L::at(array + own.item(token) * values, values);
  };
  L state, dstate;
  for (int64_t token = own.run.first; token < own.end(); ++token) {
    const float decay = own.decay(token);
    const float reading = -decay * own.beta(token) * state.dot(row(passed.du, token));
    state.blend(decay, float(own.key(token)[own.line]), row(passed.u, token));
    const float dq = state.dot(row(k.dout.as<T>(), token));
    if (!own.writes) continue;
    passed.dq[own.item(token) * keys + own.line] = dq;
    passed.reading[own.item(token) * keys + own.line] = reading;
  }
  for (int64_t token = own.end(); token-- > own.run.first;) {
    const float q = float(own.query(token)[own.line]), key = float(own.key(token)[own.line]);
    const float decay = own.decay(token);
    dstate.blend(1, q, row(k.dout.as<T>(), token));
    const float writing = dstate.dot(row(passed.u, token));
    dstate.blend(decay, -decay * own.beta(token) * key, row(passed.du, token));
    if (!own.writes) continue;
    const int64_t at = own.item(token) * keys + own.line;
    T* dq = k.d.dqk.as<T>() + 2 * own.item(token) * keys + own.line;
    dq[0] = T(passed.dq[at]);
    dq[keys] = T(passed.reading[at] + writing);
    passed.dq[at] = q * passed.dq[at] + key * (passed.reading[at] - writing);
  }
}

/// The decays through a token scale up what it reads, and scale down what it writes. A warp takes
/// one head of one row.
__global__ void delta_gates_backward(kernel::DeltaRuleBackward k, Passed passed) {
  pdl_wait();
  const int keys = k.forward.shape.key_size, values = k.forward.shape.value_size;
  const Sweep<float> own(k.forward, 1);
  double later = 0;
  for (int64_t token = own.end(); token-- > own.run.first;) {
    const int64_t item = own.item(token);
    float terms = 0, dbeta = 0;
    for (int i = threadIdx.x; i < keys; i += kWarp) terms += passed.dq[item * keys + i];
    for (int i = threadIdx.x; i < values; i += kWarp)
      dbeta += passed.du[item * values + i] * passed.u[item * values + i];
    later = k.forward.rows.position_of(own.run, token) > 0 ? later + warp_reduce(terms) : 0;
    dbeta = warp_reduce(dbeta);
    if (threadIdx.x > 0) continue;
    k.d.dgates[2 * item] = float(later);
    k.d.dgates[2 * item + 1] = dbeta;
  }
}

/// Calls `body` with the activations' type, and how many elements of a line each lane has.
template <class Body>
void with_lines(DType dtype, int64_t size, Body body) {
  with_type(dtype, [&](auto type) {
    if (size <= 128) return body(type, Constant<128 / kLineLanes>());
    body(type, Constant<DeltaShape::kLargestHead / kLineLanes>());
  });
}

Grid sweeps(const DeltaRule& k, int64_t lines) {
  return {dim3(k.rows.runs() * k.shape.value_heads, ceil_div(lines, kLines)), kLines * kLineLanes};
}

void follow_tokens(Gpu& gpu, const DeltaRule& k, int64_t longest, float* updates = nullptr) {
  const bool is_packable = (k.shape.key_size | k.shape.value_size | k.rows.stride) % 4 == 0 &&
                           is_aligned(k.qkv.data, k.rows.states);
  with_lines(k.qkv.dtype, k.shape.key_size, [&]<class T>(T, auto each) {
    launch_kernel(gpu, is_packable ? delta_forward<T, each, 4> : delta_forward<T, each, 1>,
                  sweeps(k, k.shape.value_size), k, longest, updates);
  });
}

}  // namespace

void run(Gpu& gpu, const DeltaRule& k) {
  if (!gpu.vendor->run(gpu, k)) return follow_tokens(gpu, k, INT64_MAX);
  if (k.rows.sequences) follow_tokens(gpu, k, kernel::DeltaRows::kMostDrafted);
}

void run(Gpu& gpu, const kernel::DeltaRuleBackward& k) {
  if (gpu.vendor->run(gpu, k)) return;
  const DeltaRule& f = k.forward;
  const int64_t items = f.rows.tokens() * f.shape.value_heads;
  const Scratch<float> u(gpu, items * f.shape.value_size), du(gpu, items * f.shape.value_size);
  const Scratch<float> dq(gpu, items * f.shape.key_size), reading(gpu, items * f.shape.key_size);
  const Passed passed{u.data(), du.data(), dq.data(), reading.data()};
  follow_tokens(gpu, f, INT64_MAX, passed.u);
  with_lines(f.qkv.dtype, f.shape.key_size, [&]<class T>(T, auto each) {
    launch_kernel(gpu, delta_rows_backward<T, each>, sweeps(f, f.shape.value_size), k, passed);
  });
  with_lines(f.qkv.dtype, f.shape.value_size, [&]<class T>(T, auto each) {
    launch_kernel(gpu, delta_columns_backward<T, each>, sweeps(f, f.shape.key_size), k, passed);
  });
  launch_kernel(gpu, delta_gates_backward, {sweeps(f, 1).blocks, kWarp}, k, passed);
}

}  // namespace backspool::gpu
