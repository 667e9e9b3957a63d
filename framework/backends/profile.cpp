#include "framework/backends/profile.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace backspool {
namespace {

using Work = Profile::Row;

Work arithmetic(std::string name, double a, double b, double c) {
  return {.kernel = std::move(name), .flops = 2 * a * b * c};
}

/// Each array that is present moves once.
Work traffic(std::string name, int64_t count, std::initializer_list<In> arrays) {
  Work row{std::move(name)};
  for (const In array : arrays)
    row.bytes += array ? static_cast<double>(bytes_of(array.dtype, count)) : 0;
  return row;
}

Work product(std::string_view name, int64_t m, int64_t n, int64_t k) {
  return arithmetic(fmt::format("{} {}x{}x{}", name, m, n, k), static_cast<double>(m),
                    static_cast<double>(n), static_cast<double>(k));
}

/// Half of each product is masked.
template <class Kernel>
Work attention(std::string name, const Kernel& k, double products) {
  return arithmetic(std::move(name), static_cast<double>(k.batch * k.shape.query_width()),
                    static_cast<double>(k.length * k.length), products / 2);
}

Work work_of(const kernel::Fill& k) { return traffic("fill", k.count, {k.out}); }
Work work_of(const kernel::FillNormal& k) { return traffic("fill normal", k.count, {k.out}); }
Work work_of(const kernel::Feed& /*k*/) { return {"feed"}; }
Work work_of(const kernel::Copy& k) { return traffic("copy", k.rows * k.columns, {k.from, k.to}); }
Work work_of(const kernel::Accumulate& k) {
  return traffic("accumulate", k.count, {k.terms, k.sums, k.sums});
}
Work work_of(const kernel::Map& k) { return traffic("map", k.count, {k.a, k.b, k.out}); }
Work work_of(const kernel::Drop& k) { return traffic("drop", k.rows * k.columns, {k.x, k.out}); }
Work work_of(const kernel::Sum& k) { return traffic("sum", k.count, {k.x}); }
Work work_of(const kernel::ColumnSum& k) {
  return traffic("column sum", k.rows * k.columns, {k.x});
}
Work work_of(const kernel::Softmax& k) {
  return traffic("softmax", k.rows * k.columns, {k.x, k.y});
}
Work work_of(const kernel::SoftmaxBackward& k) {
  return traffic("softmax backward", k.rows * k.columns, {k.y, k.dy, k.dx});
}
Work work_of(const kernel::Matmul& k) {
  if (k.a_step != nullptr) return product("float8 product", k.m, k.n, k.k);
  return product(k.a_transposed   ? "weight gradient"
                 : k.b_transposed ? "linear"
                                  : "input gradient",
                 k.m, k.n, k.k);
}
Work work_of(const kernel::BatchedMatmul& k) {
  Work row = product(fmt::format("{} products", k.count), k.first.m, k.first.n, k.first.k);
  row.flops *= static_cast<double>(k.count);
  return row;
}
Work work_of(const kernel::AdapterDown& k) {
  return product("adapter down", k.rows, k.up.rank / k.up.slots, k.inputs);
}
Work work_of(const kernel::AdapterUpBackward& k) {
  Work row = product("adapter up backward", k.rows, k.up.rank, k.outputs);
  row.flops *= 2;
  return row;
}
Work work_of(const kernel::MlpUp& k) {
  return product("mlp up", k.rows, k.hidden * inputs_per_output(k.activation), k.width);
}
Work work_of(const kernel::MlpDownBackward& k) {
  return product("mlp down backward", k.rows, k.hidden, k.width);
}
Work work_of(const kernel::Embedding& k) {
  return traffic("embedding", k.batch * k.length * k.width, {k.table, k.out});
}
Work work_of(const kernel::EmbeddingBackward& k) {
  return traffic("embedding backward", k.rows * k.width, {k.dy});
}
Work work_of(const kernel::AddNorm& k) {
  return traffic("add norm", k.rows * k.width, {k.residual, k.delta, k.sum, k.y});
}
Work work_of(const kernel::AddNormBackward& k) {
  return traffic("add norm backward", k.rows * k.width, {k.dy, k.dsum, k.sum, k.dx, k.ddelta});
}
Work work_of(const kernel::Attention& k) {
  // How much several sequences have cached is known only on the device.
  if (k.sequences.count > 1 || k.sequences.singles > 0) return {"attention with a cache"};
  return attention("attention", k, 2);
}
Work work_of(const kernel::AttentionBackward& k) { return attention("attention backward", k, 5); }
Work work_of(const kernel::HeadNormBackward& k) {
  return traffic("head norm backward", k.rows * k.norm.width(k.shape),
                 {k.norm.inputs, k.dqkv, k.dqkv});
}
Work work_of(const kernel::CrossEntropy& k) {
  return traffic("cross entropy", k.rows * k.columns,
                 {k.logits, k.write_gradient ? k.logits : In()});
}
Work work_of(const kernel::KlDivergence& k) {
  return traffic("KL divergence", k.own.rows * k.own.columns,
                 {k.own.logits, k.teacher, k.own.write_gradient ? k.own.logits : In()});
}
Work work_of(const kernel::HeadLoss& k) {
  Work row = product("head loss", k.loss.rows, k.loss.columns, k.width);
  row.flops *= 1 + (k.dx ? 1 : 0) + (k.dhead ? 1 : 0);
  return row;
}
Work work_of(const kernel::SummarizeLogits& k) {
  return traffic("summarize logits", k.rows * k.columns, {k.logits});
}
Work work_of(const kernel::SplitCrossEntropy& k) { return work_of(k.own); }
Work work_of(const kernel::Histogram& k) { return traffic("histogram", k.count, {{k.x}}); }
Work work_of(const kernel::Sparsify& k) {
  return traffic("sparsify", k.count, {{k.held}, {k.held}, {k.out}});
}
Work work_of(const kernel::Compact& k) { return traffic("compact", k.count, {{k.x}}); }
Work work_of(const kernel::Update& k) {
  return traffic(
      "update", k.count,
      {k.grads, k.weights, k.weights, k.state1, k.state1, k.state2, k.state2, k.rounded});
}
Work work_of(const kernel::MuonMomentum& k) {
  return traffic("muon momentum", k.patch.rows * k.patch.columns,
                 {k.grads, k.momentum, k.momentum, k.patch.direction});
}
Work work_of(const kernel::MuonStep& k) {
  return traffic("muon step", k.patch.rows * k.patch.columns,
                 {k.patch.direction, k.weights, k.weights, k.rounded});
}
Work work_of(const kernel::NormalizeRows& k) {
  return traffic("normalize rows", k.rows * k.columns, {k.x, k.x, k.x});
}
Work work_of(const kernel::Quantize& k) {
  return traffic("quantize", k.rows * k.columns, {k.x, k.to.rows, k.to.transposed});
}
Work work_of(const kernel::QuantizedActivation& k) {
  Work row =
      traffic(k.dout ? "quantized activation backward" : "quantized activation", k.rows * k.hidden,
              {k.dout, k.out, k.narrow_out.rows, k.narrow_out.transposed});
  row.bytes += traffic("", k.rows * k.hidden * inputs_per_output(k.activation),
                       {k.pre, k.dpre, k.narrow_dpre.rows, k.narrow_dpre.transposed})
                   .bytes;
  return row;
}
Work work_of(const kernel::SinksBackward& k) {
  return traffic("sinks backward", k.batch * k.length * k.shape.query_width(), {k.out, k.dout});
}
Work work_of(const kernel::Route& k) { return traffic("route", k.tokens * k.experts, {k.logits}); }
Work work_of(const kernel::RouteBackward& k) {
  return traffic("route backward", k.route.tokens * k.route.experts, {k.route.logits, k.dlogits});
}
Work work_of(const kernel::Combine& k) {
  return traffic("combine", k.tokens * (k.used + 1) * k.width, {k.x});
}
Work work_of(const kernel::CombineBackward& k) {
  return traffic("combine backward", k.route.capacity() * k.width, {k.x, k.x});
}
Work work_of(const kernel::Balance& /*k*/) { return {"balance"}; }
Work work_of(const kernel::DeltaInputs& k) {
  return traffic("delta inputs", k.rows.tokens() * k.shape.channels(), {k.x, k.qkv});
}
Work work_of(const kernel::DeltaInputsBackward& k) {
  return traffic("delta inputs backward", k.forward.rows.tokens() * k.forward.shape.channels(),
                 {k.forward.x, k.d.dv, k.dx});
}
Work work_of(const kernel::DeltaRule& k) {
  return arithmetic("delta rule", static_cast<double>(k.rows.tokens()),
                    static_cast<double>(k.shape.matrix_floats()), 3);
}
Work work_of(const kernel::DeltaRuleBackward& k) {
  return {.kernel = "delta rule backward", .flops = 2 * work_of(k.forward).flops};
}
Work work_of(const kernel::GatedNorm& k) {
  return traffic("gated norm", k.tokens * k.shape.value_width(), {k.x, k.z, k.y});
}
Work work_of(const kernel::GatedNormBackward& k) {
  return traffic("gated norm backward", k.forward.tokens * k.forward.shape.value_width(),
                 {k.forward.x, k.forward.z, k.dy, k.dx, k.dz, k.gain_terms});
}
Work work_of(const kernel::Sample& k) {
  return traffic("sample", k.rows * k.classes, {{k.logits}});
}

}  // namespace

Profile::Profile(Device& device)
    : backend_(Backend::of(device)), no_graphs_(device.suspend_graphs()) {
  backend_.interceptor = [this](const kernel::Any& kernel) {
    Call call{std::visit([](const auto& k) { return work_of(k); }, kernel), backend_.record()};
    backend_.run(kernel);
    call.end = backend_.record();
    calls_.push_back(std::move(call));
  };
}

Profile::~Profile() { backend_.interceptor = nullptr; }

std::vector<Work> Profile::rows() const {
  std::vector<Work> rows;
  for (const auto& [work, begin, end] : calls_) {
    auto row = std::ranges::find(rows, work.kernel, &Work::kernel);
    if (row == rows.end()) row = rows.insert(row, {work.kernel});
    ++row->calls;
    row->seconds += end->seconds_since(*begin);
    row->flops += work.flops;
    row->bytes += work.bytes;
  }
  std::ranges::sort(rows, std::greater(), &Work::seconds);
  return rows;
}

}  // namespace backspool
