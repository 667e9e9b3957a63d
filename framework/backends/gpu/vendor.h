#pragma once

#include <functional>
#include <memory>

#include "framework/backends/gpu/gpu.h"

namespace backspool::gpu {

struct AttentionProblem;
struct AttentionGradients;
struct Decode;

/// What only one maker's cards and libraries can do. Each function may return false, having done
/// nothing, and then a portable kernel does the work. This base class always does.
class Vendor {
 public:
  virtual ~Vendor() = default;

  virtual bool run(Gpu& /*gpu*/, const kernel::Matmul& /*k*/) { return false; }
  virtual bool run(Gpu& /*gpu*/, const kernel::BatchedMatmul& /*k*/) { return false; }
  virtual bool run(Gpu& /*gpu*/, const kernel::AdapterUpBackward& /*k*/) { return false; }
  virtual bool run(Gpu& /*gpu*/, const kernel::MlpUp& /*k*/) { return false; }
  virtual bool run(Gpu& /*gpu*/, const kernel::MlpDownBackward& /*k*/) { return false; }
  virtual bool run(Gpu& /*gpu*/, const kernel::HeadLoss& /*k*/) { return false; }
  /// With a cache, it leaves out the sequences of at most `DeltaRows::kMostDrafted` tokens.
  virtual bool run(Gpu& /*gpu*/, const kernel::DeltaRule& /*k*/) { return false; }
  virtual bool run(Gpu& /*gpu*/, const kernel::DeltaRuleBackward& /*k*/) { return false; }
  virtual bool attention(Gpu& /*gpu*/, const AttentionProblem& /*p*/) { return false; }
  virtual bool decode_attention(Gpu& /*gpu*/, const Decode& /*k*/) { return false; }
  virtual bool attention_backward(Gpu& /*gpu*/, const AttentionProblem& /*p*/,
                                  AttentionGradients& /*d*/) {
    return false;
  }
  /// A stable sort of `sort_keys` into `sorted`, by bits 32 to `32 + bits`.
  virtual bool sort(Gpu& /*gpu*/, const uint64_t* /*sort_keys*/, uint64_t* /*sorted*/,
                    int /*count*/, int /*bits*/) {
    return false;
  }
  /// As `Device::capture`. Without graphs, replaying is running the work again.
  virtual std::function<void()> capture(Gpu& /*gpu*/, const std::function<void()>& work) {
    return work;
  }
};

/// For the current device. The plug-in for NVIDIA's cards has it, and no other.
std::unique_ptr<Vendor> make_nvidia_vendor(Gpu& gpu);

}  // namespace backspool::gpu
