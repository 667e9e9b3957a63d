// The op table's rows for the optimizers and for top-k gradients.
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "framework/backends/backend.h"
#include "framework/core/range.h"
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

constexpr DType kNarrow = DType::bfloat16;

TEST_P(Kernels, Update) {
  for (const UpdateRule rule : {UpdateRule::adamw, UpdateRule::sgd, UpdateRule::adagrad}) {
    for (const auto& [n, norm] :
         {std::pair{1, 0.25}, {37, 9.0}, {20'000, 9.0}, {64, double{INFINITY}}}) {
      for (const DType state : {kFloat, kNarrow}) {
        row(fmt::format("rule {} on {} of {}", static_cast<int>(rule), n, name_of(state)),
            [&, n = n, norm = norm](Arrays& a) {
              a.check(
                  kernel::Update{
                      rule,
                      a.holding(kFloat, {0.1, 0.9, 0.95, 1e-8, 3, 2, 1, 0}).as<UpdateScalars>(),
                      a.holding(kFloat, {norm}).as<float>(), 0.1F, a.random(state, n),
                      a.random(state, n), a.random(state, n, 0.1, 1),
                      rule == UpdateRule::adamw ? a.random(state, n, 0.1, 1) : Out(),
                      n > 1 && state == kFloat ? a.random(kNarrow, n) : Out(), n, 0.75F, 5},
                  state == kFloat ? 1 : kStochastic);
            });
      }
    }
  }
}

double mean_of(const Tensor& x) {
  const std::vector<float> values = x.to_floats();
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

Tensor on_device(Device& device, const UpdateScalars& scalars) {
  Tensor words = Tensor::empty(device, {sizeof(scalars) / sizeof(float)});
  words.upload(&scalars);
  return words;
}

// Each step is 1/39 of the gap between neighbours, so rounding to nearest would never move.
TEST_P(Kernels, SmallStepsAddUpInBfloat16) {
  constexpr int64_t kCount = 4096, kSteps = 200;
  const auto full = [&](float value) { return Tensor::full(device(), {kCount}, value, kNarrow); };
  const Tensor norm = Tensor::full(device(), {}, 1), grads = full(1),
               ones = Tensor::full(device(), {kCount}, 1);
  const Tensor weights = full(1), mean = full(1), square = full(4);
  const Tensor muon_weights = full(1), momentum = full(2), direction = ones.clone();
  for (int64_t step = 0; step < kSteps; ++step) {
    const Tensor scalars =
        on_device(device(), {.learning_rate = 1e-4F,
                             .beta1 = 0.9F,
                             .beta2 = 0.9999F,
                             .rounding_key = static_cast<uint32_t>(random_bits(1, step))});
    launch(device(), kernel::Update{.scalars = scalars.data<UpdateScalars>(),
                                    .squared_norm = norm.data<float>(),
                                    .grads = grads,
                                    .weights = weights,
                                    .state1 = mean,
                                    .state2 = square,
                                    .count = kCount});
    kernel::MuonPatch patch{
        scalars.data<UpdateScalars>(), norm.data<float>(), direction, 4, kCount / 4, kCount / 4};
    launch(device(), kernel::MuonMomentum{patch, grads, momentum, 0.9999F});
    patch.direction = ones;
    launch(device(), kernel::MuonStep{patch, muon_weights});
  }
  // The bounds are about four deviations of each mean.
  const double faded = std::pow(0.9999, kSteps);
  EXPECT_NEAR(mean_of(square), 1 + 3 * faded, 2e-3);
  EXPECT_NEAR(mean_of(weights), 1 - kSteps * 1e-4 / std::sqrt(2.5 + 1.5 * faded), 4e-4);
  EXPECT_NEAR(mean_of(momentum), 1 + faded, 8e-4);
  EXPECT_NEAR(mean_of(muon_weights), 1 - kSteps * 1e-4, 6e-4);
  // Every weight moves, and not just a lucky few: they spread as independent draws do.
  const std::vector<float> each = muon_weights.to_floats();
  EXPECT_LT(std::ranges::count(each, 1.0F), kCount / 50);
  EXPECT_GT(std::ranges::min(each), 0.92F);
}

// Offloading rests on this: the host and a GPU round alike, however the weights are cut up.
TEST_P(Kernels, StochasticRoundingFollowsItsCounter) {
  constexpr int64_t kCount = 20'000;
  const UpdateScalars scalars{0.01F, 0.9F, 0.95F, 1e-8F, 3, 2, 0, 0xfffffff0U};
  const auto drawn = [&](uint64_t key) {
    std::vector<float> values(kCount);
    for (int64_t i = 0; i < kCount; ++i) values[i] = unit_float(random_bits(key, i));
    return Tensor::from_floats(device(), {kCount}, values, kNarrow);
  };
  const Tensor grads = drawn(0), weights = drawn(1), mean = drawn(2), square = drawn(3);
  std::vector<float> g = grads.to_floats(), w = weights.to_floats(), m = mean.to_floats(),
                     s = square.to_floats();
  for (uint32_t i = 0; i < kCount; ++i) {
    AdamWRule::apply(scalars, 0.1F, g[i], w[i], m[i], s[i]);
    const Rounding rounding(scalars.rounding_key + 7 + i);
    w[i] = rounding.of_weight(w[i]);
    m[i] = rounding.of_state(m[i]);
    s[i] = rounding.of_state(s[i]);
  }
  const Tensor words = on_device(device(), scalars), norm = Tensor::full(device(), {}, 1);
  for (const Range part : {Range{0, 16'000}, Range{16'000, 16'003}, Range{16'003, kCount}}) {
    const auto of = [&](const Tensor& x) { return x.view(part.first, {part.count()}); };
    launch(device(), kernel::Update{UpdateRule::adamw,
                                    words.data<UpdateScalars>(),
                                    norm.data<float>(),
                                    0.1F,
                                    of(grads),
                                    of(weights),
                                    of(mean),
                                    of(square),
                                    {},
                                    part.count(),
                                    1,
                                    static_cast<uint32_t>(7 + part.first)});
  }
  EXPECT_TRUE(weights.to_floats() == w);
  EXPECT_TRUE(mean.to_floats() == m);
  EXPECT_TRUE(square.to_floats() == s);
}

TEST_P(Kernels, Accumulate) {
  for (const int64_t n : {1, 37, 20'000}) {
    row(fmt::format("{} terms", n), [&](Arrays& a) {
      a.check(kernel::Accumulate{a.random(n), a.random(kNarrow, n), n}, kStochastic);
    });
  }
  // Terms that rounding to nearest would drop, and then one that must not be lost.
  constexpr int64_t kCount = 4096;
  const Tensor sums = Tensor::full(device(), {kCount}, 1, kNarrow);
  for (int step = 1; step <= 200; ++step) {
    const Tensor terms = Tensor::full(device(), {kCount}, 1e-5F * static_cast<float>(step));
    launch(device(), kernel::Accumulate{terms, sums, kCount});
  }
  EXPECT_NEAR(mean_of(sums), 1.201, 2.5e-3);
  // A term that recurs is rounded now up and now down, so each sum stays near, and not only their
  // mean.
  const Tensor repeated = Tensor::full(device(), {kCount}, 1, kNarrow),
               same = Tensor::full(device(), {kCount}, 0.011F);
  for (int step = 0; step < 80; ++step)
    launch(device(), kernel::Accumulate{same, repeated, kCount});
  EXPECT_TRUE(std::ranges::all_of(repeated.to_floats(),
                                  [](float x) { return std::abs(x - 1.88F) < 0.2F; }));
  const Tensor faults = Tensor::full(device(), {kCount}, std::bit_cast<float>(0x7fffffffU));
  launch(device(), kernel::Accumulate{faults, sums, kCount});
  EXPECT_TRUE(std::ranges::all_of(sums.to_floats(), [](float x) { return std::isnan(x); }));
}

TEST_P(Kernels, Muon) {
  for (const auto& size : Triples{{1, 1, 1}, {7, 5, 9}, {40, 64, 64}, {3, 8200, 8208}}) {
    const int64_t rows = size[0], columns = size[1], stride = size[2], n = rows * columns;
    for (const double norm : {9.0, double{INFINITY}}) {
      const auto patch = [&](Arrays& a) {
        return kernel::MuonPatch{a.holding(kFloat, {0.1, 0, 0, 0, 1, 1, 1, 0}).as<UpdateScalars>(),
                                 a.holding(kFloat, {norm}).as<float>(),
                                 a.random(rows * stride),
                                 rows,
                                 columns,
                                 stride};
      };
      for (const DType state : {kFloat, kNarrow}) {
        const double roundings = state == kFloat ? 1 : kStochastic;
        row(fmt::format("momentum of {} in {}", n, name_of(state)), [&](Arrays& a) {
          a.check(kernel::MuonMomentum{patch(a), a.random(state, n), a.random(state, n), 0.9F},
                  roundings);
        });
        row(fmt::format("step of {} in {}", n, name_of(state)), [&](Arrays& a) {
          a.check(kernel::MuonStep{patch(a), a.random(state, n),
                                   n > 1 && state == kFloat ? a.random(kNarrow, n) : Out(), 3, 1.5F,
                                   0.1F},
                  roundings);
        });
      }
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
