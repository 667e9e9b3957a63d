// Route, multiply and combine. backends/expert_kernels.h explains the slots. Between the gather and
// the sum is the ordinary `mlp`, whose matrices are told where each expert's slots lie.
#include "framework/ops/experts.h"

#include "framework/ops/support.h"

namespace backspool {
namespace {

/// The arrays that a `kernel::Route` points to.
struct Routing {
  kernel::Route kernel;
  Tensor logits, scales, choices, weights, slots, slot_tokens, offsets;
  RouterLoad load;
};

/// Tensor cores sum a weight's gradient over whole tiles of slots. A few slots are left unpadded.
int64_t slot_multiple(const Tensor& x, const Router& router) {
  constexpr int64_t kTile = 64, kFewEach = 16;
  const bool is_few = x.rows() * router.used <= kFewEach * router.held.count();
  return x.device().info().is_gpu && !is_few ? kTile : 1;
}

Routing route(const Tensor& logits, const Router& router, const RouterLoad& load) {
  Device& device = logits.device();
  const int64_t tokens = logits.rows(), experts = logits.columns();
  kernel::Route k{.logits = logits,
                  .scales = router.scales,
                  .real = load.real.data<int32_t>(),
                  .tokens = tokens,
                  .experts = experts,
                  .used = router.used,
                  .first_held = router.held.first,
                  .held = router.held.count(),
                  .multiple = slot_multiple(logits, router),
                  .normalizes = router.normalizes};
  const auto ints = [&](const Shape& shape, int32_t*& address) {
    Tensor array = Tensor::empty(device, shape, DType::int32);
    address = array.data<int32_t>();
    return array;
  };
  Routing routing{.logits = logits,
                  .scales = router.scales,
                  .choices = ints({tokens, k.used}, k.choices),
                  .weights = Tensor::empty(device, {tokens, k.used}),
                  .slots = ints({tokens, k.used}, k.slots),
                  .slot_tokens = ints({1, k.capacity()}, k.slot_tokens),
                  .offsets = ints({k.held + 1}, k.offsets),
                  .load = load};
  k.weights = routing.weights.data<float>();
  routing.kernel = k;
  const Tensor loads = load.sums ? Tensor::empty(device, {tokens, 2 * experts}) : Tensor();
  k.loads = loads.data<float>();
  launch(device, k);
  if (loads) {
    launch(device, kernel::ColumnSum{
                       .x = loads, .out = {load.sums}, .rows = tokens, .columns = 2 * experts});
  }
  return routing;
}

Tensor sum_of_slots(const Tensor& x, const kernel::Route& route, const float* weights,
                    const Shape& tokens) {
  Tensor out = x.empty_like(tokens.with(-1, x.columns()));
  launch(x.device(), kernel::Combine{.x = x,
                                     .slots = route.slots,
                                     .weights = weights,
                                     .out = out,
                                     .tokens = route.tokens,
                                     .used = route.used,
                                     .width = x.columns()});
  return out;
}

/// Each slot's row of `x`. That is several copies of it, so backward gathers them again.
Tensor dispatch(const Tensor& x, const Routing& routing) {
  const auto gather = [tokens = routing.slot_tokens](const Tensor& from) {
    return pick_rows(from.view(0, from.shape()), tokens);
  };
  Tensor slots = gather(x);
  if (!needs_grad(x)) return slots;
  ops::on_gradient(slots, [routing, dx = Grad(x), shape = x.shape()](const Tensor& dslots) {
    dx.add(sum_of_slots(dslots, routing.kernel, nullptr, shape));
  });
  remake_in_backward(slots, [gather, saved = Saved(x)] { return gather(saved.get()); });
  return slots;
}

void add_router_gradients(const Routing& routing, const Tensor& dweights) {
  const Tensor dlogits = routing.logits.empty_like();
  const Grad dscales(routing.scales);
  const Tensor terms = dscales ? Tensor::empty(dlogits.device(), dlogits.shape()) : Tensor();
  launch(dlogits.device(), kernel::RouteBackward{.route = routing.kernel,
                                                 .dweights = dweights.data<float>(),
                                                 .pull = routing.load.pull.data<float>(),
                                                 .dlogits = dlogits,
                                                 .scale_terms = terms.data<float>()});
  ops::add_column_sums(dscales, terms, dlogits.columns());
  Grad(routing.logits).add(dlogits);
}

Tensor combine(const Tensor& slots, const Routing& routing, const Shape& tokens) {
  Tensor out = sum_of_slots(slots, routing.kernel, routing.kernel.weights, tokens);
  if (!needs_grad(slots, routing.logits, routing.scales)) return out;
  ops::on_gradient(out, [slots, routing](const Tensor& dout) {
    const Tensor dweights = Tensor::empty(dout.device(), {slots.rows()});
    launch(dout.device(), kernel::CombineBackward{.route = routing.kernel,
                                                  .dout = dout,
                                                  .x = slots,
                                                  .dweights = dweights.data<float>(),
                                                  .width = slots.columns()});
    Grad(slots).add(slots.view(0, slots.shape()));
    add_router_gradients(routing, dweights);
  });
  return out;
}

void check_experts(const Tensor& x, const Tensor& logits, const Router& router) {
  ops::check_input("experts", x, {logits, router.scales});
  const int64_t count = logits.columns();
  ops::check_like("experts", "the logits", logits, x, x.shape().with(-1, count));
  ops::check_like("experts", "the scales", router.scales, x, {count});
  require(count <= kernel::Route::kMostExperts && router.used >= 1 &&
              router.used <= std::min(count, kernel::Route::kMostUsed),
          "experts: a token cannot choose {} of {}", router.used, count);
  require(router.held.count() > 0 && router.held.within({0, count}) == router.held,
          "experts: {} to {} are not among {}", router.held.first, router.held.end, count);
  require(x.rows() * router.used < INT32_MAX / 2, "experts: {} tokens are too many", x.rows());
}

}  // namespace

Tensor experts(const Tensor& x, const Tensor& logits, const Router& router, MlpWeights weights,
               Activation activation, bool recomputes, const RouterLoad& load) {
  check_experts(x, logits, router);
  const Routing routing = route(logits, router, load);
  weights.up.groups = weights.down.groups = {routing.offsets, routing.kernel.multiple};
  return combine(mlp(dispatch(x, routing), weights, activation, recomputes), routing, x.shape());
}

}  // namespace backspool
