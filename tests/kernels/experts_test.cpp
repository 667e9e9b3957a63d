// The op table's rows for a mixture of experts: routing, grouped products, and combining.
#include <cmath>

#include "tests/kernels/block_matrix.h"
#include "tests/kernels/table.h"

namespace backspool {
namespace {

struct RouteCase {
  int64_t tokens, experts, used, multiple = 1;
  bool is_shared = false;  ///< Then it has a third of the experts, and all that is optional.

  std::string name() const { return fmt::format("{} tokens, {} of {}", tokens, used, experts); }

  kernel::Route route(Arrays& a) const {
    kernel::Route k{.logits = a.random(tokens * experts, 2),
                    .scales = is_shared ? a.random(experts, 0.2, 1) : Out(),
                    .choices = a.ints(tokens * used, 0, 9),
                    .weights = a.floats(tokens * used),
                    .slots = a.ints(tokens * used, 0, 9),
                    .loads = is_shared ? a.floats(2 * tokens * experts) : nullptr,
                    .real = is_shared ? a.ints(tokens, 0, 3) : nullptr,
                    .tokens = tokens,
                    .experts = experts,
                    .used = used,
                    .first_held = is_shared ? experts / 3 : 0,
                    .held = is_shared ? experts / 3 : experts,
                    .multiple = multiple,
                    .normalizes = experts % 2 == 0};
    k.slot_tokens = a.ints(k.capacity(), 0, 9);
    k.offsets = a.ints(k.held + 1, 0, 9);
    return k;
  }
  kernel::Route routed(Arrays& a) const {
    const kernel::Route k = route(a);
    a.prepare(k);
    return k;
  }
};

constexpr std::array<RouteCase, 7> kRouteCases = {{{1, 1, 1},
                                                   {1, 128, 8},
                                                   {32, 33, 32},
                                                   {5, 7, 3, 1, true},
                                                   {3, 300, 4, 1, true},
                                                   {70, 6, 2, 64},
                                                   {600, 24, 5, 64, true}}};

TEST_P(Kernels, Route) {
  for (const RouteCase& c : kRouteCases) {
    row(c.name(), [&](Arrays& a) { a.check(c.route(a)); });
    row(c.name() + ", backward", [&](Arrays& a) {
      const kernel::Route k = c.routed(a);
      a.check(kernel::RouteBackward{k, a.random(kFloat, k.capacity()).as<float>(),
                                    c.is_shared ? a.random(kFloat, c.experts).as<float>() : nullptr,
                                    a.blank(c.tokens * c.experts),
                                    c.is_shared ? a.floats(c.tokens * c.experts) : nullptr},
              c.experts > 1 ? 2 : 1);
    });
  }
  row("balance", [&](Arrays& a) {
    a.check(kernel::Balance{
        a.holding(kFloat, {3, 1, 4, 2, 1, 1, 0, 0, 0, 0, 0, 0, 0, 4, 4, 0.5, 1.5, 2}).as<float>(),
        a.holding(kFloat, {0.25}).as<float>(), a.floats(3), a.random(kFloat, 2).as<float>(), 3, 3,
        2, 0.5, 7});
  });
}

TEST_P(Kernels, Combine) {
  for (const RouteCase& c : kRouteCases) {
    const int64_t width = c.tokens % 2 == 0 ? 21 : 264;
    row(c.name(), [&](Arrays& a) {
      const kernel::Route k = c.routed(a);
      a.check(kernel::Combine{a.random(k.capacity() * width), k.slots,
                              c.is_shared ? nullptr : k.weights, a.blank(c.tokens * width),
                              c.tokens, c.used, width});
    });
    row(c.name() + ", backward", [&](Arrays& a) {
      const kernel::Route k = c.routed(a);
      a.check(kernel::CombineBackward{k, a.random(c.tokens * width), a.random(k.capacity() * width),
                                      a.floats(k.capacity()), width});
    });
  }
}

struct GroupsCase {
  std::vector<double> offsets;
  int64_t rows, outputs, inputs;
  int32_t multiple = 1;

  int64_t count() const { return std::ssize(offsets) - 1; }
  double deviation() const { return 1 / std::sqrt(static_cast<double>(inputs)); }
  std::string name(const char* what) const {
    return fmt::format("{}: {} rows in {} groups, {} x {}", what, rows, count(), outputs, inputs);
  }
  kernel::Groups groups(Arrays& a) const {
    return {a.holding(DType::int32, offsets).as<int32_t>(), static_cast<int32_t>(count()),
            multiple};
  }
  kernel::Matmul product(Arrays& a, In weights, bool is_forward) const {
    return {.a = a.random(rows * inputs),
            .b = weights ? weights : a.random(count() * outputs * inputs, deviation()),
            .bias = is_forward ? a.random(count() * outputs) : Out(),
            .c = {a.blank(rows * outputs)},
            .m = rows,
            .n = outputs,
            .k = inputs,
            .b_transposed = is_forward,
            .groups = groups(a)};
  }
  /// Its gates and values together are the outputs.
  kernel::MlpUp up(Arrays& a, In weights, Activation kind, bool keeps) const {
    const kernel::Matmul k = product(a, weights, true);
    return {k.a,
            k.b,
            k.bias,
            keeps ? Out(k.c) : Out(),
            a.blank(rows * outputs / 2),
            rows,
            inputs,
            outputs / 2,
            kind,
            {},
            k.groups};
  }
};

/// Few rows and many, with empty groups, and with rows past the last.
std::vector<GroupsCase> groups_cases(bool has_gpu) {
  std::vector<double> sparse(71, 1);
  std::fill(sparse.begin(), sparse.begin() + 9, 0);
  std::fill(sparse.begin() + 66, sparse.end(), 3);
  std::vector<GroupsCase> cases = {{{0, 0, 2, 3, 3, 8, 9, 11}, 12, 10, 7},
                                   {sparse, 3, 32, 64},
                                   {{0, 1, 1, 37, 46}, 48, 64, 1600},
                                   {{0, 150, 150, 153, 190}, 200, 144, 72}};
  if (has_gpu) cases.push_back({{0, 64, 64, 448, 640, 640}, 704, 544, 320, 64});
  return cases;
}

TEST_P(Kernels, GroupedProducts) {
  for (const GroupsCase& c : groups_cases(device().info().is_gpu)) {
    const bool is_small = c.inputs < 100;
    for (const bool flag : {true, false}) {
      row(
          c.name("product"), [&](Arrays& a) { a.check(c.product(a, {}, flag), 2); }, is_small);
      row(
          c.name("with an adapter"),
          [&](Arrays& a) {
            constexpr int64_t kRank = 8;
            kernel::Matmul k = c.product(a, {}, flag);
            const In stack = a.random(c.count() * c.outputs * kRank, 0.3);
            k.adapter = {a.random(c.rows * kRank), kernel::Diagonal::whole(stack, c.outputs, kRank),
                         !flag};
            a.check(k, 3);
          },
          false);
      for (const bool is_float32 : {true, false}) {
        row(
            c.name("weight gradient"),
            [&](Arrays& a) {
              const int64_t all = c.count() * c.outputs * c.inputs;
              a.check(kernel::Matmul{.a = a.random(c.rows * c.outputs),
                                     .b = a.random(c.rows * c.inputs),
                                     .c = is_float32 ? a.gradient(all, flag) : Target{a.blank(all)},
                                     .m = c.outputs,
                                     .n = c.inputs,
                                     .k = c.rows,
                                     .a_transposed = true,
                                     .groups = c.groups(a)});
            },
            false);
      }
      const Activation kind = flag ? Activation::swiglu : Activation::clamped_swiglu;
      row(
          c.name("up"), [&](Arrays& a) { a.check(c.up(a, {}, kind, flag), 4); }, is_small);
      row(
          c.name("down backward"),
          [&](Arrays& a) {
            const kernel::Matmul k = c.product(a, {}, false);
            a.check(kernel::MlpDownBackward{k.a,
                                            k.b,
                                            a.random(2 * c.rows * c.outputs, 4),
                                            k.c,
                                            a.gradient(2 * c.count() * c.outputs, flag),
                                            c.rows,
                                            c.inputs,
                                            c.outputs,
                                            kind,
                                            {},
                                            k.groups},
                    4);
          },
          false);
    }
  }
}

// As when a large batch decodes. There are so many tiles that each warp of a GPU takes its own.
TEST_P(Kernels, GroupedProductsOfManyThinGroups) {
  std::vector<double> offsets = {0};
  while (offsets.size() <= 120)
    offsets.push_back(offsets.back() + (offsets.size() % 7 == 0 ? 19 : 1));
  const GroupsCase c{offsets, 430, 1040, 64};
  row(
      c.name("product"), [&](Arrays& a) { a.check(c.product(a, {}, true), 2); }, false);
  row(
      c.name("up"), [&](Arrays& a) { a.check(c.up(a, {}, Activation::clamped_swiglu, false), 4); },
      false);
}

// A CPU rounds the other operand of integer blocks, so only MXFP4 is exact there.
TEST_P(Kernels, GroupedProductsOfBlocks) {
  const bool is_gpu = device().info().is_gpu;
  for (const GroupsCase& c : groups_cases(is_gpu)) {
    for (const DType dtype : {DType::mxfp4, DType::q4_0, DType::q8_0}) {
      if (c.inputs % 64 != 0 || (!is_gpu && dtype != DType::mxfp4)) continue;
      for (const bool is_interleaved : {true, false}) {
        row(
            c.name(name_of(dtype).data()),
            [&](Arrays& a) {
              const BlockMatrix weights(device(), a, {dtype, is_interleaved}, c.count() * c.outputs,
                                        c.inputs, true);
              const kernel::Matmul plain = c.product(a, weights.floats, true);
              kernel::Matmul k = plain;
              k.b = weights.blocks;
              a.check(k, plain, 2);
              kernel::MlpUp plain_up = c.up(a, weights.floats, Activation::clamped_swiglu, false);
              // Many rows take the floats' path, which rounds the product first, as transformers
              // does. A bias or `value + 1` could cancel all of it but that rounding.
              if (c.rows >= 512) {
                plain_up.bias = {};
                plain_up.activation = Activation::swiglu;
              }
              kernel::MlpUp up = plain_up;
              up.weight = weights.blocks;
              a.check(up, plain_up, 4);
            },
            false);
      }
    }
  }
}

}  // namespace
}  // namespace backspool
