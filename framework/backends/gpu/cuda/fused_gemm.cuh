// A matrix product on Hopper with a fused epilogue: result = epilogue(inputs weights). An
// activation or a softmax that ran as its own kernel would read the whole product back from memory.
// Here it gets each tile in shared memory, and runs while the tensor cores work on the next one.
//
// The kernel is persistent, with one block on each multiprocessor, and warp-specialised:
//
//   producer --(ring of operand tiles)--> two consumer warpgroups --(result tile)--> epilogue warps
//     TMA                                   wgmma, 64 x 256 each
//
// Each arrow has two mbarriers for every buffer: `full` tells the reader that it may start, and
// `empty` tells the writer that it may overwrite.
//
// Blocks go in clusters of two, on the same columns and neighbouring rows. Each loads half of the
// weights' tile and multicasts it to both, which cuts the reads of the L2 cache by a third.
//
// An adapter's low-rank term is only a little more depth, so it takes the last steps of each tile.
//
// In a grouped product, each group's rows have tiles of their own, and each role walks the offsets
// as it goes. For a weight's gradient the groups are runs of the depth instead (`kGroupsDepth`).
//
// An Epilogue says whether the weights are stored as [depth, columns] (`kNMajor`), where each half
// of a tile's weights starts (`first_weight`), and what its warps do with a tile (`run`).
#pragma once

#include "framework/backends/gpu/adapter.cuh"
#include "framework/backends/gpu/cuda/tma.cuh"

namespace backspool::gpu::fused {

constexpr int kRows = 128, kColumns = 256, kWarpgroup = 4 * kWarp;
/// One wgmma of 256 columns reads its inputs once, where two of 128 would read them twice. It needs
/// more registers than a block of four warpgroups may start with, which leaves three epilogue
/// warps.
constexpr int kEpilogueThreads = 3 * kWarp, kThreads = 3 * kWarpgroup;
constexpr int kRingBytes = 144 << 10;

[[maybe_unused]] constexpr int kEpilogueWarps = kEpilogueThreads / kWarp;
/// Of a stage. Many thin stages hide latency best, but TMA is quicker with rows of 128 bytes.
template <class Epilogue>
constexpr int kDepthOf = Epilogue::kNMajor ? 32 : 64;
using ResultTile = SharedTile<kRows, kColumns>;
constexpr int kSumsOffset = kRingBytes + ResultTile::kBytes + 256;  // After the barriers.
constexpr int kSharedBytes = kSumsOffset + 2 * kEpilogueThreads * 8 * sizeof(float);

/// nvcc may turn `Pack::put` into four narrow stores in the loops of an epilogue.
BACKSPOOL_DEVICE void store_whole(bf16* to, const Pack<bf16, 8>& pack) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(pack.words[0]),
               "r"(pack.words[1]), "r"(pack.words[2]), "r"(pack.words[3]));
}

BACKSPOOL_DEVICE Pack<bf16, 8> add_pairs(Pack<bf16, 8> a, const Pack<bf16, 8>& b) {
#pragma unroll
  for (int w = 0; w < 4; ++w) asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(a.words[w]) : "r"(b.words[w]));
  return a;
}

struct Term {
  CUtensorMap inputs, weights;
  int steps;
};

struct Operands {
  Term terms[2];
  int rows;
  int across;  ///< Tiles in a row of the result.
  kernel::Groups groups;
};

/// A tile of the result. Clusters go down eight rows of clusters before they move right, so that
/// the tiles in progress at one time share both operands in the L2 cache.
struct TileIndex {
  int top, height, column, group;  ///< `height` may be 0 or less, beside a cluster's last tile.

  BACKSPOOL_PORTABLE static int count(const Operands& o) {
    return ceil_div(o.rows, 2 * kRows) * o.across;
  }
  /// Among the tiles of `rows` rows from `first_row` on.
  BACKSPOOL_DEVICE TileIndex(int first_row, int rows, int across, int index, int of_group)
      : group(of_group) {
    constexpr int kBand = 8;
    const int first = index / (kBand * across) * kBand, within = index - first * across;
    const int down = min(kBand, (rows + 2 * kRows - 1) / (2 * kRows) - first);
    const int row = ((first + within % down) * 2 + blockIdx.x % 2) * kRows;
    top = first_row + row;
    height = min(kRows, rows - row);
    column = within / down;
  }
};

template <class Epilogue>
concept GroupsDepth = Epilogue::kGroupsDepth;
template <class Epilogue>
concept TakesRegisters = Epilogue::kTakesRegisters;

#if BACKSPOOL_HOPPER

template <class Epilogue>
class Pipeline {
 public:
  BACKSPOOL_DEVICE Pipeline(const Operands& operands, const Epilogue& epilogue, uint32_t shared)
      : o_(operands),
        epilogue_(epilogue),
        shared_(shared),
        steps_(operands.terms[0].steps + operands.terms[1].steps) {}

  BACKSPOOL_DEVICE void initialize() const {
    for (int stage = 0; stage < kStages; ++stage) {
      full(stage).initialize(1);
      empty(stage).initialize(2 * 8);  // The consumer warps of both blocks.
    }
    result_full().initialize(2 * kWarpgroup);
    result_empty().initialize(kEpilogueThreads);
    Mbarrier::fence_initialization();
  }

  BACKSPOOL_DEVICE void produce() const {
    const int half = blockIdx.x % 2;
    Cursor ring;
    each_tile([&](TileIndex at, int /*number*/) {
      const int weight = epilogue_.first_weight(at.column, half);
      const int steps = steps_of(at), first = first_depth(at);
      // A group's weights are the third axis of their array.
      const int stack = GroupsDepth<Epilogue> ? 0 : at.group;
      for (int step = 0; step < steps; ++step, ring.advance()) {
        const bool is_second = !GroupsDepth<Epilogue> && step >= o_.terms[0].steps;
        const Term& term = o_.terms[is_second];
        const int p = first + (step - is_second * o_.terms[0].steps) * kDepth;
        // A multicast writes to both blocks, so the consumers of both must have left the stage.
        empty(ring.stage).wait(ring.phase - 1);
        const Mbarrier done = full(ring.stage);
        done.arrive_and_expect(kStageBytes);
        const uint32_t left = inputs(ring.stage).address;
        if constexpr (GroupsDepth<Epilogue>) {
          tma_load(left, term.inputs, done, at.top, p);
          tma_load(left + InputTile::kPanelBytes, term.inputs, done, at.top + 64, p);
        } else {
          tma_load(left, term.inputs, done, p, at.top);
        }
        const uint32_t to = weights(ring.stage).address + half * WeightTile::kBytes / 2;
        if constexpr (Epilogue::kNMajor) {
          tma_load_multicast(to, term.weights, done, weight, p, stack);
          tma_load_multicast(to + WeightTile::kPanelBytes, term.weights, done, weight + 64, p,
                             stack);
        } else {
          tma_load_multicast(to, term.weights, done, p, weight, stack);
        }
      }
    });
  }

  BACKSPOOL_DEVICE void consume(int warpgroup) const {
    const int lane = threadIdx.x % kWarp;
    const auto release = [&](int stage) {
      if (lane < 2) empty(stage).arrive_in(lane);
    };
    Cursor ring;
    // The first wgmma ignores these zeros. Without them, CUDA 12 runs the wgmmas one at a time.
    float sums[kColumns / 2] = {};
    each_tile([&](TileIndex at, int number) {
      const int steps = steps_of(at);
      int previous = 0;
      for (int step = 0; step < steps; ++step, previous = ring.stage, ring.advance()) {
        full(ring.stage).wait(ring.phase);
        wgmma_fence();
#pragma unroll
        for (int p = 0; p < kDepth; p += 16) {
          const WeightTile b = weights(ring.stage);
          const InputTile a = inputs(ring.stage);
          wgmma_ss<kColumns, GroupsDepth<Epilogue>, Epilogue::kNMajor>(
              sums,
              GroupsDepth<Epilogue> ? a.descriptor(p, warpgroup * 64)
                                    : a.descriptor(warpgroup * 64, p),
              Epilogue::kNMajor ? b.descriptor(p, 0) : b.descriptor(0, p), step > 0 || p > 0);
        }
        wgmma_commit();
        // This step's wgmmas stay in flight. The previous step's are done, so its stage is free.
        wgmma_wait<1>();
        if (step > 0) release(previous);
      }
      wgmma_wait<0>();
      fence_registers(sums);
      release(previous);
      if constexpr (TakesRegisters<Epilogue>) {
        epilogue_.take(at, sums);
      } else {
        hand_over(sums, warpgroup, number);
      }
    });
  }

  BACKSPOOL_DEVICE void run_epilogue() const {
    if (TakesRegisters<Epilogue>) return;
    each_tile([&](TileIndex at, int number) {
      result_full().wait(number);
      epilogue_.run(at, result(), threadIdx.x - 2 * kWarpgroup);
      result_empty().arrive();
    });
  }

 private:
  static constexpr int kDepth = kDepthOf<Epilogue>;
  using InputTile = std::conditional_t<GroupsDepth<Epilogue>, SharedTile<kDepth, kRows>,
                                       SharedTile<kRows, kDepth>>;
  using WeightTile = std::conditional_t<Epilogue::kNMajor, SharedTile<kDepth, kColumns>,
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
    const bool has_runs = !GroupsDepth<Epilogue> && o_.groups;
    int group = 0, index = blockIdx.x / 2;  // Among that group's tiles.
    for (int number = 0; group < o_.groups.count;) {
      const int first = has_runs ? o_.groups.offsets[group] : 0;
      const int rows = has_runs ? o_.groups.offsets[group + 1] - first : o_.rows;
      const int tiles = (rows + 2 * kRows - 1) / (2 * kRows) * o_.across;
      if (index < tiles) {
        body(TileIndex(first, rows, o_.across, index, group), number++);
        index += gridDim.x / 2;
      } else {
        index -= tiles;
        ++group;
      }
    }
  }

  // An empty group's gradient is one step from before the operands' start, where TMA gives zeros.
  BACKSPOOL_DEVICE int depth_of(TileIndex at) const {
    return o_.groups.offsets[at.group + 1] - o_.groups.offsets[at.group];
  }
  BACKSPOOL_DEVICE int steps_of(TileIndex at) const {
    return GroupsDepth<Epilogue> ? max(depth_of(at) / kDepth, 1) : steps_;
  }
  BACKSPOOL_DEVICE int first_depth(TileIndex at) const {
    if (!GroupsDepth<Epilogue>) return 0;
    return depth_of(at) > 0 ? o_.groups.offsets[at.group] : -kDepth;
  }

  BACKSPOOL_DEVICE void hand_over(const float (&sums)[kColumns / 2], int warpgroup,
                                  int number) const {
    result_empty().wait(number - 1);
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 8) {
      const uint32_t pairs[4] = {
          pack_pair(sums[i], sums[i + 1]), pack_pair(sums[i + 2], sums[i + 3]),
          pack_pair(sums[i + 4], sums[i + 5]), pack_pair(sums[i + 6], sums[i + 7])};
      stmatrix(pairs, result(), warpgroup * 64 + threadIdx.x % kWarpgroup / kWarp * 16, 2 * i);
    }
    result_full().arrive();
  }

  BACKSPOOL_DEVICE InputTile inputs(int stage) const { return {shared_ + stage * kStageBytes}; }
  BACKSPOOL_DEVICE WeightTile weights(int stage) const {
    return {inputs(stage).address + InputTile::kBytes};
  }
  BACKSPOOL_DEVICE ResultTile result() const { return {shared_ + kRingBytes}; }
  BACKSPOOL_DEVICE Mbarrier barrier(int i) const {
    return {result().address + ResultTile::kBytes + 8 * i};
  }
  BACKSPOOL_DEVICE Mbarrier result_full() const { return barrier(0); }
  BACKSPOOL_DEVICE Mbarrier result_empty() const { return barrier(1); }
  BACKSPOOL_DEVICE Mbarrier full(int stage) const { return barrier(2 + stage); }
  BACKSPOOL_DEVICE Mbarrier empty(int stage) const { return barrier(2 + kStages + stage); }

  const Operands& o_;
  const Epilogue& epilogue_;
  uint32_t shared_;
  int steps_;
};

BACKSPOOL_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

#define BACKSPOOL_CLUSTER_OF_TWO __cluster_dims__(2)
#elif defined(__CUDA_ARCH__)
#define BACKSPOOL_CLUSTER_OF_TWO
#else
#define BACKSPOOL_CLUSTER_OF_TWO __cluster_dims__(2)
#endif

template <class Epilogue>
__global__ void BACKSPOOL_CLUSTER_OF_TWO __launch_bounds__(kThreads, 1)
    fused_gemm(const __grid_constant__ Operands operands,
               const __grid_constant__ Epilogue epilogue) {
#if BACKSPOOL_HOPPER
  extern __shared__ __align__(1024) char shared[];
  const Pipeline<Epilogue> pipeline(operands, epilogue, shared_address(shared));
  if (threadIdx.x == 0) pipeline.initialize();
  cluster_sync();
  pdl_wait();
  const int warpgroup = __shfl_sync(~0U, threadIdx.x / kWarpgroup, 0);
  if (warpgroup >= 2) {
    if (threadIdx.x < 2 * kWarpgroup + kEpilogueThreads) pipeline.run_epilogue();
    if (threadIdx.x == 2 * kWarpgroup + kEpilogueThreads) pipeline.produce();
    __syncwarp();
  } else {
    pipeline.consume(warpgroup);
  }
  cluster_sync();  // Neither block may leave while the other can still signal it.
#endif
}

/// Of `count` matrices, one after another.
inline CUtensorMap matrix_map(In array, int64_t height, int64_t width, int box_rows,
                              int box_columns, int64_t count = 1) {
  return make_tensor_map(array.data, {width, height, count, 1},
                         {width, count > 1 ? height * width : width, width}, box_rows, box_columns);
}

template <class Epilogue>
void launch_clusters(Gpu& gpu, const Operands& operands, const Epilogue& epilogue, int64_t tiles) {
  const int64_t clusters = std::min<int64_t>(gpu.multiprocessors / 2, tiles);
  launch_kernel(gpu, fused_gemm<Epilogue>, {dim3(2 * clusters), kThreads, kSharedBytes}, operands,
                epilogue);
}

/// `inputs` is [rows, depth], and `weights` has `columns` rows or columns of that depth, for each
/// group. Groups have no adapter.
template <class Epilogue>
void launch_gemm(Gpu& gpu, const Epilogue& epilogue, In inputs, In weights, int64_t rows,
                 int64_t columns, int64_t depth, const kernel::LowRank& adapter = {},
                 const kernel::Groups& groups = {}) {
  constexpr int kDepth = kDepthOf<Epilogue>;
  const auto term = [&](In left, In right, int64_t inner) {
    if (!left) return Term{};
    return Term{
        .inputs = matrix_map(left, rows, inner, kRows, kDepth),
        .weights = Epilogue::kNMajor
                       ? matrix_map(right, inner, columns, kDepth, 64, groups.count)
                       : matrix_map(right, columns, inner, kColumns / 2, kDepth, groups.count),
        .steps = int(ceil_div(inner, kDepth))};
  };
  const Assembled right(gpu, adapter.right, columns, DType::bfloat16);
  const Operands operands{.terms = {term(inputs, weights, depth),
                                    term(adapter.left, right.array(), adapter.right.rank)},
                          .rows = int(rows),
                          .across = int(ceil_div(columns, kColumns)),
                          .groups = groups};
  launch_clusters(gpu, operands, epilogue,
                  TileIndex::count(operands) + (groups.count - 1) * operands.across);
}

inline bool can_fuse(const kernel::LowRank& adapter) {
  return is_aligned(adapter.left.data, adapter.right.parts[0].matrix.data) &&
         adapter.right.rank % 8 == 0 && !adapter.drop.dropout;
}

inline bool is_worth_fusing(const Gpu& gpu, In inputs, In weights, int64_t rows, int64_t columns,
                            int64_t depth) {
  return gpu.is_hopper && inputs.dtype == DType::bfloat16 && weights.dtype == DType::bfloat16 &&
         is_aligned(inputs.data, weights.data) && rows >= 4 * kRows && rows < 1 << 24 &&
         columns >= kColumns && columns < 1 << 20 && columns % 8 == 0 && depth % 8 == 0;
}

}  // namespace backspool::gpu::fused
