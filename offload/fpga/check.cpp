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

/// The record and then the weights, after one update.
std::vector<float> updated_by(Updater& updater, UpdateRule rule, bool is_sparse, int64_t count,
                              DType dtype) {
  const Chunk chunk{.count = count,
                    .arrays = 1 + visit_rule(rule, [](auto of) { return of.kStates; })};
  float* record = updater.record_buffer();
  for (int64_t i = 0; i < chunk.record_floats(); ++i)
    record[i] = i < count ? random_normal(1, i) : unit_float(random_bits(2, i));
  std::vector<float> grads(count), weights(count);
  std::vector<SparseEntry> entries;
  for (uint32_t i = 0; i < count; ++i) {
    grads[i] = random_normal(3, i);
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

int64_t count_differences(const Updaters& cards, UpdateRule rule, bool is_sparse) {
  const auto host = make_host_updater();
  int64_t differences = 0;
  for (const int64_t count : {int64_t{1}, int64_t{17}, int64_t{4097}, Chunk::kMostWeights}) {
    for (const DType dtype : {DType::float32, DType::bfloat16}) {
      const std::vector<float> expected = updated_by(*host, rule, is_sparse, count, dtype);
      for (size_t card = 0; card < cards.size() / 2; ++card) {
        const std::vector<float> got = updated_by(*cards[card], rule, is_sparse, count, dtype);
        for (size_t i = 0; i < got.size(); ++i) differences += got[i] != expected[i] ? 1 : 0;
      }
    }
  }
  return differences;
}

}  // namespace

std::vector<KernelCheck> check_kernels(const std::string& xclbin) {
  const Xclbin binary(xclbin);
  std::vector<KernelCheck> checks;
  for (const bool is_sparse : {false, true}) {
    for (const UpdateRule rule : {UpdateRule::adamw, UpdateRule::sgd, UpdateRule::adagrad}) {
      const std::string kernel = kernel_name(rule, is_sparse);
      if (std::ranges::count(binary.kernels(), kernel) == 0) continue;
      checks.push_back({kernel, count_differences(binary.open(kernel), rule, is_sparse)});
    }
  }
  if (checks.empty()) refuse("{} has none of Backspool's kernels", xclbin);
  return checks;
}

}  // namespace backspool::offload
