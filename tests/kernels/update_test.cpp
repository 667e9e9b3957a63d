// The op table's rows for the optimizers and for top-k gradients.
#include <fmt/format.h>

#include <cmath>

#include "tests/kernels/table.h"

namespace backspool {
namespace {

TEST_P(Kernels, TopK) {
  for (const int64_t n : {1, 37, 100'003}) {
    const int64_t chunk = 9000, chunks = ceil_div(n, chunk);
    row(
        fmt::format("{} elements", n),
        [&](Arrays& a) {
          float* x = a.random(kFloat, n).as<float>();
          for (const auto& [prefix, shift] : {std::pair{0U, 20U}, {0x3f800000U, 10U}}) {
            auto* counts = reinterpret_cast<uint64_t*>(a.ints(2 * kernel::Histogram::kBins, 0, 9));
            a.check(kernel::Histogram{x, counts, n, prefix, shift});
          }
          a.check(kernel::Sparsify{x, a.floats(n), n, 0.5F});
          std::vector<double> starts(chunks);
          for (int64_t c = 0; c < chunks; ++c) starts[c] = static_cast<double>(c * chunk);
          a.check(kernel::Compact{x, a.ints(chunks, -1, 0),
                                  a.holding(DType::int32, starts).as<int32_t>(),
                                  reinterpret_cast<SparseEntry*>(a.ints(2 * n, -1, 0)), n, chunk});
        },
        false);
  }
}

TEST_P(Kernels, Update) {
  for (const UpdateRule rule : {UpdateRule::adamw, UpdateRule::sgd, UpdateRule::adagrad}) {
    for (const auto& [n, norm] :
         {std::pair{1, 0.25}, {37, 9.0}, {20'000, 9.0}, {64, double{INFINITY}}}) {
      row(fmt::format("rule {} on {}", static_cast<int>(rule), n),
          [&, n = n, norm = norm](Arrays& a) {
            const auto floats = [&](double deviation, double mean) {
              return a.random(kFloat, n, deviation, mean).as<float>();
            };
            a.check(kernel::Update{
                rule, a.holding(kFloat, {0.1, 0.9, 0.95, 1e-8, 3, 2, 1}).as<UpdateScalars>(),
                a.holding(kFloat, {norm}).as<float>(), 0.1F, floats(1, 0), floats(1, 0),
                floats(0.1, 1), rule == UpdateRule::adamw ? floats(0.1, 1) : nullptr,
                n > 1 ? a.random(DType::bfloat16, n) : Out(), n, 0.75F});
          });
    }
  }
}

TEST_P(Kernels, Muon) {
  for (const auto& size : Triples{{1, 1, 1}, {7, 5, 9}, {40, 64, 64}, {3, 8200, 8208}}) {
    const int64_t rows = size[0], columns = size[1], stride = size[2], n = rows * columns;
    for (const double norm : {9.0, double{INFINITY}}) {
      const auto patch = [&](Arrays& a) {
        return kernel::MuonPatch{a.holding(kFloat, {0.1, 0, 0, 0, 1, 1, 1}).as<UpdateScalars>(),
                                 a.holding(kFloat, {norm}).as<float>(),
                                 a.random(rows * stride),
                                 rows,
                                 columns,
                                 stride};
      };
      row(fmt::format("momentum of {}", n), [&](Arrays& a) {
        a.check(kernel::MuonMomentum{patch(a), a.random(kFloat, n).as<float>(),
                                     a.random(kFloat, n).as<float>(), 0.9F});
      });
      row(fmt::format("step of {}", n), [&](Arrays& a) {
        a.check(kernel::MuonStep{patch(a), a.random(kFloat, n).as<float>(),
                                 n > 1 ? a.random(DType::bfloat16, n) : Out(), 3, 1.5F, 0.1F});
      });
    }
    for (const double deviation : {3.0, 0.0}) {
      row(fmt::format("rows of {}", n), [&](Arrays& a) {
        a.check(kernel::NormalizeRows{a.random(3 * n, deviation), 3, n, 1e-7F});
      });
    }
  }
}

}  // namespace
}  // namespace backspool
