#pragma once

#include <string>
#include <string_view>

#include "framework/nn/parameter_store.h"
#include "framework/ops/ops.h"

namespace backspool {

/// A named part of a network. It declares its parameters when it is constructed, and its
/// `operator()` is its forward pass.
class Module {
 public:
  /// The root of a network.
  explicit Module(ParameterStore& store) : store_(&store) {}
  /// A part called "<parent's name>.<name>". Unless it `is_held`, it is another pipeline stage's:
  /// its parameters are empty here, and it is never run.
  Module(const Module& parent, std::string_view name, bool is_held = true)
      : store_(parent.store_),
        name_(parent.qualified(name)),
        is_held_(parent.is_held_ && is_held) {}

 protected:
  const Tensor& parameter(std::string_view name, const Shape& shape, Init init, const Cut& cut = {},
                          int64_t row_multiple = 1, const Purpose& purpose = {}) const;
  /// The same, for a module that needs more of it than its value.
  const Parameter& declare(std::string_view name, const Shape& shape, Init init, const Cut& cut,
                           int64_t row_multiple, const Purpose& purpose) const;
  /// An absent tensor unless `wanted`.
  const Tensor& parameter_if(bool wanted, std::string_view name, const Shape& shape, Init init = {},
                             const Cut& cut = {}, const Purpose& purpose = {}) const;
  /// One that another module has declared, by its whole name.
  const Tensor& declared(std::string_view name) const { return store_->find(name).value; }
  /// An absent tensor if there are no values.
  const Tensor& constant(std::vector<float> values) const;
  /// The ranks that share each layer.
  const Group& tensor_ranks() const { return store_->mesh().tensor; }
  /// This module's own dropout.
  DropoutSite dropout(float rate, const Tensor& dropout_keys) const;

 private:
  std::string qualified(std::string_view name) const;

  ParameterStore* store_;
  std::string name_;
  bool is_held_ = true;
};

}  // namespace backspool
