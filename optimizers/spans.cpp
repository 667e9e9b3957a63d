#include "optimizers/spans.h"

#include "framework/core/error.h"

namespace backspool {

std::vector<Span> spans_of(const ParameterStore& store, const OptimizerSettings& settings,
                           const GroupRanges& ranges, bool for_muon) {
  std::vector<Span> spans;
  for (const int group : {ParameterStore::kMatrices, ParameterStore::kVectors}) {
    for (auto p = store.parameters().rbegin(); p != store.parameters().rend(); ++p) {
      if (p->group != group || p->padded_shape.count() == 0) continue;
      const Treatment treatment = settings.treatment_of(p->role);
      if (!spans.empty() && spans.back().group == group) {
        if (spans.back().treatment == treatment) continue;
        spans.back().elements.end = p->offset;
      }
      spans.push_back({group, {p->offset, store.groups()[group].count}, treatment});
    }
  }
  for (Span& span : spans) span.elements = span.elements.within(ranges[span.group]);
  std::erase_if(spans, [&](const Span& span) {
    return span.elements.count() == 0 || span.treatment.uses_muon != for_muon;
  });
  return spans;
}

SpanArray::SpanArray(const ParameterStore& store, const OptimizerSettings& settings,
                     const GroupRanges& ranges, bool for_muon)
    : WeightArray(ranges), settings_(settings), for_muon_(for_muon) {
  for (const Span& span : spans_of(store, settings, ranges, for_muon))
    parts_.emplace_back(span, Tensor::full(store.device(), {span.elements.count()}, 0));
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
  view(group, {first, first + count}).download(to);
}

void SpanArray::write(int group, int64_t first, In from, int64_t count) {
  upload_converted(from, view(group, {first, first + count}));
}

}  // namespace backspool
