// A family is all that is particular to one `model_type`. Each has a file in this folder, and the
// rest of the project knows it only through this struct.
#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "framework/tokenizer/side_files.h"
#include "models/decoder_spec.h"

namespace backspool {

struct ShapeConfig;
class TensorNames;

/// The network of llama.cpp that runs a model.
struct GgufNetwork {
  std::string name;
  /// Those beyond the sizes and the rotation, without the network's name before them.
  std::map<std::string,
           std::variant<uint32_t, float, bool, std::vector<bool>, std::vector<int32_t>>>
      keys;
  bool rotates_neighbours = false;  ///< Where we pair element i of a head with i + size / 2.
  bool has_window = false;
  float query_scale = 1;  ///< Goes into the queries' norm, where the network's scale is not ours.
  bool needs_rope_divisors = false;  ///< They then say all of the global layers' scaling.
  bool truncates_yarn = false;       ///< It does so for the published model too, which says not to.
  /// Special tokens that its reader of replies must see as text.
  std::vector<std::string_view> printed_tokens;
  /// Ollama runs some networks in an engine of its own, which may split text by one of llama.cpp's
  /// patterns whatever the file says, and may apply no repetition penalty.
  std::string_view ollama_splitter;
  bool ollama_penalizes = true;
  bool ollama_needs_merges = false;  ///< Even of a tokenizer that llama.cpp runs by scores.
  bool ollama_has_own_template = false;
  /// Makes any other change to a tensor, by its name there. Optional.
  std::function<void(const std::string& tensor, std::vector<float>& values)> convert;
};

struct Family {
  std::string_view name;          ///< `model_type` in config.json.
  std::string_view architecture;  ///< The class in transformers.

  /// Fills in the network. A missing key has transformers' default, and a setting that would change
  /// the output and is not supported is refused by name.
  void (*read)(const Json& config, DecoderSpec& spec);
  void (*name_tensors)(const DecoderSpec& spec, TensorNames& names);
  /// Refuses a model that llama.cpp has no network for.
  GgufNetwork (*gguf)(const DecoderSpec& spec);
  /// The text of a new model's config.json, if the family can be trained from scratch.
  std::string (*new_config)(const ShapeConfig& shape) = nullptr;
  /// The keys of a training config that mean something to this family alone.
  std::vector<std::string_view> own_keys = {};

  std::vector<std::string_view> dropout_keys = {"attention_dropout"};
  std::vector<std::string_view> vocabulary_keys = {"vocab_size"};
  bool reads_per_layer_config = false;
  bool freezes_padding = true;     ///< Looking up `pad_token_id` gives its row no gradient.
  bool overflows_float16 = false;  ///< Its activations do, so no default stores it in that type.
  bool reads_mxfp4 = false;
  TokenizerClass tokenizer = {};

  /// In a model that also sees or hears: the module that is the text model. Its keys are then under
  /// `text_config`, and all else is carried through saves as it is.
  std::string_view text_module = {};

  Json text_config(const Json& config) const {
    return text_module.empty() ? config : config["text_config"];
  }
};

std::span<const Family* const> all_families();
/// Null if there is none.
const Family* find_family(std::string_view name);

/// `TokenizerFiles::read`, with the class that the family of a config.json there has.
TokenizerFiles read_tokenizer_files(const fs::path& path);

}  // namespace backspool
