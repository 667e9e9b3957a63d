// What a MODEL argument names: a model folder, a peft adapter, a run's out_dir, or a name on the
// hub.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "framework/io/hub.h"
#include "framework/io/safetensors.h"
#include "framework/nn/language_model.h"
#include "framework/tokenizer/tokenizer.h"
#include "models/decoder_spec.h"
#include "models/lora_spec.h"
#include "runs/loading/generation_config.h"
#include "runs/settings/runtime.h"

namespace backspool {

/// Whether it names something on this machine, rather than on the hub.
bool is_local(const std::string& name);

/// The folder with the model's files, of which only `part` need be there.
fs::path find_model(const std::string& name, ModelPart part);

/// "char" is not among these: it depends on the text. Refuses a model that has no tokenizer.
std::shared_ptr<const Tokenizer> find_tokenizer(const std::string& name,
                                                const std::string& moved_base = "");

/// Refuses a folder whose tokenizer is only in a form that Backspool cannot read.
void refuse_unread_tokenizer(const fs::path& folder);

struct ModelSource {
  /// Verifies the checksums, where there are any and `part` includes the weights. All that it
  /// holds is of one save, even if a live run replaces the folder. An adapter's base is
  /// `moved_base`, unless that is empty.
  explicit ModelSource(std::string given, const std::string& moved_base = "",
                       ModelPart part = ModelPart::weights);
  /// A shape alone.
  explicit ModelSource(DecoderSpec shape) : spec(std::move(shape)) {}
  ModelSource() = default;

  /// Calls `read` with the folder, for more of its small files. A live run may have saved since.
  void revisit(const std::function<void(const fs::path&)>& read) const;
  /// Writes the tokenizer, generation_config.json and `other_files`, as far as the model has them.
  void save_text_files(const fs::path& to) const;

  /// Takes the template that `chat_template` names, with its tokens and rows for them. Copies that
  /// share its open weights must not load them afterwards.
  void set_chat_template(const std::string& named);

  /// Another adapter over this model's base. Refuses one that is known to have had another.
  ModelSource open_adapter(const std::string& adapter) const;
  /// With an embedding and a head of so many rows.
  ModelSource with_vocabulary(int64_t size) const;

  void close() { weights = adapter_weights = nullptr; }
  /// With the weights open, if it has a folder.
  ModelSource opened() const;
  /// It changes with the weights under any adapter, and with their config.
  std::string base_fingerprint() const;
  /// It changes with the adapter too. Random weights have none.
  std::string fingerprint() const;
  /// Whether those two are as any release saved them.
  bool has_base_fingerprint(std::string_view saved) const;
  bool has_fingerprint(std::string_view saved) const;
  /// It changes when the files do. Without an adapter it reads little of them, but trusts their
  /// times.
  std::string stamp() const;

  std::string name;    ///< As it was given.
  std::string on_hub;  ///< "owner/model@commit"; empty unless it came from there.
  fs::path folder;
  fs::path
      base_folder;  ///< The one with the whole weights, which is `folder` unless that has none.
  Json config;
  DecoderSpec spec;
  std::shared_ptr<const Tokenizer> tokenizer;  ///< Null if the model works on ids.
  GenerationConfig generation;
  std::map<std::string, std::string> other_files;  ///< Of a model that also sees or hears.
  int64_t stored_vocab_size = 0;                   ///< Of the base's files, if `spec` has another.
  std::string trained_base;     ///< The `base_fingerprint` that a run's adapter was trained on.
  std::string trained_weights;  ///< The type of blocks that its base was then held in, if any.
  bool base_is_given = false;   ///< By `--base`, which insists on it even if it is another.
  LoraSpec lora;                ///< Without an adapter its rank is 0, and its base is this model.
  /// Null unless `part` includes them.
  std::shared_ptr<const SafetensorsReader> weights, adapter_weights;

 private:
  std::shared_ptr<std::string> base_fingerprint_ =
      std::make_shared<std::string>();  ///< Once it is known.
};

/// Refuses weights that do not fit `model`, which has the source's adapter if there is one.
void check_weights(const LanguageModel& model, const ModelSource& source);

/// A model on its device, ready for inference.
struct LoadedModel {
  /// With `prefers_speed`, a dtype of auto is bfloat16 on a GPU. A request may choose one of
  /// the adapters `beside` it, which count from 1.
  LoadedModel(ModelSource from, Runtime where, bool prefers_speed = true,
              std::vector<ModelSource> beside = {});
  LoadedModel(const LoadedModel&) = delete;
  LoadedModel& operator=(const LoadedModel&) = delete;
  /// Gives its memory back to the system.
  ~LoadedModel();

  ModelSource source;
  std::vector<ModelSource> adapters;
  Runtime runtime;
  std::string stamp;  ///< The source's, as its weights were.
  std::unique_ptr<LanguageModel> network;
};

}  // namespace backspool
