// Flash attention's backward pass in five products, not seven (see flash_backward.cu), for Hopper.
// A job is 128 keys of one head, which meet all the queries that see them, a tile at each step. Two
// teams sum the dK and dV of 64 keys each. Their dS also goes through shared memory to a team that
// makes dS K of it: a third if there are registers for one, and otherwise each of them in turn.
//
//   producer --(Q, dO)--> two teams --(dS)--> a team for dQ --(dS K)--> an adder
//
// That is only this job's share of dQ. The shares add up in float32, by TMA, mostly within the L2
// cache. Jobs take turns at a tile of dQ in the order of their keys, so every run gives the same
// bits. The first stores its share, and the last, on the diagonal, finishes the gradient. So no
// pass is needed to clear the sums or to round them.
//
// A job goes through its queries from the last to the first, a little behind the job before it, and
// so seldom waits for its turn. The kernel is persistent, and blocks take jobs in order from a
// counter. Whichever job one waits for is therefore already taken, and nothing can deadlock.
#include <cuda/atomic>

#include "framework/backends/gpu/cuda/flash_backward.cuh"
#include "framework/backends/gpu/cuda/flash_jobs.cuh"

namespace backspool::gpu::flash {
namespace {

constexpr int kTeams = 2, kKeys = kTeams * kTile, kAdders = 2, kStages = 3;

/// Narrow heads leave room for a third team, which makes every dS K. They also leave room for the
/// next job's keys, and for a team to hold its own in registers.
template <int D>
struct SinglePassPlan : Plan<D, kTeams, 1, kTile> {
  using KeyTile = SharedTile<kKeys, D>;
  static constexpr bool kIsNarrow = D == 64;
  static constexpr int kJobSlots = kIsNarrow ? 2 : 1;
  static constexpr int kScoreSlots = kIsNarrow ? 4 : 2, kShareSlots = kIsNarrow ? 2 : 1;
  static constexpr int kShareFours = kTile * D / 4;
  static constexpr int kAllThreads = (kTeams + 1 + kIsNarrow) * SinglePassPlan::kTeamThreads;
};
using ScoreTile = SharedTile<kKeys, kTile>;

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
  float4* shares;  ///< Its dQ so far, as a team's registers hold it.
  int* turns;      ///< The job that may add to it.
  JobQueue queue;
  int tiles;
};

/// An mbarrier whose name ends in `full` lets a buffer's readers start, and `empty`, its writers.
/// Even and odd steps each have their own adder, and barriers for their shares.
template <class P>
struct Shared {
  char keys[P::kJobSlots][P::KeyTile::kBytes], values[P::kJobSlots][P::KeyTile::kBytes];
  char queries[kStages][Tile<P::kWidth>::kBytes], douts[kStages][Tile<P::kWidth>::kBytes];
  char dscores[P::kScoreSlots][ScoreTile::kBytes];
  float4 shares[P::kShareSlots][P::kShareFours];
  float4 statistics[kStages][kTile / 2];
  uint64_t job_full[P::kJobSlots], job_empty[P::kJobSlots], full[kStages], empty[kStages];
  uint64_t dscores_full[P::kScoreSlots], dscores_empty[P::kScoreSlots];
  uint64_t share_full[kAdders], share_empty[kAdders];
  Job jobs[P::kJobSlots];
};

#if BACKSPOOL_HOPPER

/// Each role goes through the same jobs and steps, at its own pace.
template <class P>
class Pipeline {
  static constexpr int D = P::kWidth, kJobSlots = P::kJobSlots;
  using KeyTile = P::KeyTile;

 public:
  BACKSPOOL_DEVICE Pipeline(const SinglePass& k, Shared<P>& shared) : k_(k), s_(shared) {}

  BACKSPOOL_DEVICE void initialize() const {
    constexpr int kWarps = P::kTeamThreads / kWarp;
    const auto each = [](auto& words, int arrivals) {
      for (uint64_t& word : words) mbarrier(word).initialize(arrivals);
    };
    each(s_.job_full, 1);
    each(s_.job_empty, (kTeams + P::kIsNarrow) * kWarps + kAdders);
    each(s_.full, 1);
    each(s_.empty, kTeams * kWarps);
    each(s_.dscores_full, kTeams * kWarps);
    each(s_.dscores_empty, kWarps);
    each(s_.share_full, kWarps);
    each(s_.share_empty, 1);
    Mbarrier::fence_initialization();
  }

  BACKSPOOL_DEVICE void produce() {
    for (unsigned number = 0;; ++number) {
      const int slot = number % kJobSlots;
      const Job job = take();
      const Origin keys{job.sequence, job.head, job.index * kKeys};
      if (job.last_tile >= 0) {
        prefetch_panels<KeyTile>(k_.keys, keys);
        prefetch_panels<KeyTile>(k_.values, keys);
      }
      mbarrier(s_.job_empty[slot]).wait(number / kJobSlots - 1);
      s_.jobs[slot] = job;
      const Mbarrier ready = mbarrier(s_.job_full[slot]);
      if (job.last_tile < 0) return ready.arrive();
      ready.arrive_and_expect(2 * KeyTile::kBytes);
      load_panels(KeyTile{shared_address(s_.keys[slot])}, k_.keys, keys, ready);
      load_panels(KeyTile{shared_address(s_.values[slot])}, k_.values, keys, ready);
      each_step(job, [&](Step step) {
        const Mbarrier done = mbarrier(s_.full[stage()]);
        const Origin from{job.sequence, step.head, step.tile * kTile};
        mbarrier(s_.empty[stage()]).wait(steps_ / kStages - 1);
        done.arrive_and_expect(2 * Tile<D>::kBytes + kStatisticBytes);
        load_panels(queries(), k_.queries, from, done);
        load_panels(douts(), k_.douts, from, done);
        tma_load_bytes(shared_address(s_.statistics[stage()]),
                       k_.statistics_of(job.sequence, step.head, from.row), kStatisticBytes, done);
      });
    }
  }

  BACKSPOOL_DEVICE void compute(int team) {
    each_job([&](const Job& job, int slot) {
      const Assignment mine(job.sequence, job.head, job.index * kKeys + team * kTile);
      const Mask<P, true> mask(k_.p, job.sequence, mine.own_first);
      const KeyTile all_keys{shared_address(s_.keys[slot])};
      const Own keys(all_keys, team * kTile),
          values({shared_address(s_.values[slot])}, team * kTile);
      Sums<P, D> dkeys = {}, dvalues = {};
      // Without a third team, a step's dQ comes after the next step, by when the other team's dS is
      // there.
      Step step{job.head * k_.p.gqa_ratio, job.last_tile}, before{0, -1};
#pragma unroll 1
      while (true) {
        const bool is_over = step.tile < job.index * kTeams;
        if (!is_over) meet_queries(step, mask, keys, values, dkeys, dvalues);
        if (!P::kIsNarrow && before.tile >= 0 && (steps_ - 1) % kTeams == team)
          sum_dqueries(job, before, steps_ - 1, all_keys);
        if (is_over) break;
        before = step;
        ++steps_;
        if (++step.head == (job.head + 1) * k_.p.gqa_ratio)
          step = {job.head * k_.p.gqa_ratio, step.tile - 1};
      }
      if (P::kIsNarrow) {
        finish(dvalues);
        finish(dkeys);
        free_stage();
      }
      mbarrier(s_.job_empty[slot]).arrive_as_warp();
      k_.store_unrotated<P>(dkeys, k_.d.keys, mine);
      k_.store<P>(dvalues, k_.d.values, mine);
    });
  }

  BACKSPOOL_DEVICE void compute_dqueries() {
    each_job([&](const Job& job, int slot) {
      each_step(job, [&](Step step) {
        sum_dqueries(job, step, steps_, {shared_address(s_.keys[slot])});
      });
      mbarrier(s_.job_empty[slot]).arrive_as_warp();
    });
  }

  /// Waiting for a turn, and for the sums to reach the L2 cache, is more than a team has time for.
  BACKSPOOL_DEVICE void add_shares(int adder) {
    each_job([&](const Job& job, int slot) {
      mbarrier(s_.job_empty[slot]).arrive();
      each_step(job, [&](Step step) {
        if (steps_ % kAdders != adder) return;
        const int64_t entry = entry_of(job, step);
        const Turn turn(k_.turns[entry]);
        while (!is_first(job, step) && turn.load(cuda::memory_order_acquire) != job.index) {
        }
        mbarrier(s_.share_full[adder]).wait(steps_ / kAdders);
        if (is_last(job, step)) return mbarrier(s_.share_empty[adder]).arrive();
        asm volatile("fence.proxy.async.global;" ::: "memory");
        tma_store_floats(k_.shares + entry * P::kShareFours,
                         shared_address(s_.shares[steps_ % P::kShareSlots]),
                         P::kShareFours * sizeof(float4), !is_first(job, step));
        tma_wait_read();
        mbarrier(s_.share_empty[adder]).arrive();
        tma_wait_written();
        turn.store(job.index + 1, cuda::memory_order_release);
      });
    });
  }

 private:
  using Turn = cuda::atomic_ref<int, cuda::thread_scope_device>;
  using Own = Resident<P, KeyTile, P::kIsNarrow ? D : 0>;

  /// Scores are transposed here: a row is a key.
  BACKSPOOL_DEVICE void meet_queries(Step step, const Mask<P, true>& mask, const Own& keys,
                                     const Own& values, Sums<P, D>& dkeys, Sums<P, D>& dvalues) {
    using Weights = Fragment<P, kTile>;
    const auto publish = [&](const Weights& dscores) {
      mbarrier(s_.dscores_empty[steps_ % P::kScoreSlots]).wait(steps_ / P::kScoreSlots - 1);
      const ScoreTile to{shared_address(s_.dscores[steps_ % P::kScoreSlots])};
#pragma unroll
      for (int c = 0; c < kTile / 16; ++c)
        stmatrix(dscores.words[c][0], to, threadIdx.x / kWarp * 16, 16 * c);
      fence_async_proxy();
      mbarrier(s_.dscores_full[steps_ % P::kScoreSlots]).arrive_as_warp();
    };
    const auto statistic = [&](int i, int which) {
      const float4* own = &s_.statistics[stage()][i / 4 * 4 + threadIdx.x % 4];
      const float2 pair = reinterpret_cast<const float2*>(own)[which];
      return i % 2 == 0 ? pair.x : pair.y;
    };
    mbarrier(s_.full[stage()]).wait(steps_ / kStages);
    if (mask.hides_all(step.tile * kTile, kTile)) {
      if (P::kIsNarrow) {
        finish(dvalues);
        finish(dkeys);
        free_stage();
      }
      publish({});
    } else {
      const float scale = k_.p.scale * kLog2e;
      Sums<P, kTile> scores, dweights;
      keys.issue_scores(scores, queries());
      if (P::kIsNarrow) {
        wgmma_wait<1>();
        free_stage();
      }
      values.issue_scores(dweights, douts());
      finish<1>(scores);
      mask.apply(scores, step.tile * kTile, -INFINITY);
#pragma unroll
      for (int i = 0; i < std::size(scores); ++i)
        scores[i] = fast_exp2(fmaf(scores[i], scale, -statistic(i, 0)));
      finish(dweights);
#pragma unroll
      for (int i = 0; i < std::size(scores); ++i)
        dweights[i] = scores[i] * (dweights[i] - statistic(i, 1));
      const Weights dscores = Weights::round(dweights);
      issue_accumulate(dvalues, Weights::round(scores), douts(), 0);
      issue_accumulate(dkeys, dscores, queries(), 0);
      publish(dscores);
      if (!P::kIsNarrow) {
        finish(dvalues);
        finish(dkeys);
      }
    }
    held_stage_ = stage();
    if (!P::kIsNarrow) free_stage();
  }

  /// With narrow heads, a step's last products run on into the next, which then frees their stage.
  BACKSPOOL_DEVICE void free_stage() {
    if (held_stage_ >= 0) mbarrier(s_.empty[held_stage_]).arrive_as_warp();
    held_stage_ = -1;
  }

  BACKSPOOL_DEVICE void sum_dqueries(const Job& job, Step step, unsigned number,
                                     KeyTile keys) const {
    const unsigned slot = number % P::kScoreSlots, adder = number % kAdders;
    const int thread = threadIdx.x % P::kTeamThreads;
    const ScoreTile dscores{shared_address(s_.dscores[slot])};
    Sums<P, D> sums;
    mbarrier(s_.dscores_full[slot]).wait(number / P::kScoreSlots);
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16)
      wgmma_ss<D, true, true>(sums, dscores.descriptor(key, 0), keys.descriptor(key, 0), key > 0);
    wgmma_commit();
    const int earlier = number - P::kShareSlots;  // The step whose share was in this one's slot.
    mbarrier(s_.share_empty[earlier & 1]).wait(earlier >> 1);
    finish(sums);
    mbarrier(s_.dscores_empty[slot]).arrive_as_warp();
    if (!is_last(job, step)) {
      float4* share = s_.shares[number % P::kShareSlots] + thread;
#pragma unroll
      for (int i = 0; i < std::size(sums); i += 4)
        share[i / 4 * P::kTeamThreads] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
      fence_async_proxy();
      return mbarrier(s_.share_full[adder]).arrive_as_warp();
    }
    mbarrier(s_.share_full[adder]).arrive_as_warp();
    if (!is_first(job, step)) {
      mbarrier(s_.share_empty[adder])
          .wait(number / kAdders);  // The adder has seen this job's turn.
      const float4* others = k_.shares + entry_of(job, step) * P::kShareFours + thread;
#pragma unroll
      for (int i = 0; i < std::size(sums); i += 4) {
        const float4 four = load_from_l2(others + i / 4 * P::kTeamThreads);
        sums[i] += four.x;
        sums[i + 1] += four.y;
        sums[i + 2] += four.z;
        sums[i + 3] += four.w;
      }
    }
    k_.store_unrotated<P>(sums, k_.d.queries, {job.sequence, step.head, step.tile * kTile});
  }

  BACKSPOOL_DEVICE Job take() const {
    const JobQueue::Ticket ticket = k_.queue.take();
    if (ticket.index < 0) return {.last_tile = -1};
    const int sequence = unsigned(ticket.head) / k_.p.keys.count;
    const auto last_tile = [&](int end) {
      return end == 0 ? -1 : k_.p.queries_of(sequence, min(end, k_.p.length) - 1).last / kTile;
    };
    return {sequence, ticket.head - sequence * k_.p.keys.count, ticket.index,
            last_tile((ticket.index + 1) * kKeys), last_tile(ticket.index * kKeys)};
  }

  /// `body` frees the job's slot.
  template <class Body>
  BACKSPOOL_DEVICE void each_job(Body body) {
    for (unsigned number = 0;; ++number) {
      const int slot = number % kJobSlots;
      mbarrier(s_.job_full[slot]).wait(number / kJobSlots);
      const Job job = s_.jobs[slot];
      if (job.last_tile < 0) return;
      body(job, slot);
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

  // Of the jobs that add to a tile of dQ.
  BACKSPOOL_DEVICE static bool is_first(const Job& job, Step step) {
    return step.tile > job.last_begun;
  }
  BACKSPOOL_DEVICE static bool is_last(const Job& job, Step step) {
    return step.tile / kTeams == job.index;
  }
  BACKSPOOL_DEVICE int64_t entry_of(const Job& job, Step step) const {
    return (int64_t{job.sequence} * k_.p.queries.count + step.head) * k_.tiles + step.tile;
  }

  BACKSPOOL_DEVICE int stage() const { return steps_ % kStages; }
  BACKSPOOL_DEVICE Tile<D> queries() const { return {shared_address(s_.queries[stage()])}; }
  BACKSPOOL_DEVICE Tile<D> douts() const { return {shared_address(s_.douts[stage()])}; }

  const SinglePass& k_;
  Shared<P>& s_;
  unsigned steps_ = 0;
  int held_stage_ = -1;
};

#endif

template <class P>
__global__ void __launch_bounds__(P::kAllThreads, 1)
    flash_single_pass(const __grid_constant__ SinglePass k) {
#if BACKSPOOL_HOPPER
  Pipeline<P> pipeline(k, *reinterpret_cast<Shared<P>*>(dynamic_shared_memory()));
  if (threadIdx.x == 0) pipeline.initialize();
  __syncthreads();
  pdl_wait();
  const int team = shuffle(threadIdx.x / P::kTeamThreads, 0);
  if (team < kTeams) {
    grow_registers<P::kIsNarrow ? 208 : 240>();
    pipeline.compute(team);
  } else if (P::kIsNarrow && team == kTeams) {
    shrink_registers<72>();
    pipeline.compute_dqueries();
  } else {
    shrink_registers<24>();
    const int warp = threadIdx.x % P::kTeamThreads / kWarp;
    if (threadIdx.x % kWarp == 0 && warp < kAdders) pipeline.add_shares(warp);
    if (threadIdx.x % kWarp == 0 && warp == kAdders) pipeline.produce();
  }
#endif
}

template <class P>
void launch_single_pass(Gpu& gpu, const Backward& backward) {
  const AttentionProblem& p = backward.p;
  const int64_t tiles = ceil_div(p.length, kTile), entries = tiles * p.batch * p.queries.count;
  const int64_t jobs_per_head = ceil_div(p.length, kKeys), heads = p.batch * p.keys.count;
  // A head's jobs start at least three steps apart. Any closer, they wait for their turns; much
  // further, and what they share has left the L2 cache.
  const int64_t gap = ceil_div(3, p.gqa_ratio);
  const int64_t sections =
      std::max<int64_t>(1, heads * (jobs_per_head + 1) / (gap * gpu.multiprocessors));
  const Scratch<float4> shares(gpu, entries * P::kShareFours);
  const Scratch<int> turns(gpu, entries);
  const auto source = [&](const Heads& h, int rows) {
    return Source::of(gpu, h, p.batch, P::kWidth, rows);
  };
  const SinglePass k{backward,
                     source(p.queries, kTile),
                     source(backward.d.out, kTile),
                     source(p.keys, kKeys),
                     source(p.values, kKeys),
                     shares.data(),
                     turns.data(),
                     {gpu, heads, jobs_per_head, sections},
                     int(tiles)};
  write_statistics(gpu, backward, turns.data());
  launch_kernel(gpu, flash_single_pass<P>, {k.queue.blocks(), P::kAllThreads, sizeof(Shared<P>)},
                k);
}

}  // namespace

void run_single_pass(Gpu& gpu, const Backward& k) {
  with_size<64, 128>(k.p, [&](auto size) { launch_single_pass<SinglePassPlan<size>>(gpu, k); });
}

}  // namespace backspool::gpu::flash
