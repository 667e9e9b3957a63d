// A mixture of experts, as a feed-forward, with any MLP that works beside it.
//
// Tensor-parallel ranks each hold some whole experts. All have the router and route every token,
// and each adds what its own experts make.
#include "framework/ops/experts.h"

#include <cmath>
#include <numeric>

#include "models/layers/feed_forward.h"

namespace backspool {
namespace {

/// One of the two matrices of every expert, one above another.
class StackedLinear : public Module {
 public:
  StackedLinear(const Module& parent, std::string_view name, const ExpertsSpec& spec, Range held,
                int64_t inputs, const std::vector<int64_t>& fused, float deviation)
      : Module(parent, name),
        outputs_(std::reduce(fused.begin(), fused.end())),
        weight_(parameter("weight", {spec.count * outputs_, inputs}, {.deviation = deviation},
                          Cut::of_rows({{held.scaled(outputs_)}}), 1,
                          {.heights = fused, .groups = spec.count, .is_mxfp4 = spec.is_mxfp4})),
        bias_(parameter_if(spec.each.bias, "bias", {spec.count * outputs_}, {},
                           Cut::of_rows({{held.scaled(outputs_)}}), {.groups = spec.count})) {}

  Matrix matrix(const Pass& pass) const { return {weight_, pass.adapters.low_rank(weight_)}; }
  const Tensor& bias() const { return bias_; }

 private:
  int64_t outputs_;
  const Tensor& weight_;
  const Tensor& bias_;
};

class Experts : public Module {
 public:
  Experts(const Module& block, const DecoderSpec& spec, int64_t index, const ExpertsSpec& own)
      : Module(block, "experts"),
        own_(own),
        index_(index),
        held_(tensor_ranks().share({0, own.count})),
        router_(*this, "router", spec.width, own.count, own.each.bias, WeightStart::of(spec).reader,
                {}, {.stays_float = true}),
        scales_(parameter_if(
            own.beside == ExpertsSpec::Beside::normed_mlp, "scales", {own.count}, {.value = 1},
            Cut::of_rows({{.is_copy = !tensor_ranks().is_first(), .sharers = tensor_ranks()}}))),
        up_(*this, "up", own, held_, spec.width, {own.each.hidden, own.each.hidden},
            WeightStart::of(spec).reader),
        down_(*this, "down", own, held_, own.each.hidden, {spec.width},
              WeightStart::of(spec).writer) {}

  /// The router reads `routed`, and the experts read `x`.
  Tensor operator()(const Tensor& routed, const Tensor& x, const Pass& pass, Drops drops) const {
    const Group& ranks = tensor_ranks();
    const Tensor logits = fan_out(router_(routed, pass), ranks);
    const MlpWeights weights{up_.matrix(pass), up_.bias(), down_.matrix(pass), down_.bias()};
    return sum_over(experts(fan_out(x, ranks), logits, {own_.used, own_.normalizes, held_, scales_},
                            weights, own_.each.activation, drops.mlp, load(pass.balance)),
                    ranks);
  }

 private:
  /// The ranks' gradients of the logits are added up, so only one may have the balancing loss's.
  RouterLoad load(const Balancing& all) const {
    if (!all.loads) return {};
    return {all.real, all.loads.view(index_ * 2 * own_.count, {2, own_.count}),
            tensor_ranks().is_first() ? all.pull : Tensor()};
  }

  ExpertsSpec own_;
  int64_t index_;
  Range held_;
  Linear router_;
  const Tensor& scales_;
  StackedLinear up_, down_;
};

class SparseFeedForward : public FeedForward {
 public:
  SparseFeedForward(const Module& block, const DecoderSpec& spec, int64_t index,
                    const ExpertsSpec& own)
      : experts_(block, spec, index, own) {}

  Delta operator()(const SumAndNorm& x, const Pass& pass, Drops drops) const override {
    return {experts_(x.normed, x.normed, pass, drops)};
  }
  Tensor output_bias() const final { return {}; }

 protected:
  Experts experts_;
};

/// Qwen3.5's: experts(x) + sigmoid(gate(x)) * mlp(x).
class WithSharedExpert final : public SparseFeedForward {
 public:
  WithSharedExpert(const Module& block, const DecoderSpec& spec, int64_t index,
                   const ExpertsSpec& own)
      : SparseFeedForward(block, spec, index, own),
        shared_(make_mlp(block, spec, index)),
        gate_(block, "mlp_gate", spec.width, 1, false, WeightStart::of(spec).reader, {},
              {.stays_float = true}) {}

  Delta operator()(const SumAndNorm& x, const Pass& pass, Drops drops) const override {
    const Tensor shared = (*shared_)(x, pass, {.mlp = drops.mlp}).sum();
    return {add(experts_(x.normed, x.normed, pass, drops),
                sigmoid_gate(shared, gate_(x.normed, pass)))};
  }

 private:
  std::unique_ptr<FeedForward> shared_;
  Linear gate_;
};

/// Gemma 4's: the router, the experts and the MLP each have a norm before them, and the last two
/// another after.
class BesideNormedMlp final : public SparseFeedForward {
 public:
  BesideNormedMlp(const Module& block, const DecoderSpec& spec, int64_t index,
                  const ExpertsSpec& own)
      : SparseFeedForward(block, spec, index, own),
        mlp_(make_mlp(block, spec, index)),
        after_mlp_(make_norm(block, "dense_post_norm", spec.width, spec.layers[index].norm)),
        before_router_(make_norm(block, "router_norm", spec.width, spec.layers[index].norm, {}, 1,
                                 1 / std::sqrt(static_cast<float>(spec.width)))),
        before_experts_(make_norm(block, "experts_norm", spec.width, spec.layers[index].norm)),
        after_experts_(make_norm(block, "experts_post_norm", spec.width, spec.layers[index].norm)) {
  }

  Delta operator()(const SumAndNorm& x, const Pass& pass, Drops drops) const override {
    const Tensor dense = after_mlp_((*mlp_)(x, pass, {.mlp = drops.mlp}).sum(), pass);
    const Tensor routed = before_router_(x.sum, pass), input = before_experts_(x.sum, pass);
    return {add(dense, after_experts_(experts_(routed, input, pass, drops), pass))};
  }

 private:
  std::unique_ptr<FeedForward> mlp_;
  Norm after_mlp_, before_router_, before_experts_, after_experts_;
};

}  // namespace

std::unique_ptr<FeedForward> make_experts(const Module& block, const DecoderSpec& spec,
                                          int64_t index, const ExpertsSpec& own) {
  switch (own.beside) {
    case ExpertsSpec::Beside::nothing:
      return std::make_unique<SparseFeedForward>(block, spec, index, own);
    case ExpertsSpec::Beside::gated_mlp:
      return std::make_unique<WithSharedExpert>(block, spec, index, own);
    case ExpertsSpec::Beside::normed_mlp:
      return std::make_unique<BesideNormedMlp>(block, spec, index, own);
  }
  __builtin_unreachable();
}

}  // namespace backspool
