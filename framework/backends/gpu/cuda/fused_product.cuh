// A matrix product on Hopper whose result is worked on before it reaches memory. Each block stays
// for the whole product, and its warps have roles:
//
//   loader --(ring of operand tiles)--> two multiplying warpgroups --(one result tile)--> finishers
//
// The finishers work on one 128 x 256 tile while the next is multiplied. Blocks go in pairs on the
// same columns, and each loads half of the weights for both.
//
// A Job says whether the weights' rows are the depth (`kRowsAreDepth`), where each half of a tile's
// weights starts (`first_weight`), and what the finishers do before a tile is ready (`prepare`) and
// with it (`finish`).
#pragma once

#include "framework/backends/gpu/cuda/copy_engine.cuh"

namespace backspool::gpu::fused {

constexpr int kRows = 128, kColumns = 256, kGroup = 4 * kWarp, kFinishers = 7 * kWarp;
constexpr int kRingBytes = 144 << 10;

[[maybe_unused]] constexpr int kFinisherWarps = kFinishers / kWarp;
constexpr int kDepth = 32;  // Of a stage. Many thin stages hide latency better than a few thick.
using ResultTile = SharedTile<kRows, kColumns>;
constexpr int kSumsOffset = kRingBytes + ResultTile::kBytes + 256;  // After the barriers.
constexpr int kSharedBytes = kSumsOffset + 2 * kFinishers * 8 * sizeof(float);

struct Operands {
  CUtensorMap inputs, weights;
  int rows, depth;
  int across;  ///< Tiles in a row of the result.
};

/// A tile of the result. Pairs go down eight rows of pairs before they move right, so that the
/// tiles in progress at one time share both operands in the L2 cache.
struct Place {
  int row, column;

  BACKSPOOL_PORTABLE static int count(const Operands& o) {
    return ceil_div(o.rows, 2 * kRows) * o.across;
  }
  BACKSPOOL_DEVICE Place(const Operands& o, int index) {
    constexpr int kBand = 8;
    const int first = index / (kBand * o.across) * kBand, within = index - first * o.across;
    const int height = min(kBand, (o.rows + 2 * kRows - 1) / (2 * kRows) - first);
    row = (first + within % height) * 2 + blockIdx.x % 2;
    column = within / height;
  }
};

#if BACKSPOOL_HOPPER

template <class Job>
class Pipeline {
 public:
  BACKSPOOL_DEVICE Pipeline(const Operands& operands, const Job& job, uint32_t shared)
      : o_(operands), job_(job), shared_(shared), steps_((operands.depth + kDepth - 1) / kDepth) {}

  BACKSPOOL_DEVICE void initialize() const {
    for (int stage = 0; stage < kStages; ++stage) {
      filled(stage).initialize(1);
      emptied(stage).initialize(2 * 8);  // The multiplying warps of both blocks.
    }
    result_filled().initialize(2 * kGroup);
    result_emptied().initialize(kFinishers);
    Barrier::publish();
  }

  BACKSPOOL_DEVICE void load() const {
    const int half = blockIdx.x % 2;
    Cursor at;
    each_tile([&](Place place, int /*number*/) {
      const int weight = job_.first_weight(place.column, half);
      for (int p = 0; p < o_.depth; p += kDepth, at.advance()) {
        emptied(at.stage).wait(at.phase - 1);
        const Barrier done = filled(at.stage);
        done.arrive_and_expect(kStageBytes);
        copy_box(inputs(at.stage).address, o_.inputs, done, p, place.row * kRows);
        const uint32_t to = weights(at.stage).address + half * WeightTile::kBytes / 2;
        if constexpr (Job::kRowsAreDepth) {
          copy_box_to_pair(to, o_.weights, done, weight, p);
          copy_box_to_pair(to + WeightTile::kPanelBytes, o_.weights, done, weight + 64, p);
        } else {
          copy_box_to_pair(to, o_.weights, done, p, weight);
        }
      }
    });
  }

  BACKSPOOL_DEVICE void multiply(int group) const {
    const int lane = threadIdx.x % kWarp;
    const auto release = [&](int stage) {
      if (lane < 2) emptied(stage).arrive_in(lane);
    };
    Cursor at;
    float sums[kColumns / 2];
    each_tile([&](Place /*place*/, int number) {
      int previous = 0;
      for (int step = 0; step < steps_; ++step, previous = at.stage, at.advance()) {
        filled(at.stage).wait(at.phase);
        begin_products();
#pragma unroll
        for (int p = 0; p < kDepth; p += 16) {
          const WeightTile b = weights(at.stage);
#pragma unroll
          for (int n = 0; n < kColumns; n += 128) {
            group_multiply_wide<Job::kRowsAreDepth>(
                sums + n / 2, inputs(at.stage).descriptor(group * 64, p),
                Job::kRowsAreDepth ? b.descriptor(p, n) : b.descriptor(n, p), step > 0 || p > 0);
          }
        }
        commit_products();
        wait_for_products<1>();
        if (step > 0) release(previous);
      }
      wait_for_products<0>();
      pin(sums);
      release(previous);
      result_emptied().wait(number - 1);
#pragma unroll
      for (int i = 0; i < kColumns / 2; i += 8) {
        const uint32_t pairs[4] = {
            pack_pair(sums[i], sums[i + 1]), pack_pair(sums[i + 2], sums[i + 3]),
            pack_pair(sums[i + 4], sums[i + 5]), pack_pair(sums[i + 6], sums[i + 7])};
        store_operand(pairs, result(), group * 64 + threadIdx.x % kGroup / kWarp * 16, 2 * i);
      }
      result_filled().arrive();
    });
  }

  BACKSPOOL_DEVICE void finish() const {
    each_tile([&](Place place, int number) {
      job_.prepare(place, threadIdx.x - 2 * kGroup);
      result_filled().wait(number);
      job_.finish(place, result(), threadIdx.x - 2 * kGroup);
      result_emptied().arrive();
    });
  }

 private:
  using InputTile = SharedTile<kRows, kDepth>;
  using WeightTile = std::conditional_t<Job::kRowsAreDepth, SharedTile<kDepth, kColumns>,
                                        SharedTile<kColumns, kDepth>>;
  static constexpr int kStageBytes = InputTile::kBytes + WeightTile::kBytes;
  static constexpr int kStages = kRingBytes / kStageBytes;

  struct Cursor {
    int stage = 0, phase = 0;
    BACKSPOOL_DEVICE void advance() {
      if (++stage < kStages) return;
      stage = 0;
      phase ^= 1;
    }
  };

  template <class Body>
  BACKSPOOL_DEVICE void each_tile(Body body) const {
    const int count = Place::count(o_);
    for (int index = blockIdx.x / 2, number = 0; index < count; index += gridDim.x / 2, ++number) {
      body(Place(o_, index), number);
    }
  }

  BACKSPOOL_DEVICE InputTile inputs(int stage) const { return {shared_ + stage * kStageBytes}; }
  BACKSPOOL_DEVICE WeightTile weights(int stage) const {
    return {inputs(stage).address + InputTile::kBytes};
  }
  BACKSPOOL_DEVICE ResultTile result() const { return {shared_ + kRingBytes}; }
  BACKSPOOL_DEVICE Barrier barrier(int i) const {
    return {result().address + ResultTile::kBytes + 8 * i};
  }
  BACKSPOOL_DEVICE Barrier result_filled() const { return barrier(0); }
  BACKSPOOL_DEVICE Barrier result_emptied() const { return barrier(1); }
  BACKSPOOL_DEVICE Barrier filled(int stage) const { return barrier(2 + stage); }
  BACKSPOOL_DEVICE Barrier emptied(int stage) const { return barrier(2 + kStages + stage); }

  const Operands& o_;
  const Job& job_;
  uint32_t shared_;
  int steps_;
};

BACKSPOOL_DEVICE void synchronize_pair() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

#define BACKSPOOL_IN_PAIRS __cluster_dims__(2)
#elif defined(__CUDA_ARCH__)
#define BACKSPOOL_IN_PAIRS
#else
#define BACKSPOOL_IN_PAIRS __cluster_dims__(2)
#endif

template <class Job>
__global__ void BACKSPOOL_IN_PAIRS __launch_bounds__(4 * kGroup, 1)
    fused_product(const __grid_constant__ Operands operands, const __grid_constant__ Job job) {
#if BACKSPOOL_HOPPER
  extern __shared__ __align__(1024) char shared[];
  const Pipeline<Job> pipeline(operands, job, shared_address(shared));
  if (threadIdx.x == 0) pipeline.initialize();
  synchronize_pair();
  wait_for_inputs();
  const int group = __shfl_sync(~0U, threadIdx.x / kGroup, 0);
  if (group >= 2) {  // Seven warps finish, the last one loads, and all give registers away.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 96;");
    if (threadIdx.x < 2 * kGroup + kFinishers) pipeline.finish();
    if (threadIdx.x == 2 * kGroup + kFinishers) pipeline.load();
    __syncwarp();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
    pipeline.multiply(group);
  }
  synchronize_pair();  // Neither block may leave while the other can still signal it.
#endif
}

/// `inputs` is [rows, depth], and `weights` has `columns` rows or columns of that depth.
template <class Job>
void start_product(Gpu& gpu, const Job& job, In inputs, In weights, int64_t rows, int64_t columns,
                   int64_t depth) {
  const auto matrix = [](In array, int64_t height, int64_t width, int box_rows, int box_columns) {
    return describe_array(array.data, {width, height, 1, 1}, {width, width, width}, box_rows,
                          box_columns);
  };
  const Operands operands{matrix(inputs, rows, depth, kRows, kDepth),
                          Job::kRowsAreDepth
                              ? matrix(weights, depth, columns, kDepth, 64)
                              : matrix(weights, columns, depth, kColumns / 2, kDepth),
                          int(rows), int(depth), int(ceil_div(columns, kColumns))};
  const int64_t pairs = std::min<int64_t>(gpu.processors / 2, Place::count(operands));
  start(gpu, fused_product<Job>, {dim3(2 * pairs), 4 * kGroup, kSharedBytes}, operands, job);
}

inline bool is_worth_fusing(const Gpu& gpu, In inputs, In weights, int64_t rows, int64_t columns,
                            int64_t depth) {
  return gpu.is_hopper && inputs.dtype == DType::bfloat16 &&
         is_aligned(inputs.data, weights.data) && rows >= 4 * kRows && rows < 1 << 24 &&
         columns >= kColumns && columns < 1 << 20 && columns % 8 == 0 && depth % 8 == 0;
}

}  // namespace backspool::gpu::fused
