// The bodies of OpenAI's requests, as requests for the engine.
#pragma once

#include "runs/generating/sampling.h"

namespace backspool::server {

/// For what neither a request, an option nor the model sets. A chat's reply may fill the context.
constexpr SampleOptions::Defaults kOpenAiDefaults{
    .temperature = 1, .top_k = 0, .max_new_tokens = 16};

struct ApiRequest {
  bool is_chat = false, streams = false, includes_usage = false;
  bool echoes = false, has_logprobs = false, is_seeded = false;
  std::vector<GenerationRequest>
      requests;                      ///< One for each prompt. They have as many samples each.
  std::vector<std::string> prompts;  ///< As bytes, if there is an echo or are logprobs.
};

/// Any thread may use it. It refuses a bad body with an InputError, which is an HttpError where one
/// field is at fault.
class ApiReader {
 public:
  /// `defaults` stand in for the fields that a request leaves out. No request has more samples than
  /// `most_samples`.
  ApiReader(const ModelSource& source, std::string model_name, SampleOptions defaults,
            int64_t context, int64_t most_samples);

  ApiRequest completion(std::string_view text) const;
  ApiRequest chat(std::string_view text) const;
  /// The ids of the body's `prompt` or `messages`.
  std::vector<int32_t> tokenize(std::string_view text) const;
  /// The text of the body's `tokens`.
  std::string detokenize(std::string_view text) const;

  /// Refuses any name but the model's.
  void check_model(const std::string& name) const;

  /// Null if the model works on ids.
  const Tokenizer* tokenizer() const { return source_.tokenizer.get(); }
  const std::string& model_name() const { return model_name_; }
  int64_t context() const { return context_; }
  bool can_chat() const { return can_chat_; }

 private:
  class Body;

  SampleOptions read_options(Body& body, ApiRequest& api) const;
  Chat read_chat(Body& body) const;
  /// Completes requests that have their prompts. `limit_field` is where the body has its length.
  void complete(Body& body, const char* limit_field, int64_t alternatives, ApiRequest& api) const;
  const Tokenizer& needed_tokenizer() const;

  ModelSource source_;
  std::string model_name_;
  SampleOptions defaults_;
  RequestMaker maker_;
  int64_t context_, most_samples_;
  bool can_chat_ = false;
};

}  // namespace backspool::server
