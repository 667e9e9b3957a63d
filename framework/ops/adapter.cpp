#include "framework/ops/adapter.h"

#include <map>

namespace backspool {

AdapterStack::AdapterStack(std::span<const Adapter* const> adapters) {
  constexpr int64_t kRankMultiple = 8;  // As a GPU's products want.
  struct Room {
    int64_t outputs = 0, each = 0, first_rank = 0, index = 0;
  };
  std::map<int64_t, Room> rooms;  // By their first outputs.
  const Tensor* widest = nullptr;
  for (const Adapter* adapter : adapters) {
    if (adapter == nullptr) continue;
    if (widest == nullptr || size_of(adapter->down->dtype()) > size_of(widest->dtype()))
      widest = adapter->down;
    for (const Adapter::Part& part : adapter->parts) {
      if (part.up->count() == 0) continue;
      Room& room = rooms[part.first_output];
      room.outputs = part.up->rows();
      room.each = std::max(room.each, round_up(part.up->columns(), kRankMultiple));
    }
  }
  if (rooms.empty()) return;

  Device& device = widest->device();
  const int64_t slots = std::ssize(adapters), inputs = widest->columns();
  int64_t rank = 0;
  for (auto& [first_output, room] : rooms) {
    room.first_rank = std::exchange(rank, rank + slots * room.each);
    room.index = std::ssize(ups_);
    ups_.push_back(Tensor::full(device, {room.outputs, slots * room.each}, 0, widest->dtype()));
    stacked_.parts.push_back({&ups_.back(), first_output});
  }
  down_ = Tensor::full(device, {rank, inputs}, 0, widest->dtype());

  std::vector<float> scales(rooms.size() * slots);
  for (int64_t slot = 0; slot < slots; ++slot) {
    if (adapters[slot] == nullptr) continue;
    int64_t next = 0;
    for (const auto& [up, first_output, scale] : adapters[slot]->parts) {
      const Tensor down = adapters[slot]->down->view_rows(next, up->columns());
      next += up->columns();
      if (up->count() == 0) continue;
      const Room& room = rooms[first_output];
      down_.view_rows(room.first_rank + slot * room.each, down.rows()).copy_from(down);
      launch(device, kernel::Copy{.from = *up,
                                  .to = {ups_[room.index].view(slot * room.each, {1})},
                                  .rows = up->rows(),
                                  .columns = up->columns(),
                                  .from_stride = up->columns(),
                                  .to_stride = slots * room.each});
      scales[room.index * slots + slot] = scale;
    }
  }
  stacked_.down = &down_;
  stacked_.slot_scales = Tensor::from_floats(device, {std::ssize(rooms), slots}, scales);
  device.synchronize();
  down_.is_settled = true;
  for (Tensor& up : ups_) up.is_settled = true;
}

namespace ops {

AdapterPass::AdapterPass(const Matrix& weight)
    : adapter_(weight.adapter),
      groups_(weight.groups),
      ids_(weight.adapter_ids),
      dropout_keys_(weight.dropout_keys) {}

kernel::Diagonal AdapterPass::up() const {
  require(adapter_->parts.size() <= kernel::Diagonal::kMostParts, "adapter: it has {} parts",
          adapter_->parts.size());
  kernel::Diagonal up;
  for (const auto& [matrix, first_output, scale] : adapter_->parts) {
    const auto rank = static_cast<int32_t>(matrix->columns());
    up.parts[up.count++] = {.matrix = *matrix,
                            .first_output = static_cast<int32_t>(first_output),
                            .outputs = static_cast<int32_t>(matrix->rows()),
                            .first_rank = up.rank,
                            .rank = rank,
                            .scale = scale};
    up.rank += rank;
  }
  require(up.rank == adapter_->down->rows(), "adapter: its parts' ranks add up to {}, not {}",
          up.rank, adapter_->down->rows());
  if (!adapter_->slot_scales) return up;
  up.slots = static_cast<int32_t>(adapter_->slot_scales.columns());
  up.slot_scales = adapter_->slot_scales.data<float>();
  up.ids = ids_.data<int32_t>();
  return up;
}

void AdapterPass::plan_dropout(const Tensor& x) {
  if (!dropout_keys_ || adapter_->dropout.rate == 0) return;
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

Tensor AdapterPass::dropped(const Tensor& x) const {
  if (!drop_.dropout) return x;
  Tensor kept = x.empty_like();
  kernel::Drop k = drop_;
  k.x = x;
  k.out = {kept};
  launch(x.device(), k);
  return kept;
}

Matrix AdapterPass::grouped(const Tensor& stack) const {
  Matrix matrix(stack);
  matrix.groups = groups_;
  return matrix;
}

kernel::LowRank AdapterPass::grouped_forward_term(const Tensor& x) {
  require(adapter_->parts.size() == 1 && !adapter_->slot_scales && adapter_->dropout.rate == 0,
          "adapter: that of experts is one part, with no dropout");
  const Matrix up = grouped(*adapter_->parts[0].up);
  if (!u_) {
    const Tensor unscaled = x.empty_like({x.rows(), up.columns()});
    launch(x.device(), project(x, grouped(*adapter_->down), {}, unscaled));
    u_ = map(kernel::Map::Function::identity, unscaled, {}, adapter_->parts[0].scale);
  }
  return {.left = u_, .right = kernel::Diagonal::whole(up, up.outputs(), up.columns())};
}

kernel::LowRank AdapterPass::grouped_backward_term(const Tensor& dy) {
  const Matrix up = grouped(*adapter_->parts[0].up);
  const Tensor& down = *adapter_->down;
  add_weight_gradient(up, dy, u_);
  const Tensor unscaled = u_.empty_like();
  launch(dy.device(), input_gradient({unscaled}, dy, up));
  du_ = map(kernel::Map::Function::identity, unscaled, {}, adapter_->parts[0].scale);
  return {.left = du_,
          .right = kernel::Diagonal::whole(down, down.columns(), up.columns()),
          .is_backward = true};
}

kernel::LowRank AdapterPass::forward_term(const Tensor& x) {
  if (adapter_ == nullptr) return {};
  if (groups_.offsets) return grouped_forward_term(x);
  const kernel::Diagonal parts = up();
  if (!u_) {
    const Tensor& down = *adapter_->down;
    check_weight("adapter", x, down);
    if (adapter_->slot_scales) check_ids("adapter", ids_, x.rows());
    plan_dropout(x);
    u_ = x.empty_like({x.rows(), down.rows()});
    launch(x.device(), kernel::AdapterDown{.x = dropped(x),
                                           .down = down,
                                           .u = u_,
                                           .rows = x.rows(),
                                           .inputs = x.columns(),
                                           .up = parts});
  }
  return {.left = u_, .right = parts};
}

kernel::LowRank AdapterPass::backward_term(const Tensor& dy) {
  if (adapter_ == nullptr) return {};
  if (groups_.offsets) return grouped_backward_term(dy);
  const Tensor& down = *adapter_->down;
  require(!adapter_->slot_scales, "adapter: a stack has no gradient");
  check_like("adapter", "the down matrix", down, dy, down.shape());
  du_ = u_.empty_like();
  kernel::AdapterUpBackward k{
      .dy = dy, .u = u_, .du = du_, .rows = dy.rows(), .outputs = dy.columns(), .up = up()};
  std::vector<Float32Gradient> dparts;
  for (int i = 0; i < k.up.count; ++i)
    k.dparts[i] = dparts.emplace_back(Grad(*adapter_->parts[i].up)).target();
  launch(dy.device(), k);
  for (const Float32Gradient& dpart : dparts) dpart.finish();
  return {.left = du_,
          .right = kernel::Diagonal::whole(down, down.columns(), down.rows()),
          .is_backward = true,
          .drop = drop_};
}

void AdapterPass::add_down_gradient(const Tensor& x) const {
  if (adapter_ != nullptr) add_weight_gradient(grouped(*adapter_->down), du_, dropped(x));
}

}  // namespace ops
}  // namespace backspool
