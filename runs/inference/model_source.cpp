#include "runs/inference/model_source.h"

#include <array>
#include <optional>
#include <utility>

#include "framework/core/reporting.h"
#include "framework/engine/checkpoint.h"
#include "framework/engine/weights.h"
#include "models/decoder.h"
#include "models/hugging_face.h"

namespace backspool {
namespace {

/// Where the model that `name` stands for may be, in order.
std::array<fs::path, 3> places_of(const fs::path& name) {
  return {name, name / "best", name / "last"};
}

void refuse_adapter(const fs::path& folder) {
  if (!is_present(folder / "adapter_config.json")) return;
  refuse(
      "{} makes this an adapter, which cannot be loaded; merge it with peft's merge_and_unload, or "
      "move the file to use the model without it",
      (folder / "adapter_config.json").string());
}

/// Unties the head where the files have one of their own.
void adopt_stored_head(ModelSource& source) try {
  if (!source.spec.tie_embeddings) return;
  const auto files =
      source.weights ? source.weights : std::make_shared<SafetensorsReader>(source.folder, "model");
  if (!stores_own_head(source.spec, *files)) return;
  source.spec.tie_embeddings = false;
  note_once(fmt::format(
      "note: lm_head.weight of {} differs from its embedding, so tie_word_embeddings is ignored",
      source.name));
} catch (const InputError&) {  // Whoever needs the weights will hear what is wrong with them.
  return;
}

}  // namespace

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
  for (const fs::path& place : places_of(path)) {
    fs::path folder = current_version(place);
    if (is_present(folder / "config.json")) return folder;
  }
  if (part == ModelPart::tokenizer) return path;
  refuse_adapter(path);
  if (is_present(path / "log.txt")) refuse("the run in {} has no checkpoint yet", name);
  for (const auto& entry : fs::directory_iterator(path)) {
    if (entry.path().extension() == ".gguf" || entry.path().filename() == "ckpt.pt") {
      refuse("{} is a GGUF or PyTorch file; use the model's Hugging Face folder, with safetensors",
             entry.path().string());
    }
  }
  refuse("{} has no config.json, so it is not a model folder", name);
}

std::shared_ptr<const Tokenizer> find_tokenizer(const std::string& name, int64_t data_rule) {
  if (name == "byte") return Tokenizer::of_bytes();
  if (name == "char" || name == "bpe") {
    refuse("the {} tokenizer depends on a text; name the run or the prepared folder that has it",
           name);
  }
  const fs::path path = expand_home(name);
  const bool is_file = fs::is_regular_file(status_of(path)) || path.extension() == ".json";
  fs::path place = path;
  TokenizerFiles files;
  read_steadily(places_of(path), [&] {
    if (!is_file) place = find_model(name, ModelPart::tokenizer);
    files = TokenizerFiles::read(place, data_rule);
  });
  if (!files.texts.empty()) return Tokenizer::from(files);
  refuse_unread_tokenizer(place);
  refuse("{} has neither tokenizer.json nor vocab.json and merges.txt", name);
}

void refuse_unread_tokenizer(const fs::path& folder) {
  for (const char* file : {"tokenizer.model", "tiktoken.model", "tekken.json"}) {
    if (!is_present(folder / file)) continue;
    refuse(
        "{} cannot be read, and there is no tokenizer.json beside it; load the tokenizer in "
        "transformers and call save_pretrained to convert it",
        (folder / file).string());
  }
}

ModelSource::ModelSource(std::string given, ModelPart part, int64_t data_rule)
    : name(std::move(given)) {
  std::optional<CheckpointFiles> checkpoint;
  TokenizerFiles tokenizer_files;
  const auto open = [&] {
    checkpoint.reset();
    folder = find_model(name, part);
    if (part == ModelPart::weights && is_checkpoint(folder)) checkpoint.emplace(folder, false);
    const Json config = Json::read(folder / "config.json");
    spec = spec_from_config(config);
    if (part == ModelPart::config) return;
    generation = {folder, config};
    tokenizer_files = TokenizerFiles::read(folder, data_rule);
    if (part != ModelPart::weights) return;
    refuse_adapter(folder);
    weights = std::make_shared<SafetensorsReader>(folder, "model");
  };
  try {
    read_steadily(places_of(expand_home(name)), open);
  } catch (const InputError&) {
    if (checkpoint) checkpoint->verify();  // Damage is the likelier cause.
    throw;
  }
  if (checkpoint) checkpoint->verify();
  tokenizer = Tokenizer::from(tokenizer_files);
  adopt_stored_head(*this);
}

void ModelSource::save_text_files(const fs::path& to) const {
  if (tokenizer) tokenizer->save(to);
  const std::string sampling = generation.text(tokenizer ? tokenizer->eos() : -1, spec.eos_tokens);
  if (!sampling.empty()) write_file(to / GenerationConfig::kFile, sampling);
}

LoadedModel::LoadedModel(ModelSource from, Runtime where, bool prefers_speed)
    : source(std::move(from)), runtime(std::move(where)) {
  const ComputeScope compute(runtime);
  Device& device = compute.announced();
  runtime.device = device.info().id;
  auto model = make_decoder(source.spec, runtime.inference_mesh(source.spec));
  require(source.weights != nullptr, "LoadedModel: {} was opened without weights", source.name);
  load_for_inference(*model, *std::exchange(source.weights, {}), device,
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
