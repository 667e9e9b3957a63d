#include "runs/export.h"

#include <algorithm>

#include "framework/core/reporting.h"
#include "framework/io/text.h"
#include "models/hugging_face.h"
#include "runs/exporting/export_options.h"
#include "runs/exporting/gguf/gguf.h"
#include "runs/exporting/gguf/modelfile.h"
#include "runs/loading/merged_weights.h"

namespace backspool {
namespace {

void write_folder(const ModelSource& source, const MergedWeights& weights, DType dtype,
                  const fs::path& folder) {
  const OtherParts others = weights.other_parts();
  make_folder(folder);
  std::map<std::string, SafetensorsWriter::Declaration> declared;
  int64_t elements = 0;
  for (const StoredTensor& tensor : weights.tensors()) {
    declared[others.name_of(tensor)] = {tensor.shape, dtype};
    elements += tensor.shape.count();
  }
  check_room(folder, bytes_of(dtype, elements) + others.bytes());
  const SafetensorsWriter writer(folder, "model", declared, others.tensors());
  writer.write_headers();
  Progress progress("writing", "tensors", std::ssize(declared));
  int64_t done = 0;
  for (const StoredTensor& tensor : weights.tensors()) {
    for (const Range band : MergedWeights::bands_of(tensor)) {
      write_rectangle(writer, others.name_of(tensor), tensor, band, {0, tensor.width()},
                      weights.read(tensor, band, dtype), dtype);
    }
    progress.update(++done);
  }
  writer.sync();
  write_file(folder / "config.json", config_json(weights.spec(), dtype));
  source.save_text_files(folder);
}

/// Where the output goes, and the folder on the same disk in which it lies until it is whole.
class Destination {
 public:
  explicit Destination(const std::string& out) : name_(out) {
    if (out.empty()) refuse("the output has no name; give a new folder or .gguf file");
    path_ = fs::absolute(expand_home(out)).lexically_normal();
    if (!path_.has_filename()) path_ = path_.parent_path();
    // A folder that exists may be a mount point or someone's working directory, so it stays.
    fills_folder_ = !is_gguf() && fs::is_directory(status_of(path_));
    staging_ = (fills_folder_ ? path_ / "model" : path_).string() + kBeingWritten;
    check_free();
  }

  const fs::path& path() const { return path_; }
  bool is_gguf() const { return lowered(path_.extension().string()) == ".gguf"; }

  void write(const std::function<void(const fs::path&)>& write_to) const {
    make_folder(staging_);
    const File lock = File::edit(staging_ / "lock");
    if (!lock.try_lock()) refuse("another export is writing {}; choose another name", name_);
    const fs::path unfinished = staging_ / "output";
    try {
      fs::remove_all(unfinished);
      write_to(unfinished);
      check_stop();
      check_free();
      fills_folder_ ? move_files(unfinished) : fs::rename(unfinished, path_);
    } catch (...) {
      fs::remove_all(staging_);
      throw;
    }
    fs::remove_all(staging_);
    sync_folder(staging_.parent_path());
  }

 private:
  void check_free() const {
    const auto is_someones = [&](const fs::path& entry) {
      return entry != staging_ && entry.filename() != "lost+found";
    };
    if (fills_folder_ ? std::ranges::any_of(fs::directory_iterator(path_), is_someones)
                      : is_present(path_))
      refuse("{} already exists; name a new {}", name_, is_gguf() ? "file" : "folder");
  }

  /// It is no model until it has its config, so that goes last.
  void move_files(const fs::path& from) const {
    std::vector<fs::path> files(fs::directory_iterator(from), fs::directory_iterator{});
    std::partition(files.begin(), files.end(),
                   [](const fs::path& f) { return f.filename() != "config.json"; });
    for (const fs::path& file : files) fs::rename(file, path_ / file.filename());
  }

  std::string name_;
  fs::path path_, staging_;
  bool fills_folder_;
};

/// With a Modelfile beside it, unless the model has no tokenizer.
void write_gguf(const ModelSource& source, const MergedWeights& weights, DType dtype,
                const Destination& to) {
  const fs::path modelfile = fs::path(to.path()).replace_extension("Modelfile");
  const std::string text =
      source.tokenizer ? gguf::modelfile_for(source, to.path().filename()) : "";
  if (!text.empty() && is_present(modelfile) && read_file(modelfile) != text)
    refuse("{} already exists; remove it, or name a new file", modelfile.string());
  to.write([&](const fs::path& path) {
    gguf::write(source, weights, dtype, path, repaired(to.path().stem().string()));
  });
  if (!text.empty()) write_file(modelfile, text);
}

/// QLoRA's adapter belongs on the blocks that it was trained on. But written as blocks that are no
/// finer, their sum would round straight back to them, and the adapter would be lost.
std::optional<DType> blocks_to_merge_into(const ModelSource& source, const std::string& written) {
  const std::string& trained = source.trained_weights;
  if (trained.empty() || written == trained || written == "q4_0") return std::nullopt;
  return dtype_named(trained);
}

void export_to(const Destination& to, const ExportOptions& options,
               const std::function<ModelSource()>& open) {
  if (!to.is_gguf() && !options.weights.empty() && is_quantized(dtype_named(options.weights))) {
    refuse(
        "a model folder cannot hold {} weights; end -o with .gguf, or give --weights to the "
        "command that runs the model",
        options.weights);
  }
  const ModelSource opened = open();
  const ComputeScope compute(options.runtime);
  const MergedWeights weights(opened, blocks_to_merge_into(opened, options.weights));
  ModelSource source = opened;
  source.spec = weights.spec();
  const DType dtype =
      options.weights.empty() ? weights.keeping_type() : dtype_named(options.weights);
  if (options.weights.empty() && dtype != weights.stored_type()) {
    note("writing {}, as the base's {} would round away part of what the adapter has learnt",
         name_of(dtype), name_of(weights.stored_type()));
  }
  if (to.is_gguf()) return write_gguf(source, weights, dtype, to);
  to.write([&](const fs::path& path) { write_folder(source, weights, dtype, path); });
}

}  // namespace

void ExportOptions::add_options(Options& options) {
  options
      .add(
          "weights", &weights,
          "their type; the last two are for GGUF [as they are stored, or wider to keep an adapter]")
      .one_of({"float32", "bfloat16", "float16", "q8_0", "q4_0"});
  options.add("base_model", &runtime.base_model, "where an adapter's base has moved").alias("base");
  runtime.add_thread_option(options);
}

void export_model(const std::string& name, const std::string& out, const ExportOptions& options) {
  export_to(Destination(out), options,
            [&] { return ModelSource(name, options.runtime.base_model); });
}

void export_model(const std::string& name, const std::string& out, const Settings& settings,
                  const Control& control) {
  const ControlScope scope(control);
  export_model(name, out, options_from<ExportOptions>(settings));
}

void export_model(const Model& model, const std::string& out, const Settings& settings,
                  const Control& control) {
  const ControlScope scope(control);
  const auto options = options_from<ExportOptions>(settings);
  const LoadedModel& loaded = model.loaded();
  export_to(Destination(out), options, [&] {
    const ModelSource& first = loaded.source;
    const std::string& moved = options.runtime.base_model;
    ModelSource again(first.on_hub.empty() ? first.name : first.on_hub,
                      moved.empty() && first.folder != first.base_folder ? first.lora.base : moved);
    if (again.stamp() != loaded.stamp)
      refuse("{} has changed since it was loaded; export it by name, or load it again", first.name);
    return again;
  });
}

}  // namespace backspool
