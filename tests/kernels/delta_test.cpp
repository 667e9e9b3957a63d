// The op table's rows for the gated delta net.
#include "tests/kernels/table.h"

namespace backspool {
namespace {

struct DeltaCase {
  DeltaShape shape;
  int64_t length = 0;
  int64_t longest = 0;  ///< If the rows are packed: of their sequences.
  /// With a cache: each sequence's length, position, and how many it keeps. Singles come first.
  Triples cached;

  std::string name() const {
    return fmt::format("heads {}/{} of {}/{}, length {}, longest {}, {} cached", shape.key_heads,
                       shape.value_heads, shape.key_size, shape.value_size, length, longest,
                       cached.size());
  }
  bool is_small() const { return shape.key_size < 32; }

  kernel::DeltaRows rows(Arrays& a) const {
    if (!cached.empty()) return rows_of_cache(a);
    std::vector<double> positions;
    for (int64_t at = 0, position = 0; at < 2 * length && longest > 0; ++at, ++position) {
      if (at % length == 0 || random_bits(1, at) % longest == 0) position = 0;
      positions.push_back(static_cast<double>(position));
    }
    return {2, length, longest > 0 ? a.holding(DType::int32, positions).as<int32_t>() : nullptr};
  }
  kernel::DeltaRows rows_of_cache(Arrays& a) const {
    const int64_t count = std::ssize(cached);
    kernel::DeltaRows k{.batch = 1, .stride = shape.state_floats() + shape.taps};
    std::vector<int64_t> words(6 * count);
    for (int64_t i = 0; i < count; ++i) {
      const auto [tokens, position, kept] = cached[i];
      std::ranges::copy(std::array{k.length, tokens, position, 4 * count + 2 * i}, &words[4 * i]);
      std::ranges::copy(std::array{count - i, kept}, &words[4 * count + 2 * i]);
      k.length += tokens;
      k.sequences.singles += tokens == 1 ? 1 : 0;
      k.sequences.longest = std::max(k.sequences.longest, tokens);
    }
    k.sequences.count = count;
    k.sequences.table =
        a.holding(DType::int32, {words.begin(), words.end()}).as<kernel::Sequences::Entry>();
    k.states = a.random(kFloat, (count + 1) * k.stride, 0.1).as<float>();
    return k;
  }

  /// Its heads forget over anything from a token to hundreds.
  kernel::DeltaInputs inputs(Arrays& a) const {
    const kernel::DeltaRows own = rows(a);
    return {a.random(own.tokens() * shape.width()),
            a.random(shape.taps * shape.channels(), 0.5),
            a.random(shape.value_heads, 1.5, -3),
            a.random(shape.value_heads),
            a.blank(own.tokens() * shape.channels()),
            a.floats(2 * own.tokens() * shape.value_heads),
            own,
            shape};
  }
  kernel::DeltaRule rule(Arrays& a) const {
    const kernel::DeltaInputs k = inputs(a);
    a.prepare(k);
    return {k.qkv, k.gates, a.blank(k.rows.tokens() * shape.value_width()), k.rows, shape};
  }
  kernel::DeltaGradients gradients(Arrays& a) const {
    const int64_t items = 2 * length * shape.value_heads;
    return {a.random(2 * items * shape.key_size), a.random(items * shape.value_size),
            a.random(kFloat, 2 * items).as<float>()};
  }
  kernel::DeltaRuleBackward rule_backward(Arrays& a) const {
    return {rule(a), a.random(2 * length * shape.value_width()), gradients(a)};
  }
};

const std::vector<DeltaCase>& delta_cases() {
  static const Triples kMixed = {{1, 7, 1},   {1, 0, 1},     {1, 0, 0}, {3, 1, 2},
                                 {30, 9, 11}, {150, 0, 150}, {2, 0, 2}, {73, 2, 73}};
  static const std::vector<DeltaCase> kCases = {
      {{1, 1, 1, 1, 1}, 1},
      {{2, 4, 5, 19, 3}, 70, 9},
      {{1, 2, 16, 72, 4}, 129},
      {{1, 2, 128, 128, 4}, 200, 90},
      {{1, 1, 128, 128, 4}, 192},
      {{1, 2, 136, 200, 8}, 35},
      {{2, 2, 24, 10, 4}, 0, 0, kMixed},
      {{1, 2, 128, 128, 4}, 0, 0, kMixed},
      {{1, 2, 16, 8, 3}, 0, 0, kMixed},
      {{1, 1, 136, 200, 8}, 0, 0, {{1, 9, 1}, {1, 3, 1}}},
      {{1, 2, 128, 128, 4}, 0, 0, {{1, 5, 1}, {1, 2, 1}}}};
  return kCases;
}

TEST_P(Kernels, DeltaInputs) {
  for (const DeltaCase& c : delta_cases()) {
    row(
        c.name(), [&](Arrays& a) { a.check(c.inputs(a), 2); }, c.is_small());
    if (!c.cached.empty()) continue;
    row(
        c.name() + ", backward",
        [&](Arrays& a) {
          const int64_t tokens = 2 * c.length;
          a.check(
              kernel::DeltaInputsBackward{
                  c.inputs(a), c.gradients(a), a.blank(tokens * c.shape.width()),
                  a.gradient(c.shape.taps * c.shape.channels(), c.longest > 0),
                  a.floats(2 * tokens * c.shape.value_heads)},
              4);
        },
        c.is_small());
  }
}

// In chunks, a result has been through the state, T, P and U, each of which is rounded.
TEST_P(Kernels, DeltaRule) {
  for (const DeltaCase& c : delta_cases()) {
    row(
        c.name(), [&](Arrays& a) { a.check(c.rule(a), 8); }, c.is_small());
    if (!c.cached.empty()) continue;
    row(
        c.name() + ", backward", [&](Arrays& a) { a.check(c.rule_backward(a), 16); }, c.is_small());
  }
}

// These have more scans than an H100 has multiprocessors, so none gets warps that only fetch.
TEST_P(Kernels, DeltaRuleOfManyHeads) {
  const DeltaCase wide{{17, 34, 128, 128, 4}, 70}, narrow{{17, 34, 16, 72, 4}, 70};
  row(
      wide.name(), [&](Arrays& a) { a.check(wide.rule(a), 8); }, false);
  row(
      narrow.name(), [&](Arrays& a) { a.check(narrow.rule_backward(a), 16); }, false);
}

TEST_P(Kernels, GatedNorm) {
  for (const DeltaShape& shape : {DeltaShape{1, 3, 2, 5, 1}, DeltaShape{2, 4, 8, 128, 1},
                                  DeltaShape{1, 2, 8, 200, 1}, DeltaShape{1, 1, 8, 250, 1}}) {
    constexpr int64_t kTokens = 11;
    const int64_t count = kTokens * shape.value_width(), wide = kTokens * shape.width();
    row(fmt::format("heads of {}", shape.value_size), [&](Arrays& a) {
      const kernel::GatedNorm k{
          a.random(count), a.random(wide), a.random(shape.value_size), a.blank(count), kTokens,
          shape,           0.01F};
      a.check(k, 2);
      a.check(kernel::GatedNormBackward{k, a.random(count), a.blank(count), a.blank(wide),
                                        a.blank(count)},
              2);
    });
  }
}

}  // namespace
}  // namespace backspool
