// Sampling with no sort, and with one pass over the logits.
//
// `survey` reads them all, on the whole card. It leaves the parts of each row's log-sum-exp, and
// the largest score in each run of 16 tokens. `draw` then has one block for each row, and reads
// only the runs whose largest score could matter: a few hundred of Llama 3's 8,000.
//
// Top-k and top-p each find the least score that they keep by a radix select: a histogram of counts
// or of probability tells which of 2,048 bins it lies in, and that bin is divided again. The same
// search over the threads' own largest scores gives the bound that picks the runs. Histograms hold
// integers, so the order of additions is moot.
//
// A row that keeps every token has no such bound. Its scores include the Gumbel noise from the
// start, and its winner is then simply the largest.
//
// A mask never changes the logits, which the logprobs need. Its tokens alone count in the runs'
// largest scores, and the others are passed over when a run is read again.
#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {
namespace {

using kernel::Adjustment;
using kernel::Draw;

constexpr int kThreads = 512, kRun = 16, kChunk = kThreads * kRun;
constexpr int kBinBits = 11, kBins = 1 << kBinBits;

struct Part {
  float top, total;  ///< Of a chunk's logits: their largest, and the sum of exp(x - top).
};

struct Work {
  Part* parts;    ///< [rows, chunks]
  float* maxima;  ///< [rows, chunks * kThreads]: of each run.
  int* hot;       ///< The same size: the runs that are read again.
  int chunks;
};

BACKSPOOL_DEVICE bool keeps_all(const Draw& d) {
  return d.temperature > 0 && d.top_k == 0 && d.top_p == 1 && d.min_p == 0 && d.alternatives == 0;
}

/// `random_gumbel` to within 1e-5, without its exact logarithms, which would take most of the
/// survey's time. Near 1, where the winners come from, -log(u) is a series.
BACKSPOOL_DEVICE float fast_gumbel(uint64_t key, int token) {
  const float u = unit_float(random_bits(key, token)), w = 1 - u;
  const float series = w * (1 + w * (0.5F + w * (1 / 3.0F + w * 0.25F)));
  return fast_log2(w < 0.04F ? series : fast_log2(u) * (-1 / kLog2e)) * (-1 / kLog2e);
}

BACKSPOOL_DEVICE float with_noise(const Draw& d, int token, float logit) {
  return d.temperature > 0 ? fmaf(d.temperature, fast_gumbel(d.key(), token), logit) : logit;
}

/// The next kernel starts only after this one, as `kernel::Sequences` promises.
__global__ void feed(kernel::Feed k) {
  const int64_t i = thread_index();
  const int32_t word = i < k.count ? k.from[i] : 0;
  pdl_wait_alone();
  if (i < k.count) k.table[i] = i < k.ids && word < 0 ? k.drawn[~word] : word;
  __threadfence();
}

template <int N>
__global__ void __launch_bounds__(kThreads) survey(kernel::Sample k, Work work) {
  pdl_wait();
  const int64_t row = blockIdx.y;
  const auto token_of = [&](int i) {
    return int(blockIdx.x * kChunk + (i * kThreads + threadIdx.x) * N);
  };
  Pack<float, N> packs[kRun / N];
#pragma unroll
  for (int i = 0; i < kRun / N; ++i) {
    if (token_of(i) < k.classes)
      packs[i] = Pack<float, N>::at(k.logits, row * k.columns + token_of(i));
  }
  const Draw d = k.draw(row);
  const bool is_noisy = keeps_all(d);
  const int32_t* mask = d.alternatives > 0 ? nullptr : k.mask_of(d);  // They are of all tokens.
  Part part{.top = -3e38F};
#pragma unroll
  for (int i = 0; i < kRun / N; ++i) {
    float best = -INFINITY;
    const int allowed = mask != nullptr && token_of(i) < k.classes
                            ? mask[token_of(i) / 32] >> token_of(i) % 32
                            : -1;
#pragma unroll
    for (int j = 0; j < N; ++j) {
      float& x = packs[i].words[j];
      if (token_of(i) + j >= k.classes) x = -INFINITY;
      part.top = fmaxf(part.top, x);
      const float score = is_noisy ? with_noise(d, token_of(i) + j, x) : x;
      best = fmaxf(best, (allowed >> j & 1) != 0 ? score : -INFINITY);
    }
    best = warp_reduce(best, Max(), kRun / N);
    if (token_of(i) % kRun == 0)
      work.maxima[row * work.chunks * kThreads + token_of(i) / kRun] = best;
  }
  part.top = row_reduce(part.top, Max());
#pragma unroll
  for (int i = 0; i < kRun; ++i) part.total += fast_exp2((packs[i / N][i % N] - part.top) * kLog2e);
  part.total = row_reduce(part.total);
  if (threadIdx.x == 0) work.parts[row * work.chunks + blockIdx.x] = part;
}

/// The bin in which the weight above reaches its room.
struct Boundary {
  int bin;
  unsigned room, excess;  ///< The room that was left above it, and how far it goes past that.
};

/// The largest floor from `low` to `high` above which the items weigh `room`, or `low` if they
/// weigh less. It may stop short once they weigh no more than `slack` too much. `each(add)` calls
/// `add(sort key, weight)` for this thread's items.
template <class Each>
BACKSPOOL_DEVICE uint32_t radix_select(Each each, uint32_t low, uint32_t high, unsigned room,
                                       unsigned slack, unsigned (&bins)[kBins]) {
  constexpr int kEach = kBins / kThreads;
  __shared__ Boundary found;
  while (true) {
    const int shift = max(32 - __clz(high - low) - kBinBits, 0);
    for (int i = threadIdx.x; i < kBins; i += kThreads) bins[i] = 0;
    __syncthreads();
    each([&](uint32_t key, unsigned weight) {
      if (key >= low && key <= high && weight > 0) atomicAdd(&bins[(key - low) >> shift], weight);
    });
    __syncthreads();
    const int highest = kBins - 1 - threadIdx.x * kEach;
    unsigned weights[kEach], mine = 0, total = 0;
    for (int i = 0; i < kEach; ++i) mine += weights[i] = bins[highest - i];
    unsigned above = exclusive_scan(mine, total);
    if (total < room) return low;
    for (int i = 0; i < kEach; above += weights[i++]) {
      if (above < room && above + weights[i] >= room)
        found = {highest - i, room - above, above + weights[i] - room};
    }
    __syncthreads();
    low += uint32_t(found.bin) << shift;
    room = found.room;
    high = low + min(high - low, (1U << shift) - 1);
    if (shift == 0 || found.excess <= slack) return low;
  }
}

/// A block's view of its row. All of the block's threads make every call.
class Row {
 public:
  struct Shared {
    unsigned bins[kBins];
    int hot_runs;
  };

  BACKSPOOL_DEVICE Row(const kernel::Sample& k, const Work& work, Shared& shared)
      : logits(k.logits + blockIdx.x * k.columns),
        maxima_(work.maxima + int64_t{blockIdx.x} * work.chunks * kThreads),
        hot_(work.hot + int64_t{blockIdx.x} * work.chunks * kThreads),
        shared_(shared) {}

  /// Looks at the tokens below `end` from now on, and finds their largest score.
  BACKSPOOL_DEVICE void limit_to(int end) {
    end_ = end;
    own_top_ = -INFINITY;
    each_run([&](int /*run*/, float best) { own_top_ = fmaxf(own_top_, best); });
    top = row_reduce(own_top_, Max());
  }
  /// After a token's logit has changed, or before the tokens end at `end`. Any thread may call it.
  BACKSPOOL_DEVICE void resurvey(const Draw& d, int token, int end) const {
    float best = -INFINITY;
    for (int t = token / kRun * kRun; t < min((token / kRun + 1) * kRun, end); ++t) {
      if (kernel::Sample::allows(mask, t))
        best = fmaxf(best, keeps_all(d) ? with_noise(d, t, logits[t]) : logits[t]);
    }
    maxima_[token / kRun] = best;
  }

  /// A floor that is no higher than the exact one: only each thread's largest score counts.
  template <class Weigh>
  BACKSPOOL_DEVICE uint32_t bound(Weigh weigh, unsigned room, unsigned slack) const {
    const bool is_held = own_top_ > -INFINITY;
    const uint32_t key = sort_key(own_top_);
    const unsigned weight = is_held ? weigh(own_top_) : 0;
    if (row_reduce(weight) < room) return 0;
    return radix_select([&](auto add) { add(key, weight); }, ~row_reduce(is_held ? ~key : 0, Max()),
                        sort_key(top), room, slack, shared_.bins);
  }
  /// Picks the runs that reach a floor, for `each_token`.
  BACKSPOOL_DEVICE void pick_runs(uint32_t floor) const {
    __syncthreads();
    if (threadIdx.x == 0) shared_.hot_runs = 0;
    __syncthreads();
    each_run([&](int run, float best) {
      if (sort_key(best) >= floor && (mask == nullptr || best > -INFINITY))
        hot_[atomicAdd(&shared_.hot_runs, 1)] = run;
    });
    __syncthreads();
  }
  /// Calls `body(token, logit)` for this thread's share of their tokens, from `floor` up.
  template <class Body>
  BACKSPOOL_DEVICE void each_token(uint32_t floor, Body body) const {
    constexpr int kAhead = 8;
    const int count = shared_.hot_runs * kRun;
    for (int first = threadIdx.x; first < count; first += kAhead * kThreads) {
      int tokens[kAhead];
      float values[kAhead];
#pragma unroll
      for (int a = 0, i = first; a < kAhead; ++a, i += kThreads)
        tokens[a] = i < count ? hot_[i / kRun] * kRun + i % kRun : end_;
#pragma unroll
      for (int a = 0; a < kAhead; ++a) values[a] = tokens[a] < end_ ? logits[tokens[a]] : 0;
      if (mask != nullptr) {
#pragma unroll
        for (int a = 0; a < kAhead; ++a) {
          if (tokens[a] < end_ && !kernel::Sample::allows(mask, tokens[a])) tokens[a] = end_;
        }
      }
#pragma unroll
      for (int a = 0; a < kAhead; ++a) {
        if (tokens[a] < end_ && sort_key(values[a]) >= floor) body(tokens[a], values[a]);
      }
    }
  }
  template <class Weigh>
  BACKSPOOL_DEVICE uint32_t exact_floor(Weigh weigh, uint32_t floor, unsigned room) const {
    const auto each = [&](auto add) {
      each_token(floor, [&](int /*token*/, float x) { add(sort_key(x), weigh(x)); });
    };
    return radix_select(each, floor, sort_key(top), room, 0, shared_.bins);
  }

  float* logits;
  const int32_t* mask = nullptr;
  float top = 0;

 private:
  template <class Body>
  BACKSPOOL_DEVICE void each_run(Body body) const {
    constexpr int kAhead = 16;
    const int runs = ceil_div(end_, kRun);
    for (int first = threadIdx.x; first < runs; first += kAhead * kThreads) {
      float best[kAhead];
#pragma unroll
      for (int a = 0; a < kAhead; ++a) best[a] = maxima_[min(first + a * kThreads, runs - 1)];
#pragma unroll
      for (int a = 0; a < kAhead; ++a) {
        if (first + a * kThreads < runs) body(first + a * kThreads, best[a]);
      }
    }
  }

  float* maxima_;
  int* hot_;
  Shared& shared_;
  int end_ = 0;
  float own_top_ = 0;
};

struct CountOne {
  BACKSPOOL_DEVICE unsigned operator()(float /*logit*/) const { return 1; }
};

/// The least sort key that top-k, top-p and min-p keep. It leaves the runs that reach it picked.
BACKSPOOL_DEVICE uint32_t floor_of(const Row& row, const Draw& d) {
  const auto odds = [&](float x) { return expf((x - row.top) / d.temperature); };
  const auto floor_at = [&](float least) {
    return sort_key(row.top + d.temperature * logf(least));
  };
  const uint32_t of_min_p = floor_at(d.min_p);
  // Odds below 2^-40 weigh nothing.
  uint32_t floor = d.top_k > 0   ? row.bound(CountOne(), d.top_k, d.top_k)
                   : d.top_p < 1 ? floor_at(0x1p-40F)
                                 : of_min_p;
  row.pick_runs(floor);
  if (d.top_k > 0) floor = row.exact_floor(CountOne(), floor, d.top_k);
  if (d.top_p < 1) {
    unsigned long long total = 0;
    row.each_token(floor, [&](int /*token*/, float x) { total += uint64_t(odds(x) * 0x1p40F); });
    const float scale = 0x1p71F / row_reduce(total);  // All weigh 2^31.
    const auto weigh = [&](float x) { return unsigned(odds(x) * scale + 0.5F); };
    const unsigned room = max(unsigned(d.top_p * 0x1p31F), 1U);
    if (d.top_k == 0)
      row.pick_runs(floor = max(floor, row.bound(weigh, room, ((1U << 31) - room) / 4)));
    floor = row.exact_floor(weigh, floor, room);
  }
  return max(floor, of_min_p);
}

/// Calls `body(adjustment)` for the row's adjustments, and for those of its recent tokens that have
/// none.
template <class Body>
BACKSPOOL_DEVICE void each_adjustment(const kernel::Sample& k, const Draw& d, Adjustment* of_recent,
                                      Body body) {
  for (int i = threadIdx.x; i < d.adjustments + d.recent; i += kThreads) {
    Adjustment& adjustment =
        i < d.adjustments ? k.adjustments_of(d)[i] : of_recent[i - d.adjustments];
    if (adjustment.token >= 0) body(adjustment);
  }
  __syncthreads();
}

/// Alters the logits in place. Each adjustment keeps the old one where its bias was.
BACKSPOOL_DEVICE void alter(const kernel::Sample& k, const Draw& d, const Row& row,
                            Adjustment* of_recent) {
  const int32_t* recent = k.table + d.recent_at;
  if (threadIdx.x < d.recent) {
    bool is_first = true;
    for (int i = 0; i < threadIdx.x; ++i) is_first &= recent[i] != recent[threadIdx.x];
    of_recent[threadIdx.x] = {.token = is_first ? recent[threadIdx.x] : -1};
  }
  __syncthreads();
  for (int i = threadIdx.x; i < d.adjustments * d.recent; i += kThreads) {
    if (k.adjustments_of(d)[i / d.recent].token == recent[i % d.recent])
      of_recent[i % d.recent].token = -1;
  }
  __syncthreads();
  each_adjustment(k, d, of_recent, [&](Adjustment& adjustment) {
    for (int i = 0; i < d.recent; ++i) adjustment.draws += recent[i] == adjustment.token;
    const float old = row.logits[adjustment.token];
    row.logits[adjustment.token] = d.altered(old, adjustment);
    adjustment.bias = old;
  });
  each_adjustment(k, d, of_recent,
                  [&](Adjustment& adjustment) { row.resurvey(d, adjustment.token, d.drawable); });
}

__global__ void __launch_bounds__(kThreads, 1)
    draw(const __grid_constant__ kernel::Sample k, Work work) {
  __shared__ Row::Shared shared;
  __shared__ __align__(16) char recent_adjustments[Draw::kMostRecent * sizeof(Adjustment)];
  pdl_wait();
  const Draw d = k.draw(blockIdx.x);
  Row row(k, work, shared);
  const Part* parts = work.parts + blockIdx.x * work.chunks;
  float top = -3e38F, total = 0;
  for (int i = threadIdx.x % kWarp; i < work.chunks; i += kWarp) top = fmaxf(top, parts[i].top);
  top = warp_reduce(top, Max());
  for (int i = threadIdx.x % kWarp; i < work.chunks; i += kWarp)
    total += parts[i].total * expf(parts[i].top - top);
  const float log_total = logf(warp_reduce(total));
  const auto put = [&](int place, int token, float logit) {
    k.ids[d.results_at + place] = token;
    k.logprobs[d.results_at + place] = logit - top - log_total;
    if (place == 0) k.drawn[blockIdx.x] = token;
  };
  if (!isfinite(log_total)) {
    if (threadIdx.x == 0) put(0, 0, NAN);
    return;
  }

  if (d.alternatives > 0) {
    row.limit_to(k.classes);
    const uint32_t floor = row.bound(CountOne(), d.alternatives, d.alternatives);
    row.pick_runs(floor);
    ArgMax last{~0ULL};
    for (int place = 1; place <= d.alternatives; ++place) {
      ArgMax next;
      row.each_token(floor, [&](int token, float x) {
        if (ArgMax::of(x, token).bits < last.bits) next.raise(ArgMax::of(x, token));
      });
      last = next.best_of_row();
      if (threadIdx.x == 0) put(place, last.index(), row.logits[last.index()]);
    }
  }
  if (d.given >= 0) {
    if (threadIdx.x == 0) put(0, d.given, row.logits[d.given]);
    return;
  }

  row.mask = k.mask_of(d);
  if (row.mask != nullptr && d.alternatives > 0) {
    __syncthreads();
    for (int token = threadIdx.x * kRun; token < d.drawable; token += kChunk)
      row.resurvey(d, token, d.drawable);
    __syncthreads();
  }
  Adjustment* of_recent = reinterpret_cast<Adjustment*>(recent_adjustments);
  if (d.adjustments + d.recent > 0) alter(k, d, row, of_recent);
  if (d.drawable < k.classes && threadIdx.x == 0) row.resurvey(d, d.drawable - 1, d.drawable);
  __syncthreads();
  row.limit_to(d.drawable);
  if (row.top == -INFINITY) {
    if (threadIdx.x == 0) put(0, 0, row.logits[0]);
    return;
  }
  uint32_t floor = 0;
  if (d.temperature == 0 || keeps_all(d)) {
    row.pick_runs(sort_key(row.top));
  } else {
    floor = floor_of(row, d);
  }
  ArgMax best;
  row.each_token(
      floor, [&](int token, float x) { best.raise(ArgMax::of(with_noise(d, token, x), token)); });
  const int winner = best.best_of_row().index();
  each_adjustment(k, d, of_recent, [&](Adjustment& adjustment) {
    if (adjustment.token == winner) row.logits[winner] = adjustment.bias;
  });
  if (threadIdx.x == 0) put(0, winner, row.logits[winner]);
}

}  // namespace

void run(Gpu& gpu, const kernel::Feed& k) { launch_kernel(gpu, feed, grid_for(k.count), k); }

void run(Gpu& gpu, const kernel::Sample& k) {
  check_limit(k.rows, 65535, "the samples of a batch");
  const int chunks = ceil_div(k.classes, kChunk);
  const Scratch<Part> parts(gpu, k.rows * chunks);
  const Scratch<float> maxima(gpu, k.rows * chunks * kThreads);
  const Scratch<int> hot(gpu, k.rows * chunks * kThreads);
  const Work work{parts.data(), maxima.data(), hot.data(), chunks};
  launch_kernel(gpu, is_aligned(k.logits) && k.columns % 4 == 0 ? survey<4> : survey<1>,
                {dim3(chunks, k.rows), kThreads}, k, work);
  launch_kernel(gpu, draw, {dim3(k.rows), kThreads}, k, work);
}

}  // namespace backspool::gpu
