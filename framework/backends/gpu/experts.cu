// Routing tokens to experts, and combining what those make of them.
//
// The slots are a counting sort in three steps. Each block of tokens chooses, and counts its
// choices of each expert. The last block to finish adds those counts up. Then each choice's slot is
// its expert's offset, plus that expert's choices in earlier blocks, plus those before it in its
// own.
#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {
namespace {

using kernel::Route;

/// A warp takes a token. The imitation of 64 lanes has room for only eight warps in a block.
constexpr int kBlockTokens = kWarp == 64 ? 8 : 32;

/// One token's softmax, for a whole warp.
struct RouterRow {
  const Route& k;
  int64_t first;
  float top, inverse;

  BACKSPOOL_DEVICE RouterRow(const Route& route, int64_t token)
      : k(route), first(token * route.experts), top(-INFINITY), inverse(1) {
    each([&](int e) { top = fmaxf(top, logit(e)); });
    top = warp_reduce(top, Max());
    float sum = 0;
    each([&](int e) { sum += p(e); });
    inverse = 1 / warp_reduce(sum);
  }
  /// For this lane's experts.
  template <class Body>
  BACKSPOOL_DEVICE void each(Body body) const {
    for (int e = threadIdx.x % kWarp; e < k.experts; e += kWarp) body(e);
  }
  BACKSPOOL_DEVICE float logit(int e) const { return load(k.logits, first + e); }
  BACKSPOOL_DEVICE float p(int e) const { return expf(logit(e) - top) * inverse; }
  BACKSPOOL_DEVICE float scale(int e) const { return k.scales ? load(k.scales, e) : 1; }
  /// What the chosen ones' p is divided by. Lane j has choice j, and the other lanes -1.
  BACKSPOOL_DEVICE float total(int choice) const {
    return k.normalizes ? warp_reduce(choice >= 0 ? p(choice) : 0.0F) : 1;
  }
};

/// Returns choice j in lane j, and -1 in the other lanes.
BACKSPOOL_DEVICE int choose(const Route& k, int64_t token) {
  const int lane = threadIdx.x % kWarp;
  const RouterRow row(k, token);
  int choice = -1;
  unsigned long long last = ~0ULL;
  for (int j = 0; j < k.used; ++j) {
    ArgMax best;
    row.each([&](int e) {
      const ArgMax one = ArgMax::of(row.logit(e), e);
      if (j == 0 || one.bits < last) best.raise(one);
    });
    last = warp_reduce(best.bits, Max());
    if (lane == j) choice = ArgMax{last}.index();
  }
  const float total = row.total(choice);
  if (choice >= 0) {
    k.choices[token * k.used + lane] = choice;
    k.weights[token * k.used + lane] = row.p(choice) / total * row.scale(choice);
  }
  if (k.loads != nullptr) {
    float* loads = k.loads + 2 * token * k.experts;
    const bool is_real = k.is_real(token);
    row.each([&](int e) {
      loads[e] = is_real && ArgMax::of(row.logit(e), e).bits >= last ? 1 : 0;
      loads[k.experts + e] = is_real ? row.p(e) : 0;
    });
  }
  return choice;
}

/// `slots` has each choice's rank in its block, and `before` the block's start in each expert's
/// run.
BACKSPOOL_DEVICE void place(const Route& k, const int* before, int64_t i) {
  if (i >= k.tokens * k.used || k.slots[i] < 0) return;
  const int64_t token = i / k.used, expert = k.choices[i] - k.first_held;
  const int slot = k.offsets[expert] + before[token / kBlockTokens * k.held + expert] + k.slots[i];
  k.slots[i] = slot;
  k.slot_tokens[slot] = token;
}

/// It has a thread for each held expert, and for each choice of its tokens.
__global__ void __launch_bounds__(1024) route(Route k, int* counts, unsigned* ticket) {
  __shared__ int chosen[kBlockTokens * Route::kMostUsed], own_counts[Route::kMostExperts];
  pdl_wait();
  const int thread = threadIdx.x, used = k.used;
  const int64_t first = int64_t{blockIdx.x} * kBlockTokens;
  const int tokens = k.tokens - first < kBlockTokens ? k.tokens - first : kBlockTokens;
  own_counts[thread] = 0;
  for (int64_t slot = thread_index(); slot < k.capacity(); slot += gridDim.x * blockDim.x)
    k.slot_tokens[slot] = -1;
  for (int t = thread / kWarp; t < tokens; t += blockDim.x / kWarp) {
    const int choice = choose(k, first + t);
    if (choice >= 0) chosen[t * used + thread % kWarp] = choice - k.first_held;
  }
  __syncthreads();
  if (thread < tokens * used) {
    const int expert = chosen[thread];
    const bool is_held = expert >= 0 && expert < k.held;
    int rank = 0;
    for (int i = 0; i < thread; ++i) rank += chosen[i] == expert;
    k.slots[first * used + thread] = is_held ? rank : -1;
    if (is_held) atomicAdd(&own_counts[expert], 1);
  }
  __syncthreads();
  const bool is_alone = gridDim.x == 1;
  if (thread < k.held) counts[blockIdx.x * k.held + thread] = is_alone ? 0 : own_counts[thread];
  if (!is_alone && !is_last_block(ticket, gridDim.x)) return;

  constexpr int kAhead = 16;
  int all = is_alone ? own_counts[thread] : 0, end = 0;
  for (int block = 0; !is_alone && thread < k.held && block < gridDim.x; block += kAhead) {
    int* column = counts + block * k.held + thread;
    int some[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i)
      some[i] = block + i < gridDim.x ? load_from_l2(column + i * k.held) : 0;
#pragma unroll
    for (int i = 0; i < kAhead; all += some[i++]) {
      if (block + i < gridDim.x) column[i * k.held] = all;
    }
  }
  const int offset = exclusive_scan<int>(round_up(all, k.multiple), end);
  if (thread < k.held) k.offsets[thread] = offset;
  if (thread == 0) k.offsets[k.held] = end;
  __syncthreads();
  if (is_alone) place(k, counts, thread);
}

__global__ void place_choices(Route k, const int* before) {
  pdl_wait();
  place(k, before, thread_index());
}

/// A warp takes a token.
__global__ void route_backward(kernel::RouteBackward k) {
  pdl_wait();
  const Route& r = k.route;
  const int64_t token = thread_index() / kWarp;
  if (token >= r.tokens) return;
  const int lane = threadIdx.x % kWarp;
  const int64_t mine = token * r.used + lane;
  const RouterRow row(r, token);
  const int choice = lane < r.used ? r.choices[mine] : -1, slot = choice >= 0 ? r.slots[mine] : -1;
  const float total = row.total(choice), dweight = slot >= 0 ? k.dweights[slot] / total : 0;
  const float dtotal = warp_reduce(slot >= 0 && r.normalizes ? -dweight * r.weights[mine] : 0.0F);
  const float dchosen = choice >= 0 ? dweight * row.scale(choice) + dtotal : 0;
  const bool is_pulled = k.pull != nullptr && r.is_real(token);
  float mean = choice >= 0 ? row.p(choice) * dchosen : 0;
  if (is_pulled) row.each([&](int e) { mean += row.p(e) * k.pull[e]; });
  mean = warp_reduce(mean);
  for (int first = 0; first < r.experts; first += kWarp) {
    const int e = first + lane;
    float dp = 0, term = 0;
    for (int j = 0; j < r.used; ++j) {
      const bool is_it = shuffle(choice, j) == e;
      const float its_dp = shuffle(dchosen, j), its_dweight = shuffle(dweight, j);
      dp = is_it ? its_dp : dp;
      term = is_it ? its_dweight : term;
    }
    if (e >= r.experts) continue;
    store(k.dlogits, row.first + e, row.p(e) * (dp + (is_pulled ? k.pull[e] : 0) - mean));
    if (k.scale_terms != nullptr) k.scale_terms[row.first + e] = term * row.p(e);
  }
}

template <class T, int N>
__global__ void combine(kernel::Combine k) {
  constexpr int kAhead = 4;
  pdl_wait();
  const int64_t token = thread_index() * N / k.width, column = thread_index() * N % k.width;
  if (token >= k.tokens) return;
  float sums[N] = {};
  for (int64_t first = token * k.used, end = first + k.used; first < end; first += kAhead) {
    Pack<T, N> rows[kAhead];
    float weights[kAhead];
#pragma unroll
    for (int j = 0; j < kAhead; ++j) {
      const int slot = first + j < end ? k.slots[first + j] : -1;
      rows[j] = slot >= 0 ? Pack<T, N>::at(k.x.data, slot * k.width + column) : Pack<T, N>{};
      weights[j] = slot >= 0 && k.weights != nullptr ? k.weights[first + j] : 1;
    }
#pragma unroll
    for (int i = 0; i < kAhead * N; ++i) sums[i % N] += weights[i / N] * rows[i / N][i % N];
  }
  Pack<T, N>::of(sums).put(k.out.data, token * k.width + column);
}

/// A warp takes a slot.
template <class T, int N>
__global__ void combine_backward(kernel::CombineBackward k) {
  using P = Pack<T, N>;
  pdl_wait();
  const Route& r = k.route;
  const int64_t slot = thread_index() / kWarp;
  if (slot >= r.capacity()) return;
  const int lane = threadIdx.x % kWarp;
  const int64_t token = r.slot_tokens[slot], mine = token * r.used + lane;
  const bool is_it = token >= 0 && lane < r.used && r.slots[mine] == slot;
  const float weight = warp_reduce(is_it ? r.weights[mine] : 0.0F);
  float sum = 0;
#pragma unroll 4
  for (int64_t column = lane * N; column < k.width; column += kWarp * N) {
    const P dout = token >= 0 ? P::at(k.dout.data, token * k.width + column) : P{};
    const P x = token >= 0 ? P::at(k.x.data, slot * k.width + column) : P{};
    float dx[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sum += dout[i] * x[i];
      dx[i] = weight * dout[i];
    }
    P::of(dx).put(k.x.data, slot * k.width + column);
  }
  sum = warp_reduce(sum);
  if (lane == 0) k.dweights[slot] = sum;
}

__global__ void balance(kernel::Balance k) {
  pdl_wait();
  k.apply();
}

}  // namespace

void run(Gpu& gpu, const Route& k) {
  const int64_t blocks = ceil_div(k.tokens, kBlockTokens);
  const int64_t warps = std::min<int64_t>(k.tokens, kBlockTokens);
  const int64_t threads = std::min<int64_t>(round_up(std::max(warps * kWarp, k.held), kWarp), 1024);
  const Scratch<int> counts(gpu, blocks * k.held);
  launch_kernel(gpu, route, {dim3(blocks), dim3(threads)}, k, counts.data(), gpu.tickets);
  if (blocks > 1) launch_kernel(gpu, place_choices, grid_for(k.tokens * k.used), k, counts.data());
}

void run(Gpu& gpu, const kernel::RouteBackward& k) {
  launch_kernel(gpu, route_backward, grid_for(k.route.tokens * kWarp), k);
}

void run(Gpu& gpu, const kernel::Combine& k) {
  with_packs(k.x.dtype, k.width % 8 == 0 && is_aligned(k.x.data, k.out.data),
             [&]<class T>(T, auto n) {
               launch_kernel(gpu, combine<T, n>, grid_for(k.tokens * k.width / n, 128), k);
             });
}

void run(Gpu& gpu, const kernel::CombineBackward& k) {
  with_packs(k.x.dtype, k.width % 8 == 0 && is_aligned(k.x.data, k.dout.data),
             [&]<class T>(T, auto n) {
               launch_kernel(gpu, combine_backward<T, n>, grid_for(k.route.capacity() * kWarp), k);
             });
}

void run(Gpu& gpu, const kernel::Balance& k) { launch_kernel(gpu, balance, {1, 1}, k); }

}  // namespace backspool::gpu
