#include "framework/backends/backend.h"

namespace backspool {

void Backend::convert(In from, Target to, int64_t count) {
  launch(*this, kernel::Copy{.from = from, .to = to, .columns = count});
}

void Backend::fill(Out to, int64_t count, float value) {
  launch(*this, kernel::Fill{.out = to, .count = count, .value = value});
}

void launch(Device& device, const kernel::Any& kernel) {
  Backend& backend = Backend::of(device);
  if (backend.interceptor) return backend.interceptor(kernel);
  backend.run(kernel);
}

}  // namespace backspool
