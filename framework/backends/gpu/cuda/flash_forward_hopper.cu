// Flash attention's forward pass (see flash_forward.cuh) on Hopper. The tensor cores would stand
// idle through every softmax, so three things overlap:
//
// - A producer loads keys and values by TMA, and the next job's queries before this one ends. The
//   kernel is persistent, and a job is the queries of one head that a block's teams hold.
// - A team issues one tile's Q K^T with the P V of the tile before it, and computes the softmax of
//   the first while the second runs.
// - The teams take turns to issue, so that one's softmax lies under another's products.
#include <bit>
#include <tuple>

#include "framework/backends/gpu/cuda/flash_forward.cuh"
#include "framework/backends/gpu/cuda/flash_jobs.cuh"
#include "framework/backends/gpu/cuda/kernels.h"

namespace backspool::gpu::flash {

/// A team holds kHeld columns of its queries in registers, and reads the rest from shared memory.
template <int D, int kTeams, int kKeys, int kStages_, int kHeld_>
struct HopperPlan : Plan<std::min(D, 256), kTeams, 1, kKeys> {
  using QueryTile = Tile<D>;
  using KeyTile = SharedTile<kKeys, D>;
  using ValueTile = SharedTile<kKeys, HopperPlan::kWidth>;
  static constexpr int kStages = kStages_, kHeld = kHeld_;
  static constexpr int kBox = std::min(kKeys, kTile);  ///< The keys in one load, within one page.
  static constexpr int kQueries = kTeams * kTile;
};

template <int D>
using TwoTeams =
    std::tuple_element_t<std::bit_width(unsigned{D / 64}),
                         std::tuple<HopperPlan<32, 2, 128, 4, 32>, HopperPlan<64, 2, 64, 8, 64>,
                                    HopperPlan<128, 2, 128, 3, 128>, HopperPlan<256, 2, 64, 2, 64>,
                                    HopperPlan<512, 2, 32, 2, 128>>>;

namespace {

struct Forward {
  AttentionProblem p;
  Source queries, keys, values;
  JobQueue queue;
  int jobs_per_head;
};

struct ForwardJob {
  int sequence, head;
  int first;  ///< Its first query, among the sequence's new tokens.
  kernel::Sequences::Entry entry;
  int first_tile, end_tile;  ///< Of its keys. If there are none, no job is left.
};

/// An mbarrier named `full` lets a buffer's readers start, and `empty`, its writer.
template <class P>
struct ForwardShared {
  struct Barriers {
    uint64_t full, empty;
  };

  char queries[P::kTeams][P::QueryTile::kBytes];
  char keys[P::kStages][P::KeyTile::kBytes], values[P::kStages][P::ValueTile::kBytes];
  Barriers of_queries[P::kTeams], of_keys[P::kStages], of_values[P::kStages];
  ForwardJob jobs[P::kTeams];
};

#if BACKSPOOL_HOPPER

/// A place in a ring of kStages.
template <int kStages>
struct Cursor {
  int stage = 0, lap = 0;

  BACKSPOOL_DEVICE void advance() {
    if (++stage == kStages) {
      stage = 0;
      lap ^= 1;
    }
  }
};

template <class P>
class Producer {
 public:
  BACKSPOOL_DEVICE Producer(const Forward& k, ForwardShared<P>& shared) : k_(k), s_(shared) {}

  BACKSPOOL_DEVICE void run() {
    for (int number = 0;; ++number) {
      const ForwardJob job = take();
      if (job.end_tile == 0) {
        for (int team = 0; team < P::kTeams; ++team) hand_over(job, team, number).arrive();
        return;
      }
      for (int team = 0; team < P::kTeams; ++team)
        prefetch_panels<QueryTile>(k_.queries, origin_of_queries(job, team));
      // This is the order in which the teams free their stages.
      KeyWalk walk(k_.p, job.sequence, job.entry, unsigned(job.head) / k_.p.gqa_ratio,
                   job.first_tile * P::kStep);
      Boxes boxes = next_boxes(walk);
      load_keys(boxes);
      for (int team = 0; team < P::kTeams; ++team) {
        const Mbarrier full = hand_over(job, team, number);
        full.arrive_and_expect(QueryTile::kBytes);
        load_panels(QueryTile{shared_address(s_.queries[team])}, k_.queries,
                    origin_of_queries(job, team), full);
      }
#pragma unroll 1
      for (int tile = job.first_tile + 1; tile <= job.end_tile; ++tile) {
        const Boxes before = boxes;
        if (tile < job.end_tile) load_keys(boxes = next_boxes(walk));
        load<typename P::ValueTile>(k_.values, before, s_.values, s_.of_values, values_);
      }
    }
  }

 private:
  using QueryTile = P::QueryTile;
  using Boxes = std::array<Origin, P::kStep / P::kBox>;

  BACKSPOOL_DEVICE static Boxes next_boxes(KeyWalk& walk) {
    Boxes boxes;
    for (Origin& box : boxes) box = walk.next(P::kBox);
    return boxes;
  }
  BACKSPOOL_DEVICE void load_keys(const Boxes& boxes) {
    load<typename P::KeyTile>(k_.keys, boxes, s_.keys, s_.of_keys, keys_);
  }
  template <class To, class Tiles, class Barriers>
  BACKSPOOL_DEVICE static void load(const Source& from, const Boxes& boxes, Tiles& tiles,
                                    Barriers& barriers, Cursor<P::kStages>& at) {
    const Mbarrier full = mbarrier(barriers[at.stage].full);
    mbarrier(barriers[at.stage].empty).wait(at.lap - 1);
    full.arrive_and_expect(To::kBytes);
#pragma unroll
    for (int i = 0; i < boxes.size(); ++i)
      load_panels(To{shared_address(tiles[at.stage])}, from, boxes[i], full, i * P::kBox);
    at.advance();
  }

  /// With a cache, all the sequences share the jobs of a head. Each has at least its own number, so
  /// some are spare.
  BACKSPOOL_DEVICE ForwardJob take() const {
    const AttentionProblem& p = k_.p;
    while (true) {
      const JobQueue::Ticket ticket = k_.queue.take();
      if (ticket.index < 0) return {};
      const int index = k_.jobs_per_head - 1 - ticket.index;
      ForwardJob job{int(unsigned(ticket.head) / p.queries.count),
                     int(unsigned(ticket.head) % p.queries.count),
                     index * P::kQueries,
                     {0, p.length}};
      if (p.sequences) {
        const auto first_job = [&](int s) {
          return (p.entry(s).first - p.first_sequence) / P::kQueries + s;
        };
        job.sequence = last_at_most(index, p.batch, first_job);
        job.entry = p.entry(job.sequence);
        job.first = (index - first_job(job.sequence)) * P::kQueries;
        if (job.first >= job.entry.length) continue;
      }
      const int end = job.entry.position + min(job.first + P::kQueries, job.entry.length);
      job.first_tile = p.keys_of(job.sequence, job.entry.position + job.first).first / P::kStep;
      job.end_tile = (end - 1) / P::kStep + 1;
      return job;
    }
  }

  BACKSPOOL_DEVICE Origin origin_of_queries(const ForwardJob& job, int team) const {
    return {k_.p.sequences ? 0 : job.sequence, job.head,
            job.entry.first + job.first + team * kTile};
  }

  /// Returns the barrier at which the team waits for the job.
  BACKSPOOL_DEVICE Mbarrier hand_over(const ForwardJob& job, int team, int number) const {
    mbarrier(s_.of_queries[team].empty).wait(number - 1);
    s_.jobs[team] = job;
    return mbarrier(s_.of_queries[team].full);
  }

  const Forward& k_;
  ForwardShared<P>& s_;
  Cursor<P::kStages> keys_, values_;
};

template <class P, bool kDrops>
class Consumer {
 public:
  BACKSPOOL_DEVICE Consumer(const AttentionProblem& p, ForwardShared<P>& shared, int team)
      : p_(p), s_(shared), team_(team) {}

  BACKSPOOL_DEVICE void run() {
    if (team_ == P::kTeams - 1) pass_turn();
    for (int number = 0;; ++number) {
      mbarrier(s_.of_queries[team_].full).wait(number);
      const ForwardJob job = s_.jobs[team_];
      // The shuffles tell the compiler that a warp never diverges on these.
      const int first_tile = shuffle(job.first_tile, 0), end_tile = shuffle(job.end_tile, 0);
      if (end_tile == 0) return;
      const Assignment mine(job.sequence, job.head, job.first + team_ * kTile);
      const int top = shuffle(job.entry.position + mine.own_first, 0);
      if (top >= shuffle(job.entry.position + job.entry.length, 0)) {
        free_queries();
        skip(end_tile - first_tile);
        continue;
      }
      OnlineSoftmax<P, kDrops> softmax(p_, mine, top);
      const int begin = softmax.mask().first() / P::kStep;
      const int end = min(end_tile, (top + kTile - 1) / P::kStep + 1);
      Sums<P, P::kWidth> sums = {};
      skip(begin - first_tile);
      attend(sums, softmax, begin, end);
      skip(end_tile - end);
      softmax.store(sums, p_.sequences ? p_.out.part(job.entry, sizeof(bf16)) : p_.out, mine);
    }
  }

 private:
  BACKSPOOL_DEVICE void attend(Sums<P, P::kWidth>& sums, OnlineSoftmax<P, kDrops>& softmax,
                               int begin, int end) {
    constexpr bool kHoldsAll = P::kHeld == P::QueryTile::kWidth;
    const Resident<P, typename P::QueryTile, P::kHeld> queries({shared_address(s_.queries[team_])},
                                                               0);
    Fragment<P, P::kStep> weights;
    const auto issue_values = [&] {
      wait(s_.of_values, values_);
      issue_accumulate(sums, weights,
                       typename P::ValueTile{shared_address(s_.values[values_.stage])}, 0);
    };
    const auto step = [&](int tile, bool is_first) {
      Sums<P, P::kStep> scores;
      wait(s_.of_keys, keys_);
      await_turn();
      queries.issue_scores(scores, typename P::KeyTile{shared_address(s_.keys[keys_.stage])});
      if (!is_first) issue_values();
      pass_turn();
      is_first ? finish<0>(scores) : finish<1>(scores);
      free(s_.of_keys, keys_);
      if (kHoldsAll ? is_first : tile == end - 1) free_queries();
      softmax.weigh(scores, tile * P::kStep);
      if (!is_first) {
        finish(sums);
        free(s_.of_values, values_);
        softmax.rescale(sums);
      }
      weights = Fragment<P, P::kStep>::round(scores);
    };
    step(begin, true);
#pragma unroll 1
    for (int tile = begin + 1; tile < end; ++tile) step(tile, false);
    issue_values();
    finish(sums);
    free(s_.of_values, values_);
  }

  /// Goes past tiles that only other teams can see.
  BACKSPOOL_DEVICE void skip(int tiles) {
#pragma unroll 1
    for (int i = 0; i < tiles; ++i) {
      await_turn();
      pass_turn();
      wait(s_.of_keys, keys_);
      free(s_.of_keys, keys_);
      wait(s_.of_values, values_);
      free(s_.of_values, values_);
    }
  }

  using Barriers = ForwardShared<P>::Barriers;
  BACKSPOOL_DEVICE static void wait(Barriers* barriers, const Cursor<P::kStages>& at) {
    mbarrier(barriers[at.stage].full).wait(at.lap);
  }
  BACKSPOOL_DEVICE static void free(Barriers* barriers, Cursor<P::kStages>& at) {
    mbarrier(barriers[at.stage].empty).arrive_as_warp();
    at.advance();
  }
  BACKSPOOL_DEVICE void free_queries() const {
    mbarrier(s_.of_queries[team_].empty).arrive_as_warp();
  }

  // A team's turn is a named barrier, at which the team before it arrives.
  BACKSPOOL_DEVICE void await_turn() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + team_), "n"(2 * P::kTeamThreads) : "memory");
  }
  BACKSPOOL_DEVICE void pass_turn() const {
    asm volatile("bar.arrive %0, %1;" ::"r"(1 + (team_ + 1) % P::kTeams), "n"(2 * P::kTeamThreads)
                 : "memory");
  }

  const AttentionProblem& p_;
  ForwardShared<P>& s_;
  int team_;
  Cursor<P::kStages> keys_, values_;
};

#endif

template <class P, bool kDrops>
__global__ void __launch_bounds__(P::kThreads + P::kTeamThreads, 1)
    flash_forward(const __grid_constant__ Forward k) {
#if BACKSPOOL_HOPPER
  auto& shared = *reinterpret_cast<ForwardShared<P>*>(dynamic_shared_memory());
  if (threadIdx.x == 0) {
    const auto initialize = [](auto& all, int threads) {
      for (auto& [full, empty] : all) {
        mbarrier(full).initialize(1);
        mbarrier(empty).initialize(threads / kWarp);
      }
    };
    initialize(shared.of_queries, P::kTeamThreads);
    initialize(shared.of_keys, P::kThreads);
    initialize(shared.of_values, P::kThreads);
    Mbarrier::fence_initialization();
    for (const Source* source : {&k.queries, &k.keys, &k.values}) prefetch_tensor_map(source->map);
  }
  __syncthreads();
  pdl_wait();
  const int team = shuffle(threadIdx.x / P::kTeamThreads, 0);
  if (team < P::kTeams) {
    grow_registers<P::kTeams == 2 ? 232 : 160>();
    Consumer<P, kDrops>(k.p, shared, team).run();
  } else {
    shrink_registers<P::kTeams == 2 ? 40 : 32>();
    if (threadIdx.x == P::kThreads) Producer<P>(k, shared).run();
  }
#endif
}

template <class P, bool kDrops>
void launch_forward(Gpu& gpu, const AttentionProblem& whole) {
  each_part(whole, P::kWidth, [&](const AttentionProblem& p) {
    const int rows = p.sequences ? 1 : p.batch, arrays = p.sequences ? p.pages : p.batch;
    const int jobs = p.sequences ? (p.queries.rows - p.first_sequence) / P::kQueries + p.batch
                                 : ceil_div(p.length, P::kQueries);
    const int64_t sections = count_sections(p, rows, p.queries.count, jobs, gpu.multiprocessors);
    const Forward k{p,
                    Source::of(gpu, p.queries, rows, P::kWidth),
                    Source::of(gpu, p.keys, arrays, P::kWidth, P::kBox),
                    Source::of(gpu, p.values, arrays, P::kWidth, P::kBox),
                    {gpu, int64_t{rows} * p.queries.count, jobs, sections},
                    jobs};
    launch_kernel(gpu, flash_forward<P, kDrops>,
                  {k.queue.blocks(), P::kThreads + P::kTeamThreads, sizeof(ForwardShared<P>)}, k);
  });
}

}  // namespace

void forward_on_hopper(Gpu& gpu, const AttentionProblem& p) {
  // With narrow heads the softmax takes longer than the products, and a third team helps. A short
  // sequence would leave it idle, and dropout leaves it too few registers.
  if (p.keys.size > 32 && p.keys.size <= 64 && p.length >= 1024 && !p.dropout)
    return launch_forward<HopperPlan<64, 3, 128, 4, 0>, false>(gpu, p);
  with_size<32, kWidestHead>(p, [&](auto size) {
    using P = TwoTeams<size>;
    p.dropout ? launch_forward<P, true>(gpu, p) : launch_forward<P, false>(gpu, p);
  });
}

}  // namespace backspool::gpu::flash
