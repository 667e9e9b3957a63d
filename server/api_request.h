// The bodies of OpenAI's requests, as requests for the engine.
#pragma once

#include "runs/generating/sampling.h"
#include "server/request_body.h"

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
  std::string response_settings;     ///< Only for /v1/responses: the JSON object that it echoes.
};

/// Any thread may use it. It refuses a bad body with an InputError, which is an HttpError where one
/// field is at fault.
class ApiReader {
 public:
  /// `defaults` stand in for the fields that a request leaves out. No request has more samples than
  /// `most_samples`.
  ApiReader(const ModelSource& source, std::string model_name, SampleOptions defaults,
            int64_t context, int64_t most_samples);

  /// Their requests' grammars have yet to be compiled.
  ApiRequest completion(std::string_view text) const;
  ApiRequest chat(std::string_view text) const;
  ApiRequest response(std::string_view text) const;
  /// Gives them their constraints if that needs no compiling, and returns whether it did.
  bool find_compiled(ApiRequest& api) const;
  /// It may take seconds.
  void compile(ApiRequest& api) const;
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
  /// To the clients of vLLM and llama.cpp, this is a random seed, or no limit on the length.
  static constexpr int64_t kUnset = -1;
  /// The engine takes this many tokens for each of the most choices.
  static constexpr int64_t kLongestDefault = 1 << 19;

  RequestBody open(std::string_view text) const;
  SampleOptions read_options(RequestBody& body, ApiRequest& api) const;
  static void read_format(RequestBody& body, ReplyOptions& reply);
  Chat read_chat(RequestBody& body, ReplyOptions& reply) const;
  /// Completes requests that have their prompts. `limit_field` is where the body has its length.
  void complete(RequestBody& body, const char* limit_field, int64_t alternatives,
                ApiRequest& api) const;
  const Tokenizer& needed_tokenizer() const;

  ModelSource source_;
  std::string model_name_;
  SampleOptions defaults_;
  RequestMaker maker_;
  int64_t context_, most_samples_;
  bool can_chat_ = false;
};

}  // namespace backspool::server
