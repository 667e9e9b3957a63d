// Flash attention's backward pass in five products, not seven (see flash_backward.cu), for Hopper
// and heads of 64. A job is 128 keys of one head, which meet all the queries that see them. It sums
// their dK and dV, and each dS also goes through shared memory to a team that makes dS K of it:
//
//   producer --(Q, dO)--> two teams of 64 keys --(dS)--> a team for dQ --> a warp that passes turns
//
// That is only this job's share of dQ. The shares add up in float32, mostly within the L2 cache.
// Jobs take turns at a tile of dQ in the order of their keys, so every run gives the same bits. The
// first stores its share, and the last, on the diagonal, finishes the gradient. So no pass is
// needed to clear the sums or to round them.
//
// A job goes through its queries from the last to the first, a little behind the job before it, and
// so seldom waits for its turn. The kernel is persistent, and blocks take jobs in order from a
// counter. Whichever job one waits for is therefore already taken, and nothing can deadlock.
#include <cuda/atomic>

#include "framework/backends/gpu/cuda/flash_backward.cuh"

namespace backspool::gpu::flash {
namespace {

constexpr int D = 64, kTeams = 2, kKeys = kTeams * kTile, kStages = 4, kJobSlots = 2;
using P = Plan<D, kTeams, 1, kTile>;
using KeyTile = SharedTile<kKeys, D>;

struct Job {
  int sequence, head;
  int index;       ///< Among its head's jobs.
  int last_tile;   ///< Of its queries. -1 says that no job is left.
  int last_begun;  ///< That of the job before it.
};

/// A tile of queries.
struct Step {
  int head, tile;
};

struct SinglePass : Backward {
  Source queries, douts, keys, values;
  // These two have an entry for each tile of queries.
  float4* shares;   ///< Its dQ so far, as a team's registers hold it.
  int* turns;       ///< The job that may add to it.
  unsigned* taken;  ///< How many jobs have been.
  int tiles, jobs_per_head, heads_per_section;
};

/// An mbarrier whose name ends in `full` lets a buffer's readers start, and `empty`, its writers.
struct Shared {
  char keys[kJobSlots][KeyTile::kBytes], values[kJobSlots][KeyTile::kBytes];
  char queries[kStages][Tile<D>::kBytes], douts[kStages][Tile<D>::kBytes];
  char dscores[kStages][KeyTile::kBytes];
  float4 statistics[kStages][kTile / 2];
  Job jobs[kJobSlots];
  uint64_t job_full[kJobSlots], job_empty[kJobSlots], full[kStages], empty[kStages];
  uint64_t dscores_full[kStages], added[kStages], dscores_empty[kStages];
};

/// Writes the statistics of a tile of queries, and clears the counters. Eight lanes take four rows.
__global__ void __launch_bounds__(2 * kTile) prepare(const __grid_constant__ SinglePass k) {
  using Eight = Pack<bf16, 8>;
  const AttentionProblem& p = k.p;
  const unsigned head = blockIdx.x % p.queries.count, rest = blockIdx.x / p.queries.count;
  const int sequence = rest / k.tiles, top = rest % k.tiles * kTile + threadIdx.x / 8 * 4;
  const int lane = threadIdx.x % 8, own = lane / 4 * 2 + lane % 2;
  pdl_wait();
  if (threadIdx.x == 0) k.turns[blockIdx.x] = 0;
  if (thread_index() == 0) *k.taken = 0;
  Eight outs[4], douts[4];
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const int query = min(top + r, p.length - 1);
    outs[r] = Eight::at(p.out.row<bf16>(sequence, head, query), lane * 8);
    douts[r] = Eight::at(k.d.out.row<bf16>(sequence, head, query), lane * 8);
  }
  float value = top + own < p.length
                    ? p.log_sum_exp[p.statistic(sequence, head, top + own)] * kLog2e
                    : INFINITY;
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    float delta = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) delta += outs[r][i] * douts[r][i];
    delta = warp_reduce(delta, Add(), 8);
    if (r == own && lane % 4 >= 2) value = delta;
  }
  k.statistics_of(sequence, head, top)[lane] = value;
}

#if BACKSPOOL_HOPPER

/// Each role goes through the same jobs and steps, at its own pace.
class Pipeline {
 public:
  BACKSPOOL_DEVICE Pipeline(const SinglePass& k, Shared& shared) : k_(k), s_(shared) {}

  BACKSPOOL_DEVICE void initialize() const {
    constexpr int kWarps = P::kTeamThreads / kWarp;
    for (int slot = 0; slot < kJobSlots; ++slot) {
      barrier(s_.job_full[slot]).initialize(1);
      barrier(s_.job_empty[slot]).initialize(kWarps * (kTeams + 1) + 1);
    }
    for (int stage = 0; stage < kStages; ++stage) {
      barrier(s_.full[stage]).initialize(1);
      barrier(s_.empty[stage]).initialize(kWarps * kTeams);
      barrier(s_.dscores_full[stage]).initialize(kWarps * kTeams);
      barrier(s_.added[stage]).initialize(kWarps);
      barrier(s_.dscores_empty[stage]).initialize(1);
    }
    Mbarrier::fence_initialization();
  }

  BACKSPOOL_DEVICE void produce() {
    for (unsigned number = 0;; ++number) {
      const int slot = number % kJobSlots;
      barrier(s_.job_empty[slot]).wait(number / kJobSlots - 1);
      const Job job = s_.jobs[slot] = job_numbered(atomicAdd(k_.taken, 1));
      const Mbarrier ready = barrier(s_.job_full[slot]);
      if (job.last_tile < 0) return ready.arrive();
      const auto load = [&](char* to, const Source& from, Mbarrier done, int head, int row) {
        tma_load(shared_address(to), from.map, done, 0, row, head, job.sequence);
      };
      ready.arrive_and_expect(2 * KeyTile::kBytes);
      load(s_.keys[slot], k_.keys, ready, job.head, job.index * kKeys);
      load(s_.values[slot], k_.values, ready, job.head, job.index * kKeys);
      each_step(job, [&](Step step) {
        const Mbarrier done = barrier(s_.full[stage()]);
        const int query = step.tile * kTile;
        wait(s_.empty, -1);
        done.arrive_and_expect(2 * Tile<D>::kBytes + kStatisticBytes);
        load(s_.queries[stage()], k_.queries, done, step.head, query);
        load(s_.douts[stage()], k_.douts, done, step.head, query);
        tma_load_bytes(shared_address(s_.statistics[stage()]),
                       k_.statistics_of(job.sequence, step.head, query), kStatisticBytes, done);
      });
    }
  }

  /// Scores are transposed here: a row is a key.
  BACKSPOOL_DEVICE void sum_dkeys_and_dvalues(int team) {
    const float scale = k_.p.scale * kLog2e;
    each_job([&](const Job& job, int slot) {
      const Assignment mine(job.sequence, job.head, job.index * kKeys + team * kTile);
      const Mask<P, true> mask(k_.p, job.sequence, mine.own_first);
      const Fragment<P> keys = own_rows(s_.keys[slot]), values = own_rows(s_.values[slot]);
      Sums<P, D> dkeys = {}, dvalues = {};
      // A step's last products run on into the next step, which then frees their stage.
      bool holds_stage = false;
      const auto free_stage = [&] {
        if (holds_stage) arrive(s_.empty[(steps_ - 1) % kStages]);
        holds_stage = false;
      };
      const auto drain = [&] { finish(dvalues), finish(dkeys), free_stage(); };
      each_step(job, [&](Step step) {
        wait(s_.full);
        if (mask.hides_all(step.tile * kTile, kTile)) {
          drain();
          write_dscores({}), publish_dscores();
          return arrive(s_.empty[stage()]);
        }
        const Tile<D> queries{shared_address(s_.queries[stage()])};
        const Tile<D> douts{shared_address(s_.douts[stage()])};
        const auto statistic = [&](int i, int which) {
          const float4* own = &s_.statistics[stage()][i / 4 * 4 + threadIdx.x % 4];
          const float2 pair = reinterpret_cast<const float2*>(own)[which];
          return i % 2 == 0 ? pair.x : pair.y;
        };
        Sums<P, kTile> scores, dweights;
        issue_scores(scores, keys, queries, 0);
        wgmma_wait<1>();
        free_stage();
        issue_scores(dweights, values, douts, 0);
        finish<1>(scores);
#pragma unroll
        for (int i = 0; i < std::size(scores); ++i)
          scores[i] = fast_exp2(fmaf(scores[i], scale, -statistic(i, 0)));
        mask.apply(scores, step.tile * kTile, 0);
        finish(dweights);
#pragma unroll
        for (int i = 0; i < std::size(scores); ++i)
          dweights[i] = scores[i] * (dweights[i] - statistic(i, 1));
        const auto dscores = Fragment<P>::round(dweights);
        issue_accumulate(dvalues, Fragment<P>::round(scores), douts, 0);
        write_dscores(dscores);
        issue_accumulate(dkeys, dscores, queries, 0);
        publish_dscores();
        holds_stage = true;
      });
      drain();
      k_.store_unrotated<P>(dkeys, k_.d.keys, mine);
      k_.store<P>(dvalues, k_.d.values, mine);
    });
  }

  BACKSPOOL_DEVICE void sum_dqueries() {
    each_job([&](const Job& job, int slot) {
      const KeyTile keys{shared_address(s_.keys[slot])};
      each_step(job, [&](Step step) {
        const int64_t entry = entry_of(job, step);
        const bool is_first = step.tile > job.last_begun;
        while (!is_first && Turn(k_.turns[entry]).load(cuda::memory_order_acquire) != job.index) {
        }
        alignas(float4) Sums<P, D> sums = {};
        float4* shares = k_.shares + entry * (kTile * D / 4) + threadIdx.x % P::kTeamThreads;
        const auto each_four = [&](auto body) {
#pragma unroll
          for (int i = 0; i < std::size(sums); i += 4)
            body(shares + i / 4 * P::kTeamThreads, reinterpret_cast<float4&>(sums[i]));
        };
        if (is_last(job, step) && !is_first)
          each_four([](float4* all, float4& own) { own = load_from_l2(all); });
        wait(s_.dscores_full);
        fence_registers(sums);
        wgmma_fence();
#pragma unroll
        for (int key = 0; key < kKeys; key += 16)
          wgmma_ss<D, true, true>(sums, dscores().descriptor(key, 0), keys.descriptor(key, 0),
                                  true);
        wgmma_commit();
        finish(sums);
        if (is_last(job, step)) {
          k_.store_unrotated<P>(sums, k_.d.queries, {job.sequence, step.head, step.tile * kTile});
        } else if (is_first) {
          each_four([](float4* all, float4& own) { __stcg(all, own); });
        } else {
          each_four([](float4* all, float4& own) { atomicAdd(all, own); });
        }
        arrive(s_.added[stage()]);
      });
    });
  }

  /// A release waits for the additions to reach the L2 cache, for which the team has no time.
  BACKSPOOL_DEVICE void pass_turns() {
    each_job([&](const Job& job, int /*slot*/) {
      each_step(job, [&](Step step) {
        wait(s_.added);
        arrive(s_.dscores_empty[stage()]);
        if (threadIdx.x % kWarp == 0 && !is_last(job, step))
          Turn(k_.turns[entry_of(job, step)]).store(job.index + 1, cuda::memory_order_release);
      });
    });
  }

 private:
  using Turn = cuda::atomic_ref<int, cuda::thread_scope_device>;

  BACKSPOOL_DEVICE int64_t entry_of(const Job& job, Step step) const {
    return (int64_t{job.sequence} * k_.p.queries.count + step.head) * k_.tiles + step.tile;
  }

  /// In the order of `Assignment`, for its reasons.
  BACKSPOOL_DEVICE Job job_numbered(unsigned number) const {
    const int heads = k_.p.batch * k_.p.keys.count;
    if (number >= heads * k_.jobs_per_head) return {.last_tile = -1};
    const int first = number / (k_.heads_per_section * k_.jobs_per_head) * k_.heads_per_section;
    const int count = min(k_.heads_per_section, heads - first),
              within = number - first * k_.jobs_per_head;
    const int head = first + within % count, sequence = head / k_.p.keys.count,
              index = within / count;
    const auto last_tile = [&](int end) {
      return end == 0 ? -1 : k_.p.queries_of(sequence, min(end, k_.p.length) - 1).last / kTile;
    };
    return {sequence, head % k_.p.keys.count, index, last_tile((index + 1) * kKeys),
            last_tile(index * kKeys)};
  }

  template <class Body>
  BACKSPOOL_DEVICE void each_job(Body body) {
    for (unsigned number = 0;; ++number) {
      const int slot = number % kJobSlots;
      barrier(s_.job_full[slot]).wait(number / kJobSlots);
      Job job = s_.jobs[slot];
      // The shuffles tell the compiler that a warp never diverges on these.
      job.index = shuffle(job.index, 0), job.last_tile = shuffle(job.last_tile, 0);
      if (job.last_tile < 0) return;
      body(job, slot);
      arrive(s_.job_empty[slot]);
    }
  }
  template <class Body>
  BACKSPOOL_DEVICE void each_step(const Job& job, Body body) {
    for (int tile = job.last_tile; tile >= job.index * kTeams; --tile) {
#pragma unroll 1
      for (int i = 0; i < k_.p.gqa_ratio; ++i, ++steps_)
        body(Step{job.head * k_.p.gqa_ratio + i, tile});
    }
  }
  BACKSPOOL_DEVICE static bool is_last(const Job& job, Step step) {
    return step.tile / kTeams == job.index;
  }

  BACKSPOOL_DEVICE static Fragment<P> own_rows(const char* keys) {
    const int lane = threadIdx.x % kWarp, row = threadIdx.x / kWarp * 16 + lane % 16;
    Fragment<P> own;
#pragma unroll
    for (int c = 0; c < D / 16; ++c)
      ldmatrix(own.words[c][0],
               shared_address(keys) + KeyTile{0}.chunk(row, 16 * c + lane / 16 * 8));
    own.fence_registers();
    return own;
  }
  BACKSPOOL_DEVICE void write_dscores(const Fragment<P>& own) const {
    wait(s_.dscores_empty, -1);
#pragma unroll
    for (int c = 0; c < kTile / 16; ++c)
      stmatrix(own.words[c][0], dscores(), threadIdx.x / kWarp * 16, 16 * c);
  }
  BACKSPOOL_DEVICE void publish_dscores() const {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // For wgmma to see the stores.
    arrive(s_.dscores_full[stage()]);
  }

  BACKSPOOL_DEVICE int stage() const { return steps_ % kStages; }
  BACKSPOOL_DEVICE KeyTile dscores() const { return {shared_address(s_.dscores[stage()])}; }
  BACKSPOOL_DEVICE static Mbarrier barrier(uint64_t& word) { return {shared_address(&word)}; }
  /// Once for a whole warp.
  BACKSPOOL_DEVICE static void arrive(uint64_t& word) {
    __syncwarp();
    if (threadIdx.x % kWarp == 0) barrier(word).arrive();
  }
  /// For this step's barrier, or for its stage's on the lap before.
  BACKSPOOL_DEVICE void wait(uint64_t (&words)[kStages], int laps = 0) const {
    barrier(words[stage()]).wait(steps_ / kStages + laps);
  }

  const SinglePass& k_;
  Shared& s_;
  unsigned steps_ = 0;
};

#endif

constexpr int kThreads = (kTeams + 2) * P::kTeamThreads;

__global__ void __launch_bounds__(kThreads, 1)
    flash_single_pass(const __grid_constant__ SinglePass k) {
#if BACKSPOOL_HOPPER
  extern __shared__ __align__(1024) char shared[];
  Pipeline pipeline(k, *reinterpret_cast<Shared*>(shared));
  if (threadIdx.x == 0) pipeline.initialize();
  __syncthreads();
  pdl_wait();
  const int team = shuffle(threadIdx.x / P::kTeamThreads, 0);
  if (team < kTeams) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 200;");
    pipeline.sum_dkeys_and_dvalues(team);
  } else if (team == kTeams) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 80;");
    pipeline.sum_dqueries();
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (threadIdx.x % P::kTeamThreads == 0) pipeline.produce();
    if (threadIdx.x % P::kTeamThreads / kWarp == 1) pipeline.pass_turns();
  }
#endif
}

}  // namespace

bool try_single_pass(Gpu& gpu, const Backward& backward) {
  const AttentionProblem& p = backward.p;
  if (!gpu.is_hopper || p.keys.size != D || p.dropout) return false;
  const int64_t tiles = ceil_div(p.length, kTile), entries = tiles * p.batch * p.queries.count;
  const int64_t jobs_per_head = ceil_div(p.length, kKeys), heads = p.batch * p.keys.count;
  // A head's jobs start at least three steps apart. Any closer, they wait for their turns; much
  // further, and what they share has left the L2 cache.
  const int64_t gap = ceil_div(3, p.gqa_ratio);
  const int64_t sections =
      std::max<int64_t>(1, heads * (jobs_per_head + 1) / (gap * gpu.multiprocessors));
  const Scratch<float4> shares(gpu, entries * kTile * D / 4);
  const Scratch<int> turns(gpu, entries);
  const Scratch<unsigned> taken(gpu, 1);
  const auto source = [&](const Heads& h, int rows) {
    return Source::of(gpu, h, p.batch, D, rows);
  };
  const SinglePass k{backward,
                     source(p.queries, kTile),
                     source(backward.d.out, kTile),
                     source(p.keys, kKeys),
                     source(p.values, kKeys),
                     shares.data(),
                     turns.data(),
                     taken.data(),
                     int(tiles),
                     int(jobs_per_head),
                     int(ceil_div(heads, sections))};
  const int64_t blocks = std::min<int64_t>(gpu.multiprocessors, heads * jobs_per_head);
  launch_kernel(gpu, prepare, {dim3(entries), 2 * kTile}, k);
  launch_kernel(gpu, flash_single_pass, {dim3(blocks), kThreads, sizeof(Shared)}, k);
  return true;
}

}  // namespace backspool::gpu::flash
