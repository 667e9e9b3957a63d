// Hopper's MLP products with their activation built in, so that the wide intermediate never makes
// a round trip through memory. Each block stays for the whole product, and its warps have roles:
//
//   loader --(ring of operand tiles)--> two multiplying warpgroups --(one result tile)--> finishers
//
// The finishers apply the activation to one 128 x 256 tile while the next is multiplied. Blocks work
// in pairs on the same columns, and each loads half of the weights for both.
#include "framework/backends/gpu/activation.cuh"
#include "framework/backends/gpu/cuda/copy_engine.cuh"
#include "framework/backends/gpu/products.h"

namespace backspool::gpu {
namespace {

constexpr int kRows = 128, kColumns = 256, kGroup = 4 * kWarp;
constexpr int kRingBytes = 144 << 10;

using ResultTile = SharedTile<kRows, kColumns>;
constexpr int kSharedBytes = kRingBytes + ResultTile::kBytes + 256;

struct Operands {
  CUtensorMap inputs, weights;
  int rows, depth;
  int across;  ///< Tiles in a row of the result.
  int band, skip, fetch;
};

/// A tile of the result. Pairs go down eight rows of pairs before they move right, so that the
/// tiles in progress at one time share both operands in the L2 cache.
struct Place {
  int row, column;

  BACKSPOOL_PORTABLE static int count(const Operands& o) { return ceil_div(o.rows, 2 * kRows) * o.across; }
  BACKSPOOL_DEVICE Place(const Operands& o, int index) {
    const int kBand = o.band;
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
  BACKSPOOL_DEVICE void prepare(Place /*place*/, int /*thread*/, int) const {}

  BACKSPOOL_DEVICE void finish(Place place, ResultTile tile, int thread, int skip) const {
    constexpr int kAcross = kOutputs / 8, kDown = kGroup / kAcross;
    const int within = thread % kAcross * 8, column = place.column * kOutputs + within;
    if (column >= hidden) return;
    const Inputs shift = bias ? Inputs::at(bias.data, 0, column, hidden) : Inputs{};
    const int height = min(int64_t{kRows}, rows - place.row * kRows);
    constexpr int kBatch = 4;
    for (int first = thread / kAcross; first < height; first += kBatch * kDown) {
      Inputs batch[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
#pragma unroll
        for (int i = 0; i < Inputs::kParts; ++i) {
          batch[b].parts[i] = load_shared(tile.chunk(first + b * kDown, i * kOutputs + within));
#pragma unroll
          for (int w = 0; w < 4; ++w) {
            uint32_t& pair = batch[b].parts[i].words[w];
            asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(shift.parts[i].words[w]));
          }
        }
      }
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const auto y = batch[b].output();
        const int64_t row = place.row * kRows + first + b * kDown;
        if (row >= rows || (skip == 2 && y.words[0] + y.words[1] + y.words[2] + y.words[3] != 12345)) continue;
        if (skip == 3) {
          for (int i = 0; i < Inputs::kParts && pre; ++i) __stcs(reinterpret_cast<uint4*>(pre.as<bf16>() + (row * Inputs::kParts + i) * hidden + column), *reinterpret_cast<const uint4*>(&batch[b].parts[i]));
          __stcs(reinterpret_cast<uint4*>(out.as<bf16>() + row * hidden + column), *reinterpret_cast<const uint4*>(&y));
          continue;
        }
        if (pre) batch[b].put(pre.data, row, column, hidden);
        y.put(out.data, row * hidden + column);
      }
    }
  }
};

/// Backward. A warp has 64 columns, so that it can sum them for the bias by itself.
template <Activation kKind>
struct DownBackward : kernel::MlpDownBackward {
  using Inputs = ActivationInputs<kKind, bf16, 8>;
  static constexpr bool kRowsAreDepth = true;
  static constexpr int kOutputs = kColumns;
  float* partial;

  BACKSPOOL_DEVICE int first_weight(int tile, int half) const {
    return tile * kColumns + half * (kColumns / 2);
  }
  BACKSPOOL_DEVICE void prepare(Place place, int thread, int mode) const {
    if (mode == 0) return;
    if (mode == 2) {
      const int64_t column = place.column * kColumns + thread % 4 * 64;
      for (int64_t row = place.row * kRows + thread / 4; row < min(rows, int64_t{place.row + 1} * kRows) && column < hidden; row += kGroup / 4) {
        for (int i = 0; i < Inputs::kParts; ++i) prefetch_line(pre.as<bf16>() + (row * Inputs::kParts + i) * hidden + column);
      }
      return;
    }
    const int64_t row = place.row * kRows + thread, column = place.column * kColumns;
    for (int i = 0; i < Inputs::kParts && row < rows; ++i) {
      prefetch(pre.as<bf16>() + (row * Inputs::kParts + i) * hidden + column,
               2 * min(int64_t{kColumns}, hidden - column));
    }
  }

  BACKSPOOL_DEVICE void finish(Place place, ResultTile tile, int thread, int skip) const {
    constexpr int kBatch = 4 / Inputs::kParts, kDown = 4;
    const int within = thread / kWarp * 64 + thread % 8 * 8, column = place.column * kColumns + within;
    const int64_t top = place.row * kRows;
    const int height = column < hidden ? min(int64_t{kRows}, rows - top) : 0;
    float sums[Inputs::kParts][8] = {};
    const auto fetch = [&](Inputs(&batch)[kBatch], int first) {
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int r = first + b * kDown;
        batch[b] = r < height ? Inputs::at(pre.data, top + r, column, hidden) : Inputs{};
      }
    };
    const auto use = [&](Inputs(&batch)[kBatch], int first) {
      Pack<bf16, 8> douts[kBatch];
#pragma unroll
      for (int b = 0; b < kBatch; ++b) douts[b] = load_shared(tile.chunk(first + b * kDown, within));
#pragma unroll
      for (int b = 0; b < kBatch; ++b) {
        const int r = first + b * kDown;
        const auto y = batch[b].differentiate(douts[b], sums);
        if (r >= height || (skip == 2 && y.words[0] + y.words[1] + y.words[2] + y.words[3] != 12345)) continue;
        if (skip == 3) {
          for (int i = 0; i < Inputs::kParts; ++i) __stcs(reinterpret_cast<uint4*>(pre.as<bf16>() + ((top + r) * Inputs::kParts + i) * hidden + column), *reinterpret_cast<const uint4*>(&batch[b].parts[i]));
          if (out) __stcs(reinterpret_cast<uint4*>(out.as<bf16>() + (top + r) * hidden + column), *reinterpret_cast<const uint4*>(&y));
          continue;
        }
        batch[b].put(pre.data, top + r, column, hidden);
        if (out) y.put(out.data, (top + r) * hidden + column);
      }
    };
    // One batch is on its way from memory while the other is used.
    Inputs even[kBatch], odd[kBatch];
    fetch(even, thread % kWarp / 8);
    for (int first = thread % kWarp / 8; first < kRows; first += 2 * kBatch * kDown) {
      fetch(odd, first + kBatch * kDown);
      use(even, first);
      fetch(even, first + 2 * kBatch * kDown);
      use(odd, first + kBatch * kDown);
    }
    if (!dbias) return;
#pragma unroll
    for (int i = 0; i < Inputs::kParts; ++i) {
#pragma unroll
      for (float& sum : sums[i]) {
        sum += __shfl_xor_sync(~0U, sum, 8);
        sum += __shfl_xor_sync(~0U, sum, 16);
      }
      if (height > 0 && thread % kWarp < 8) {
        Pack<float, 8>::of(sums[i]).put(partial, (place.row * Inputs::kParts + i) * hidden + column);
      }
    }
  }
};

#if BACKSPOOL_HOPPER

template <class Job, int kDepth>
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
    result_emptied().initialize(kGroup);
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
        const uint32_t pairs[4] = {pack_pair(sums[i], sums[i + 1]), pack_pair(sums[i + 2], sums[i + 3]),
                                   pack_pair(sums[i + 4], sums[i + 5]), pack_pair(sums[i + 6], sums[i + 7])};
        store_operand(pairs, result(), group * 64 + threadIdx.x % kGroup / kWarp * 16, 2 * i);
      }
      result_filled().arrive();
    });
  }

  BACKSPOOL_DEVICE void finish() const {
    each_tile([&](Place place, int number) {
      job_.prepare(place, threadIdx.x % kGroup, o_.fetch);
      result_filled().wait(number);
      if (o_.skip != 1) job_.finish(place, result(), threadIdx.x % kGroup, o_.skip);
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
  BACKSPOOL_DEVICE WeightTile weights(int stage) const { return {inputs(stage).address + InputTile::kBytes}; }
  BACKSPOOL_DEVICE ResultTile result() const { return {shared_ + kRingBytes}; }
  BACKSPOOL_DEVICE Barrier barrier(int i) const { return {result().address + ResultTile::kBytes + 8 * i}; }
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

template <class Job, int kDepth>
__global__ void BACKSPOOL_IN_PAIRS __launch_bounds__(4 * kGroup, 1)
    fused_product(const __grid_constant__ Operands operands, const __grid_constant__ Job job) {
#if BACKSPOOL_HOPPER
  extern __shared__ __align__(1024) char shared[];
  const Pipeline<Job, kDepth> pipeline(operands, job, shared_address(shared));
  if (threadIdx.x == 0) pipeline.initialize();
  synchronize_pair();
  wait_for_inputs();
  const int group = __shfl_sync(~0U, threadIdx.x / kGroup, 0);
  if (group == 3) {  // The loader gives its registers to the others.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x % kGroup == 0) pipeline.load();
    __syncwarp();
  } else if (group == 2) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 136;");
    pipeline.finish();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 168;");
    pipeline.multiply(group);
  }
  synchronize_pair();  // Neither block may leave while the other can still signal it.
#endif
}

template <int kDepth, class Job>
void start_product(Gpu& gpu, const Job& job, In inputs, In weights) {
  const auto matrix = [](In array, int64_t rows, int64_t columns, int box_rows, int box_columns) {
    return describe_array(array.data, {columns, rows, 1, 1}, {columns, columns, columns}, box_rows,
                          box_columns);
  };
  const Operands operands{
      matrix(inputs, job.rows, job.width, kRows, kDepth),
      Job::kRowsAreDepth
          ? matrix(weights, job.width, job.hidden, kDepth, 64)
          : matrix(weights, job.hidden * Job::Inputs::kParts, job.width, kColumns / 2, kDepth),
      int(job.rows), int(job.width), int(ceil_div(job.hidden, Job::kOutputs)), knob("BAND", 8), knob("SKIP", 0), knob("FETCH", 2)};
  const int64_t pairs = std::min<int64_t>(gpu.processors / 2, Place::count(operands));
  start(gpu, fused_product<Job, kDepth>, {dim3(2 * pairs), 4 * kGroup, kSharedBytes}, operands, job);
}

template <class Kernel>
bool is_worth_fusing(const Gpu& gpu, const Kernel& k, DType dtype) {
  return gpu.is_hopper && dtype == DType::bfloat16 && k.activation != Activation::gelu_erf &&
         k.rows >= 4 * kRows && k.rows < 1 << 24 && k.hidden >= kColumns && k.hidden < 1 << 20 &&
         k.hidden % 8 == 0 && k.width % 8 == 0 && is_aligned(k.pre.data, k.out.data);
}

template <class Job>
void start_job(Gpu& gpu, const Job& job, In inputs, In weights) {
  if (knob("DEPTH", 32) == 64) return start_product<64>(gpu, job, inputs, weights);
  start_product<32>(gpu, job, inputs, weights);
}

}  // namespace

bool try_fused(Gpu& gpu, const kernel::MlpUp& k) {
  if (!knob("FUSE_UP", 1)) return false;
  if (!is_worth_fusing(gpu, k, k.x.dtype) || !is_aligned(k.x.data, k.weight.data, k.bias.data)) {
    return false;
  }
  if (k.activation == Activation::swiglu) {
    start_job(gpu, Up<Activation::swiglu>{k}, k.x, k.weight);
  } else {
    start_job(gpu, Up<Activation::gelu_tanh>{k}, k.x, k.weight);
  }
  return true;
}

bool try_fused(Gpu& gpu, const kernel::MlpDownBackward& k) {
  if (!knob("FUSE_DOWN", 1)) return false;
  if (!is_worth_fusing(gpu, k, k.dy.dtype) || !is_aligned(k.dy.data, k.down_weight.data)) return false;
  const int64_t bands = ceil_div(k.rows, kRows), wide = k.hidden * inputs_per_output(k.activation);
  const Scratch<float> partial(gpu, k.dbias ? bands * wide : 0);
  if (k.activation == Activation::swiglu) {
    start_job(gpu, DownBackward<Activation::swiglu>{k, partial.data()}, k.dy, k.down_weight);
  } else {
    start_job(gpu, DownBackward<Activation::gelu_tanh>{k, partial.data()}, k.dy, k.down_weight);
  }
  if (k.dbias) finish_column_sums(gpu, partial.data(), bands, wide, k.dbias);
  return true;
}

}  // namespace backspool::gpu
