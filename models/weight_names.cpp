// Which tensor of a Hugging Face checkpoint each of the decoder's parameters is.
#include "framework/checkpoints/tensor_finder.h"
#include "models/decoder.h"
#include "models/hugging_face.h"

namespace backspool {
namespace {

class Names {
 public:
  /// The bare model, without its head, is saved without `prefix`.
  Names(const ParameterStore& store, std::string prefix)
      : store_(store), prefix_(std::move(prefix)) {}

  /// `rows` of a parameter from `first` on; 0 is all of them.
  StoredTensor& add(const std::string& theirs, const std::string& ours, int64_t first = 0,
                    int64_t rows = 0) {
    const Parameter& p = store_.find(ours);
    const Shape shape = rows > 0 ? p.shape.with(0, rows) : p.shape;
    return all.emplace_back(StoredTensor{prefix_ + theirs, shape, &p, first, false, {theirs}});
  }

  void add_linear(const std::string& theirs, const std::string& ours, bool has_bias,
                  int64_t first = 0, int64_t rows = 0) {
    add(theirs + ".weight", ours + ".weight", first, rows);
    if (has_bias) add(theirs + ".bias", ours + ".bias", first, rows);
  }

  /// GPT-2's format has every bias, and its matrices are [inputs, outputs].
  void add_gpt2_layer(const std::string& theirs, const std::string& ours, const char* weight,
                      bool has_bias) {
    StoredTensor& stored = add(theirs + ".weight", ours + weight);
    const int64_t outputs = stored.shape[0];
    stored.transposed = stored.shape.rank() == 2;
    if (stored.transposed) stored.shape = {stored.shape[1], outputs};
    if (has_bias) {
      add(theirs + ".bias", ours + ".bias");
    } else {
      all.push_back(
          {.name = prefix_ + theirs + ".bias", .shape = {outputs}, .aliases = {theirs + ".bias"}});
    }
  }

  void add_vocabulary(const std::string& theirs, bool is_tied) {
    StoredTensor& tokens = add(theirs, "tokens");
    if (is_tied) {
      tokens.aliases.emplace_back("lm_head.weight");
    } else {
      add("lm_head.weight", "head").name = "lm_head.weight";
    }
  }

  std::vector<StoredTensor> all;

 private:
  const ParameterStore& store_;
  std::string prefix_;
};

std::vector<StoredTensor> gpt2_tensors(const DecoderSpec& spec, const ParameterStore& store) {
  Names names(store, "transformer.");
  names.add_vocabulary("wte.weight", spec.tie_embeddings);
  names.add("wpe.weight", "places");
  for (int64_t i = 0; i < spec.layers; ++i) {
    const std::string theirs = fmt::format("h.{}.", i), ours = fmt::format("blocks.{}.", i);
    names.add_gpt2_layer(theirs + "ln_1", ours + "attention_norm", ".gain", spec.norm_bias);
    names.add_gpt2_layer(theirs + "attn.c_attn", ours + "attention.qkv", ".weight", spec.qkv_bias);
    names.add_gpt2_layer(theirs + "attn.c_proj", ours + "attention.out", ".weight", spec.out_bias);
    names.add_gpt2_layer(theirs + "ln_2", ours + "mlp_norm", ".gain", spec.norm_bias);
    names.add_gpt2_layer(theirs + "mlp.c_fc", ours + "mlp.up", ".weight", spec.mlp_bias);
    names.add_gpt2_layer(theirs + "mlp.c_proj", ours + "mlp.down", ".weight", spec.mlp_bias);
  }
  names.add_gpt2_layer("ln_f", "norm", ".gain", spec.norm_bias);
  return names.all;
}

std::vector<StoredTensor> rotary_tensors(const DecoderSpec& spec, const ParameterStore& store) {
  Names names(store, "model.");
  const int64_t queries = spec.attention.query_width(), kv_width = spec.attention.kv_width();
  names.add_vocabulary("embed_tokens.weight", spec.tie_embeddings);
  for (int64_t i = 0; i < spec.layers; ++i) {
    const std::string theirs = fmt::format("layers.{}.", i), ours = fmt::format("blocks.{}.", i);
    const std::string qkv = ours + "attention.qkv";
    names.add(theirs + "input_layernorm.weight", ours + "attention_norm.gain");
    names.add_linear(theirs + "self_attn.q_proj", qkv, spec.qkv_bias, 0, queries);
    names.add_linear(theirs + "self_attn.k_proj", qkv, spec.qkv_bias, queries, kv_width);
    names.add_linear(theirs + "self_attn.v_proj", qkv, spec.qkv_bias, queries + kv_width, kv_width);
    names.add_linear(theirs + "self_attn.o_proj", ours + "attention.out", spec.out_bias);
    if (spec.qk_norm) {
      names.add(theirs + "self_attn.q_norm.weight", ours + "attention.query_norm.gain");
      names.add(theirs + "self_attn.k_norm.weight", ours + "attention.key_norm.gain");
    }
    names.add(theirs + "post_attention_layernorm.weight", ours + "mlp_norm.gain");
    names.add_linear(theirs + "mlp.gate_proj", ours + "mlp.up", spec.mlp_bias, 0, spec.hidden);
    names.add_linear(theirs + "mlp.up_proj", ours + "mlp.up", spec.mlp_bias, spec.hidden,
                     spec.hidden);
    names.add_linear(theirs + "mlp.down_proj", ours + "mlp.down", spec.mlp_bias);
  }
  names.add("norm.weight", "norm.gain");
  return names.all;
}

}  // namespace

std::vector<StoredTensor> stored_tensors(const DecoderSpec& spec, const ParameterStore& store) {
  return spec.family == "gpt2" ? gpt2_tensors(spec, store) : rotary_tensors(spec, store);
}

bool stores_own_head(const DecoderSpec& spec, const SafetensorsReader& files) {
  const auto model = make_decoder(spec);
  const std::vector<StoredTensor> tensors = model->stored_tensors();
  const TensorFinder finder(files, tensors);
  const SafetensorsReader::Entry* head = finder.find("lm_head.weight");
  if (head == nullptr) return false;
  const SafetensorsReader::Entry& tokens = finder.entry_of(tensors.front());
  return head != &tokens && !head->equals(tokens);
}

}  // namespace backspool
