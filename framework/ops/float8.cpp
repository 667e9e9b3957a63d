// A matrix's three products in FP8, with inputs and weights in E4M3 and gradients in E5M2:
//
//   y = x W^T      dx = dy (W^T)^T      dW = dy^T (x^T)^T
//
// Each has the form a b^T, the only one that the tensor cores take in FP8, so each array is also
// needed transposed. Backward keeps x^T alone, in half the bytes of x. The weights are quantised
// again for each product, which is cheaper than the memory to keep them.
#include "framework/ops/float8.h"

#include "framework/ops/adapter.h"

namespace backspool::ops {
namespace {

using History = Float8Ranges::Range;

/// A matrix in FP8, as it is, transposed, or both.
struct Narrow {
  struct Forms {
    bool rows = false, transposed = false;
  };

  Narrow(Device& device, int64_t height, int64_t width, DType dtype, Forms forms)
      : rows(forms.rows ? Tensor::empty(device, {height, width}, dtype) : Tensor()),
        transposed(forms.transposed ? Tensor::empty(device, {width, height}, dtype) : Tensor()),
        step(Tensor::empty(device, {})) {}

  kernel::Float8Target target(const History& history) const {
    return {rows, transposed, step.data<float>(), history.numbers.data<float>()};
  }

  Tensor rows, transposed, step;
};

/// For a first use, which has no history: it only finds the range.
kernel::Float8Target range_only(const History& history) {
  return {.range = history.numbers.data<float>()};
}

Narrow quantize(const Tensor& x, History& history, DType dtype, Narrow::Forms forms) {
  require(x.dtype() == DType::bfloat16 && x.rows() % 16 == 0 && x.columns() % 16 == 0,
          "float8: {} {} is not bfloat16 in multiples of 16", name_of(x.dtype()), x.shape());
  Narrow narrow(x.device(), x.rows(), x.columns(), dtype, forms);
  kernel::Quantize k{.x = x, .to = range_only(history), .rows = x.rows(), .columns = x.columns()};
  if (!std::exchange(history.is_known, true)) launch(x.device(), k);
  k.to = narrow.target(history);
  launch(x.device(), k);
  return narrow;
}

kernel::Matmul product(const Tensor& a, const Tensor& a_step, const Tensor& b, const Tensor& b_step,
                       Target c) {
  return {.a = a,
          .b = b,
          .c = c,
          .m = a.rows(),
          .n = b.rows(),
          .k = a.columns(),
          .b_transposed = true,
          .a_step = a_step.data<float>(),
          .b_step = b_step.data<float>()};
}

void project(const Narrow& x, const Matrix& weight, const Tensor& bias, const AdapterPass& adapter,
             const Tensor& y) {
  const Narrow w = quantize(weight, weight.float8->weight, DType::float8_e4m3, {.rows = true});
  kernel::Matmul k = product(x.rows, x.step, w.rows, w.step, {y});
  k.bias = bias;
  adapter.launch_with(y.device(), k);
}

void add_input_gradient(Target dx, const Narrow& dy, const Matrix& weight,
                        const AdapterPass& adapter) {
  const Narrow w =
      quantize(weight, weight.float8->weight, DType::float8_e4m3, {.transposed = true});
  launch(weight.device(),
         product(dy.rows, dy.step, w.transposed, w.step, adapter.add_input_gradient(dx)));
}

void add_weight_gradient(const Matrix& weight, const Narrow& dy, const Narrow& x) {
  if (!Grad(weight)) return;
  MatrixGradient dweight(weight, DType::bfloat16);
  launch(weight.device(), product(dy.transposed, dy.step, x.transposed, x.step, dweight.next()));
  dweight.finish();
}

/// A product whose input exists in bfloat16, from forward to backward.
class Projection {
 public:
  Projection(const Tensor& x, const Matrix& weight, const Tensor& bias, const Tensor& y,
             bool repeats = false)
      : weight_(weight),
        bias_(bias),
        adapter_(weight, x),
        narrow_x_(
            quantize(x, weight.float8->input, DType::float8_e4m3, {true, needs_grad(weight)})),
        x_(weight.adapter != nullptr ? x : Tensor()),
        dx_(x) {
    project(narrow_x_, weight, bias, adapter_, y);
    if (!repeats) narrow_x_.rows = {};
  }

  /// Makes `y` again, if it was told that it `repeats`.
  void repeat(const Tensor& y) const { project(narrow_x_, weight_, bias_, adapter_, y); }

  Narrow::Forms gradient_forms() const { return {true, static_cast<bool>(Grad(weight_))}; }
  /// Whether `backward` also needs dy in bfloat16.
  bool reads_wide_gradient() const { return Grad(bias_) || weight_.adapter != nullptr; }

  void backward(const Narrow& narrow_dy, const Tensor& dy) {
    add_column_sums(Grad(bias_), dy, weight_.rows());
    add_weight_gradient(weight_, narrow_dy, narrow_x_);
    adapter_.backward_term(dy);
    adapter_.add_down_gradient(x_.get());
    if (dx_) add_input_gradient(dx_.target(), narrow_dy, weight_, adapter_);
  }

 private:
  Matrix weight_;
  Tensor bias_;
  AdapterPass adapter_;
  Narrow narrow_x_;
  Saved x_;
  Grad dx_;
};

/// Launches `k`, whose FP8 outputs have these histories. The second is only for backward.
void activate(Device& device, const kernel::QuantizedActivation& k, History& out, History* dpre) {
  History& newest = dpre != nullptr ? *dpre : out;
  if (!std::exchange(newest.is_known, true)) {
    kernel::QuantizedActivation trial = k;
    trial.out = trial.dpre = {};
    trial.narrow_out = range_only(out);
    if (dpre != nullptr) trial.narrow_dpre = range_only(*dpre);
    launch(device, trial);
  }
  launch(device, k);
}

}  // namespace

Tensor float8_linear(const Tensor& x, const Matrix& weight, const Tensor& bias) {
  Tensor y = x.empty_like(x.shape().with(-1, weight.rows()));
  Projection projection(x, weight, bias, y);
  if (!needs_grad(x, weight, bias, AdapterPass::trained(weight))) return y;
  on_gradient(y, [projection, ranges = weight.float8](const Tensor& dy) mutable {
    projection.backward(
        quantize(dy, ranges->gradient, DType::float8_e5m2, projection.gradient_forms()), dy);
  });
  return y;
}

Tensor float8_mlp(const Tensor& x, const MlpWeights& weights, Activation activation,
                  bool recomputes) {
  const Matrix &up = weights.up, &down = weights.down;
  require(down.float8 != nullptr, "mlp: only one of its matrices is in FP8");
  const int64_t rows = x.rows(), hidden = down.columns();
  const Tensor pre = x.empty_like({rows, up.rows()});
  Projection first(x, up, weights.up_bias, pre, recomputes);

  // Only an adapter reads the activation's output in bfloat16.
  const Tensor act = down.adapter != nullptr ? x.empty_like({rows, hidden}) : Tensor();
  const Narrow narrow_act(x.device(), rows, hidden, DType::float8_e4m3, {.rows = true});
  const kernel::QuantizedActivation forward{.pre = pre,
                                            .out = act,
                                            .narrow_out = narrow_act.target(down.float8->input),
                                            .rows = rows,
                                            .hidden = hidden,
                                            .activation = activation};
  activate(x.device(), forward, down.float8->input, nullptr);
  AdapterPass adapter(down, act);
  Tensor y = x.empty_like(x.shape().with(-1, down.rows()));
  project(narrow_act, down, weights.down_bias, adapter, y);
  if (!needs_grad(x, up, weights.up_bias, down, weights.down_bias, AdapterPass::trained(up),
                  AdapterPass::trained(down))) {
    return y;
  }

  on_gradient(y, [first, adapter, weights, kept = recomputes ? Tensor() : pre,
                  forward](const Tensor& dy) mutable {
    const Tensor pre = kept ? kept : dy.empty_like({forward.rows, weights.up.rows()});
    if (!kept) first.repeat(pre);
    const Matrix& down = weights.down;
    const bool trains_down = static_cast<bool>(Grad(down));
    History& dpre_history = weights.up.float8->gradient;
    add_column_sums(Grad(weights.down_bias), dy, dy.columns());
    const Narrow dpre(dy.device(), pre.rows(), pre.columns(), DType::float8_e5m2,
                      first.gradient_forms());
    {
      const Narrow narrow_dy =
          quantize(dy, down.float8->gradient, DType::float8_e5m2, {true, trains_down});
      // It holds the output's gradient, and then for an adapter the output.
      const Tensor wide = dy.empty_like({forward.rows, forward.hidden});
      adapter.backward_term(dy);
      add_input_gradient({wide}, narrow_dy, down, adapter);
      const Narrow rebuilt(dy.device(), wide.rows(), wide.columns(), DType::float8_e4m3,
                           {.transposed = trains_down});
      kernel::QuantizedActivation k = forward;
      k.pre = pre;
      k.dout = wide;
      k.out = down.adapter != nullptr ? Out(wide) : Out();
      k.dpre = first.reads_wide_gradient() ? Out(pre) : Out();
      k.narrow_out = rebuilt.target(down.float8->input);
      k.narrow_dpre = dpre.target(dpre_history);
      activate(dy.device(), k, down.float8->input, &dpre_history);
      add_weight_gradient(down, narrow_dy, rebuilt);
      adapter.add_down_gradient(wide);
    }
    first.backward(dpre, pre);
  });
  return y;
}

}  // namespace backspool::ops
