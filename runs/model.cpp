#include "runs/model.h"

#include "framework/core/reporting.h"
#include "runs/inference/sampling.h"
#include "runs/inference/text_generator.h"

namespace backspool {
namespace {

const Tokenizer& tokenizer_of(const LoadedModel& model) {
  if (!model.source.tokenizer) refuse("{} has no tokenizer", model.source.folder.string());
  return *model.source.tokenizer;
}

}  // namespace

Model load(const std::string& name, const Settings& settings, const Control& control) {
  const ControlScope scope(control);
  const auto runtime = options_from<Runtime>(settings);
  return Model(std::make_shared<LoadedModel>(ModelSource(name, runtime.base_model), runtime));
}

int64_t Model::vocab_size() const { return loaded_->source.spec.vocab_size; }
int64_t Model::context_length() const { return loaded_->source.spec.context; }

std::vector<int32_t> Model::encode(std::string_view text, bool add_special) const {
  return encode_prompt(tokenizer_of(*loaded_), text, add_special);
}

std::string Model::decode(const std::vector<int32_t>& ids) const {
  return decode_ids(tokenizer_of(*loaded_), ids);
}

Completions Model::generate(const std::string& prompt, const Settings& settings,
                            const Control& control) const {
  const ControlScope scope(control);
  auto options = options_from<SampleOptions>(settings);
  options.prompt = prompt;
  return backspool::generate(*loaded_, options.request_for(loaded_->source));
}

Completions Model::generate_from_ids(const std::vector<int32_t>& prompt, const Settings& settings,
                                     const Control& control) const {
  const ControlScope scope(control);
  auto options = options_from<SampleOptions>(settings);
  options.prompt_ids = prompt;
  return backspool::generate(*loaded_, options.request_for(loaded_->source));
}

std::vector<float> Model::logits(const std::vector<int32_t>& ids) const {
  constexpr int64_t kRowsAtOnce = 256;
  GenerationRequest{.prompt = ids}.check(vocab_size(), context_length());
  const ComputeScope compute(loaded_->runtime);
  const LanguageModel& network = *loaded_->network;
  const Tensor hidden =
      network.hidden_states(Tensor::from_ints(compute.device(), {1, std::ssize(ids)}, ids));
  std::vector<float> all;
  all.reserve(ids.size() * vocab_size());
  for (int64_t first = 0; first < hidden.rows(); first += kRowsAtOnce) {
    const Tensor padded =
        network.logits(hidden.view_rows(first, std::min(kRowsAtOnce, hidden.rows() - first)));
    const std::vector<float> values = padded.to_floats();
    for (auto row = values.begin(); row != values.end(); row += padded.columns())
      all.insert(all.end(), row, row + vocab_size());
  }
  return all;
}

}  // namespace backspool
