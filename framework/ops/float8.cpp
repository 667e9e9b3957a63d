// A projection's three products in FP8, with inputs and weights in E4M3 and gradients in E5M2:
//
//   y = x W^T      dx = dy (W^T)^T      dW = dy^T (x^T)^T
//
// Each has the form a b^T, the only one that the tensor cores take in FP8, so each array is also
// needed transposed. Backward keeps x^T alone, in half the bytes of x. The weights are quantised
// again for each product, which is cheaper than the memory to keep them.
#include "framework/ops/projection.h"

namespace backspool::ops {
namespace {

using History = Float8Ranges::Range;

struct Forms {
  bool rows = false, transposed = false;
};

/// Room for a matrix in FP8, as it is, transposed, or both.
Operand narrow_room(Device& device, int64_t height, int64_t width, DType dtype, Forms forms) {
  return {.rows = forms.rows ? Tensor::empty(device, {height, width}, dtype) : Tensor(),
          .transposed = forms.transposed ? Tensor::empty(device, {width, height}, dtype) : Tensor(),
          .step = Tensor::empty(device, {})};
}

kernel::Float8Target target_of(const Operand& narrow, const History& history) {
  return {narrow.rows, narrow.transposed, narrow.step.data<float>(), history.numbers.data<float>()};
}

/// For a first use, which has no history: it only finds the range.
kernel::Float8Target range_only(const History& history) {
  return {.range = history.numbers.data<float>()};
}

Operand quantize(const Tensor& x, History& history, DType dtype, Forms forms) {
  require((x.dtype() == DType::bfloat16 || !x.device().info().is_gpu) && x.rows() % 16 == 0 &&
              x.columns() % 16 == 0,
          "float8: {} {} is not bfloat16 in multiples of 16", name_of(x.dtype()), x.shape());
  Operand narrow = narrow_room(x.device(), x.rows(), x.columns(), dtype, forms);
  narrow.wide = x;
  kernel::Quantize k{.x = x, .to = range_only(history), .rows = x.rows(), .columns = x.columns()};
  if (!std::exchange(history.is_known, true)) launch(x.device(), k);
  k.to = target_of(narrow, history);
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

class Float8Projection final : public Projection {
 public:
  using Projection::Projection;

  Operand as_input(const Tensor& x) override {
    dtype_ = x.dtype();
    return quantize(x, ranges().input, DType::float8_e4m3, {true, backspool::needs_grad(weight_)});
  }
  Operand as_gradient(const Tensor& dy) override {
    dtype_ = dy.dtype();
    return quantize(dy, ranges().gradient, DType::float8_e5m2, gradient_forms());
  }
  SavedInput save(const Operand& x, bool repeats) const override {
    return {.wide = adapter_ ? Saved(x.wide) : Saved(),
            .narrow = {{}, repeats ? x.rows : Tensor(), x.transposed, x.step},
            .grad = Grad(x.wide)};
  }

  void forward(const Operand& x, const Tensor& y) override {
    const Operand w = quantize(weight_, ranges().weight, DType::float8_e4m3, {.rows = true});
    kernel::Matmul k = product(x.rows, x.step, w.rows, w.step, {y});
    k.bias = bias_;
    k.adapter = adapter_.forward_term(x.wide);
    launch(y.device(), k);
  }

  HiddenLayer forward_into(Projection& next, const Operand& x, Activation activation,
                           Wanted wanted) override {
    auto& down = static_cast<Float8Projection&>(next);
    Device& device = weight_.device();
    const int64_t rows = x.rows.rows(), hidden = down.weight_.columns();
    const Tensor pre = Tensor::empty(device, {rows, weight_.rows()}, dtype_);
    forward(x, pre);
    if (wanted == Wanted::pre) return {pre};
    Operand act = narrow_room(device, rows, hidden, DType::float8_e4m3, {.rows = true});
    if (down.adapter_) act.wide = pre.empty_like({rows, hidden});  // Nothing else reads it.
    activate(device,
             {.pre = pre,
              .out = act.wide,
              .narrow_out = target_of(act, down.ranges().input),
              .rows = rows,
              .hidden = hidden,
              .activation = activation},
             down.ranges().input, nullptr);
    return {pre, act};
  }

  Operand backward_into(Projection& previous, const Operand& dy, const HiddenLayer& hidden,
                        Activation activation) override {
    auto& up = static_cast<Float8Projection&>(previous);
    Device& device = weight_.device();
    const Tensor& pre = hidden.pre;
    const int64_t rows = pre.rows(), width = weight_.columns();
    add_bias_gradient(dy.wide);
    Operand dpre =
        narrow_room(device, rows, pre.columns(), DType::float8_e5m2, up.gradient_forms());
    if (Grad(up.bias_) || up.adapter_) dpre.wide = pre;
    // It holds the output's gradient, and then for an adapter the output.
    const Tensor wide = pre.empty_like({rows, width});
    add_input_gradient({wide}, dy, adapter_.backward_term(dy.wide));
    const Operand act =
        narrow_room(device, rows, width, DType::float8_e4m3, {.transposed = is_trained()});
    activate(device,
             {.pre = pre,
              .dout = wide,
              .out = adapter_ ? Out(wide) : Out(),
              .dpre = dpre.wide,
              .narrow_out = target_of(act, ranges().input),
              .narrow_dpre = target_of(dpre, up.ranges().gradient),
              .rows = rows,
              .hidden = width,
              .activation = activation},
             ranges().input, &up.ranges().gradient);
    add_weight_gradient(dy, act);
    adapter_.add_down_gradient(wide);
    up.add_bias_gradient(dpre.wide);
    return dpre;
  }

 private:
  Float8Ranges& ranges() const { return *weight_.float8; }
  bool is_trained() const { return static_cast<bool>(Grad(weight_)); }
  Forms gradient_forms() const { return {true, is_trained()}; }

  void add_input_gradient(Target dx, const Operand& dy, const kernel::LowRank& term) override {
    const Operand w = quantize(weight_, ranges().weight, DType::float8_e4m3, {.transposed = true});
    kernel::Matmul k = product(dy.rows, dy.step, w.transposed, w.step, dx);
    k.adapter = term;
    launch(weight_.device(), k);
  }

  void add_weight_gradient(const Operand& dy, const Operand& x) override {
    if (!is_trained()) return;
    MatrixGradient dweight(weight_, dtype_);
    launch(weight_.device(), product(dy.transposed, dy.step, x.transposed, x.step, dweight.next()));
    dweight.finish();
  }

  DType dtype_ = DType::bfloat16;  ///< The activations'.
};

}  // namespace

std::shared_ptr<Projection> make_float8_projection(const Matrix& weight, const Tensor& bias) {
  return std::make_shared<Float8Projection>(weight, bias);
}

}  // namespace backspool::ops
