#include "runs/exporting/gguf/modelfile.h"

#include "framework/core/reporting.h"
#include "models/families/family.h"
#include "runs/exporting/gguf/go_template.h"
#include "runs/exporting/gguf/sampling_defaults.h"

namespace backspool::gguf {
namespace {

/// A Modelfile has no escapes, so a value cannot have this.
constexpr std::string_view kTripleQuote = R"(""")";

std::string modelfile_value(std::string_view text) {
  const bool is_plain = text.find_first_of("\"\r\n") == std::string_view::npos;
  return fmt::format("{0}{1}{0}", is_plain ? "\"" : kTripleQuote, text);
}

}  // namespace

std::string modelfile_for(const ModelSource& source, const std::string& file_name) {
  if (file_name.find(kTripleQuote) != std::string::npos)
    refuse("a Modelfile cannot name {}; choose a name without quotes", excerpt(file_name));
  const GenerationRequest request = default_request(source);
  const Sampling& sampling = request.sampling;
  std::string text = fmt::format("FROM {}\n", modelfile_value("./" + file_name));
  const auto set = [&](const char* name, const auto& value) {
    text += fmt::format("PARAMETER {} {}\n", name, value);
  };
  set("temperature", sampling.temperature);
  set("top_k", sampling.top_k);
  set("top_p", sampling.top_p);
  set("min_p", sampling.min_p);
  set("repeat_penalty", sampling.repetition_penalty);
  const GgufNetwork network = source.spec.family->gguf(source.spec);
  if (sampling.repetition_penalty != 1) set("repeat_last_n", source.spec.context);
  if (sampling.repetition_penalty != 1 && !network.ollama_penalizes)
    note("note: Ollama 0.24 applies no repetition_penalty to a {}", network.name);
  if (network.ollama_has_own_template)
    note("note: Ollama 0.24 renders any {}'s chats with its own template, not this model's",
         network.name);
  if (source.generation["max_new_tokens"]) set("num_predict", request.max_new_tokens);

  // Where Ollama runs the file in llama.cpp, it too knows only three stop tokens.
  std::vector<std::string> stops = request.stop_strings;
  for (const int32_t id : request.stop_tokens) {
    const std::string_view piece = source.tokenizer->bytes_of(id);
    if (id >= 0 && source.tokenizer->added_token(piece) == id) stops.emplace_back(piece);
  }
  for (const std::string& stop : stops) {
    if (stop.find(kTripleQuote) != std::string::npos) {
      note("note: a Modelfile cannot hold the stop string {}", excerpt(stop));
    } else if (!stop.empty()) {
      set("stop", modelfile_value(stop));
    }
  }
  return text + fmt::format("TEMPLATE {0}{1}{0}\n", kTripleQuote, go_template(source.tokenizer));
}

}  // namespace backspool::gguf
