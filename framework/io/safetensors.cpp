#include "framework/io/safetensors.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <set>

#include "framework/core/blocks.h"
#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/io/json.h"
#include "framework/io/json_writer.h"

namespace backspool {
namespace {

constexpr uint64_t kLongestHeader = 100'000'000, kMostTensors = 500'000;

std::string_view type_name(DType dtype) {
  switch (dtype) {
    case DType::float32:
      return "F32";
    case DType::float16:
      return "F16";
    case DType::bfloat16:
      return "BF16";
    case DType::int32:
      return "I32";
    case DType::float8_e4m3:
      return "F8_E4M3";
    case DType::float8_e5m2:
      return "F8_E5M2";
    case DType::q8_0:
    case DType::q4_0:
    case DType::mxfp4:
      fail("safetensors has no {}", name_of(dtype));
  }
  __builtin_unreachable();
}

std::optional<DType> float_type(std::string_view name) {
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    if (name == type_name(dtype)) return dtype;
  }
  return std::nullopt;
}

/// E4M3 has a sign, four bits of exponent and three of fraction. It has no infinity.
std::array<float, 256> e4m3_values() {
  std::array<float, 256> values{};
  for (int bits = 0; bits < 128; ++bits) {
    const int exponent = bits >> 3, fraction = bits & 7;
    const auto significand = static_cast<float>(exponent > 0 ? 8 + fraction : fraction);
    values[bits] = bits == 127 ? NAN : std::ldexp(significand, std::max(exponent, 1) - 10);
    values[bits + 128] = -values[bits];
  }
  return values;
}

std::vector<float> scaled_floats(const SafetensorsReader::Entry& matrix, int64_t first,
                                 int64_t count) {
  static const std::array<float, 256> kValues = e4m3_values();
  const std::string_view bytes = matrix.bytes.substr(first, count);
  std::vector<float> values(bytes.size());
  const int64_t width = matrix.sizes[1], across = matrix.scales->sizes[1];
  const auto [block_rows, block_columns] = matrix.block;
  std::vector<float> factors;  // Of one row of blocks.
  for (int64_t at = 0, held = -1; at < std::ssize(values);) {
    const int64_t band = (first + at) / width / block_rows, column = (first + at) % width;
    if (std::exchange(held, band) != band) factors = matrix.scales->floats(band * across, across);
    const float factor = factors[column / block_columns];
    const int64_t end = at + std::min({block_columns - column % block_columns, width - column,
                                       std::ssize(values) - at});
    for (; at < end; ++at) values[at] = factor * kValues[static_cast<uint8_t>(bytes[at])];
  }
  return values;
}

/// A byte has two neighbouring weights, the first in its low half. A block's scale is a float32's
/// exponent.
std::vector<float> mxfp4_floats(const SafetensorsReader::Entry& stack, int64_t first,
                                int64_t count) {
  std::vector<float> values(std::clamp<int64_t>(2 * std::ssize(stack.bytes) - first, 0, count));
  const int64_t size = std::ssize(values);
#pragma omp parallel for if (size > 1 << 16)
  for (int64_t i = 0; i < size; ++i) {
    const int64_t at = first + i;
    const uint32_t exponent = static_cast<uint8_t>(stack.scales->bytes[at / kBlockWidth]);
    values[i] = std::bit_cast<float>(exponent << 23) *
                from_e2m1(static_cast<uint8_t>(stack.bytes[at / 2]) >> at % 2 * 4);
  }
  return values;
}

[[noreturn]] void refuse_truncated(const fs::path& path, size_t size) {
  refuse("{} is truncated at {} bytes; download or copy it again", path.string(), size);
}

[[noreturn]] void refuse_missing(const fs::path& folder, const std::string& file) {
  for (const fs::path& other : fs::directory_iterator(folder)) {
    if (other.extension() == ".gguf" || other.filename().string().starts_with("pytorch_model")) {
      refuse("{} has {} but no {}; load it in transformers and call save_pretrained to convert it",
             folder.string(), other.filename().string(), file);
    }
    if (other.filename() == "adapter_model.bin") {
      refuse(
          "{} has adapter_model.bin but no {}; load it in peft and call save_pretrained to convert "
          "it",
          folder.string(), file);
    }
  }
  refuse("{} has no {}", folder.string(), file);
}

}  // namespace

std::vector<std::string> safetensors_files(const fs::path& folder, const std::string& stem) {
  const Json index = Json::read_if_present(folder / (stem + ".safetensors.index.json"));
  if (!index) return {stem + ".safetensors"};
  std::set<std::string> names;
  for (const auto& [tensor, file] : index["weight_map"].members()) {
    const fs::path name = file.string();
    if (name != name.filename() || name.empty() || name == "." || name == ".." ||
        name.string().find('\0') != std::string::npos) {
      file.refuse_value("a shard must be a file in the same folder");
    }
    names.insert(name);
  }
  return {names.begin(), names.end()};
}

DType SafetensorsReader::Entry::dtype() const {
  if (scales != nullptr) return DType::bfloat16;
  const std::optional<DType> known = float_type(type);
  if (!known)
    refuse(
        "{} holds {} weights; only F32, F16, BF16, and F8_E4M3 with scales for blocks, are "
        "supported",
        path.string(), excerpt(type));
  return *known;
}

std::vector<float> SafetensorsReader::Entry::floats(int64_t first, int64_t count) const {
  if (scales != nullptr) return (type == "U8" ? mxfp4_floats : scaled_floats)(*this, first, count);
  const int64_t size = size_of(dtype());
  const std::string aligned(bytes.substr(first * size, count * size));
  file->release_pages();
  std::vector<float> values(aligned.size() / size);
  convert_on_host({aligned.data(), dtype()}, {values.data()}, std::ssize(values));
  return values;
}

bool SafetensorsReader::Entry::equals(const Entry& other) const {
  constexpr int64_t kAtOnce = 1 << 21;
  if (sizes != other.sizes) return false;
  const int64_t size = type == other.type && scales == nullptr ? 1 : size_of(dtype());
  const int64_t all = scales != nullptr ? size * std::ssize(bytes) : std::ssize(bytes);
  for (int64_t at = 0; at * size < all; at += kAtOnce) {
    if (size == 1 ? bytes.substr(at, kAtOnce) != other.bytes.substr(at, kAtOnce)
                  : floats(at, kAtOnce) != other.floats(at, kAtOnce)) {
      return false;
    }
    file->release_pages();
    other.file->release_pages();
  }
  return true;
}

SafetensorsReader::SafetensorsReader(const fs::path& folder, const std::string& stem)
    : folder_(folder) {
  // As in transformers, a single file wins over an index that an earlier save left behind.
  const std::string single = stem + ".safetensors";
  for (const std::string& name :
       is_present(folder / single) ? std::vector{single} : safetensors_files(folder, stem)) {
    if (!is_present(folder / name)) refuse_missing(folder, name);
    add_file(folder / name);
  }
  attach_scales();
  attach_mxfp4_scales();
}

void SafetensorsReader::attach_mxfp4_scales() {
  constexpr std::string_view kEnding = "_blocks";
  for (auto& [name, stack] : entries_) {
    if (stack.type != "U8" || stack.sizes.size() != 4 || !name.ends_with(kEnding)) continue;
    const auto found = entries_.find(name.substr(0, name.size() - kEnding.size()) + "_scales");
    if (found == entries_.end()) continue;
    const Entry& scales = found->second;
    const std::vector blocks(stack.sizes.begin(), stack.sizes.end() - 1);
    double count = 1;
    for (const int64_t size : blocks) count *= static_cast<double>(size);
    if (scales.type != "U8" || scales.sizes != blocks || stack.sizes[3] != kBlockWidth / 2 ||
        count == 0 || count != static_cast<double>(scales.bytes.size()) ||
        stack.bytes.size() != scales.bytes.size() * kBlockWidth / 2) {
      refuse("{}: {} does not fit its bytes or its scales", stack.path.string(), excerpt(name));
    }
    stack.sizes = {blocks[0], blocks[1], blocks[2] * kBlockWidth};
    stack.scales = &scales;
  }
}

void SafetensorsReader::attach_scales() {
  Json block;
  for (auto& [name, matrix] : entries_) {
    if (matrix.type != "F8_E4M3" || matrix.sizes.size() != 2) continue;
    const auto scales = entries_.find(name + std::string(kScalesEnding));
    if (scales == entries_.end()) continue;
    if (!block)
      block = Json::read(folder_ / "config.json")["quantization_config"]["weight_block_size"];
    if (block.items().size() != 2)
      block.refuse_value("FP8 weights need a block's rows and columns");
    std::vector<int64_t> blocks;
    for (const size_t axis : {0, 1}) {
      matrix.block[axis] = block.items()[axis].integer(1, INT32_MAX);
      blocks.push_back(
          ceil_div(std::min<int64_t>(matrix.sizes[axis], INT64_MAX / 2), matrix.block[axis]));
    }
    const double count =
        static_cast<double>(matrix.sizes[0]) * static_cast<double>(matrix.sizes[1]);
    if (count != static_cast<double>(matrix.bytes.size()) || scales->second.sizes != blocks) {
      refuse("{}: {} does not fit its bytes, its scales or weight_block_size", matrix.path.string(),
             excerpt(name));
    }
    matrix.scales = &scales->second;
  }
}

void SafetensorsReader::grow(const Entry& matrix, int64_t rows) {
  const int64_t stored = matrix.sizes.at(0), width = matrix.sizes.at(1);
  std::vector<double> sums(width);
  for (int64_t row = 0; row < stored; row += 1024) {
    const std::vector<float> values = matrix.floats(row * width, 1024 * width);
    for (size_t i = 0; i < values.size(); ++i) sums[i % width] += values[i];
  }
  std::vector<float> mean(width), narrow(width);
  for (int64_t i = 0; i < width; ++i)
    mean[i] = static_cast<float>(sums[i] / static_cast<double>(stored));
  convert_on_host({mean.data()}, {narrow.data(), matrix.dtype()}, width);
  std::string& bytes = grown_.emplace_back();
  bytes.reserve(rows * width * size_of(matrix.dtype()));
  if (matrix.scales != nullptr)
    refuse("{}: a table in FP8 cannot gain tokens; `export` the model first", matrix.path.string());
  bytes = matrix.bytes;
  for (int64_t row = stored; row < rows; ++row)
    bytes.append(reinterpret_cast<const char*>(narrow.data()), width * size_of(matrix.dtype()));
  for (auto& [name, entry] : entries_) {
    if (&entry != &matrix) continue;
    entry.sizes[0] = rows;
    entry.bytes = bytes;
  }
}

void SafetensorsReader::add_file(const fs::path& path) {
  const MappedFile& file = files_.emplace_back(path);
  const std::string_view bytes = file.bytes();
  refuse_lfs_pointer(path, bytes);
  uint64_t length = 0;
  if (bytes.size() <= sizeof(length)) refuse_truncated(path, bytes.size());
  std::memcpy(&length, bytes.data(), sizeof(length));
  if (bytes[sizeof(length)] != '{') {
    refuse("{} is not a safetensors file{}", path.string(),
           bytes.starts_with("GGUF") ? " but GGUF" : "");
  }
  if (length > kLongestHeader) {
    refuse("{} is damaged, or its header passes the limit of {} bytes", path.string(),
           kLongestHeader);
  }
  if (length > bytes.size() - sizeof(length)) refuse_truncated(path, bytes.size());
  const std::string_view data = bytes.substr(sizeof(length) + length);
  const Json header =
      Json::parse(bytes.substr(sizeof(length), length), "the header of " + path.string());
  const auto tensors = header.members();
  if (entries_.size() + tensors.size() > kMostTensors) {
    refuse("{} passes the limit of {} tensors in a model", path.string(), kMostTensors);
  }
  for (const auto& [name, tensor] : tensors) {
    if (name == "__metadata__") continue;
    Entry entry{.path = path, .file = &file, .type = tensor["dtype"].string()};
    double count = 1;
    for (const Json& size : tensor["shape"].items()) {
      count *= static_cast<double>(entry.sizes.emplace_back(size.integer(0, INT64_MAX)));
    }
    const Json offsets = tensor["data_offsets"];
    if (offsets.items().size() != 2) offsets.refuse_value("it must be a start and an end");
    const int64_t begin = offsets.items()[0].integer(0, INT64_MAX);
    const int64_t end = offsets.items()[1].integer(begin, INT64_MAX);
    if (end > std::ssize(data)) refuse_truncated(path, bytes.size());
    const std::optional<DType> dtype = float_type(entry.type);
    if (dtype && count * static_cast<double>(size_of(*dtype)) != static_cast<double>(end - begin)) {
      offsets.refuse_value("that does not fit the tensor's shape");
    }
    entry.bytes = data.substr(begin, end - begin);
    const Entry& first = entries_.emplace(name, entry).first->second;
    if (first.file != &file && !first.equals(entry)) {
      refuse("{} and {} hold different tensors named {}; they are not shards of one model",
             first.path.string(), path.string(), excerpt(name));
    }
  }
}

SafetensorsWriter::SafetensorsWriter(const fs::path& folder, const std::string& stem,
                                     const std::map<std::string, Declaration>& tensors,
                                     std::span<const Verbatim> verbatim, int64_t shard_bytes)
    : index_path_(folder / (stem + ".safetensors.index.json")), verbatim_(verbatim) {
  std::vector<Verbatim> ordered;
  for (const auto& [name, declaration] : tensors) {
    const auto& [shape, dtype] = declaration;
    std::vector<int64_t> sizes(shape.rank());
    for (int axis = 0; axis < shape.rank(); ++axis) sizes[axis] = shape[axis];
    ordered.push_back({name, std::string(type_name(dtype)), sizes, shape.count() * size_of(dtype)});
  }
  for (const Verbatim& tensor : verbatim)
    ordered.push_back({tensor.name, tensor.type, tensor.sizes, tensor.byte_count});
  const auto element_bytes = [](const Verbatim& tensor) {
    int64_t bytes = tensor.byte_count;
    for (const int64_t size : tensor.sizes) bytes /= std::max<int64_t>(size, 1);
    return bytes;
  };
  // The widest types come first, so that every tensor is aligned.
  std::ranges::stable_sort(ordered, std::greater(), element_bytes);
  std::vector<std::pair<std::map<std::string, JsonValue>, int64_t>> parts;
  for (const Verbatim& tensor : ordered) {
    if (parts.empty() || parts.back().second + tensor.byte_count > shard_bytes) {
      parts.emplace_back().first["__metadata__"] = {{"format", "pt"}};
    }
    auto& [header, used] = parts.back();
    header[tensor.name] = {{"dtype", tensor.type},
                           {"shape", tensor.sizes},
                           {"data_offsets", {used, used + tensor.byte_count}}};
    places_[tensor.name] = {parts.size() - 1, used, element_bytes(tensor)};
    used += tensor.byte_count;
  }
  for (const auto& [header, used] : parts) {
    const std::string number = fmt::format("-{:05}-of-{:05}", shards_.size() + 1, parts.size());
    std::string text = json_text(header);
    const uint64_t length = round_up(std::ssize(text) + 8, 64) - 8;
    text.resize(length, ' ');
    text.insert(0, reinterpret_cast<const char*>(&length), sizeof(length));
    shards_.push_back(
        {File::edit(folder / (stem + (parts.size() > 1 ? number : "") + ".safetensors")), text,
         used});
  }
}

void SafetensorsWriter::write_headers() const {
  int64_t total = 0;
  for (const auto& [file, header, data_bytes] : shards_) {
    file.resize(std::ssize(header) + data_bytes);
    file.write_at(0, header.data(), std::ssize(header));
    total += data_bytes;
  }
  for (const Verbatim& tensor : verbatim_) {
    const Place& place = places_.at(tensor.name);
    const Shard& shard = shards_[place.shard];
    shard.file.write_at(std::ssize(shard.header) + place.offset, tensor.bytes.data(),
                        std::ssize(tensor.bytes));
  }
  if (shards_.size() == 1) return;
  std::map<std::string, std::string> files;
  for (const auto& [name, place] : places_)
    files[name] = shards_[place.shard].file.path().filename();
  write_file(index_path_,
             json_file({{"metadata", {{"total_size", total}}}, {"weight_map", files}}));
}

void SafetensorsWriter::write(const std::string& name, int64_t first, const void* elements,
                              int64_t count) const {
  const Place& place = places_.at(name);
  const Shard& shard = shards_[place.shard];
  shard.file.write_at(std::ssize(shard.header) + place.offset + first * place.element_bytes,
                      elements, count * place.element_bytes);
}

void SafetensorsWriter::sync() const {
  for (const Shard& shard : shards_) shard.file.sync();
}

}  // namespace backspool
