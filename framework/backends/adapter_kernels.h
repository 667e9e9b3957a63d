// The contracts of LoRA's kernels. An adapter adds u B^T to a product, where u = scale x A^T.
#pragma once

#include <cstdint>

#include "framework/core/dtype.h"
#include "framework/core/random.h"

namespace backspool::kernel {

/// out (+)= dropout(x), where `out` may be `x`. Element c of row r is element
/// (r % length) * width + first_column + c of dropout stream r / length.
struct Drop {
  In x;
  Target out;
  int64_t rows = 0, columns = 0, length = 1, first_column = 0, width = 0;
  Dropout dropout;
};

/// B, as [outputs, rank]. It is zeros but for a few parts along its diagonal, one for each of the
/// fused matrices that is adapted. The parts have the types that a weight matrix of floats may.
///
/// It may be a stack of several adapters, which then have equal slots of each part's columns. Each
/// row of u is zeros outside the slot that `ids` gives it, and all zeros where that is negative.
struct Diagonal {
  static constexpr int kMostParts = 4;

  struct Part {
    In matrix;  ///< [outputs, rank]
    int32_t first_output = 0, outputs = 0, first_rank = 0, rank = 0;
    float scale = 1;  ///< Of its columns of u.

    BACKSPOOL_PORTABLE int32_t end() const { return first_output + outputs; }
  };

  Part parts[kMostParts];  ///< In the order of their outputs, and of their columns.
  int32_t count = 0, rank = 0;
  int32_t slots = 1;
  const int32_t* ids = nullptr;        ///< [rows]. Only a stack has these two.
  const float* slot_scales = nullptr;  ///< [count, slots], in place of the parts' own.

  static Diagonal whole(In matrix, int64_t outputs, int64_t rank) {
    const auto columns = static_cast<int32_t>(rank);
    return {{{matrix, 0, static_cast<int32_t>(outputs), 0, columns}}, 1, columns};
  }
  bool is_whole(int64_t outputs) const { return count == 1 && parts[0].outputs == outputs; }

  /// The part that has this output, or else a part of rank 0 for the gap up to the next.
  BACKSPOOL_PORTABLE Part part_at(int32_t output) const {
    for (int i = 0; i < count; ++i) {
      if (output >= parts[i].end()) continue;
      if (output >= parts[i].first_output) return parts[i];
      return {.first_output = output, .outputs = parts[i].first_output - output};
    }
    return {.first_output = output, .outputs = INT32_MAX - output};
  }
  BACKSPOOL_PORTABLE int32_t slot_of(int64_t row) const { return ids != nullptr ? ids[row] : 0; }
  BACKSPOOL_PORTABLE float scale_of(int part, int32_t slot) const {
    return slot_scales != nullptr ? slot_scales[part * slots + slot] : parts[part].scale;
  }
};

/// An adapter's term, left right^T, which a product adds to its own.
struct LowRank {
  In left;  ///< [rows, rank]. Optional.
  Diagonal right;
  bool is_backward = false;  ///< Then `right` has one part, stored as [rank, outputs].
  /// With a dropout, the term goes through it, and the product must overwrite its result. Its
  /// arrays are not read.
  Drop drop;

  BACKSPOOL_PORTABLE explicit operator bool() const { return left.data != nullptr; }
};

/// u = x down^T, with the scales and the zeros that `up` asks for.
struct AdapterDown {
  In x;     ///< [rows, inputs]
  In down;  ///< [rank, inputs]
  Out u;    ///< [rows, rank]
  int64_t rows = 0, inputs = 0;
  Diagonal up;
};

/// du = dy up, with each part's scale, and each part's gradient (+)= its block of dy^T u. `up` is
/// no stack, and has the activations' type.
struct AdapterUpBackward {
  In dy;  ///< [rows, outputs]
  In u;   ///< [rows, rank]
  Out du;
  Target dparts[Diagonal::kMostParts];  ///< float32. Each is optional.
  int64_t rows = 0, outputs = 0;
  Diagonal up;
};

}  // namespace backspool::kernel
