#include "runs/exporting/gguf/sampling_defaults.h"

#include "framework/core/reporting.h"
#include "runs/generating/sampling.h"

namespace backspool::gguf {

GenerationRequest default_request(const ModelSource& source) {
  return RequestMaker(source, "").from_ids({.seed = 0}, {0});
}

Keys sampling_keys(const ModelSource& source) {
  const GenerationRequest request = default_request(source);
  if (!request.stop_strings.empty())
    note("note: GGUF has no key for stop_strings; give them to llama.cpp with -r, or as `stop`");
  if (source.generation["max_new_tokens"])
    note("note: GGUF has no key for max_new_tokens; give it to llama.cpp with -n");
  if (!source.generation.banned_tokens(request.stop_tokens).empty()) {
    note(
        "note: Ollama and older builds of llama.cpp may draw the model's suppress_tokens and "
        "bad_words_ids");
  }
  const Sampling& sampling = request.sampling;
  // By itself, llama.cpp applies the temperature last, and penalises only the last 64 tokens.
  return {{"general.sampling.sequence", std::string("penalties;temperature;top_k;top_p;min_p")},
          {"general.sampling.penalty_repeat", sampling.repetition_penalty},
          {"general.sampling.penalty_last_n", static_cast<int32_t>(source.spec.context)},
          {"general.sampling.temp", sampling.temperature},
          {"general.sampling.top_k", static_cast<int32_t>(sampling.top_k)},
          {"general.sampling.top_p", sampling.top_p},
          {"general.sampling.min_p", sampling.min_p}};
}

}  // namespace backspool::gguf
