#include "framework/nn/adaptation.h"

#include "framework/ops/token_rows.h"

namespace backspool {

const Adaptation& AdapterChoice::shared() const {
  static const Adaptation kNoChange;
  return adaptation != nullptr ? *adaptation : kNoChange;
}

const Adapter* AdapterChoice::low_rank(const Tensor& matrix) const {
  const auto found = shared().low_rank.find(&matrix);
  return found != shared().low_rank.end() ? found->second : nullptr;
}

const Tensor& AdapterChoice::ids_of(const Tensor& x) const {
  return picked_ids && picked_ids.count() == x.rows() ? picked_ids : ids;
}

// The mask is looked up in a table of ones that holds only that adapter's number. So no launch
// depends on which rows are whose, and one graph serves any mix.
Tensor AdapterChoice::masked(int32_t adapter, const Tensor& x) const {
  const Tensor ones = Tensor::full(x.device(), {1, x.columns()}, 1, x.dtype());
  const Tensor mask = backspool::embedding(ids_of(x), ones, x.dtype(), {}, {adapter, adapter + 1});
  return multiply(x, mask.view(0, x.shape()));
}

Tensor AdapterChoice::select(int32_t adapter, const Tensor& own, const Tensor& rest) const {
  return add(subtract(rest, masked(adapter, rest)), masked(adapter, own));
}

Tensor AdapterChoice::embedding(const Tensor& tokens, const Tensor& table, DType dtype,
                                const Tensor& places, Range held, int64_t padding_id,
                                float factor) const {
  const auto with = [&](const Adaptation::Table& change) {
    // The op wants `places` in the type of a table of floats.
    const bool converts = places && change.whole != nullptr;
    Tensor found = backspool::embedding(tokens, change.instead_of(table), dtype,
                                        converts ? places.to(change.whole->dtype()) : places, held,
                                        padding_id, factor);
    if (change.rows == nullptr) return found;
    const Tensor trained = change.rows->lookup(tokens, padding_id);
    return add(found, factor == 1 ? trained : scale(trained, factor));
  };
  Tensor result = with(shared().embedding);
  for (const auto& [number, adapter] : mixed()) {
    if (adapter->embedding) result = select(number, with(adapter->embedding), result);
  }
  return result;
}

}  // namespace backspool
