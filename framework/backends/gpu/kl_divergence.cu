// Distillation's loss and its gradient, a block for each row. One pass over the two rows of logits
// finds the loss, and a second writes the gradient.
//
// With p for the distribution that weighs the sum and q for the other, a and b for their logits
// over the temperature, and L for a log-sum-exp: KL(p || q) = the sum of p (a - b), - L(a) + L(b).
#include "framework/backends/gpu/common.cuh"

namespace backspool::gpu {
namespace {

/// An online softmax: the sum of exp(x - top), and the same sum with a term beside each weight.
struct RunningSoftmax {
  float top = -3e38F, total = 0, weighted = 0;

  BACKSPOOL_DEVICE void raise(float new_top) {
    const float shrink = fast_exp2((top - new_top) * kLog2e);
    total *= shrink;
    weighted *= shrink;
    top = new_top;
  }
  /// Takes the first `count` of x * coldness, with (x - y) * coldness for their terms.
  template <int N>
  BACKSPOOL_DEVICE void add(const float (&x)[N], const float (&y)[N], int count, float coldness) {
    float new_top = top;
#pragma unroll
    for (int j = 0; j < N; ++j) new_top = j < count ? fmaxf(new_top, x[j] * coldness) : new_top;
    raise(new_top);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if (j >= count) continue;
      const float weight = fast_exp2((x[j] * coldness - top) * kLog2e);
      total += weight;
      weighted += weight * (x[j] - y[j]) * coldness;
    }
  }
  /// Joins the block's threads, and returns the log-sum-exp. `weighted` becomes a mean.
  BACKSPOOL_DEVICE float finish() {
    raise(row_reduce(top, Max()));
    total = row_reduce(total);
    weighted = row_reduce(weighted) / total;
    return top + logf(total);
  }
};

template <class T, int N>
__global__ void __launch_bounds__(512) kl_divergence(kernel::KlDivergence kl) {
  using P = Pack<T, N>;
  pdl_wait();
  const kernel::CrossEntropy& k = kl.own;
  T* row = k.logits.as<T>() + blockIdx.x * k.columns;
  const T* other = kl.teacher.as<T>() + blockIdx.x * kl.teacher_columns;
  const int target = k.targets[blockIdx.x], step = blockDim.x * N;
  const int columns = k.columns, classes = target < 0 ? 0 : k.classes;
  const float heat = kl.temperature, coldness = 1 / heat;
  const float weight = target >= 0 && target < classes ? kl.target_weight : 0;
  const float target_logit = weight != 0 ? float(row[target]) : 0;
  const auto read = [&](int column, float(&x)[N], float(&y)[N]) {
    const P own = P::at(row, column), taught = P::at(other, column);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      x[j] = own[j];
      y[j] = taught[j];
    }
  };

  RunningSoftmax student, teacher, plain;
#pragma unroll 2
  for (int column = threadIdx.x * N; column < classes; column += step) {
    float x[N], y[N];
    read(column, x, y);
    student.add(x, y, classes - column, coldness);
    teacher.add(y, x, classes - column, coldness);
    if (weight != 0) plain.add(x, x, classes - column, 1);
  }
  const float of_student = student.finish();
  const float of_teacher = teacher.finish();
  const float of_plain = weight != 0 ? plain.finish() : 0;
  const float gap = kl.is_reverse ? student.weighted - (of_student - of_teacher)
                                  : teacher.weighted - (of_teacher - of_student);
  if (threadIdx.x == 0)
    k.losses[blockIdx.x] = target < 0 ? 0 : heat * heat * gap + weight * (of_plain - target_logit);
  if (!k.write_gradient) return;

  __syncthreads();
  const float scale = k.scale_of(blockIdx.x);
#pragma unroll 2
  for (int column = threadIdx.x * N; column < columns; column += step) {
    float x[N] = {}, y[N] = {};
    if (column < classes) read(column, x, y);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const float log_q = x[j] * coldness - of_student, log_p = y[j] * coldness - of_teacher;
      const float q = fast_exp2(log_q * kLog2e);
      float slope =
          heat * (kl.is_reverse ? q * (log_q - log_p - gap) : q - fast_exp2(log_p * kLog2e));
      if (weight != 0)
        slope += weight * (fast_exp2((x[j] - of_plain) * kLog2e) - (column + j == target));
      x[j] = column + j < classes ? scale * slope : 0;
    }
    P::of(x).put(row, column);
  }
}

}  // namespace

void run(Gpu& gpu, const kernel::KlDivergence& kl) {
  const kernel::CrossEntropy& k = kl.own;
  check_limit(k.columns, 1 << 30, "the classes of a loss");
  const bool is_packable = k.columns % 8 == 0 && kl.teacher_columns % 8 == 0 &&
                           is_aligned(k.logits.data, kl.teacher.data);
  with_packs(k.logits.dtype, is_packable, [&]<class T>(T, auto n) {
    const unsigned threads = std::min<int64_t>(round_up(ceil_div(k.columns, 4 * n), kWarp), 512);
    launch_kernel(gpu, kl_divergence<T, n>, {dim3(k.rows), threads}, kl);
  });
}

}  // namespace backspool::gpu
