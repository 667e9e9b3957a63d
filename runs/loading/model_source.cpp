#include "runs/loading/model_source.h"

#include <array>
#include <optional>
#include <set>
#include <utility>

#include "framework/checkpoints/checkpoint.h"
#include "framework/checkpoints/tensor_finder.h"
#include "framework/checkpoints/weights.h"
#include "framework/core/reporting.h"
#include "models/decoder.h"
#include "models/families/family.h"
#include "models/hugging_face.h"
#include "models/lora.h"
#include "runs/loading/fingerprints.h"
#include "runs/loading/named_template.h"
#include "runs/loading/other_files.h"

namespace backspool {
namespace {

/// Where the model that `name` stands for may be, in order.
std::array<fs::path, 3> places_of(const fs::path& name) {
  return {name, name / "best", name / "last"};
}

/// By its name, or by its first bytes: Ollama's files have no extension.
bool is_gguf(const fs::path& path) {
  return path.extension() == ".gguf" ||
         (fs::is_regular_file(path) && File::open(path).read(4) == "GGUF");
}

[[noreturn]] void refuse_gguf(const fs::path& path) {
  refuse(
      "{} is a GGUF file, which is for llama.cpp; name the folder, run or hub model that it was "
      "made from, with --weights q8_0 or q4_0 to quantise that",
      path.string());
}

/// The part of a MODEL that is in one folder: whole weights, an adapter, or both.
struct ModelFolder {
  ModelFolder(const std::string& name, ModelPart part) {
    if (part == ModelPart::weights && !is_local(name)) {
      // What cannot be run is refused before its weights are downloaded.
      Tokenizer::from(ModelFolder(name, ModelPart::tokenizer).tokenizer);
    }
    std::optional<CheckpointFiles> checkpoint;
    const auto open = [&] {
      checkpoint.reset();
      path = find_model(name, part);
      if (part == ModelPart::weights && is_checkpoint(path)) checkpoint.emplace(path, false);
      adapter_config = Json::read_if_present(path / LoraSpec::kConfigFile);
      const bool is_whole = !adapter_config || is_present(path / "model.safetensors") ||
                            is_present(path / "model.safetensors.index.json");
      config = is_whole ? Json::read(path / "config.json") : Json();
      if (is_whole) spec = spec_from_config(config);
      if (adapter_config) lora = LoraSpec::from_config(adapter_config);
      if (!is_whole) run = Json::read_if_present(path / "trainer.json");
      if (part == ModelPart::config) return;
      generation.reset();
      if (is_whole || is_present(path / GenerationConfig::kFile)) generation.emplace(path, config);
      tokenizer = read_tokenizer_files(path);
      if (is_whole && !spec.family->text_module.empty()) other_files = read_other_files(path);
      if (part != ModelPart::weights) return;
      if (is_whole) weights = std::make_shared<SafetensorsReader>(path, "model");
      if (!adapter_config) return;
      adapter_weights = std::make_shared<SafetensorsReader>(path, LoraSpec::kWeightsStem);
      for (const auto& [key, entry] : adapter_weights->entries()) lora.rules.account_for(key);
    };
    try {
      read_steadily(places_of(expand_home(name)), open);
    } catch (const InputError&) {
      if (checkpoint) checkpoint->verify();  // Damage is the likelier cause.
      throw;
    }
    if (checkpoint) checkpoint->verify();
  }

  fs::path path;
  Json config, adapter_config, run;
  DecoderSpec spec;
  LoraSpec lora;
  std::optional<GenerationConfig> generation;
  TokenizerFiles tokenizer;
  std::map<std::string, std::string> other_files;
  std::shared_ptr<const SafetensorsReader> weights, adapter_weights;
};

ModelFolder open_base(const std::string& adapter, const std::string& name, ModelPart part) {
  if (name.empty()) refuse("the adapter {} does not name its base; give it with --base", adapter);
  try {
    ModelFolder base(name, part);
    if (!base.config) refuse("it is an adapter too, which `export` can merge");
    return base;
  } catch (const InputError& error) {
    refuse("{} is an adapter of {}, and --base says where that has moved: {}", adapter,
           excerpt(name), error.what());
  }
}

/// Unties the head where the files have one of their own.
void adopt_stored_head(ModelSource& source) try {
  if (!source.spec.tie_embeddings) return;
  const auto files = source.weights
                         ? source.weights
                         : std::make_shared<SafetensorsReader>(source.base_folder, "model");
  if (!stores_own_head(source.spec, *files)) return;
  source.spec.tie_embeddings = false;
  note_once(fmt::format(
      "note: lm_head.weight of {} differs from its embedding, so tie_word_embeddings is ignored",
      source.name));
} catch (const InputError&) {  // Whoever needs the weights will hear what is wrong with them.
  return;
}

/// Adds to the open weights the rows of the tokens that the model has gained.
void grow_weights(const ModelSource& source) {
  if (!source.weights || source.stored_vocab_size == 0) return;
  DecoderSpec stored_spec = source.spec;
  stored_spec.vocab_size = source.stored_vocab_size;
  const auto stored = make_decoder(stored_spec), grown = make_decoder(source.spec);
  const std::vector<StoredTensor> before = stored->stored_tensors(),
                                  after = grown->stored_tensors();
  const TensorFinder finder(*source.weights, before);
  for (size_t i = 0; i < before.size(); ++i) {
    if (before[i].shape[0] == after[i].shape[0]) continue;
    std::const_pointer_cast<SafetensorsReader>(source.weights)
        ->grow(finder.entry_of(before[i]), after[i].shape[0]);
  }
}

/// The rows of the adapter's own embedding or head, which people resize for new tokens. 0 if it has
/// neither, or if its weights have not been downloaded.
int64_t saved_vocab_size(const ModelSource& source) {
  if (source.lora.rules.json().empty()) return 0;
  auto files = source.adapter_weights;
  if (!files && !is_present(source.folder / "adapter_model.safetensors")) return 0;
  if (!files) files = std::make_shared<SafetensorsReader>(source.folder, LoraSpec::kWeightsStem);
  const auto model = with_adapters(make_decoder(source.spec), source.lora);
  for (const StoredTensor& tensor : model->stored_tensors()) {
    const auto found = files->entries().find(tensor.name);
    if (found == files->entries().end() || !is_saved_table(tensor)) continue;
    const std::vector<int64_t>& sizes = found->second.sizes;
    if (sizes.size() == 2 && sizes[0] > 0 && sizes[0] <= DecoderSpec::kMaxSize) return sizes[0];
  }
  return 0;
}

void grow_to_tokenizer(ModelSource& source) {
  if (source.tokenizer->size() <= source.spec.vocab_size) return;
  source.stored_vocab_size = std::exchange(source.spec.vocab_size, source.tokenizer->size());
  grow_weights(source);
}

}  // namespace

bool is_local(const std::string& name) { return is_present(current_version(expand_home(name))); }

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
    if (is_gguf(path)) refuse_gguf(path);
    refuse("{} is a file; a model is a folder with config.json and model.safetensors", name);
  }
  for (const fs::path& place : places_of(path)) {
    fs::path folder = current_version(place);
    if (!holds_model(folder)) continue;
    if (place == path && is_checkpoint(path / "last"))
      note_once(fmt::format("note: {0} has a model of its own; that of its run is {0}/last", name));
    return folder;
  }
  if (part == ModelPart::tokenizer) return path;
  if (is_present(path / "log.txt")) refuse("the run in {} has no checkpoint yet", name);
  for (const auto& entry : fs::directory_iterator(path)) {
    if (entry.path().extension() == ".gguf") refuse_gguf(entry.path());
    if (entry.path().filename() == "ckpt.pt") {
      refuse("{} is a PyTorch file; use the model's Hugging Face folder, with safetensors",
             entry.path().string());
    }
  }
  refuse("{} has no config.json, so it is not a model folder", name);
}

std::shared_ptr<const Tokenizer> find_tokenizer(const std::string& name,
                                                const std::string& moved_base) {
  if (name == "byte") return Tokenizer::of_bytes();
  if (name == "char" || name == "bpe") {
    refuse("the {} tokenizer depends on a text; name the run or the prepared folder that has it",
           name);
  }
  const fs::path path = expand_home(name);
  const bool is_file = fs::is_regular_file(status_of(path)) || path.extension() == ".json";
  if (is_file && is_gguf(path)) refuse_gguf(path);
  fs::path place = path;
  TokenizerFiles files;
  read_steadily(places_of(path), [&] {
    if (!is_file) place = find_model(name, ModelPart::tokenizer);
    files = read_tokenizer_files(place);
  });
  if (!files.texts.empty()) return Tokenizer::from(files);
  refuse_unread_tokenizer(place);
  if (!is_file && is_present(place / LoraSpec::kConfigFile)) {  // An adapter has its base's.
    const ModelSource adapter(name, moved_base, ModelPart::tokenizer);
    if (adapter.tokenizer) return adapter.tokenizer;
  }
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

ModelSource::ModelSource(std::string given, const std::string& moved_base, ModelPart part)
    : name(std::move(given)) {
  const ModelFolder own(name, part);
  if (own.config && !moved_base.empty())
    refuse("{} has weights of its own, so it takes no base; remove --base", name);
  const std::string base_name = own.config ? name : moved_base.empty() ? own.lora.base : moved_base;
  const ModelFolder base = own.config ? own : open_base(name, base_name, part);
  folder = own.path;
  base_folder = base.path;
  config = base.config;
  spec = base.spec;
  lora = own.lora;
  if (lora.rank > 0) drop_absent_targets(lora, *make_decoder(spec));
  // A folder's name must hold from any working directory, and a name on the hub at any time.
  lora.base = is_local(base_name) ? fs::absolute(base_folder).lexically_normal().string()
                                  : pinned_name(base_name, base_folder);
  if (!is_local(name)) on_hub = pinned_name(name, folder);
  // peft's files have no place for a context that training made longer.
  for (const Json& length : own.run["config"]["block_size"].items()) {
    const int64_t trained =
        Json::parse(length.string(), length.place()).integer(1, DecoderSpec::kMaxSize);
    if (!spec.learned_positions) spec.context = std::max(spec.context, trained);
  }
  for (const Json& type : own.run["config"]["weights"].items()) {
    if (type.string() == "q8_0" || type.string() == "q4_0") trained_weights = type.string();
  }
  base_is_given = !moved_base.empty();
  trained_base = own.run["base_fingerprint"].string("");
  weights = base.weights;
  adapter_weights = own.adapter_weights;
  generation = own.generation.value_or(base.generation.value_or(GenerationConfig()));
  other_files = base.other_files;
  TokenizerFiles files = own.tokenizer.texts.empty() ? base.tokenizer : own.tokenizer;
  if (const char* own_template = "chat_template.jinja";
      !files.texts.empty() && own.tokenizer.texts.empty() && is_present(folder / own_template))
    files.texts[own_template] = read_json_text(folder / own_template);
  tokenizer = Tokenizer::from(files);
  adopt_stored_head(*this);
  if (const int64_t saved = saved_vocab_size(*this); saved > 0) {
    if (saved == spec.vocab_size) return;
    stored_vocab_size = std::exchange(spec.vocab_size, saved);
    grow_weights(*this);
    return;
  }
  // An adapter's run may have added tokens, for which its base has no rows.
  if (!own.config && tokenizer && tokenizer->size() > spec.vocab_size &&
      !base.tokenizer.texts.empty() && tokenizer->size() > Tokenizer::from(base.tokenizer)->size())
    grow_to_tokenizer(*this);
}

void ModelSource::set_chat_template(const std::string& named) {
  const auto before = std::exchange(tokenizer, with_chat_template(tokenizer, named, true));
  if (!before || tokenizer->size() == before->size()) return;
  if (lora.rank > 0)
    refuse("{} is an adapter, so it cannot gain the tokens of {}; `export` it first", name, named);
  grow_to_tokenizer(*this);
}

ModelSource ModelSource::open_adapter(const std::string& adapter) const {
  const fs::path place = find_model(adapter, ModelPart::config);
  if (ModelFolder(adapter, ModelPart::config).config)
    refuse("{} is a whole model, not an adapter; serve it by itself", place.string());
  ModelSource other(adapter, lora.base);
  if (other.spec.vocab_size == spec.vocab_size) other.base_fingerprint_ = base_fingerprint_;
  if (!other.trained_base.empty() && !other.has_base_fingerprint(other.trained_base))
    refuse("{} was trained on other weights than those of {}; name its own base with -m", adapter,
           name);
  return other;
}

ModelSource ModelSource::with_vocabulary(int64_t size) const {
  if (size == spec.vocab_size) return *this;
  ModelSource copy = *this;
  if (stored_vocab_size == 0) copy.stored_vocab_size = spec.vocab_size;
  copy.spec.vocab_size = size;
  copy.weights = nullptr;
  return copy.opened();
}

ModelSource ModelSource::opened() const {
  ModelSource copy = *this;
  if (!weights && !folder.empty()) {
    copy.weights = std::make_shared<SafetensorsReader>(base_folder, "model");
    grow_weights(copy);
  }
  if (!adapter_weights && lora.rank > 0)
    copy.adapter_weights = std::make_shared<SafetensorsReader>(folder, LoraSpec::kWeightsStem);
  return copy;
}

std::string ModelSource::base_fingerprint() const {
  if (base_fingerprint_->empty()) *base_fingerprint_ = whole_fingerprint(*weights, config);
  return *base_fingerprint_;
}

std::string ModelSource::fingerprint() const {
  if (!weights) return "";
  if (!adapter_weights) return base_fingerprint();
  const std::string& rules = lora.rules.json();
  const std::string settings =
      rules.empty() ? fmt::format("{}", lora.alpha) : fmt::format("[{}, {}]", lora.alpha, rules);
  return base_fingerprint() + whole_fingerprint(*adapter_weights, Json::parse(settings, name));
}

bool ModelSource::has_base_fingerprint(std::string_view saved) const {
  return saved == (is_sampled(saved) ? sampled_fingerprint(*weights) : base_fingerprint());
}

bool ModelSource::has_fingerprint(std::string_view saved) const {
  if (!weights || !is_sampled(saved)) return saved == fingerprint();
  return saved == sampled_fingerprint(*weights) +
                      (adapter_weights ? sampled_fingerprint(*adapter_weights) : "");
}

std::string ModelSource::stamp() const {
  if (adapter_weights) return fingerprint();
  std::string text = sampled_fingerprint(*weights) + config.dump();
  std::error_code gone;
  for (const auto& [key, entry] : weights->entries())
    text += fmt::format(" {}", fs::last_write_time(entry.path, gone).time_since_epoch().count());
  return fmt::format("{:016x}", checksum(text));
}

void check_weights(const LanguageModel& model, const ModelSource& source) {
  check_tensors(model.base(), *source.weights);
  if (!source.adapter_weights) return;
  // peft would load whatever else is there, such as a resized embedding.
  std::set<std::string> names;
  for (const StoredTensor& tensor : model.stored_tensors()) names.insert(tensor.name);
  for (const auto& [key, entry] : source.adapter_weights->entries()) {
    // Before transformers 5, each expert and each router was a module that could be adapted.
    const bool is_routed = key.find(".experts.") != std::string::npos ||
                           key.find(".mlp.gate.") != std::string::npos ||
                           key.find(".mlp.router.") != std::string::npos;
    const bool is_factor = key.ends_with(".lora_A.weight") || key.ends_with(".lora_B.weight");
    if (names.contains(key) || (is_factor && !is_routed)) continue;
    if (key.ends_with(".trainable_tokens_delta") &&
        !(source.lora.embedding_tokens.empty() && source.lora.head_tokens.empty()))
      continue;
    // Beside a resized table, peft saves both of its wrapper's copies.
    if (key.ends_with(".original_module.weight") || key.ends_with(".modules_to_save.weight"))
      continue;
    refuse("{} also holds {}, which its config does not account for; merge it with peft",
           entry.path.string(), excerpt(key));
  }
  check_tensors(model, *source.adapter_weights);
  if (source.trained_base.empty() || source.has_base_fingerprint(source.trained_base)) return;
  if (!source.base_is_given) {
    refuse(
        "the base model {} has changed since {} was trained on it; restore it, or name a base with "
        "--base",
        source.base_folder.string(), source.name);
  }
  note_once(fmt::format("warning: {} was trained on other weights than those in {}", source.name,
                        source.base_folder.string()));
}

void ModelSource::revisit(const std::function<void(const fs::path&)>& read) const {
  const auto places = places_of(expand_home(name));
  const bool may_be_live = on_hub.empty() && is_local(name);
  read_steadily(places, [&] { read(may_be_live ? find_model(name, ModelPart::config) : folder); });
}

void ModelSource::save_text_files(const fs::path& to) const {
  for (const auto& [file, text] : other_files) write_file(to / file, text);
  if (tokenizer) tokenizer->save(to);
  const std::string sampling = generation.text(tokenizer ? tokenizer->eos() : -1, spec.eos_tokens);
  if (!sampling.empty()) write_file(to / GenerationConfig::kFile, sampling);
}

}  // namespace backspool
