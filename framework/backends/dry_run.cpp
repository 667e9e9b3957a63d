#include "framework/backends/dry_run.h"

#include <algorithm>

namespace backspool {
namespace {

/// A GPU expands quantised weights for a product with many rows, and for any in backward.
int64_t expanded_bytes(In weights, int64_t count, In activations, bool expands = true) {
  return expands && is_quantized(weights.dtype) ? bytes_of(activations.dtype, count) : 0;
}

int64_t scratch_of(const kernel::Matmul& k) {
  return expanded_bytes(k.b, k.groups.count * k.n * k.k, k.a,
                        k.m > kernel::kMostBlockRows || !k.b_transposed);
}
int64_t scratch_of(const kernel::MlpUp& k) { return scratch_of(k.product({})); }
int64_t scratch_of(const kernel::MlpDownBackward& k) { return scratch_of(k.product({})); }
int64_t scratch_of(const kernel::HeadLoss& k) {
  return expanded_bytes(k.head, k.loss.columns * k.width, k.x);
}
/// For each token and wide head, Hopper keeps a band of the scores.
int64_t scratch_of(const kernel::AttentionBackward& k) {
  constexpr int64_t kBandBytes = 2176;
  if (k.shape.head_size <= 128) return 0;
  return k.batch * k.length * k.shape.heads * std::min(kBandBytes, k.length + 64);
}
/// For each token and value head, the tensor cores keep a share of a chunk's two states, among
/// smaller things.
int64_t scratch_of(const kernel::DeltaRuleBackward& k) {
  constexpr int64_t kBytes = 1600;
  return k.forward.rows.tokens() * k.forward.shape.value_heads * kBytes;
}
template <class Kernel>
int64_t scratch_of(const Kernel& /*k*/) {
  return 0;
}

}  // namespace

void DryRun::run(const kernel::Any& kernel) {
  const int64_t bytes = std::visit([](const auto& k) { return scratch_of(k); }, kernel);
  if (info().is_gpu && bytes > 0) allocate(bytes);
}

}  // namespace backspool
