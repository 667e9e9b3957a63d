#include "runs/export.h"

#include "framework/backends/devices.h"
#include "framework/core/reporting.h"
#include "framework/engine/weights.h"
#include "models/lora.h"
#include "runs/inference/export_options.h"
#include "runs/inference/model_source.h"

namespace backspool {

void ExportOptions::add_options(Options& options) {
  options.add("weights", &weights, "their type [as they are stored]")
      .one_of({"float32", "bfloat16", "float16"});
  options.add("base_model", &runtime.base_model, "where an adapter's base has moved").alias("base");
  runtime.add_thread_option(options);
}

void export_model(const std::string& name, const std::string& out, const ExportOptions& options) {
  fs::path folder = fs::absolute(expand_home(out)).lexically_normal();
  if (!folder.has_filename()) folder = folder.parent_path();
  if (folder.extension() == ".gguf") refuse("{} names a GGUF file; name a folder", out);
  if (is_present(folder) && !(fs::is_directory(folder) && fs::is_empty(folder)))
    refuse("{} already exists; name a new folder", out);

  const LoadedModel loaded(ModelSource(name, options.runtime.base_model), options.runtime);
  const ComputeScope compute(loaded.runtime);
  const auto* adapted = dynamic_cast<const AdaptedModel*>(loaded.network.get());
  const LanguageModel& model = adapted != nullptr ? adapted->base() : *loaded.network;
  const DType dtype =
      options.weights.empty() ? model.store().precision().matrices : dtype_named(options.weights);

  const fs::path unfinished = folder.string() + kBeingWritten;
  fs::remove_all(unfinished);
  make_folder(unfinished);
  try {
    const std::unique_ptr<WeightArray> weights =
        adapted != nullptr ? adapted->merged() : std::make_unique<TensorArray>(model.store());
    save_tensors(model, *weights, unfinished, "model", dtype);
    write_file(unfinished / "config.json", model.config_json(dtype));
    loaded.source.save_text_files(unfinished);
    check_stop();
    fs::rename(unfinished, fs::weakly_canonical(folder));
  } catch (...) {
    fs::remove_all(unfinished);
    throw;
  }
  sync_folder(folder.parent_path());
}

void export_model(const std::string& name, const std::string& out, const Settings& settings,
                  const Control& control) {
  const ControlScope scope(control);
  export_model(name, out, options_from<ExportOptions>(settings));
}

}  // namespace backspool
