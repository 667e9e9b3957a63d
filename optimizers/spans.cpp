#include "optimizers/spans.h"

#include "framework/core/error.h"
#include "framework/core/random.h"

namespace backspool {

uint32_t rounding_key_of(const Parameter& p, int64_t element) {
  const int64_t held = p.columns.count();
  int64_t within = element - p.offset;
  auto piece = p.pieces.begin();
  for (; piece + 1 != p.pieces.end() && within >= piece->rows.count() * held; ++piece)
    within -= piece->rows.count() * held;
  const int64_t before = p.columns.first * p.shape[0] + piece->rows.first * held;
  return static_cast<uint32_t>(random_key(0, p.name) + before + within);
}

std::vector<Span> spans_of(const ParameterStore& store, const OptimizerSettings& settings,
                           const GroupRanges& ranges, bool for_muon) {
  std::vector<Span> spans;
  for (const int group : {ParameterStore::kMatrices, ParameterStore::kVectors}) {
    const bool is_narrow = store.groups()[group].grads.dtype() != DType::float32;
    // Each span lasts until the next starts.
    const auto start = [&](int64_t first, const Treatment& treatment, uint32_t rounding_key) {
      if (!spans.empty() && spans.back().group == group) {
        if (!is_narrow && spans.back().treatment == treatment) return;
        spans.back().elements.end = first;
      }
      spans.push_back({group, {first, store.groups()[group].count}, treatment, rounding_key});
    };
    for (auto p = store.parameters().rbegin(); p != store.parameters().rend(); ++p) {
      if (p->group != group || p->padded_shape.count() == 0) continue;
      int64_t first = p->offset;
      for (const Piece& piece : p->pieces) {
        start(first, settings.treatment_of(p->role), rounding_key_of(*p, first));
        first += piece.rows.count() * p->columns.count();
      }
    }
  }
  for (Span& span : spans) {
    const Range own = span.elements.within(ranges[span.group]);
    span.rounding_key += static_cast<uint32_t>(own.first - span.elements.first);
    span.elements = own;
  }
  std::erase_if(spans, [&](const Span& span) {
    return span.elements.count() == 0 || span.treatment.uses_muon != for_muon;
  });
  return spans;
}

SpanArray::SpanArray(const ParameterStore& store, const OptimizerSettings& settings,
                     const GroupRanges& ranges, bool for_muon)
    : WeightArray(ranges), settings_(settings), for_muon_(for_muon) {
  for (const Span& span : spans_of(store, settings, ranges, for_muon)) {
    const DType dtype = store.groups()[span.group].grads.dtype();
    parts_.emplace_back(span, Tensor::full(store.device(), {span.elements.count()}, 0, dtype));
  }
}

bool SpanArray::covers(const Parameter& p) const {
  return settings_.treatment_of(p.role).uses_muon == for_muon_;
}

Tensor SpanArray::view(int group, Range elements) const {
  for (const auto& [span, values] : parts_) {
    if (span.group == group && span.elements.contains(elements.first))
      return values.view(elements.first - span.elements.first, {elements.count()});
  }
  fail("SpanArray: element {} of group {} is not held", elements.first, group);
}

void SpanArray::read(int group, int64_t first, float* to, int64_t count) const {
  view(group, {first, first + count}).to(DType::float32).download(to);
}

void SpanArray::write(int group, int64_t first, In from, int64_t count) {
  upload_converted(from, view(group, {first, first + count}));
}

}  // namespace backspool
