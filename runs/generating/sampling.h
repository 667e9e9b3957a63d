// The options of `sample`, which chat, the server, sweeps and the API share, and the requests that
// come of them.
#pragma once

#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "framework/chat/chat_template.h"
#include "framework/generation/request.h"
#include "framework/io/text.h"
#include "runs/generating/reply_options.h"
#include "runs/loading/model_source.h"
#include "runs/settings/options.h"

namespace backspool {

constexpr std::string_view kSampleSeparator = "\n---------------\n";

struct SampleOptions {
  std::string prompt, file;
  std::string system, chat_template;  ///< Either implies `instruct`.
  std::vector<int32_t> prompt_ids;    ///< In place of those two.
  int64_t num_samples = 1, speculate = 0;
  std::optional<double> temperature, top_p, min_p, repetition_penalty;
  std::optional<int64_t> max_new_tokens, top_k, seed;
  double presence_penalty = 0, frequency_penalty = 0;
  std::vector<std::string> stop;
  bool instruct = false, ignore_eos = false, pre_tokenized = false;
  bool trusts_special_tokens = false;
  std::optional<bool> skip_special_tokens;  ///< By default, only a chat's reply goes without them.
  ReplyOptions reply;
  /// For what neither an option nor the model sets.
  struct Defaults {
    double temperature = 0.8;
    int64_t top_k = 200, max_new_tokens = 256;
  } defaults;

  void add_options(Options& options);
  /// All but the two that give the prompt.
  void add_request_options(Options& options);
  /// Only those that do not describe one prompt.
  void add_sampling_options(Options& options);
  /// Whether the prompt is a user's message, for the chat template.
  bool is_chat() const {
    return instruct || !system.empty() || !reply.tools.empty() ||
           (!chat_template.empty() && chat_template != "none");
  }
  /// For the prompt in these options.
  GenerationRequest request_for(const ModelSource& source) const;
};

/// Makes one model's requests, and refuses a prompt that it cannot take. Any thread may use it.
/// Where the options have no seed it draws one, and then all ranks must call it together.
class RequestMaker {
 public:
  /// `chat_template` is as that option.
  RequestMaker(const ModelSource& source, std::string chat_template);

  GenerationRequest from_ids(const SampleOptions& options, std::vector<int32_t> prompt) const;
  /// The text as it is, after any BOS and with no EOS. Without any, it begins a document.
  GenerationRequest from_text(const SampleOptions& options, std::string_view text) const;
  /// `options.system` goes first, unless the chat has a system turn.
  GenerationRequest from_chat(const SampleOptions& options, Chat chat) const;
  /// Any of the three, as `is_chat` and `pre_tokenized` say. A message is added to `chat`.
  GenerationRequest from_prompt(const SampleOptions& options, const std::string& text,
                                Chat chat = {}) const;

  /// Refuses a model that has none.
  const ChatTemplate& chat_template() const;

 private:
  GenerationRequest finished(GenerationRequest request, const SampleOptions& options) const;
  GenerationRequest request(const SampleOptions& options, std::vector<int32_t> prompt,
                            int32_t end_of_turn) const;

  const ModelSource& source_;
  std::string template_name_;
  std::vector<int32_t> textless_;  ///< The ids that the tokenizer has no text for.
  mutable std::mutex lock_;
  mutable std::optional<ChatTemplate> template_;
  mutable std::shared_ptr<const ReplyForm> form_;
};

/// Gives a request that has a grammar its constraint, unless it has that. It may take seconds.
void compile_constraint(GenerationRequest& request, const ModelSource& source);

/// The same on every rank. All call it together.
uint32_t random_seed();

/// A file's text, or for "-" standard input's. The first rank reads it for all, as only that one
/// may have the pipe.
std::string read_prompt_file(const std::string& name, TextRules rules = {});

/// Both refuse what the tokenizer lacks, naming it.
std::vector<int32_t> encode_prompt(const Tokenizer& tokenizer, std::string_view text,
                                   bool add_special);
std::string decode_ids(const Tokenizer& tokenizer, std::span<const int32_t> ids);

/// Ids separated by white space or commas.
std::vector<int32_t> parse_ids(std::string_view text);

/// A prompt as text, without its BOS. Without a tokenizer, the text is the ids.
std::string prompt_text(const Tokenizer* tokenizer, std::span<const int32_t> ids);

}  // namespace backspool
