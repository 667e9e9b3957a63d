// The scheduler, with its tokens turned into text and its samples ended at their stop strings.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <span>

#include "framework/chat/reply_parser.h"
#include "framework/core/reporting.h"
#include "framework/generation/scheduler.h"
#include "framework/io/json_writer.h"
#include "runs/generating/text_stream.h"
#include "runs/model.h"

namespace backspool {

struct TextUpdate : SampleUpdate {
  /// Whole characters, without a stop token's text or a stop string. What might be the start of
  /// one is held back, with its tokens, until it proves not to be.
  std::string text;
  /// For each token, the byte of the sample's whole text at which it begins. That lies past the
  /// text's end if a stop cut it.
  std::vector<int64_t> offsets;
};

/// As `Scheduler`. Its thread holds a `ComputeScope` while it makes, uses or destroys one.
class TextGenerator {
 public:
  /// Without a tokenizer, the text is the ids.
  TextGenerator(const LanguageModel& model, const Tokenizer* tokenizer,
                const SchedulerLimits& limits);

  /// For the next of the model's `adapter_choices()`. Each may have tokens of its own.
  void add_tokenizer(const Tokenizer* tokenizer);

  int64_t submit(GenerationRequest request);
  void cancel(int64_t request);
  std::vector<TextUpdate> step();

  bool is_idle() const { return scheduler_.is_idle(); }
  int64_t context() const { return scheduler_.context(); }
  SchedulerStats stats() const { return scheduler_.stats(); }

 private:
  struct Sample {
    TextStream stream;
    std::vector<int32_t> stop_tokens, shown_tokens;
    const std::set<int32_t>* hidden_tokens = nullptr;  ///< Null if the text has them all.
    TextUpdate held;
  };

  struct Vocabulary {
    const Tokenizer* tokenizer = nullptr;
    std::set<int32_t> special_tokens;
  };

  Scheduler scheduler_;
  std::deque<Vocabulary> vocabularies_;                    ///< By adapter.
  std::map<std::pair<int64_t, int64_t>, Sample> samples_;  ///< By request and sample.
};

/// No more room than these requests can use.
SchedulerLimits limits_for(std::span<const GenerationRequest> requests);

/// A request's result while it grows.
struct GrowingResult {
  explicit GrowingResult(const GenerationRequest& request);
  /// Returns what the sample gained. The observer gets its text as it was drawn.
  ReplyParts add(const TextUpdate& update);

  Completions result;
  Stopwatch watch;
  int64_t unfinished = 0;  ///< Samples.
  std::vector<ReplyParser> parsers;
};

/// `stop`, `tool_calls` or `length`. For a sample that failed, it throws the cause.
const char* finish_reason(const SampleUpdate& last, bool has_calls = false);

/// As OpenAI's API has it.
JsonValue call_as_json(const ToolCall& call);
/// Adds a sample's `reasoning` and `tool_calls` to an object, if it has any.
void add_reply_parts(JsonValue& object, const Completion& sample);

/// Runs the requests together, and hands over each one's result, in their order. Each sample's text
/// streams to the observer. When asked to stop, it hands over what has begun, and returns.
void generate_all(const LanguageModel& model, const Tokenizer* tokenizer,
                  std::span<const GenerationRequest> requests,
                  const std::function<void(Completions)>& take, Progress* tokens = nullptr);

/// The same for one request.
Completions generate(const LoadedModel& model, const GenerationRequest& request);

}  // namespace backspool
