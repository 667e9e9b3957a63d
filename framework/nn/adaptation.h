// How adapters reach a frozen network: a pass carries them, and each layer asks what they change.
#pragma once

#include <map>
#include <unordered_map>

#include "framework/ops/ops.h"

namespace backspool {

/// What one adapter changes. A parameter is known by the address of its value.
struct Adaptation {
  /// The embedding or the head. They are apart, as an adapter may change one of a tied pair.
  struct Table {
    const Tensor* whole = nullptr;    ///< Stands in for all of it.
    const TokenRows* rows = nullptr;  ///< Stand in for some of its rows.

    const Tensor& instead_of(const Tensor& own) const { return whole != nullptr ? *whole : own; }
    explicit operator bool() const { return whole != nullptr || rows != nullptr; }
  };

  std::unordered_map<const Tensor*, const Adapter*> low_rank;
  std::unordered_map<const Tensor*, const Tensor*> replacements;  ///< Of norms' gains and biases.
  Table embedding, head;
  /// If it is a mix: its members, by their numbers. `low_rank` then has their stacks.
  std::map<int32_t, const Adaptation*> members;

  bool replaces(const Tensor& value) const { return replacements.contains(&value); }
  const Tensor& value_of(const Tensor& value) const {
    return replaces(value) ? *replacements.at(&value) : value;
  }
};

/// The adapter of each sequence of a pass, by its number among the model's `adapter_choices()`.
struct AdapterChoice {
  /// int32 [1, count]: of each token, and of each of the pass's `picked`. A model with only one
  /// choice needs neither.
  Tensor ids, picked_ids;
  const Adaptation* adaptation = nullptr;  ///< What the model has made of those, for its layers.

  /// What holds for all rows, which may be no change.
  const Adaptation& shared() const;
  /// The adapters that each hold for some rows.
  const std::map<int32_t, const Adaptation*>& mixed() const { return shared().members; }
  /// Null if the matrix is left alone.
  const Adapter* low_rank(const Tensor& matrix) const;
  /// Those of the rows of `x`, which are all the tokens or the picked ones. Absent without `ids`.
  const Tensor& ids_of(const Tensor& x) const;

  /// `x`, with zeros in the rows of other adapters than that one.
  Tensor masked(int32_t adapter, const Tensor& x) const;
  /// That adapter's rows from `own`, and the others from `rest`.
  Tensor select(int32_t adapter, const Tensor& own, const Tensor& rest) const;
  /// The op of that name, in which each token has its adapter's table.
  Tensor embedding(const Tensor& tokens, const Tensor& table, DType dtype, const Tensor& places,
                   Range held, int64_t padding_id, float factor = 1) const;
};

}  // namespace backspool
