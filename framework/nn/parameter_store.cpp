#include "framework/nn/parameter_store.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "framework/autograd/tape.h"
#include "framework/backends/backend.h"
#include "framework/core/error.h"
#include "framework/core/quantize.h"
#include "framework/distributed/world.h"

namespace backspool {
namespace {

constexpr int64_t kAlignment = 128;       // Elements: 256 bytes in any type.
constexpr int64_t kInterleavedRows = 32;  // No device mixes rows across a multiple of this.

void append(std::vector<Range>& ranges, Range next) {
  if (ranges.empty() || ranges.back().end != next.first) return ranges.push_back(next);
  ranges.back().end = next.end;
}

}  // namespace

Precision Precision::choose(const DeviceInfo& device, DType arithmetic, DType stored,
                            std::optional<DType> weights) {
  const bool is_exact = arithmetic == DType::float32;
  const DType floats = is_exact ? stored : arithmetic;
  return {device.is_gpu ? arithmetic : DType::float32, weights.value_or(floats),
          !is_exact && !device.is_gpu, floats};
}

const Parameter& ParameterStore::declare(std::string name, const Shape& shape, Init init,
                                         const Cut& cut, int64_t row_multiple,
                                         const Purpose& purpose) {
  require(device_ == nullptr, "ParameterStore: {} is declared after allocation", name);
  require(shape.rank() > 0 && shape.count() > 0, "ParameterStore: {} is {}", name, shape);
  Parameter& p = parameters_.emplace_back(Parameter{std::move(name), shape, init});
  p.pieces = cut.pieces.value_or(std::vector{Piece{.is_copy = !mesh_.tensor.is_first()}});
  p.columns = cut.columns.within({0, p.width()});
  int64_t rows = 0;
  for (Piece& piece : p.pieces) {
    piece.rows = piece.rows.within({0, shape[0]});
    rows += piece.rows.count();
  }
  p.padded_shape = shape.with(0, round_up(rows, row_multiple));
  if (shape.rank() == 2) p.padded_shape = p.padded_shape.with(1, p.columns.count());
  p.group = shape.rank() >= 2 ? kMatrices : kVectors;
  p.role = purpose.role.value_or(p.group == kMatrices ? Role::matrix : Role::vector);
  p.stays_float = purpose.stays_float;
  p.is_buffer = purpose.is_buffer;
  p.is_mxfp4 = purpose.is_mxfp4;
  p.groups = purpose.groups;
  const std::vector heights =
      purpose.heights.empty() ? std::vector{shape[0] / p.groups} : purpose.heights;
  int64_t end = 0;
  for (int64_t group = 0; group < p.groups; ++group) {
    for (const int64_t height : heights) p.parts.push_back({std::exchange(end, end + height), end});
  }
  require(end == shape[0], "ParameterStore: the parts of {} have {} rows in all", p.name, end);
  require(by_name_.emplace(p.name, &p).second, "ParameterStore: {} is declared twice", p.name);
  return p;
}

const Tensor& ParameterStore::declare_constant(std::vector<float> values) {
  const auto same = std::ranges::find(constants_, values, &Constant::values);
  if (same != constants_.end()) return same->tensor;
  return constants_.emplace_back(Constant{std::move(values), {}}).tensor;
}

void ParameterStore::allocate(Device& device, Precision precision, Use use) {
  require(device_ == nullptr, "ParameterStore: it is already allocated");
  device_ = &device;
  if (mesh_.world.size() > 1 && !ranks_can_capture()) no_graphs_ = device.suspend_graphs();
  precision_ = precision;
  const bool trained = use == Use::training;
  holds_blocks_ = is_quantized(precision.matrices) ||
                  (!trained && std::ranges::any_of(parameters_, &Parameter::is_mxfp4));
  for (auto p = parameters_.rbegin(); p != parameters_.rend(); ++p) {
    ParameterGroup& group = groups_[p->group];
    p->offset = group.count;
    group.count += round_up(p->padded_shape.count(), kAlignment);
    int64_t first = p->offset;
    for (const Piece& piece : p->pieces) {
      // The last piece takes the zeros after it, so that neighbours join up.
      const int64_t end = &piece == &p->pieces.back()
                              ? group.count
                              : first + piece.rows.count() * p->columns.count();
      if (!piece.is_copy) append(group.owned, {first, end});
      first = end;
    }
  }
  for (const int index : {kMatrices, kVectors}) {
    ParameterGroup& group = groups_[index];
    const DType dtype = index == kMatrices ? precision.matrices : precision.activations;
    require(!trained || !is_quantized(dtype), "ParameterStore: {} is not trained", name_of(dtype));
    if (index == kVectors || !holds_blocks_)
      group.values = Tensor::full(device, {group.count}, 0, dtype);
    const DType state = index == kMatrices ? precision.state : DType::float32;
    if (trained) group.grads = Tensor::full(device, {group.count}, 0, state);
  }
  if (holds_blocks_) allocate_quantized();
  for (Parameter& p : parameters_) {
    const ParameterGroup& group = groups_[p.group];
    if (group.values) p.value = group.values.view(p.offset, p.padded_shape);
    if (trained) p.value = with_grad(p.value, group.grads.view(p.offset, p.padded_shape));
    p.value.rounds_products = precision.rounds_products;
  }
  for (auto& [values, tensor] : constants_) {
    tensor = Tensor::from_floats(device, {std::ssize(values)}, values);
  }
}

/// One buffer for each type. A rank's part of a row must be whole blocks of it.
void ParameterStore::allocate_quantized() {
  const auto room = [](const Parameter& p) {
    return round_up(p.padded_shape.count(), kAlignment * kBlockWidth);
  };
  std::map<DType, std::vector<Parameter*>> by_type;
  for (Parameter& p : parameters_) {
    if (p.group != kMatrices) continue;
    const int64_t width = std::gcd(p.width(), std::gcd(p.columns.first, p.columns.end));
    const DType dtype =
        weight_type(precision_.matrices, width, p.role != Role::matrix, precision_.stored);
    const DType floats = p.role == Role::matrix && precision_.activations != DType::float32
                             ? precision_.activations
                             : precision_.stored;
    by_type[p.is_mxfp4                             ? DType::mxfp4
            : p.stays_float && is_quantized(dtype) ? floats
                                                   : dtype]
        .push_back(&p);
  }
  for (const auto& [dtype, members] : by_type) {
    int64_t count = 0;
    for (const Parameter* p : members) count += room(*p);
    const Tensor all = Tensor::empty(*device_, {count}, dtype);
    device_->fill({all.data()}, all.bytes() / 4, 0);
    for (Parameter* p : members) p->value = all.view(count -= room(*p), p->padded_shape);
  }
}

void ParameterStore::initialize(uint64_t seed) {
  require(static_cast<bool>(groups_[kMatrices].values),
          "ParameterStore: it is not allocated in floats");
  ++initializations_;
  for (const Parameter& p : parameters_) {
    p.for_each_patch(Range::everything(), Range::everything(), [&](const Patch& patch) {
      p.fill_initial(seed, patch, groups_[p.group].values.view(patch.offset, {patch.count()}));
    });
  }
}

void ParameterStore::train_in_float8() {
  const DeviceInfo& info = device().info();
  if (!info.has_float8) {
    refuse("dtype float8 needs an NVIDIA card from Ada or Hopper on, and {} is {}; use bfloat16",
           info.id, info.model);
  }
  for (Parameter& p : parameters_) {
    if (p.role != Role::matrix || p.pieces.empty() || p.stays_float || p.groups > 1) continue;
    if (p.padded_shape[0] % 16 != 0 || p.padded_shape[1] % 16 != 0) {
      refuse("dtype float8 needs sizes that are multiples of 16, and {} is {}; use bfloat16",
             p.name, p.padded_shape);
    }
    p.float8 = std::make_shared<Float8Ranges>();
    for (auto* range : {&p.float8->input, &p.float8->weight, &p.float8->gradient})
      range->numbers = Tensor::full(device(), {2}, 0);
  }
}

void ParameterStore::settle() {
  device().synchronize();
  for (Parameter& p : parameters_) p.value.is_settled = true;
}

void ParameterStore::interleave() {
  for (Parameter& p : parameters_) {
    Tensor& value = p.value;
    if (p.group != kMatrices || p.stays_float || value.is_interleaved) continue;
    if (p.groups > 1 && p.shape[0] / p.groups % kInterleavedRows != 0) continue;
    value.is_interleaved = Backend::of(device()).interleave(value, value.rows(), value.columns());
    if (value.is_interleaved) groups_[kMatrices].values.is_interleaved = true;
  }
  settle();
}

void ParameterStore::freeze() {
  if (!holds_blocks_) return;
  for (Parameter& p : parameters_) p.value.widens_blocks = is_quantized(p.value.dtype());
  if (device().info().is_gpu) interleave();  // A CPU widens only blocks that are in order.
}

int64_t ParameterStore::matrices_from(int64_t parameter) const {
  while (--parameter >= 0) {
    if (parameters_[parameter].group == kMatrices) return parameters_[parameter].offset;
  }
  return groups_[kMatrices].count;
}

void ParameterStore::reach(Range parameters) const {
  if (before_use) before_use(matrices_from(parameters.end));
  if (!is_recording() || parameters.first == 0) return;
  on_backward([this, first = parameters.first] {
    if (after_gradients) after_gradients(matrices_from(first));
  });
}

Range ParameterStore::share_of(int group, std::optional<int> data_rank) const {
  const Range lines{0, groups_[group].count / kAlignment};
  return lines.share(data_rank.value_or(mesh_.data.rank()), mesh_.data.size()).scaled(kAlignment);
}

void ParameterStore::begin_gradients(bool accumulate) {
  require(static_cast<bool>(groups_[0].grads), "ParameterStore: it is not allocated for training");
  for (Parameter& p : parameters_) p.value.grad_slot->written = accumulate;
}

void ParameterStore::end_gradients() {
  for (const Parameter& p : parameters_) Grad(p.value).for_sparse_add();
}

Device& ParameterStore::device() const {
  require(device_ != nullptr, "ParameterStore: it is not allocated");
  return *device_;
}

const Parameter& ParameterStore::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  require(found != by_name_.end(), "ParameterStore: there is no parameter {}", name);
  return *found->second;
}

int64_t ParameterStore::count() const {
  int64_t total = 0;
  for (const Parameter& p : parameters_) total += p.is_buffer ? 0 : p.shape.count();
  return total;
}

}  // namespace backspool
