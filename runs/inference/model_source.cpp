#include "runs/inference/model_source.h"

#include "framework/core/reporting.h"
#include "framework/engine/checkpoint.h"
#include "framework/engine/weights.h"
#include "models/decoder.h"
#include "models/hugging_face.h"

namespace backspool {

fs::path find_model(const std::string& name, ModelPart part) {
  fs::path path = current_version(expand_home(name));
  if (!is_present(path)) {
    // "out/run" is a mistyped path, not a hub name, if there is a folder "out".
    if (is_hub_name(name) && !fs::is_directory(path.parent_path())) return fetch_model(name, part);
    if (is_hub_name(name)) {
      refuse("the model {} does not exist in the folder {}; to get it from the hub, run elsewhere",
             excerpt(name), path.parent_path().string());
    }
    refuse(
        "the model {} does not exist; name a model folder, a run's out_dir or a model on the hub",
        excerpt(name));
  }
  if (!fs::is_directory(path)) {
    if (path.filename() == "config.json" && part == ModelPart::config)
      return fs::absolute(path).parent_path();
    refuse("{} is a {}file; a model is a folder with config.json and model.safetensors", name,
           path.extension() == ".gguf" ? "GGUF " : "");
  }
  for (const fs::path& folder :
       {path, current_version(path / "best"), current_version(path / "last")}) {
    if (is_present(folder / "config.json")) return folder;
  }
  if (part == ModelPart::tokenizer) return path;
  if (is_present(path / "log.txt")) refuse("the run in {} has no checkpoint yet", name);
  for (const auto& entry : fs::directory_iterator(path)) {
    if (entry.path().extension() == ".gguf" || entry.path().filename() == "ckpt.pt") {
      refuse("{} is a GGUF or PyTorch file; use the model's Hugging Face folder, with safetensors",
             entry.path().string());
    }
  }
  refuse("{} has no config.json, so it is not a model folder", name);
}

std::shared_ptr<const Tokenizer> find_tokenizer(const std::string& name) {
  if (name == "byte") return Tokenizer::of_bytes();
  if (name == "char" || name == "bpe") {
    refuse("the {} tokenizer depends on a text; name the run or the prepared folder that has it",
           name);
  }
  const fs::path path = expand_home(name);
  const bool is_file = fs::is_regular_file(status_of(path)) || path.extension() == ".json";
  std::shared_ptr<const Tokenizer> tokenizer =
      Tokenizer::load(is_file ? path : find_model(name, ModelPart::tokenizer));
  if (!tokenizer) refuse("{} has neither tokenizer.json nor vocab.json and merges.txt", name);
  return tokenizer;
}

ModelSource::ModelSource(std::string given, ModelPart part)
    : name(std::move(given)),
      folder(find_model(name, part)),
      spec(spec_from_config(Json::read(folder / "config.json"))) {
  if (part == ModelPart::weights && is_checkpoint(folder)) verify_checkpoint(folder, false);
  if (part >= ModelPart::tokenizer) tokenizer = Tokenizer::load(folder);
}

LoadedModel::LoadedModel(ModelSource from, Runtime where, bool prefers_speed)
    : source(std::move(from)), runtime(std::move(where)) {
  const ComputeScope compute(runtime);
  Device& device = compute.announced();
  runtime.device = device.info().id;
  auto model = make_decoder(source.spec, runtime.inference_mesh(source.spec));
  load_for_inference(*model, source.folder, device,
                     runtime.arithmetic(device.info(), prefers_speed));
  network = std::move(model);
}

LoadedModel::~LoadedModel() {
  Device& device = network->store().device();
  const auto turn = device.take_turn();
  network.reset();
  try {
    device.trim();
  } catch (const Error&) {  // The device has failed, and whoever was using it has heard so.
    return;
  }
}

}  // namespace backspool
