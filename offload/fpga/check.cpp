#include "offload/fpga/check.h"

#include <algorithm>
#include <cmath>

#include "framework/core/error.h"
#include "framework/core/random.h"
#include "offload/fpga/cards.h"
#include "offload/host/host.h"
#include "optimizers/schedule.h"

namespace backspool::offload {
namespace {

/// Some weights have a gradient and a state that have all but died away.
bool is_faint(int64_t weight) { return weight % 64 == 63; }

/// The record and then the weights, after one update.
std::vector<float> updated_by(Updater& updater, UpdateRule rule, bool is_sparse, int64_t count,
                              DType dtype) {
  const Chunk chunk{.count = count,
                    .arrays = 1 + visit_rule(rule, [](auto of) { return of.kStates; })};
  float* record = updater.record_buffer();
  for (int64_t i = 0; i < chunk.record_floats(); ++i) {
    const float state = is_faint(i % chunk.stride()) ? 1e-39F : unit_float(random_bits(2, i));
    record[i] = i < count ? random_normal(1, i) : state;
  }
  std::vector<float> grads(count), weights(count);
  std::vector<SparseEntry> entries;
  for (uint32_t i = 0; i < count; ++i) {
    grads[i] = is_faint(i) ? 1e-20F : random_normal(3, i);
    if (grads[i] > 1) entries.push_back({i, grads[i]});
  }
  updater.run({rule,
               OptimizerSettings().scalars(3, 0.01),
               9,
               0.1F,
               chunk,
               record,
               is_sparse ? nullptr : grads.data(),
               entries.data(),
               std::ssize(entries),
               {weights.data(), dtype}});
  std::vector<float> result(chunk.record_floats() + count);
  std::copy_n(record, chunk.record_floats(), result.begin());
  convert_on_host({weights.data(), dtype}, {&result[chunk.record_floats()]}, count);
  return result;
}

KernelCheck compare_with_host(const Xclbin& binary, UpdateRule rule, bool is_sparse) {
  KernelCheck check{kernel_name(rule, is_sparse)};
  const Updaters cards = binary.open(check.kernel);
  const auto host = make_host_updater();
  for (const int64_t count : {int64_t{1}, int64_t{17}, int64_t{4097}, Chunk::kMostWeights}) {
    for (const DType dtype : {DType::float32, DType::bfloat16}) {
      const std::vector<float> expected = updated_by(*host, rule, is_sparse, count, dtype);
      for (size_t card = 0; card < cards.size() / 2; ++card) {
        const std::vector<float> got = updated_by(*cards[card], rule, is_sparse, count, dtype);
        for (size_t i = 0; i < got.size(); ++i) {
          if (got[i] == expected[i]) continue;
          const bool is_flushed = got[i] == 0 && std::fpclassify(expected[i]) == FP_SUBNORMAL;
          ++(is_flushed ? check.flushed : check.differences);
        }
      }
    }
  }
  return check;
}

}  // namespace

std::vector<KernelCheck> check_kernels(const std::string& xclbin) {
  const Xclbin binary(xclbin);
  std::vector<KernelCheck> checks;
  for (const bool is_sparse : {false, true}) {
    for (const UpdateRule rule : {UpdateRule::adamw, UpdateRule::sgd, UpdateRule::adagrad}) {
      if (std::ranges::count(binary.kernels(), kernel_name(rule, is_sparse)) > 0)
        checks.push_back(compare_with_host(binary, rule, is_sparse));
    }
  }
  if (checks.empty()) refuse("{} has none of Backspool's kernels", xclbin);
  return checks;
}

}  // namespace backspool::offload
