#include "runs/exporting/gguf/gguf.h"

#include <cstring>

#include "framework/core/blocks.h"
#include "framework/core/quantize.h"
#include "framework/core/reporting.h"
#include "models/decoder.h"
#include "models/hugging_face.h"
#include "runs/exporting/gguf/architecture.h"
#include "runs/exporting/gguf/sampling_defaults.h"
#include "runs/exporting/gguf/vocabulary.h"

namespace backspool::gguf {
namespace {

bool is_table(const std::string& name) {
  return name == "token_embd.weight" || name == "output.weight" ||
         name == "per_layer_token_embd.weight";
}

/// A tensor of the file, as rows of one of the model's.
struct Source {
  const StoredTensor* tensor;
  Range rows;  ///< Of each expert, if it has those.
  std::string name;
};

std::vector<Source> sources_of(const DecoderSpec& spec, const std::vector<StoredTensor>& tensors) {
  std::map<std::string, std::vector<std::string>> names;
  const auto model = make_decoder(spec);
  for (const NamedTensor& named : named_tensors(spec, model->store()))
    names[named.stored.name] = named.gguf;
  std::vector<Source> sources;
  for (const StoredTensor& tensor : tensors) {
    const std::vector<std::string>& parts = names.at(tensor.name);
    for (int64_t i = 0; i < std::ssize(parts); ++i)
      sources.push_back({&tensor,
                         Range{0, tensor.height() / tensor.groups()}.share(i, std::ssize(parts)),
                         parts[i]});
  }
  return sources;
}

/// A whole tensor that is not transposed has the same order in both kinds of file.
bool follows_file(const Source& source) {
  const StoredTensor& tensor = *source.tensor;
  return tensor.groups() == 1 && tensor.layout.step == 1 && source.rows.count() == tensor.height();
}

Shape shape_in_gguf(const Source& source) {
  const StoredTensor& tensor = *source.tensor;
  const int64_t rows = source.rows.count(), groups = tensor.groups();
  if (groups > 1)
    return tensor.is_matrix() ? Shape{groups, rows, tensor.width()} : Shape{groups, rows};
  if (tensor.is_matrix()) return {rows, tensor.width()};
  return tensor.shape.rank() > 1 ? Shape{tensor.shape[0], rows / tensor.shape[0]} : Shape{rows};
}

TensorEntry entry_for(const Source& source, const MergedWeights& weights, DType wanted,
                      bool adds_token) {
  const StoredTensor& tensor = *source.tensor;
  TensorEntry entry{source.name, shape_in_gguf(source)};
  if (!tensor.is_matrix() || tensor.parameter->stays_float) return entry;
  if (adds_token && is_table(entry.name)) entry.shape = entry.shape.with(0, entry.shape[0] + 1);
  const bool keeps_blocks =
      tensor.parameter->is_mxfp4 && !weights.is_adapted(tensor) && wanted != DType::float32;
  entry.dtype = keeps_blocks ? DType::mxfp4
                             : weight_type(wanted, tensor.width(), is_table(entry.name),
                                           weights.stored_type());
  return entry;
}

/// GGUF keeps only the exponent of an MXFP4 block's scale.
void shorten_scales(std::vector<char>& bytes) {
  char* to = bytes.data();
  for (size_t at = 0; at < bytes.size(); at += sizeof(BlockMx)) {
    BlockMx block{};
    std::memcpy(&block, &bytes[at], sizeof block);
    *to++ = static_cast<char>(block.scale >> 7);
    to = std::ranges::copy(block.nibbles, to).out;
  }
  bytes.resize(to - bytes.data());
}

/// Writes one tensor's rows in turn.
class RowWriter {
 public:
  RowWriter(const File& file, int64_t start, DType dtype)
      : file_(file), at_(start), dtype_(dtype) {}

  void operator()(const std::vector<float>& values) {
    const int64_t count = std::ssize(values);
    bytes_.resize(bytes_of(dtype_, count));
    (is_quantized(dtype_) ? quantize : convert_on_host)({values.data()}, {bytes_.data(), dtype_},
                                                        count);
    if (dtype_ == DType::mxfp4) shorten_scales(bytes_);
    file_.write_at(at_, bytes_.data(), std::ssize(bytes_));
    at_ += std::ssize(bytes_);
  }

 private:
  const File& file_;
  int64_t at_;
  DType dtype_;
  std::vector<char> bytes_;
};

/// A row that the vocabulary adds is the mean of the others. So is its logit then, which is far
/// below the largest once a model has learnt anything.
void write_table(const MergedWeights& weights, const StoredTensor& tensor, const TensorEntry& entry,
                 RowWriter& write_rows) {
  const int64_t rows = tensor.shape[0], width = tensor.shape[1];
  std::vector<double> mean(entry.shape[0] > rows ? width : 0);
  for (const Range band : MergedWeights::bands_of(tensor)) {
    const std::vector<float> values = weights.read(tensor, band, entry.dtype);
    for (size_t i = 0; i < values.size() && !mean.empty(); ++i)
      mean[i % width] += values[i] / static_cast<double>(rows);
    write_rows(values);
  }
  if (!mean.empty()) write_rows({mean.begin(), mean.end()});
}

}  // namespace

void write(const ModelSource& source, const MergedWeights& weights, DType dtype,
           const fs::path& path, const std::string& name) {
  Architecture network(source.spec);
  Vocabulary vocabulary(source);
  Keys keys = std::move(network.keys);
  keys.merge(vocabulary.keys);
  keys.merge(sampling_keys(source));
  keys["general.name"] = name;
  keys[network.name() + ".vocab_size"] =
      static_cast<uint32_t>(source.spec.vocab_size + (vocabulary.adds_token ? 1 : 0));
  keys["general.type"] = std::string("model");
  keys["general.file_type"] = file_type(dtype);
  keys["general.quantization_version"] = uint32_t{2};

  const std::vector<Source> tensors = sources_of(weights.spec(), weights.tensors());
  std::vector<TensorEntry> entries;
  entries.reserve(tensors.size() + 1);
  for (const Source& tensor : tensors)
    entries.push_back(entry_for(tensor, weights, dtype, vocabulary.adds_token));
  if (!network.rope_divisors.empty())
    entries.push_back({"rope_freqs.weight", {std::ssize(network.rope_divisors)}});
  const Layout layout(keys, entries);
  check_room(path, layout.bytes);

  const File file = File::create(path);
  file.append(layout.header);
  file.resize(layout.bytes);
  Progress progress("writing", "tensors", std::ssize(tensors));
  for (int64_t i = 0; i < std::ssize(tensors); progress.update(++i)) {
    const StoredTensor& tensor = *tensors[i].tensor;
    RowWriter write_rows(file, layout.starts[i], entries[i].dtype);
    if (is_table(entries[i].name)) {
      write_table(weights, tensor, entries[i], write_rows);
      continue;
    }
    for (int64_t group = 0; group < tensor.groups(); ++group) {
      const Range rows = tensors[i].rows.shifted(group * tensor.height() / tensor.groups());
      std::vector<float> values = weights.read(tensor, rows, entries[i].dtype);
      if (follows_file(tensors[i])) values = in_file_order(tensor, values);
      network.convert(entries[i].name, rows.count(), values);
      write_rows(values);
    }
  }
  if (!network.rope_divisors.empty())
    RowWriter(file, layout.starts.back(), DType::float32)(network.rope_divisors);
  file.sync();
}

}  // namespace backspool::gguf
