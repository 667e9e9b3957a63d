#include "runs/export.h"

#include "framework/core/reporting.h"
#include "framework/data/text.h"
#include "models/hugging_face.h"
#include "runs/gguf/gguf.h"
#include "runs/inference/export_options.h"
#include "runs/inference/merged_weights.h"

namespace backspool {
namespace {

void write_folder(const ModelSource& source, const MergedWeights& weights, DType dtype,
                  const fs::path& folder) {
  make_folder(folder);
  std::map<std::string, Shape> shapes;
  for (const StoredTensor& tensor : weights.tensors()) shapes[tensor.name] = tensor.shape;
  const SafetensorsWriter writer(folder, "model", shapes, dtype);
  writer.write_headers();
  Progress progress("writing", "tensors", std::ssize(shapes));
  int64_t done = 0;
  for (const StoredTensor& tensor : weights.tensors()) {
    int64_t first = 0;
    for (const Range band : MergedWeights::bands_of(tensor)) {
      const std::vector<float> values = weights.read(tensor, band, dtype);
      const int64_t count = std::ssize(values);
      std::vector<char> bytes(bytes_of(dtype, count));
      convert_on_host({values.data()}, {bytes.data(), dtype}, count);
      writer.write(tensor.name, first, bytes.data(), count);
      first += count;
    }
    progress.update(++done);
  }
  writer.sync();
  write_file(folder / "config.json", config_json(source.spec, dtype));
  source.save_text_files(folder);
}

}  // namespace

void ExportOptions::add_options(Options& options) {
  options.add("weights", &weights, "their type; the last two are for GGUF [as they are stored]")
      .one_of({"float32", "bfloat16", "float16", "q8_0", "q4_0"});
  options.add("base_model", &runtime.base_model, "where an adapter's base has moved").alias("base");
  runtime.add_thread_option(options);
}

void export_model(const std::string& name, const std::string& out, const ExportOptions& options) {
  fs::path path = fs::absolute(expand_home(out)).lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  const bool is_gguf = lowered(path.extension().string()) == ".gguf";
  if (is_present(path) && (is_gguf || !fs::is_directory(path) || !fs::is_empty(path)))
    refuse("{} already exists; name a new {}", out, is_gguf ? "file" : "folder");
  if (!is_gguf && !options.weights.empty() && is_quantized(dtype_named(options.weights))) {
    refuse(
        "a model folder cannot hold {} weights; end -o with .gguf, or give --weights to the "
        "command that runs the model",
        options.weights);
  }

  const ModelSource source(name, options.runtime.base_model);
  const ComputeScope compute(options.runtime);
  const MergedWeights weights(source);
  const DType dtype =
      options.weights.empty() ? weights.stored_type() : dtype_named(options.weights);

  make_folder(path.parent_path());
  const fs::path unfinished = path.string() + kBeingWritten;
  fs::remove_all(unfinished);
  try {
    (is_gguf ? gguf::write : write_folder)(source, weights, dtype, unfinished);
    check_stop();
    fs::rename(unfinished, fs::weakly_canonical(path));
  } catch (...) {
    fs::remove_all(unfinished);
    throw;
  }
  sync_folder(path.parent_path());
}

void export_model(const std::string& name, const std::string& out, const Settings& settings,
                  const Control& control) {
  const ControlScope scope(control);
  export_model(name, out, options_from<ExportOptions>(settings));
}

}  // namespace backspool
