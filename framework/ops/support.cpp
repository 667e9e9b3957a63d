#include "framework/ops/support.h"

#include <utility>

namespace backspool::ops {
namespace {

bool computes_in(const DeviceInfo& device, DType dtype) {
  switch (dtype) {
    case DType::float32:
      return true;
    case DType::bfloat16:
      return device.is_gpu;
    case DType::float16:
    case DType::int32:
    case DType::float8_e4m3:
    case DType::float8_e5m2:
    case DType::q8_0:
    case DType::q4_0:
    case DType::mxfp4:
      return false;
  }
  __builtin_unreachable();
}

bool can_multiply(DType weights, DType inputs) {
  switch (weights) {
    case DType::float32:
    case DType::bfloat16:
    case DType::float16:
      return inputs == weights || inputs == DType::float32;
    case DType::int32:
    case DType::float8_e4m3:
    case DType::float8_e5m2:
      return false;
    case DType::q8_0:
    case DType::q4_0:
    case DType::mxfp4:
      return true;
  }
  __builtin_unreachable();
}

}  // namespace

void check_input(std::string_view op, const Tensor& x, std::initializer_list<Tensor> others) {
  require(static_cast<bool>(x), "{}: an input is absent", op);
  const DeviceInfo& device = x.device().info();
  require(computes_in(device, x.dtype()), "{}: {} does not compute in {}", op, device.id,
          name_of(x.dtype()));
  require(x.count() > 0, "{}: the input, {}, is empty", op, x.shape());
  for (const Tensor& other : others) {
    if (other && &other.device() != &x.device()) {
      fail("{}: the inputs are on both {} and {}", op, device.id, other.device().info().id);
    }
  }
}

void check_like(std::string_view op, std::string_view what, const Tensor& tensor, const Tensor& x,
                const Shape& shape) {
  if (!tensor) return;
  require(tensor.shape() == shape && tensor.dtype() == x.dtype(), "{}: {} is {} {}, not {} {}", op,
          what, name_of(tensor.dtype()), tensor.shape(), name_of(x.dtype()), shape);
}

void check_weight(std::string_view op, const Tensor& x, const Tensor& weight) {
  require(static_cast<bool>(weight), "{}: the weights are absent; is their store allocated?", op);
  require(weight.shape().rank() == 2 && x.shape().rank() > 0 && weight.count() > 0 &&
              weight.columns() == x.columns(),
          "{}: weights {} do not fit inputs {}", op, weight.shape(), x.shape());
  require(can_multiply(weight.dtype(), x.dtype()), "{}: {} weights do not fit {} inputs", op,
          name_of(weight.dtype()), name_of(x.dtype()));
}

void check_ids(std::string_view op, const Tensor& ids, int64_t count) {
  require(ids && ids.dtype() == DType::int32 && ids.count() == count,
          "{}: expected {} int32 values, not {} {}", op, count, name_of(ids.dtype()), ids.shape());
}

Dropout dropout_of(std::string_view op, const DropoutSite& site, const Tensor& x) {
  if (site.rate == 0 || !site.keys) return {};
  require(site.rate > 0 && site.rate < 1, "{}: a dropout rate of {} is not in [0, 1)", op,
          site.rate);
  require(x.shape().rank() == 3, "{}: dropout needs [batch, length, width], not {}", op, x.shape());
  check_input(op, x, {site.keys});
  check_ids(op, site.keys, x.shape()[0]);
  return {.rate = site.rate,
          .keys = site.keys.data<uint32_t>(),
          .site = site.site,
          .first_head = site.first_head};
}

Tensor map(kernel::Map::Function function, const Tensor& a, const Tensor& b, float scale) {
  Tensor out = a.empty_like();
  launch(a.device(), kernel::Map{.function = function,
                                 .a = a,
                                 .b = b,
                                 .out = out,
                                 .count = a.count(),
                                 .b_count = b.count(),
                                 .scale = scale});
  return out;
}

kernel::Groups groups_of(const RowGroups& groups) {
  return {groups.offsets.data<int32_t>(), static_cast<int32_t>(groups.count()),
          static_cast<int32_t>(groups.multiple)};
}

kernel::Matmul project(const Tensor& x, const Matrix& weight, const Tensor& bias, const Tensor& y) {
  return {.a = x,
          .b = weight,
          .bias = bias,
          .c = {y},
          .m = x.rows(),
          .n = weight.outputs(),
          .k = x.columns(),
          .b_transposed = true,
          .groups = groups_of(weight.groups)};
}

kernel::Matmul input_gradient(Target dx, const Tensor& dy, const Matrix& weight) {
  return {.a = dy,
          .b = weight,
          .c = dx,
          .m = dy.rows(),
          .n = weight.columns(),
          .k = dy.columns(),
          .groups = groups_of(weight.groups)};
}

MatrixGradient::MatrixGradient(const Tensor& weight, DType dtype)
    : gradient_(Grad(weight).target()), next_(gradient_) {
  if (gradient_.dtype == DType::float32 || (gradient_.dtype == dtype && !gradient_.accumulate))
    return;
  temporary_ = Tensor::empty(weight.device(), weight.shape(), dtype);
  next_ = {temporary_};
}

Target MatrixGradient::next() { return {next_, std::exchange(next_.accumulate, true)}; }

void MatrixGradient::finish() const {
  if (!temporary_) return;
  Device& device = temporary_.device();
  if (!gradient_.accumulate) return device.convert(temporary_, gradient_, temporary_.count());
  launch(device,
         kernel::Accumulate{.terms = temporary_, .sums = gradient_, .count = temporary_.count()});
}

void add_weight_gradient(const Matrix& weight, const Tensor& dy, const Tensor& x) {
  if (!Grad(weight)) return;
  MatrixGradient dweight(weight, dy.dtype());
  In inputs = x;
  inputs.rounds_products = weight.rounds_products;
  launch(dy.device(), kernel::Matmul{.a = dy,
                                     .b = inputs,
                                     .c = dweight.next(),
                                     .m = dy.columns(),
                                     .n = x.columns(),
                                     .k = x.rows(),
                                     .a_transposed = true,
                                     .groups = groups_of(weight.groups)});
  dweight.finish();
}

void add_column_sums(const Grad& grad, const Tensor& dy, int64_t columns, const RowGroups& groups) {
  if (!grad) return;
  const Float32Gradient sums(grad);
  launch(dy.device(), kernel::ColumnSum{.x = dy,
                                        .out = sums.target(),
                                        .rows = dy.count() / columns,
                                        .columns = columns,
                                        .groups = groups_of(groups)});
  sums.finish();
}

}  // namespace backspool::ops
