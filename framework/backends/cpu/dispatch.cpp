// Highway compiles this file once for each instruction set, and with it the kernels in the
// -inl.h files, which is why those have no include guards and include nothing themselves.
#include "framework/backends/cpu/dispatch.h"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <functional>
#include <limits>
#include <numbers>
#include <numeric>
#include <span>
#include <string_view>
#include <vector>

#include "framework/backends/cpu/panels/engine.h"
#include "framework/backends/cpu/sampling.h"
#include "framework/backends/cpu/scratch.h"
#include "framework/core/blocks.h"
#include "framework/core/error.h"
#include "framework/core/half.h"
#include "framework/core/range.h"

// The kernels need vectors whose width is known when compiling, which SVE's is not.
#define HWY_DISABLED_TARGETS \
  (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL | HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "framework/backends/cpu/dispatch.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace backspool::cpu::HWY_NAMESPACE {

// Each file uses those before it.
// clang-format off
#include "framework/backends/cpu/vectors-inl.h"
#include "framework/backends/cpu/elementwise-inl.h"
#include "framework/backends/cpu/sums-inl.h"
#include "framework/backends/cpu/embedding-inl.h"
#include "framework/backends/cpu/update-inl.h"
#include "framework/backends/cpu/microkernels-inl.h"
#include "framework/backends/cpu/panels/product-inl.h"
#include "framework/backends/cpu/widening-inl.h"
#include "framework/backends/cpu/matmul-inl.h"
#include "framework/backends/cpu/adapter-inl.h"
#include "framework/backends/cpu/softmax-inl.h"
#include "framework/backends/cpu/mlp-inl.h"
#include "framework/backends/cpu/experts-inl.h"
#include "framework/backends/cpu/float8-inl.h"
#include "framework/backends/cpu/norm-inl.h"
#include "framework/backends/cpu/head_norm-inl.h"
#include "framework/backends/cpu/attention-inl.h"
#include "framework/backends/cpu/attention_backward-inl.h"
#include "framework/backends/cpu/delta_inputs-inl.h"
#include "framework/backends/cpu/delta_rule-inl.h"
#include "framework/backends/cpu/delta_backward-inl.h"
#include "framework/backends/cpu/generation-inl.h"
#include "framework/backends/cpu/sparse-inl.h"
#include "framework/backends/cpu/muon-inl.h"
// clang-format on

void run_any(const kernel::Any& kernel) {
  std::visit([](const auto& arguments) { run(arguments); }, kernel);
}

const char* target_name() {
  return HWY_TARGET == HWY_AVX3 ? "AVX-512" : hwy::TargetName(HWY_TARGET);
}

}  // namespace backspool::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace backspool::cpu {

HWY_EXPORT(run_any);
HWY_EXPORT(target_name);

void run_kernel(const kernel::Any& kernel) {
  // An offloaded update gets here without opening the CPU as a device.
  [[maybe_unused]] static const std::string chosen = instruction_set();
  HWY_DYNAMIC_DISPATCH(run_any)(kernel);
}

std::string instruction_set() {
  const panels::Engine& engine = panels::choose_engine();
  if (engine.name == "avx2" || engine.name == "avx-vnni") hwy::DisableTargets(HWY_AVX3);
  if (engine.name == "none") hwy::DisableTargets(HWY_AVX3 | HWY_AVX2);
  const std::string name = HWY_DYNAMIC_DISPATCH(target_name)();
  return engine.extra.empty() ? name : fmt::format("{} with {}", name, engine.extra);
}

}  // namespace backspool::cpu
#endif
