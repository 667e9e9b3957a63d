// The op table's rows for LoRA.
#include <cmath>

#include "tests/kernels/table.h"

namespace backspool {
namespace {

struct AdapterCase {
  int64_t rows, inputs, outputs;
  Triples parts;  ///< Each one's first output, its outputs, and its rank in one slot.
  int32_t slots = 1;

  std::string name() const {
    return fmt::format("{} x {} x {}, {} parts, {} slots", rows, outputs, inputs, parts.size(),
                       slots);
  }
  double small() const { return 1 / std::sqrt(static_cast<double>(inputs)); }

  /// An odd number of parts has one scale, and an even number has several.
  kernel::Diagonal up(Arrays& a, DType dtype) const {
    kernel::Diagonal up{.slots = slots};
    for (const auto& [first, count, each] : parts) {
      const auto rank = static_cast<int32_t>(each * slots);
      up.parts[up.count] = {a.random(dtype, count * rank, 0.5 / std::sqrt(each)),
                            static_cast<int32_t>(first),
                            static_cast<int32_t>(count),
                            up.rank,
                            rank,
                            parts.size() % 2 == 1 ? 0.75F : 0.5F + static_cast<float>(up.count)};
      up.rank += rank;
      ++up.count;
    }
    if (slots == 1) return up;
    up.ids = a.ints(rows, -1, slots);
    up.slot_scales = a.random(kFloat, int64_t{up.count} * slots, 0.2, 1).as<float>();
    return up;
  }

  kernel::AdapterDown down(Arrays& a, DType dtype) const {
    const kernel::Diagonal b = up(a, dtype);
    return {a.random(rows * inputs),
            a.random(dtype, b.rank * inputs, small()),
            a.blank(rows * b.rank),
            rows,
            inputs,
            b};
  }

  kernel::AdapterUpBackward up_backward(Arrays& a) const {
    const kernel::Diagonal b = up(a, a.type);
    const In dy = a.random(rows * outputs);
    kernel::AdapterUpBackward k{
        dy, a.random(rows * b.rank), a.blank(rows * b.rank), {}, rows, outputs, b};
    for (int i = 0; i < std::min(b.count, 2); ++i)
      k.dparts[i] = a.gradient(int64_t{b.parts[i].outputs} * b.parts[i].rank, i == rows % 2);
    return k;
  }
};

/// They have gaps before, between and after the parts. Those of whole tiles suit Hopper's kernels,
/// for a few rows and for many.
const std::vector<AdapterCase> kAdapterCases = {
    {1, 5, 2, {{0, 2, 1}}},
    {3, 40, 24, {{3, 5, 3}, {12, 9, 2}}},
    {7, 72, 48, {{0, 24, 8}, {24, 24, 3}}, 3},
    {1, 2120, 384, {{0, 256, 16}, {256, 64, 16}, {320, 64, 16}}},
    {20, 136, 640, {{64, 128, 8}, {384, 64, 72}}},
    {64, 264, 256, {{0, 128, 16}, {128, 128, 16}}, 8},
    {33, 72, 1152, {{0, 64, 24}, {1088, 64, 8}}, 5},
    {150, 48, 96, {{0, 32, 4}, {32, 32, 4}, {64, 32, 4}}},
    {200, 64, 128, {{0, 128, 8}}, 2},
    {600, 72, 656, {{0, 328, 16}, {328, 328, 16}}},
    {520, 136, 512, {{0, 512, 48}}},
    {530, 64, 512, {{128, 128, 8}}, 4}};

TEST_P(Kernels, AdapterForward) {
  for (const AdapterCase& c : kAdapterCases) {
    const auto all = [&](Arrays& a, DType dtype) {
      const kernel::AdapterDown down = c.down(a, dtype);
      a.check(down, 2);
      a.prepare(down);
      const kernel::LowRank term{down.u, down.up};
      const In weight = a.random(c.outputs * c.inputs, c.small());
      a.check(kernel::Matmul{.a = down.x,
                             .b = weight,
                             .bias = a.random(c.outputs),
                             .c = {a.blank(c.rows * c.outputs)},
                             .m = c.rows,
                             .n = c.outputs,
                             .k = c.inputs,
                             .b_transposed = true,
                             .adapter = term},
              3);
      for (const Activation kind : {Activation::gelu_tanh, Activation::swiglu}) {
        const int64_t hidden = c.outputs / inputs_per_output(kind);
        a.check(kernel::MlpUp{down.x, weight, a.random(c.outputs),
                              c.rows > 64 ? a.blank(c.rows * c.outputs) : Out(),
                              a.blank(c.rows * hidden), c.rows, c.inputs, hidden, kind, term},
                6);
      }
    };
    row(
        c.name(), [&](Arrays& a) { all(a, a.type); }, c.rows < 20);
    Arrays beside_floats(device(), kFloat, 0);
    if (c.rows <= 200) all(beside_floats, DType::bfloat16);
  }
}

TEST_P(Kernels, AdapterBackward) {
  for (const AdapterCase& c : kAdapterCases) {
    if (c.slots > 1) continue;
    const auto all = [&](Arrays& a) {
      const kernel::AdapterUpBackward k = c.up_backward(a);
      const kernel::Diagonal& up = k.up;
      a.check(k, 2);

      // The roles of the sizes are swapped here, so that the result is the wide one.
      const int64_t depth = c.inputs, width = c.outputs, count = c.rows * width;
      const In left = a.random(c.rows * depth), weight = a.random(depth * width, c.small());
      const auto term = [&](float rate) {
        const In down = a.random(up.rank * width, 0.5 / std::sqrt(up.rank));
        return kernel::LowRank{a.random(c.rows * up.rank),
                               kernel::Diagonal::whole(down, width, up.rank),
                               true,
                               {{}, {}, c.rows, width, c.rows, 0, width, a.dropout(rate, 1)}};
      };
      for (const int form : {0, 1, 2}) {
        a.check(kernel::Matmul{.a = left,
                               .b = weight,
                               .c = {form == 1 ? a.random(count) : a.blank(count), form == 1},
                               .m = c.rows,
                               .n = width,
                               .k = depth,
                               .adapter = term(form == 2 ? 0.2F : 0)},
                3);
      }
      for (const Activation kind : {Activation::gelu_tanh, Activation::swiglu}) {
        a.check(kernel::MlpDownBackward{.dy = left,
                                        .down_weight = weight,
                                        .pre = a.random(count * inputs_per_output(kind), 2),
                                        .out = a.blank(count),
                                        .rows = c.rows,
                                        .width = depth,
                                        .hidden = width,
                                        .activation = kind,
                                        .adapter = term(kind == Activation::swiglu ? 0 : 0.2F)},
                6);
      }
    };
    row(c.name(), all, c.rows < 20);
  }
  if (!device().info().is_gpu) return;
  // Here a block of NVIDIA's kernel goes round its ring, and parts end within a slab.
  const AdapterCase large{2501, 0, 3000, {{8, 2200, 24}, {2400, 304, 8}, {2704, 264, 32}}};
  row(
      large.name(), [&](Arrays& a) { a.check(large.up_backward(a), 2); }, false);
}

}  // namespace
}  // namespace backspool
