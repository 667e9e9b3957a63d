#include "framework/checkpoints/quantized_array.h"

#include "framework/core/quantize.h"

namespace backspool {

QuantizedArray::QuantizedArray(const ParameterStore& store) : WeightArray(all_of(store)) {
  for (const Parameter& p : store.parameters()) {
    if (p.value.count() > 0) by_offset_[p.group][p.offset] = p.value;
  }
}

Tensor QuantizedArray::part_at(int group, int64_t first, int64_t count) const {
  const auto& [offset, whole] = *std::prev(by_offset_[group].upper_bound(first));
  return whole.view(first - offset, {count});
}

void QuantizedArray::read(int group, int64_t first, float* to, int64_t count) const {
  const Tensor part = part_at(group, first, count);
  if (!is_quantized(part.dtype())) return part.to(DType::float32).download(to);
  std::vector<char> blocks(part.bytes());
  part.download(blocks.data());
  dequantize({blocks.data(), part.dtype()}, {to}, count);
}

void QuantizedArray::write(int group, int64_t first, In from, int64_t count) {
  const Tensor part = part_at(group, first, count);
  if (!is_quantized(part.dtype())) return upload_converted(from, part);
  floats_.resize(bytes_of(from.dtype, count));
  part.device().copy(from.data, floats_.data(), std::ssize(floats_));
  part.device().synchronize();
  blocks_.resize(part.bytes());
  quantize({floats_.data(), from.dtype}, {blocks_.data(), part.dtype()}, count);
  part.upload(blocks_.data());
}

}  // namespace backspool
