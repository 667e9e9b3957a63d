#include "framework/nn/module.h"

#include <utility>

#include "framework/core/random.h"

namespace backspool {
namespace {

const Tensor& absent() {
  static const Tensor tensor;
  return tensor;
}

}  // namespace

const Tensor& Module::parameter(std::string_view name, const Shape& shape, Init init,
                                const Cut& cut, int64_t row_multiple,
                                const Purpose& purpose) const {
  return declare(name, shape, init, cut, row_multiple, purpose).value;
}

const Parameter& Module::declare(std::string_view name, const Shape& shape, Init init,
                                 const Cut& cut, int64_t row_multiple,
                                 const Purpose& purpose) const {
  return store_->declare(qualified(name), shape, init, is_held_ ? cut : Cut::nothing(),
                         row_multiple, purpose);
}

const Tensor& Module::parameter_if(bool wanted, std::string_view name, const Shape& shape,
                                   Init init, const Cut& cut, const Purpose& purpose) const {
  return wanted ? parameter(name, shape, init, cut, 1, purpose) : absent();
}

const Tensor& Module::constant(std::vector<float> values) const {
  return values.empty() ? absent() : store_->declare_constant(std::move(values));
}

DropoutSite Module::dropout(float rate, const Tensor& dropout_keys) const {
  return {rate, dropout_keys, static_cast<uint32_t>(random_key(0, name_))};
}

std::string Module::qualified(std::string_view name) const {
  return name_.empty() ? std::string(name) : name_ + "." + std::string(name);
}

}  // namespace backspool
