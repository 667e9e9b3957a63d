// A parameter, and the part of it that this rank holds.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "framework/distributed/mesh.h"
#include "framework/ops/ops.h"

namespace backspool {

/// A parameter starts as `value`, or if `deviation` is not 0, as normal noise around 0.
struct Init {
  float deviation = 0;
  float value = 0;
};

/// What a parameter is to its network. An optimizer may treat each role in its own way.
enum class Role : uint8_t { embedding, head, matrix, vector };

/// What a module says of a parameter's purpose.
struct Purpose {
  std::optional<Role> role;  ///< By default `matrix` or `vector`, as its shape is.
  /// If it is several matrices one above another, as Q, K and V are: their heights.
  std::vector<int64_t> heights;
  bool stays_float = false;  ///< It is small and sensitive, so it is never in blocks or FP8.
  bool is_buffer = false;    ///< A vector that is loaded and saved, but gets no gradient.
  int64_t groups = 1;  ///< It is this many experts' own, one above another. `heights` are of each.
  bool is_mxfp4 = false;  ///< It was published so, and stays so unless it is trained.
};

/// A run of a parameter's rows. A vector's rows are its elements.
struct Piece {
  Range rows = Range::everything();
  bool is_copy = false;  ///< Another rank has it too, and is the one that counts and saves it.
  Group sharers;         ///< If each of its holders finds only a part of its gradient: all of them.
};

/// What this rank holds of a parameter. By default that is all of it, as on every rank of its
/// stage.
struct Cut {
  std::optional<std::vector<Piece>> pieces;  ///< One after another.
  Range columns = Range::everything();

  static Cut nothing() { return {std::vector<Piece>{}}; }
  static Cut of_rows(std::vector<Piece> pieces) { return {std::move(pieces)}; }
  static Cut of_columns(Range columns) { return {std::vector<Piece>{{}}, columns}; }
};

/// A rectangle of a whole parameter, which this rank holds contiguously.
struct Patch {
  int64_t offset;  ///< In the parameter's group.
  Range rows, columns;
  const Piece& piece;

  int64_t count() const { return rows.count() * columns.count(); }
  /// Calls `body(index in the patch, index in the whole, count)` for each run that is contiguous in
  /// a whole of that width.
  void for_each_run(int64_t width,
                    const std::function<void(int64_t, int64_t, int64_t)>& body) const;
};

struct Parameter {
  std::string name;
  Shape shape;  ///< Of the whole.
  Init init;
  std::vector<Piece> pieces;
  Range columns;
  /// Of what this rank holds, with rows of zeros added where products want a rounder size.
  Shape padded_shape;
  int group = 0;       ///< Which of the store's groups holds it,
  int64_t offset = 0;  ///< and from which element on.
  Tensor value;        ///< What ops read, in `padded_shape`. Absent until the store is allocated.
  Role role = Role::matrix;
  std::vector<Range> parts;  ///< The rows of each matrix that is fused into it, or of the only one.
  std::shared_ptr<Float8Ranges> float8;
  bool stays_float = false, is_buffer = false, is_mxfp4 = false;
  int64_t groups = 1;

  /// Of the whole, as a matrix.
  int64_t width() const { return shape.count() / shape[0]; }
  /// How many of its rows to move at once: a few megabytes of them, and whole experts.
  int64_t band_height() const;
  /// This parameter's part of a buffer that is laid out like its group.
  Tensor part_of(const Tensor& flat) const { return flat.view(offset, padded_shape); }
  /// Covers what this rank holds of `rows` within `elements` of the group, a few megabytes at a
  /// time.
  void for_each_patch(Range rows, Range elements,
                      const std::function<void(const Patch&)>& body) const;
  /// Each starting weight depends only on the seed, the name and its index in the whole.
  void fill_initial(uint64_t seed, const Patch& patch, const Tensor& out) const;
};

}  // namespace backspool
