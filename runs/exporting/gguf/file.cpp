#include "runs/exporting/gguf/file.h"

#include <bit>

#include "framework/core/error.h"

namespace backspool::gguf {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr uint32_t kVersion = 3, kArrayCode = 9;

/// The number by which a file says that a value has this type.
template <class T>
constexpr uint32_t kCode = kArrayCode;
template <>
constexpr uint32_t kCode<uint32_t> = 4;
template <>
constexpr uint32_t kCode<int32_t> = 5;
template <>
constexpr uint32_t kCode<float> = 6;
template <>
constexpr uint32_t kCode<bool> = 7;
template <>
constexpr uint32_t kCode<std::string> = 8;

struct TypeCodes {
  uint32_t tensor, file;
};

TypeCodes codes_of(DType dtype) {
  switch (dtype) {
    case DType::float32:
      return {0, 0};
    case DType::float16:
      return {1, 1};
    case DType::q4_0:
      return {2, 2};
    case DType::q8_0:
      return {8, 7};
    case DType::bfloat16:
      return {30, 32};
    case DType::mxfp4:
      return {39, 38};
    case DType::int32:
    case DType::float8_e4m3:
    case DType::float8_e5m2:
      break;
  }
  fail("gguf: weights cannot be {}", name_of(dtype));
}

int64_t aligned(int64_t bytes) { return (bytes + 31) / 32 * 32; }

template <class Number>
void put(std::string& out, const Number& number) {
  out.append(reinterpret_cast<const char*>(&number), sizeof(number));
}

void put(std::string& out, const std::string& text) {
  put(out, uint64_t{text.size()});
  out += text;
}

template <class T>
void put(std::string& out, const std::vector<T>& items) {
  put(out, kCode<T>);
  put(out, uint64_t{items.size()});
  for (const T& item : items) put(out, item);
}

}  // namespace

Layout::Layout(const Keys& keys, const std::vector<TensorEntry>& tensors) : header("GGUF") {
  put(header, kVersion);
  put(header, uint64_t{tensors.size()});
  put(header, uint64_t{keys.size()});
  for (const auto& [key, value] : keys) {
    put(header, key);
    std::visit(
        [&]<class T>(const T& typed) {
          put(header, kCode<T>);
          put(header, typed);
        },
        value);
  }
  for (const auto& [name, shape, dtype] : tensors) {
    put(header, name);
    put(header, static_cast<uint32_t>(shape.rank()));
    for (int axis = shape.rank() - 1; axis >= 0; --axis) put(header, int64_t{shape[axis]});
    put(header, codes_of(dtype).tensor);
    put(header, bytes);
    starts.push_back(bytes);
    const int64_t spared = dtype == DType::mxfp4 ? shape.count() / kBlockWidth : 0;
    bytes += aligned(bytes_of(dtype, shape.count()) - spared);  // Its scales are one byte here.
  }
  header.resize(aligned(std::ssize(header)));
  for (int64_t& start : starts) start += std::ssize(header);
  bytes += std::ssize(header);
}

uint32_t file_type(DType dtype) { return codes_of(dtype).file; }

}  // namespace backspool::gguf
