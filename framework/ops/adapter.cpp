#include "framework/ops/adapter.h"

namespace backspool::ops {

template <class Body>
void AdapterPass::for_each_part(Body body) const {
  int64_t column = 0;
  for (const auto& [up, first_output] : adapter_->parts) {
    body(*up, first_output * up_.columns() + column);
    column += up->columns();
  }
}

AdapterPass::AdapterPass(const Matrix& weight, const Tensor& x)
    : adapter_(weight.adapter), dropout_keys_(weight.dropout_keys) {
  if (adapter_ == nullptr) return;
  const Tensor& down = *adapter_->down;
  check_like("adapter", "the down matrix", down, x, {down.rows(), x.columns()});
  if (dropout_keys_) {
    DropoutSite site = adapter_->dropout;
    site.keys = dropout_keys_;
    const Shape shape{site.keys.count(), x.rows() / site.keys.count(), x.columns()};
    drop_ = {.rows = x.rows(),
             .columns = x.columns(),
             .length = shape[1],
             .first_column = adapter_->first_input,
             .width = adapter_->all_inputs,
             .dropout = dropout_of("adapter", site, x.view(0, shape))};
  }
  u_ = scaled_product(dropped(x), down, true);
  up_ = *adapter_->parts[0].up;
  if (up_.rows() == weight.rows()) return;
  up_ = Tensor::full(x.device(), {weight.rows(), down.rows()}, 0, x.dtype());
  for_each_part([&](const Tensor& up, int64_t corner) {
    launch(x.device(), kernel::Copy{.from = up,
                                    .to = {up_.view(corner, {1})},
                                    .rows = up.rows(),
                                    .columns = up.columns(),
                                    .from_stride = up.columns(),
                                    .to_stride = up_.columns()});
  });
}

Tensor AdapterPass::dropped(const Tensor& x) const {
  if (!drop_.dropout) return x;
  Tensor kept = x.empty_like();
  kernel::Drop k = drop_;
  k.x = x, k.out = {kept};
  launch(x.device(), k);
  return kept;
}

Tensor AdapterPass::scaled_product(const Tensor& a, const Tensor& b, bool b_transposed) const {
  Tensor c = a.empty_like({a.rows(), adapter_->down->rows()});
  launch(a.device(), kernel::BatchedMatmul{.first = {.a = a,
                                                     .b = b,
                                                     .c = {c},
                                                     .m = c.rows(),
                                                     .n = c.columns(),
                                                     .k = a.columns(),
                                                     .b_transposed = b_transposed},
                                           .scale = adapter_->scale});
  return c;
}

kernel::LowRank AdapterPass::forward_term() const {
  if (adapter_ == nullptr) return {};
  return {.left = u_, .right = up_, .rank = u_.columns()};
}

kernel::LowRank AdapterPass::backward_term(const Tensor& dy) {
  if (adapter_ == nullptr) return {};
  du_ = scaled_product(dy, up_, false);
  const bool is_assembled = up_.data() != adapter_->parts[0].up->data();
  const Tensor leaf = is_assembled ? with_grad(up_) : up_;
  add_weight_gradient(leaf, dy, u_);
  for_each_part([&](const Tensor& up, int64_t corner) {
    if (!is_assembled || !Grad(up)) return;
    launch(dy.device(), kernel::Copy{.from = grad_of(leaf).view(corner, {1}),
                                     .to = Grad(up).target(),
                                     .rows = up.rows(),
                                     .columns = up.columns(),
                                     .from_stride = up_.columns(),
                                     .to_stride = up.columns()});
  });
  return {.left = du_, .right = *adapter_->down, .rank = du_.columns(), .drop = drop_};
}

void AdapterPass::add_down_gradient(const Tensor& x) const {
  if (adapter_ != nullptr) add_weight_gradient(*adapter_->down, du_, dropped(x));
}

Target AdapterPass::add_input_gradient(Target dx) const {
  if (adapter_ == nullptr) return dx;
  const Tensor& down = *adapter_->down;
  const Tensor term = drop_.dropout ? du_.empty_like({drop_.rows, drop_.columns}) : Tensor();
  launch(du_.device(), input_gradient(term ? Target{term} : dx, du_, down));
  kernel::Drop k = drop_;
  k.x = term, k.out = dx;
  if (term) launch(term.device(), k);
  return {dx, true};
}

void add_gradients(const Matrix& weight, AdapterPass& adapter, const Tensor& x, const Tensor& dy) {
  add_weight_gradient(weight, dy, x);
  adapter.backward_term(dy);
  adapter.add_down_gradient(x);
  // The thin product goes first: the thick one can hide the time that adding to a result takes.
  if (const Grad dx{x})
    launch(dy.device(), input_gradient(adapter.add_input_gradient(dx.target()), dy, weight));
}

}  // namespace backspool::ops
