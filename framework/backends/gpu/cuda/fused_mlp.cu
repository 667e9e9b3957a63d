// Hopper's MLP products with their activation built in, so that the wide intermediate never makes
// a round trip through memory. Each block stays for the whole product, and its warps have roles:
//
//   loader --(ring of operand tiles)--> two multiplying warpgroups --(one result tile)--> finishers
//
// The finishers apply the activation to one 128 x 256 tile while the next is multiplied. Blocks
// work in pairs on the same columns, and each loads half of the weights for both.
#include "framework/backends/gpu/activation.cuh"
#include "framework/backends/gpu/cuda/copy_engine.cuh"
#include "framework/backends/gpu/cuda/kernels.h"

namespace backspool::gpu {
namespace {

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

/// Forward. A gated tile holds 128 gates and their 128 values.
template <Activation kKind>
struct Up : kernel::MlpUp {
  using Inputs = ActivationInputs<kKind, bf16, 8>;
  static constexpr bool kRowsAreDepth = false;
  static constexpr int kOutputs = kColumns / Inputs::kParts;

  /// Where half of a tile's weights start.
  BACKSPOOL_DEVICE int first_weight(int tile, int half) const {
    return tile * kOutputs + half * (Inputs::kParts == 2 ? hidden : kColumns / 2);
  }
  BACKSPOOL_DEVICE void prepare(Place /*place*/, int /*thread*/) const {}

  BACKSPOOL_DEVICE void finish(Place place, ResultTile tile, int thread) const {
    constexpr int kAcross = kOutputs / 8, kDown = kFinishers / kAcross;
    const int within = thread % kAcross * 8, column = place.column * kOutputs + within;
    if (column >= hidden) return;
    const Inputs shift = bias ? Inputs::at(bias.data, 0, column, hidden) : Inputs{};
    const int top = place.row * kRows, height = min(kRows, int(rows) - top), width = hidden;
    const auto take = [&](int r) {
      Inputs inputs;
#pragma unroll
      for (int i = 0; i < Inputs::kParts; ++i)
        inputs.parts[i] = load_shared(tile.chunk(r % kRows, i * kOutputs + within));
      return inputs;
    };
    bf16* pres = pre.as<bf16>() + int64_t{top} * Inputs::kParts * hidden + column;
    bf16* outs = out.as<bf16>() + int64_t{top} * hidden + column;
    Inputs next = take(thread / kAcross);
#pragma unroll 2
    for (int r = thread / kAcross; r < height; r += kDown) {
      Inputs inputs = next;
      next = take(r + kDown);
#pragma unroll
      for (int i = 0; i < Inputs::kParts; ++i) {
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          asm("add.rn.bf16x2 %0, %0, %1;"
              : "+r"(inputs.parts[i].words[w])
              : "r"(shift.parts[i].words[w]));
        }
        if (pre) inputs.parts[i].put(pres, (r * Inputs::kParts + i) * width);
      }
      inputs.output().put(outs, r * width);
    }
  }
};

/// Backward. A warp takes whole rows of the tile.
template <Activation kKind>
struct DownBackward : kernel::MlpDownBackward {
  using Inputs = ActivationInputs<kKind, bf16, 8>;
  static constexpr bool kRowsAreDepth = true;
  static constexpr int kOutputs = kColumns, kParts = Inputs::kParts;
  float* partial;

  BACKSPOOL_DEVICE int first_weight(int tile, int half) const {
    return tile * kColumns + half * (kColumns / 2);
  }
  BACKSPOOL_DEVICE void prepare(Place place, int thread) const {
    const int column = place.column * kColumns + thread % 4 * 64, top = place.row * kRows * kParts;
    const int end = column < hidden ? min(top + kRows * kParts, int(rows) * kParts) : 0;
    for (int r = top + thread / 4; r < end; r += kFinishers / 4)
      prefetch_line(pre.as<bf16>() + r * hidden + column);
  }

  BACKSPOOL_DEVICE void finish(Place place, ResultTile tile, int thread) const {
    constexpr int kAhead = 5 - kParts;  // Rows that are on their way from memory.
    const int within = thread % kWarp * 8, column = place.column * kColumns + within;
    const int top = place.row * kRows, width = hidden;
    const int height = column < width ? min(kRows, int(rows) - top) : 0;
    bf16* pres = pre.as<bf16>() + int64_t{top} * kParts * hidden + column;
    bf16* outs = out.as<bf16>() + int64_t{top} * hidden + column;
    float sums[kParts][8] = {};
    Inputs ring[kAhead];
    const auto fetch = [&](Inputs& to, int r) {
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        if (r < height) to.parts[i] = Pack<bf16, 8>::at(pres, (r * kParts + i) * width);
      }
    };
#pragma unroll
    for (int a = 0; a < kAhead; ++a) fetch(ring[a], thread / kWarp + a * kFinisherWarps);
    for (int r = thread / kWarp; r < height;) {
#pragma unroll
      for (int a = 0; a < kAhead; ++a, r += kFinisherWarps) {
        if (r >= height) break;
        const auto y = ring[a].differentiate(load_shared(tile.chunk(r, within)), sums);
#pragma unroll
        for (int i = 0; i < kParts; ++i) ring[a].parts[i].put(pres, (r * kParts + i) * width);
        if (out) y.put(outs, r * width);
        fetch(ring[a], r + kAhead * kFinisherWarps);
      }
    }
    if (dbias) gather(place, sums, thread);
  }

  /// Adds up the warps' column sums.
  BACKSPOOL_DEVICE void gather(Place place, const float (&sums)[kParts][8], int thread) const {
    extern __shared__ __align__(1024) char shared[];
    float* of_warp = reinterpret_cast<float*>(shared + kSumsOffset);
#pragma unroll
    for (int i = 0; i < kParts; ++i)
      Pack<float, 8>::of(sums[i]).put(of_warp, i * kFinisherWarps * kColumns + thread * 8);
    asm volatile("bar.sync 1, %0;" ::"n"(kFinishers) : "memory");
    for (int i = thread; i < kParts * kColumns && place.row * kRows < rows; i += kFinishers) {
      const int part = i / kColumns, column = place.column * kColumns + i % kColumns;
      float total = 0;
#pragma unroll
      for (int w = 0; w < kFinisherWarps; ++w)
        total += of_warp[(part * kFinisherWarps + w) * kColumns + i % kColumns];
      if (column < hidden) partial[(place.row * kParts + part) * hidden + column] = total;
    }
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

template <class Job>
void start_product(Gpu& gpu, const Job& job, In inputs, In weights) {
  const auto matrix = [](In array, int64_t rows, int64_t columns, int box_rows, int box_columns) {
    return describe_array(array.data, {columns, rows, 1, 1}, {columns, columns, columns}, box_rows,
                          box_columns);
  };
  const Operands operands{matrix(inputs, job.rows, job.width, kRows, kDepth),
                          Job::kRowsAreDepth ? matrix(weights, job.width, job.hidden, kDepth, 64)
                                             : matrix(weights, job.hidden * Job::Inputs::kParts,
                                                      job.width, kColumns / 2, kDepth),
                          int(job.rows), int(job.width), int(ceil_div(job.hidden, Job::kOutputs))};
  const int64_t pairs = std::min<int64_t>(gpu.processors / 2, Place::count(operands));
  start(gpu, fused_product<Job>, {dim3(2 * pairs), 4 * kGroup, kSharedBytes}, operands, job);
}

template <class Kernel>
bool is_worth_fusing(const Gpu& gpu, const Kernel& k, DType dtype) {
  return gpu.is_hopper && dtype == DType::bfloat16 && k.activation != Activation::gelu_erf &&
         k.rows >= 4 * kRows && k.rows < 1 << 24 && k.hidden >= kColumns && k.hidden < 1 << 20 &&
         k.hidden % 8 == 0 && k.width % 8 == 0 && is_aligned(k.pre.data, k.out.data);
}

}  // namespace

bool try_fused(Gpu& gpu, const kernel::MlpUp& k) {
  if (!is_worth_fusing(gpu, k, k.x.dtype) || !is_aligned(k.x.data, k.weight.data, k.bias.data)) {
    return false;
  }
  if (k.activation == Activation::swiglu) {
    start_product(gpu, Up<Activation::swiglu>{k}, k.x, k.weight);
  } else {
    start_product(gpu, Up<Activation::gelu_tanh>{k}, k.x, k.weight);
  }
  return true;
}

bool try_fused(Gpu& gpu, const kernel::MlpDownBackward& k) {
  if (!is_worth_fusing(gpu, k, k.dy.dtype) || !is_aligned(k.dy.data, k.down_weight.data))
    return false;
  const int64_t bands = ceil_div(k.rows, kRows), wide = k.hidden * inputs_per_output(k.activation);
  const Scratch<float> partial(gpu, k.dbias ? bands * wide : 0);
  if (k.activation == Activation::swiglu) {
    start_product(gpu, DownBackward<Activation::swiglu>{k, partial.data()}, k.dy, k.down_weight);
  } else {
    start_product(gpu, DownBackward<Activation::gelu_tanh>{k, partial.data()}, k.dy, k.down_weight);
  }
  if (k.dbias) finish_column_sums(gpu, partial.data(), bands, wide, {k.dbias});
  return true;
}

}  // namespace backspool::gpu
