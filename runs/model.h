// Loading a language model, and what it can then do.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "framework/core/observer.h"
#include "runs/settings.h"

namespace backspool {

struct ToolCall {
  std::string id, name;
  std::string arguments;  ///< A JSON object.
};

struct Completion {
  std::string text;  ///< Without the prompt or a stop token. Without a tokenizer, the ids.
  std::vector<int32_t> ids;
  std::vector<float> logprobs;           ///< At temperature 1.
  std::string finish_reason = "length";  ///< Or "stop", at a stop token or a stop string.
  /// Of a chat's reply, whose text has neither. After calls, "stop" is "tool_calls".
  std::string reasoning;
  std::vector<ToolCall> tool_calls;
};

struct Completions {
  std::vector<int32_t> prompt_ids;
  uint64_t seed = 0;
  std::vector<Completion> samples;
  double prefill_seconds = 0, decode_seconds = 0;
  int64_t decoded_tokens = 0;  ///< Those after each sample's first.
};

struct ChatMessage {
  std::string role, content;
};

/// A conversation with more than roles and text: a JSON list of messages, or an object with
/// `messages` and other variables for the chat template, such as `tools`.
struct JsonChat {
  std::string json;
};

/// Text or ids to continue, or a conversation to reply to.
using Prompt = std::variant<std::string, std::vector<int32_t>, std::vector<ChatMessage>, JsonChat>;

struct LoadedModel;

/// One sample, which is generated as it is read. One thread may use it at a time, and dropping it
/// ends the work.
class CompletionStream {
 public:
  struct State;
  explicit CompletionStream(std::shared_ptr<State> state) : state_(std::move(state)) {}

  /// The next whole characters, or nothing at the end. A stop throws Stopped, and loses nothing.
  std::optional<std::string> next(const Control& control = {});
  /// All that has been read.
  const Completions& result() const;

 private:
  std::shared_ptr<State> state_;
};

/// A model on its device. Copies share the weights, and any thread may use one.
class Model {
 public:
  /// `defaults` come before the settings of each call that generates.
  explicit Model(std::shared_ptr<const LoadedModel> loaded, Settings defaults = {})
      : loaded_(std::move(loaded)), defaults_(std::move(defaults)) {}

  int64_t vocab_size() const;
  int64_t context_length() const;

  /// With `add_special`, inside the tokenizer's template, which often adds BOS.
  std::vector<int32_t> encode(std::string_view text, bool add_special = true) const;
  /// The tokens' bytes, which need not end on a whole character.
  std::string decode(const std::vector<int32_t>& ids) const;

  /// `settings` are the options of `sample`. The text streams to the observer, and a stop returns
  /// what there is so far.
  Completions generate(const std::string& prompt, const Settings& settings = {},
                       const Control& control = {}) const;
  Completions generate_from_ids(const std::vector<int32_t>& prompt, const Settings& settings = {},
                                const Control& control = {}) const;
  Completions chat(const std::vector<ChatMessage>& messages, const Settings& settings = {},
                   const Control& control = {}) const;
  /// They run together, the Nth with the seed plus N, and the results keep their order. A stop
  /// leaves out those that have not begun.
  std::vector<Completions> generate_all(const std::vector<Prompt>& prompts,
                                        const Settings& settings = {},
                                        const Control& control = {}) const;
  CompletionStream stream(const Prompt& prompt, const Settings& settings = {},
                          const Control& control = {}) const;
  /// Row-major [ids.size(), vocab_size()]. Row i predicts the token after ids[i].
  std::vector<float> logits(const std::vector<int32_t>& ids) const;

  const LoadedModel& loaded() const { return *loaded_; }

 private:
  std::shared_ptr<const LoadedModel> loaded_;
  Settings defaults_;
};

/// `name` is a model folder, a run's out_dir or a name on the hub. `settings` are the options of
/// `sample`: those such as `device` apply now, and those such as `temperature` to each later call.
Model load(const std::string& name, const Settings& settings = {}, const Control& control = {});

}  // namespace backspool
