// Muon. A matrix's gradient is mostly a few strong directions. Muon takes its momentum
// M = U S V^T, and steps along U V^T, in which every direction is as strong as any other:
//
//   X = M / |M|      five times:  A = X X^T,  X = a X + (b A + c A A) X      W -= rate X
//
// Each Newton-Schulz step applies a s + b s^3 + c s^5 to X's singular values, which takes all but
// the tiniest to between about 0.7 and 1.2. That needs only products, and survives bfloat16.
//
// One matrix is too small to fill a GPU, so those of one shape are stacked, and each product is
// batched over the stack. Unlike an elementwise rule, Muon needs whole matrices: ranks that hold
// parts of them add their parts into a stack of zeros. Data-parallel ranks then share the products.
#include "optimizers/muon.h"

#include <cmath>
#include <cstring>

#include "framework/backends/backend.h"

namespace backspool {
namespace {

constexpr int kMatrixGroup = ParameterStore::kMatrices;
constexpr int64_t kMostStackedWeights = 1 << 27;

/// Replaces each matrix of [count, rows, columns] with its U V^T, roughly.
void orthogonalize(const Tensor& stack) {
  constexpr float kA = 3.4445F, kB = -4.775F, kC = 2.0315F;
  Device& device = stack.device();
  const int64_t count = stack.shape()[0], rows = stack.shape()[1], columns = stack.shape()[2];
  // A tall matrix uses A = X^T X, the smaller square, from the right.
  const bool is_tall = rows > columns;
  const int64_t side = std::min(rows, columns);
  const Tensor gram = stack.empty_like({count, side, side}), polynomial = gram.empty_like();
  Tensor x = stack, next = stack.empty_like();
  launch(device,
         kernel::NormalizeRows{.x = x, .rows = count, .columns = rows * columns, .least = 1e-7F});
  for (int step = 0; step < 5; ++step, std::swap(x, next)) {
    launch(device, kernel::BatchedMatmul{.first = {.a = x,
                                                   .b = x,
                                                   .c = {gram},
                                                   .m = side,
                                                   .n = side,
                                                   .k = std::max(rows, columns),
                                                   .a_transposed = is_tall,
                                                   .b_transposed = !is_tall},
                                         .count = count});
    launch(device,
           kernel::BatchedMatmul{
               .first = {.a = gram, .b = gram, .c = {polynomial}, .m = side, .n = side, .k = side},
               .count = count,
               .scale = kC,
               .addend = gram,
               .addend_scale = kB});
    launch(device, kernel::BatchedMatmul{.first = {.a = is_tall ? x : polynomial,
                                                   .b = is_tall ? polynomial : x,
                                                   .c = {next},
                                                   .m = rows,
                                                   .n = columns,
                                                   .k = side},
                                         .count = count,
                                         .addend = x,
                                         .addend_scale = kA});
  }
  stack.copy_from(x);
}

}  // namespace

MuonOptimizer::MuonOptimizer(ParameterStore& store, const OptimizerSettings& settings,
                             const GroupRanges& ranges)
    : OptimizerWrapper(store, std::make_unique<DeviceOptimizer>(store, settings, ranges)),
      settings_(settings),
      weights_(static_cast<DeviceOptimizer&>(*inner_).weights()),
      momentum_(store, settings, ranges, true),
      stacks_(stacks_of(store, settings)),
      scalars_(Tensor::empty(store.device(), {sizeof(UpdateScalars) / sizeof(float)})),
      squared_norm_(Tensor::empty(store.device(), {})),
      update_(store.device(), [this] {
        for (const Stack& stack : stacks_) update_stack(stack);
      }) {}

std::vector<MuonOptimizer::Stack> MuonOptimizer::stacks_of(const ParameterStore& store,
                                                           const OptimizerSettings& settings) {
  std::vector<Stack> stacks;
  for (const Parameter& p : store.parameters()) {
    if (!settings.treatment_of(p.role).uses_muon || p.pieces.empty()) continue;
    for (const Range rows : p.parts) {
      auto stack = std::ranges::find_if(stacks, [&](const Stack& s) {
        return s.rows == rows.count() && s.columns == p.width() &&
               std::ssize(s.matrices) * s.rows * s.columns < kMostStackedWeights;
      });
      if (stack == stacks.end()) stack = stacks.insert(stack, {rows.count(), p.width()});
      stack->matrices.emplace_back(&p, rows);
    }
  }
  return stacks;
}

void MuonOptimizer::update(const UpdateScalars& scalars, const Tensor& squared_norm) {
  inner_->update(scalars, squared_norm);
  scalars_.send([&](void* host) { std::memcpy(host, &scalars, sizeof(scalars)); });
  squared_norm_.copy_from(squared_norm);
  update_();
}

void MuonOptimizer::update_stack(const Stack& stack) {
  Device& device = store_.device();
  const Mesh& mesh = store_.mesh();
  const ParameterGroup& group = store_.groups()[kMatrixGroup];
  const Range held = weights_.held[kMatrixGroup], all{0, std::ssize(stack.matrices)};
  const int64_t size = stack.rows * stack.columns;
  const Tensor directions =
      Tensor::empty(device, {all.count() * size}, store_.precision().activations);
  const auto for_each_patch = [&](auto body) {
    for (int64_t i = 0; i < all.count(); ++i) {
      const Parameter& p = *stack.matrices[i].first;
      const Range rows = stack.matrices[i].second;
      p.for_each_patch(rows, held, [&](const Patch& patch) {
        const int64_t corner =
            i * size + (patch.rows.first - rows.first) * stack.columns + patch.columns.first;
        body(p, patch,
             kernel::MuonPatch{.scalars = scalars_.tensor().data<UpdateScalars>(),
                               .squared_norm = squared_norm_.data<float>(),
                               .direction = directions.view(corner, {1}),
                               .rows = patch.rows.count(),
                               .columns = patch.columns.count(),
                               .stride = stack.columns,
                               .rounding_key = rounding_key_of(p, patch.offset)});
      });
    }
  };

  const Group shards = held.count() < group.count ? mesh.data : Group();
  if (mesh.tensor.size() * shards.size() > 1) directions.fill(0);
  for_each_patch([&](const Parameter& /*p*/, const Patch& patch, const kernel::MuonPatch& place) {
    if (patch.piece.is_copy) return;
    const Range elements = Range{0, patch.count()}.shifted(patch.offset);
    launch(device, kernel::MuonMomentum{.patch = place,
                                        .grads = group.grads.view(patch.offset, {patch.count()}),
                                        .momentum = momentum_.view(kMatrixGroup, elements),
                                        .beta = static_cast<float>(settings_.muon_momentum)});
  });
  mesh.tensor.sum(directions);
  shards.sum(directions);

  const auto share_of = [&](int rank) {
    const Range own = all.share(rank, mesh.data.size());
    return directions.view(own.first * size, {own.count(), stack.rows, stack.columns});
  };
  if (const Tensor own = share_of(mesh.data.rank()); own.count() > 0) orthogonalize(own);
  for (int rank = 0; rank < mesh.data.size(); ++rank) {
    if (share_of(rank).count() > 0) mesh.data.broadcast(share_of(rank), rank);
  }

  // The step of a tall matrix is scaled up, so that its elements are as large as a square one's.
  const float tallness = static_cast<float>(stack.rows) / static_cast<float>(stack.columns);
  for_each_patch([&](const Parameter& p, const Patch& patch, const kernel::MuonPatch& place) {
    const Treatment treatment = settings_.treatment_of(p.role);
    const Tensor values = group.values.view(patch.offset, {patch.count()});
    const Tensor weights =
        weights_.groups[kMatrixGroup].view(patch.offset - held.first, {patch.count()});
    launch(device,
           kernel::MuonStep{.patch = place,
                            .weights = weights,
                            .rounded = values.dtype() != weights.dtype() ? values : Tensor(),
                            .rate_factor = treatment.rate_factor,
                            .step_factor = std::sqrt(std::max(tallness, 1.0F)),
                            .weight_decay = treatment.weight_decay});
  });
}

std::map<std::string, WeightArray*> MuonOptimizer::state() {
  std::map<std::string, WeightArray*> arrays = inner_->state();
  arrays[kStateName] = &momentum_;
  return arrays;
}

}  // namespace backspool
