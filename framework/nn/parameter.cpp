#include "framework/nn/parameter.h"

#include "framework/backends/backend.h"

namespace backspool {

void Patch::for_each_run(int64_t width,
                         const std::function<void(int64_t, int64_t, int64_t)>& body) const {
  if (columns.count() == width) return body(0, rows.first * width, count());
  for (int64_t r = 0; r < rows.count(); ++r) {
    body(r * columns.count(), (rows.first + r) * width + columns.first, columns.count());
  }
}

// A file may spread one expert's rows, or an adapter's of all the experts, over a whole tensor.
int64_t Parameter::band_height() const {
  const int64_t elements = groups > 1 ? 1 << 23 : 1 << 20;
  const int64_t unit = groups > 1 ? shape[0] / groups : 1;
  return std::max<int64_t>(elements / columns.count() / unit, 1) * unit;
}

void Parameter::for_each_patch(Range rows, Range elements,
                               const std::function<void(const Patch&)>& body) const {
  const int64_t held = columns.count(), most = band_height() * held;
  int64_t start = offset;
  for (const Piece& piece : pieces) {
    Range rest = piece.rows.within(rows)
                     .shifted(-piece.rows.first)
                     .scaled(held)
                     .shifted(start)
                     .within(elements);
    while (rest.count() > 0) {
      const int64_t row = piece.rows.first + (rest.first - start) / held;
      const int64_t column = (rest.first - start) % held;
      const int64_t height =
          std::max<int64_t>(column == 0 ? std::min(rest.count(), most) / held : 1, 1);
      const Range across{column, std::min(held, column + rest.count())};
      const Patch patch{rest.first, {row, row + height}, across.shifted(columns.first), piece};
      body(patch);
      rest.first += patch.count();
    }
    start += piece.rows.count() * held;
  }
}

void Parameter::fill_initial(uint64_t seed, const Patch& patch, const Tensor& out) const {
  if (init.deviation == 0) return out.fill(init.value);
  const uint64_t key = random_key(seed, name);
  patch.for_each_run(width(), [&](int64_t at, int64_t index, int64_t count) {
    launch(out.device(), kernel::FillNormal{.out = out.view(at, {count}),
                                            .count = count,
                                            .deviation = init.deviation,
                                            .key = advanced_key(key, index)});
  });
}

}  // namespace backspool
