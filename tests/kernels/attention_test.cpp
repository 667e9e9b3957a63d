#include <cmath>
#include <numeric>

#include "framework/backends/backend.h"
#include "tests/kernels/table.h"

namespace backspool {
namespace {

kernel::HeadNorm random_norm(Arrays& a, const AttentionShape& shape) {
  const float offset = shape.heads % 2 == 1 ? 1 : 0;
  return {a.random(shape.head_size, 0.2, 1 - offset),
          a.random(shape.head_size, 0.2, 1 - offset),
          0.01F,
          {},
          offset,
          shape.heads % 3 != 0 && shape.head_size != 64};
}

struct AttentionCase {
  int64_t length;
  AttentionShape shape;
  bool rotates = false;
  float dropout = 0;
  bool norms = false;
  int64_t longest = 0;  ///< If the rows are packed: of their sequences.
  double deviation = 1;

  std::string name() const {
    return fmt::format(
        "length {}, heads {}/{} of {}, window {}, rotates {}, dropout {}, norms {}, "
        "longest {}",
        length, shape.heads, shape.kv_heads, shape.head_size, shape.window, rotates, dropout, norms,
        longest);
  }

  kernel::Packing packing(Arrays& a, int64_t batch) const {
    std::vector<double> positions, following;
    for (int64_t at = 0; at < batch * length;) {
      const auto drawn = static_cast<int64_t>(random_bits(longest, at) % longest);
      const int64_t count = std::min(drawn + 1, length - at % length);
      for (int64_t i = 0; i < count; ++i, ++at) {
        positions.push_back(static_cast<double>(i));
        following.push_back(static_cast<double>(count - 1 - i));
      }
    }
    return {a.holding(DType::int32, positions).as<int32_t>(),
            a.holding(DType::int32, following).as<int32_t>()};
  }

  kernel::Attention forward(Arrays& a, int64_t batch = 2) const {
    std::vector<double> frequencies(shape.head_size / 2);
    for (size_t i = 0; i < frequencies.size(); ++i) frequencies[i] = std::pow(0.7, i);
    kernel::Attention k{
        .qkv = a.random(batch * length * shape.qkv_width(), deviation),
        .out = a.blank(batch * length * shape.query_width()),
        .log_sum_exp = a.floats(batch * shape.heads * length),
        .frequencies = rotates ? a.holding(kFloat, frequencies).as<float>() : nullptr,
        .batch = batch,
        .length = length,
        .shape = shape,
        .dropout = a.dropout(dropout, batch)};
    if (norms) k.norm = random_norm(a, shape);
    if (norms) k.norm.inputs = a.blank(batch * length * k.norm.width(shape));
    if (longest > 0) k.packing = packing(a, batch);
    if (shape.window > 0) k.sinks = a.random(shape.heads, 2, 2);
    return k;
  }

  kernel::AttentionBackward backward(Arrays& a, int64_t batch = 2) const {
    const kernel::Attention f = forward(a, batch);
    a.prepare(f);
    return {f.qkv,
            f.out,
            f.log_sum_exp,
            f.frequencies,
            a.random(batch * length * shape.query_width()),
            a.blank(batch * length * shape.qkv_width()),
            batch,
            length,
            shape,
            f.dropout,
            shape.head_size == 24 ? Target() : a.gradient(shape.qkv_width(), length % 2 == 1),
            f.packing};
  }
};

std::vector<AttentionCase> training_cases(bool has_gpu) {
  std::vector<AttentionCase> cases = {{1, {1, 1, 8}},
                                      {64, {2, 2, 16}, true},
                                      {129, {4, 2, 32}, true, 0.2F},
                                      {400, {3, 1, 64}, true},
                                      {300, {2, 1, 64, 70}},
                                      {40, {2, 2, 64}},
                                      {150, {2, 1, 64, 0, 0.03F}, true},
                                      {700, {1, 1, 64, 290}},
                                      {257, {2, 2, 64}, false, 0.2F},
                                      {330, {1, 1, 16, 5}},
                                      {200, {2, 1, 128, 130}, true, 0.1F},
                                      {33, {2, 1, 5}, false, 0.3F},
                                      {70, {2, 2, 6, 9}, true},
                                      {45, {2, 1, 160}, true},
                                      {500, {2, 1, 64}, true, 0, false, 300},
                                      {333, {1, 1, 128, 90}, true, 0.1F, false, 200},
                                      {200, {2, 2, 24}, true, 0, false, 3},
                                      {50, {2, 1, 5}, false, 0, false, 20}};
  if (has_gpu) {
    cases.insert(cases.end(), {{450, {3, 1, 128}, true},
                               {600, {2, 1, 128, 200}, true, 0, false, 400},
                               {300, {2, 1, 256}, true},
                               {330, {2, 2, 256, 70}, true, 0.1F, false, 250},
                               {200, {2, 1, 512}, true},
                               {260, {1, 1, 328, 100}, false, 0.1F, false, 150},
                               {20, {1, 1, 520}}});
  }
  for (int64_t size = 8; size <= 128; size += 8)
    cases.push_back({61 + size / 4, {2, 1, size}, size % 16 == 8 || size == 48});
  return cases;
}

TEST_P(Kernels, SinksBackward) {
  const AttentionCase c{70, {6, 2, 24, 9}};
  row(c.name(), [&](Arrays& a) {
    const kernel::Attention f = c.forward(a);
    a.prepare(f);
    a.check(kernel::SinksBackward{f.sinks, f.out, a.random(2 * c.length * c.shape.query_width()),
                                  f.log_sum_exp, a.gradient(c.shape.heads, true), 2, c.length,
                                  c.shape});
  });
}

TEST_P(Kernels, Attention) {
  for (const AttentionCase& c : training_cases(device().info().is_gpu))
    row(
        c.name(), [&](Arrays& a) { a.check(c.forward(a), 4); }, c.length < 65);
}

// The tensor cores' running maximum rises only for a score far above it.
TEST_P(Kernels, AttentionWithScoresFarApart) {
  if (!device().info().is_gpu) GTEST_SKIP() << "it is for bfloat16";
  for (const int64_t size : {64, 128, 256}) {
    Arrays a(device(), DType::bfloat16, 0);
    a.check(AttentionCase{.length = 300, .shape = {1, 1, size}, .deviation = 4}.forward(a, 1), 4);
  }
}

TEST_P(Kernels, AttentionBackward) {
  for (const AttentionCase& c : training_cases(device().info().is_gpu))
    row(
        c.name(), [&](Arrays& a) { a.check(c.backward(a), 8); }, c.length < 65);
}

TEST_P(Kernels, AttentionBackwardOfWideHeadsInChunks) {
  if (!device().info().is_gpu) GTEST_SKIP() << "only a GPU goes in chunks";
  for (const AttentionCase& c : {AttentionCase{2400, {1, 1, 264}, true},
                                 AttentionCase{3300, {1, 1, 136, 1500}, false, 0, false, 9000}}) {
    Arrays a(device(), DType::bfloat16, 0);
    // The typical gradient of so long a row is half that of the others, and its first are no
    // smaller.
    a.check(c.backward(a, 1), 16);
  }
}

/// The whole batch is several times the work that a GPU's blocks take at once.
void check_gradients_in_any_batch(Device& device, const AttentionShape& shape) {
  constexpr int64_t kBatch = 67, kLength = 400;
  const auto random = [&](int64_t width, uint64_t key) {
    Tensor all = Tensor::empty(device, {kBatch, kLength * width}, DType::bfloat16);
    launch(device, kernel::FillNormal{all, all.count(), 1, key});
    return all;
  };
  const Tensor qkv = random(shape.qkv_width(), 1), dout = random(shape.query_width(), 2);
  const auto gradient = [&](int64_t first, int64_t batch) {
    const Tensor own = qkv.view_rows(first, batch), own_dout = dout.view_rows(first, batch);
    Tensor out = own_dout.empty_like(), dqkv = own.empty_like();
    const Tensor statistics = Tensor::empty(device, {batch, shape.heads, kLength});
    auto* const lse = statistics.data<float>();
    launch(device, kernel::Attention{.qkv = own,
                                     .out = out,
                                     .log_sum_exp = lse,
                                     .batch = batch,
                                     .length = kLength,
                                     .shape = shape});
    launch(device, kernel::AttentionBackward{own, out, lse, nullptr, own_dout, dqkv, batch, kLength,
                                             shape});
    return dqkv;
  };
  const Tensor all = gradient(0, kBatch);
  for (int64_t i = 0; i < kBatch; i += 11)
    EXPECT_TRUE(gradient(i, 1).to_floats() == all.view_rows(i, 1).to_floats()) << i;
}

TEST_P(Kernels, AttentionGivesASequenceTheSameGradientInAnyBatch) {
  if (!device().info().is_gpu) GTEST_SKIP() << "it is too large for a CPU";
  for (const AttentionShape& shape :
       std::vector<AttentionShape>{{10, 5, 64}, {6, 3, 128}, {4, 2, 256}})
    check_gradients_in_any_batch(device(), shape);
}

/// Sequences as pairs of how many new tokens each has, and how many cached. Their pages are
/// shuffled, and hold NaN wherever they hold no token, or only tokens that a window has left
/// behind.
void check_with_cache(Arrays& a, const AttentionShape& shape, bool norms,
                      const std::vector<std::pair<int, int>>& sequences) {
  const int page_size = 64;
  kernel::Sequences all{.count = std::ssize(sequences)};
  int tokens = 0, pages = 1;
  for (const auto& [length, cached] : sequences) {
    all.singles += length == 1 && all.singles == tokens ? 1 : 0;
    all.longest = std::max<int64_t>(all.longest, length);
    all.context = std::max<int64_t>(all.context, cached + length + cached % 2 * 900);
    tokens += length;
    pages += static_cast<int>(ceil_div(cached + length, page_size));
  }
  const bool rotates = shape.head_size % 2 == 0 && shape.head_size != 8;
  kernel::Attention k = AttentionCase{tokens, shape, rotates}.forward(a, 1);
  if (norms) k.norm = random_norm(a, shape);

  std::vector<int> order(pages);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [](int page) { return random_bits(7, page); });
  std::vector<double> table(4 * all.count), filled(pages);
  for (int i = 0, first = 0; i < all.count; first += sequences[i++].first) {
    const auto [length, cached] = sequences[i];
    std::ranges::copy(std::array{first, length, cached, int(table.size())}, &table[size_t{4} * i]);
    for (int at = 0; at < cached + length; at += page_size, order.pop_back()) {
      table.push_back(order.back());
      const int64_t oldest = shape.window > 0 ? cached + 1 - shape.window : 0;
      filled[order.back()] = at < oldest / 128 * 128 ? 0 : cached - at;
    }
  }
  k.page_size = page_size;
  k.page_gap = shape.heads == 2 ? page_size * (shape.head_size + 8) : 0;
  for (Out* cache : {&k.key_cache, &k.value_cache}) {
    std::vector<double> held(pages * k.page_stride(), NAN);
    for (int64_t i = 0; i < std::ssize(held); ++i) {
      const int64_t row = i % k.page_stride() / shape.head_size;
      const bool is_gap = row >= shape.kv_heads * page_size;
      if (is_gap || int(row % page_size) < filled[i / k.page_stride()])
        held[i] = random_normal(cache == &k.key_cache ? 3 : 4, i);
    }
    *cache = a.holding(a.type, held);
  }
  all.table = a.holding(DType::int32, table).as<kernel::Sequences::Entry>();
  k.sequences = all;
  k.pages = pages;
  k.log_sum_exp = nullptr;
  a.check(k, 4);
}

TEST_P(Kernels, AttentionWithACache) {
  const std::vector<std::vector<std::pair<int, int>>> batches = {
      {{1, 0}},
      {{1, 1501}},
      {{7, 0}, {1, 37}},
      {{1, 63}, {1, 64}, {1, 0}, {1, 15}, {1, 16}, {1, 256}, {1, 700}, {1, 37}},
      {{1, 127}, {1, 5}, {1, 300}, {1, 48}, {150, 1}, {3, 62}, {70, 190}, {64, 64}}};
  for (const AttentionShape& shape : std::vector<AttentionShape>{{4, 2, 64},
                                                                 {2, 2, 8},
                                                                 {3, 1, 24, 100},
                                                                 {4, 1, 64, 0, 0.03F},
                                                                 {2, 1, 128, 600},
                                                                 {11, 1, 72},
                                                                 {2, 1, 5},
                                                                 {1, 1, 200},
                                                                 {2, 1, 256, 300},
                                                                 {2, 1, 512}}) {
    for (size_t i = 0; i < batches.size(); ++i) {
      row(
          fmt::format("batch {}, heads {}/{} of {}", i, shape.heads, shape.kv_heads,
                      shape.head_size),
          [&](Arrays& a) { check_with_cache(a, shape, (i + shape.heads) % 2 == 1, batches[i]); },
          i % 2 == 0 && i < 4);
    }
  }
}

TEST_P(Kernels, AttentionWithManySequences) {
  std::vector<std::pair<int, int>> sequences(150);
  for (size_t i = 0; i < sequences.size(); ++i) sequences[i] = {1, random_bits(1, i) % 40};
  sequences[77].second = 500;
  row(
      "",
      [&](Arrays& a) {
        check_with_cache(a, {8, 4, 16}, true, sequences);
      },
      false);
}

TEST_P(Kernels, HeadNorm) {
  for (const AttentionShape& shape : std::vector<AttentionShape>{{4, 2, 64},
                                                                 {3, 1, 128},
                                                                 {2, 2, 24},
                                                                 {1, 1, 48},
                                                                 {2, 1, 5},
                                                                 {1, 1, 256},
                                                                 {1, 1, 202},
                                                                 {2, 1, 512},
                                                                 {1, 1, 300}}) {
    const AttentionCase c{70, shape, shape.head_size != 5, 0, true};
    row(c.name(), [&](Arrays& a) { a.check(c.forward(a), 4); });
    row(c.name(), [&](Arrays& a) { check_with_cache(a, shape, true, {{1, 300}, {9, 3}}); });
    for (const int64_t rows : {1, 333}) {
      row(fmt::format("backward, {} rows of heads of {}", rows, shape.head_size), [&](Arrays& a) {
        kernel::HeadNorm norm = random_norm(a, shape);
        norm.inputs = a.random(rows * norm.width(shape), 2);
        a.check(kernel::HeadNormBackward{norm, a.random(rows * shape.qkv_width()),
                                         a.gradient(shape.head_size, true),
                                         a.gradient(shape.head_size, false), rows, shape});
      });
    }
  }
}

}  // namespace
}  // namespace backspool
