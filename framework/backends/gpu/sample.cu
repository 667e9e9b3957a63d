// Sampling with no sort. Blocks share each row. A first kernel finds its top; top-k and top-p each
// find the least score that they keep, eleven bits per kernel, from histograms of counts or of
// probability (a radix select); a last kernel draws by the Gumbel-max trick. Histograms hold
// integers, so the order of additions is moot.
#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {
namespace {

using Weight = unsigned long long;

constexpr int kThreads = 512, kEach = 4, kBins = kThreads * kEach;

/// What the kernels pass on about a row.
struct Search {
  Weight bins[kBins];
  Weight room;      ///< The weight that may still lie above the floor.
  uint32_t prefix;  ///< The bits of the next floor that are found so far.
  uint32_t floor;   ///< The sort key of the least score that is kept.
  float top;        ///< The largest score.
};

struct Part {
  ArgMax best;
  float top, total;  ///< Of the unaltered logits: their largest, and the sum of exp(x - top).
};

struct Work {
  Search* searches;
  Part* parts;
  unsigned* tickets;
};

BACKSPOOL_DEVICE float score_of(const kernel::Sample& k, int64_t token) {
  const float logit = k.logits[blockIdx.y * k.columns + token];
  if (isnan(logit) || (k.banned != nullptr && k.banned[token] != 0)) return -INFINITY;
  const bool is_seen = k.seen != nullptr && k.seen[blockIdx.y * k.classes + token] != 0;
  return is_seen ? logit - k.sampling.presence_penalty : logit;
}

/// Calls `body(token, score)` for this thread's tokens.
template <class Body>
BACKSPOOL_DEVICE void each_token(const kernel::Sample& k, Body body) {
  const int first = blockIdx.x * kBins + threadIdx.x;
  float scores[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (first + i * kThreads < k.classes) scores[i] = score_of(k, first + i * kThreads);
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (first + i * kThreads < k.classes) body(first + i * kThreads, scores[i]);
  }
}

/// Leaves this block's part. In the row's last block, returns true, with the best of all parts.
BACKSPOOL_DEVICE bool gather(const Work& work, Part& part) {
  Part* parts = work.parts + blockIdx.y * gridDim.x;
  part.best = part.best.best_of_row();
  if (threadIdx.x == 0) parts[blockIdx.x] = part;
  if (!is_last_block(work.tickets + blockIdx.y, gridDim.x)) return false;
  for (int i = threadIdx.x; i < gridDim.x; i += kThreads) part.best.raise(parts[i].best);
  part.best = part.best.best_of_row();
  return true;
}

__global__ void __launch_bounds__(kThreads) find_top(kernel::Sample k, Work work) {
  pdl_wait();
  Part part{};
  each_token(k, [&](int token, float score) { part.best.raise(ArgMax::of(score, token)); });
  if (!gather(work, part)) return;
  Search& search = work.searches[blockIdx.y];
  for (int i = threadIdx.x; i < kBins; i += kThreads) search.bins[i] = 0;
  if (threadIdx.x != 0) return;
  search.top = score_of(k, part.best.index());
  search.floor = 0;
}

/// Finds the bits of the floor from `shift` up to `known`, above which they are found already.
__global__ void __launch_bounds__(kThreads)
    narrow(kernel::Sample k, Work work, bool by_probability, int known, int shift) {
  __shared__ unsigned low[kBins], high[kBins];  // 20 bits of a weight in each: no sum overflows.
  for (int i = threadIdx.x; i < kBins; i += kThreads) low[i] = high[i] = 0;
  __syncthreads();
  pdl_wait();
  Search& search = work.searches[blockIdx.y];
  const uint32_t floor = search.floor, prefix = known == 32 ? 0 : search.prefix;
  const float top = search.top;
  Weight room = known == 32 ? k.sampling.top_k : search.room;
  each_token(k, [&](int /*token*/, float score) {
    const uint32_t bits = sort_key(score);
    if (bits < floor || uint64_t{bits ^ prefix} >> known != 0) return;
    const int bin = (bits ^ prefix) >> shift;
    const Weight weight =
        by_probability ? Weight(expf((score - top) / k.sampling.temperature) * 0x1p40F) : 1;
    atomicAdd(&low[bin], weight & 0xfffff);
    if (weight >> 20 != 0) atomicAdd(&high[bin], weight >> 20);
  });
  __syncthreads();
  for (int i = threadIdx.x; i < kBins; i += kThreads) {
    if ((low[i] | high[i]) != 0) atomicAdd(&search.bins[i], (Weight{high[i]} << 20) + low[i]);
  }
  if (!is_last_block(work.tickets + blockIdx.y, gridDim.x)) return;

  const int highest = kBins - 1 - threadIdx.x * kEach;
  Weight weights[kEach], mine = 0, total = 0;
  for (int i = 0; i < kEach; ++i) mine += weights[i] = load_from_l2(&search.bins[highest - i]);
  for (int i = 0; i < kEach; ++i) search.bins[highest - i] = 0;
  Weight above = exclusive_scan(mine, total);
  if (by_probability && known == 32)
    room = Max()(Weight(ceil(double(total) * k.sampling.top_p)), 1ULL);
  for (int i = 0; i < kEach; above += weights[i++]) {
    if (above >= room || above + weights[i] < room) continue;
    search.room = room - above;
    search.prefix = prefix | static_cast<uint32_t>(highest - i) << shift;
    if (shift == 0) search.floor = search.prefix;
  }
}

__global__ void __launch_bounds__(kThreads) draw(kernel::Sample k, Work work, bool has_floor) {
  pdl_wait();
  const int64_t row = blockIdx.y;
  const float* logits = k.logits + row * k.columns;
  const int32_t number = k.draws[row];
  const uint64_t stream = random_bits(random_bits(k.sampling.seed, row), number);
  const float temperature = k.sampling.temperature;
  const uint32_t floor = has_floor ? work.searches[row].floor : 0;
  const float top = temperature > 0 ? work.searches[row].top : 0;
  Part part{.top = -3e38F};
  each_token(k, [&](int token, float score) {
    part.top = fmaxf(part.top, logits[token]);
    if (sort_key(score) < floor) return;
    if (temperature > 0) score = (score - top) / temperature + random_gumbel(stream, token);
    part.best.raise(ArgMax::of(score, token));
  });
  part.top = row_reduce(part.top, Max());
  each_token(k, [&](int token, float /*score*/) { part.total += expf(logits[token] - part.top); });
  part.total = row_reduce(part.total);
  if (!gather(work, part)) return;

  const Part* parts = work.parts + row * gridDim.x;
  float highest = part.top, total = 0;
  for (int i = threadIdx.x; i < gridDim.x; i += kThreads) highest = fmaxf(highest, parts[i].top);
  highest = row_reduce(highest, Max());
  for (int i = threadIdx.x; i < gridDim.x; i += kThreads) {
    total += parts[i].total * expf(parts[i].top - highest);
  }
  total = row_reduce(total);
  if (threadIdx.x != 0) return;
  const int32_t token = part.best.index();
  k.tokens[row] = k.history[number * k.rows + row] = token;
  k.logprobs[number * k.rows + row] = logits[token] - highest - logf(total);
  k.draws[row] = number + 1;
  if (k.seen != nullptr) k.seen[row * k.classes + token] = 1;
}

}  // namespace

void run(Gpu& gpu, const kernel::Sample& k) {
  check_limit(k.rows, Gpu::kTickets - 1, "the samples of a batch");
  const Grid grid{dim3(ceil_div(k.classes, kBins), k.rows), kThreads};
  const Scratch<Search> searches(gpu, k.rows);
  const Scratch<Part> parts(gpu, k.rows * grid.blocks.x);
  const Work work{searches.data(), parts.data(), gpu.tickets};
  const auto find_floor = [&](bool by_probability) {
    launch_kernel(gpu, narrow, grid, k, work, by_probability, 32, 21);
    launch_kernel(gpu, narrow, grid, k, work, by_probability, 21, 10);
    launch_kernel(gpu, narrow, grid, k, work, by_probability, 10, 0);
  };
  const bool is_random = k.sampling.temperature > 0;
  if (is_random) launch_kernel(gpu, find_top, grid, k, work);
  if (is_random && k.sampling.top_k > 0 && k.sampling.top_k < k.classes) find_floor(false);
  if (is_random && k.sampling.top_p < 1) find_floor(true);
  launch_kernel(gpu, draw, grid, k, work, is_random);
}

}  // namespace backspool::gpu
