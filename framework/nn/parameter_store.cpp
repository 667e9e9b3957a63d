#include "framework/nn/parameter_store.h"

#include <utility>

#include "framework/autograd/grad.h"
#include "framework/backends/backend.h"
#include "framework/core/error.h"

namespace backspool {
namespace {

constexpr int64_t kAlignment = 128;  // Elements: 256 bytes in any type.

}  // namespace

Precision Precision::choose(const DeviceInfo& device, DType arithmetic, DType stored) {
  if (arithmetic == DType::float32) return {DType::float32, stored};
  return {device.is_gpu ? arithmetic : DType::float32, arithmetic};
}

const Parameter& ParameterStore::declare(std::string name, const Shape& shape, Init init,
                                         int64_t row_multiple) {
  require(device_ == nullptr, "ParameterStore: {} is declared after allocation", name);
  const bool is_matrix = shape.rank() >= 2;
  const Parameter& p = parameters_.emplace_back(
      Parameter{.name = std::move(name),
                .shape = shape,
                .init = init,
                .padded_shape = is_matrix ? shape.with(0, round_up(shape[0], row_multiple)) : shape,
                .group = is_matrix ? kMatrices : kVectors});
  require(by_name_.emplace(p.name, &p).second, "ParameterStore: {} is declared twice", p.name);
  return p;
}

const Tensor& ParameterStore::declare_constant(std::vector<float> values) {
  return constants_.emplace_back(Constant{std::move(values), {}}).tensor;
}

void ParameterStore::allocate(Device& device, Precision precision, Use use) {
  require(device_ == nullptr, "ParameterStore: it is already allocated");
  device_ = &device;
  precision_ = precision;
  const bool trained = use == Use::training;
  for (auto p = parameters_.rbegin(); p != parameters_.rend(); ++p) {
    p->offset = groups_[p->group].count;
    groups_[p->group].count += round_up(p->padded_shape.count(), kAlignment);
  }
  for (const int index : {kMatrices, kVectors}) {
    ParameterGroup& group = groups_[index];
    const DType dtype = index == kMatrices ? precision.matrices : precision.activations;
    group.values = Tensor::full(device, {group.count}, 0, dtype);
    group.master = trained ? group.values.to(DType::float32) : group.values;
    if (trained) group.grads = Tensor::full(device, {group.count}, 0);
  }
  for (Parameter& p : parameters_) {
    const ParameterGroup& group = groups_[p.group];
    p.value = group.values.view(p.offset, p.padded_shape);
    if (trained) p.value = with_grad(p.value, group.grads.view(p.offset, p.padded_shape));
  }
  for (auto& [values, tensor] : constants_) {
    tensor = Tensor::from_floats(device, {std::ssize(values)}, values);
  }
}

void ParameterStore::initialize(uint64_t seed) {
  for (const Parameter& p : parameters_) {
    const Tensor weights = master(p);
    if (p.init.deviation == 0) {
      weights.fill(p.init.value);
    } else {
      launch(device(), kernel::FillNormal{weights, weights.count(), p.init.deviation,
                                          random_key(seed, p.name)});
    }
  }
  publish_master();
}

void ParameterStore::publish_master() {
  for (const ParameterGroup& group : groups_) {
    if (group.master.data() != group.values.data()) group.values.copy_from(group.master);
  }
  if (groups_[kMatrices].grads) return;
  device().synchronize();
  for (Parameter& p : parameters_) p.value.is_settled = true;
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
  for (const Parameter& p : parameters_) total += p.shape.count();
  return total;
}

}  // namespace backspool
