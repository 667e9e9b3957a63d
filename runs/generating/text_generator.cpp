#include "runs/generating/text_generator.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "runs/loading/model_source.h"

namespace backspool {

SchedulerLimits limits_for(std::span<const GenerationRequest> requests) {
  int64_t samples = 0, most_at_once = SchedulerLimits().sequences, context = 1;
  for (const GenerationRequest& request : requests) {
    samples += request.samples;
    most_at_once = std::max(most_at_once, request.samples);
    context = std::max(context, std::ssize(request.prompt) + request.max_new_tokens);
  }
  return {.sequences = std::clamp<int64_t>(samples, 1, most_at_once), .context = context};
}

GrowingResult::GrowingResult(const GenerationRequest& request)
    : result{request.prompt, request.sampling.seed, std::vector<Completion>(request.samples)},
      unfinished(request.samples),
      parsers(request.samples, ReplyParser(request.reply)) {}

ReplyParts GrowingResult::add(const TextUpdate& update) {
  Completion& sample = result.samples[update.sample];
  if (result.prefill_seconds == 0) result.prefill_seconds = watch.seconds();
  result.decode_seconds = std::max(watch.seconds() - result.prefill_seconds, 0.0);
  for (const ScoredToken& token : update.tokens) {
    result.decoded_tokens += sample.ids.empty() ? 0 : 1;
    sample.ids.push_back(token.id);
    sample.logprobs.push_back(token.logprob);
  }
  ReplyParts parts = parsers[update.sample].add(update.text, update.finish != Finish::not_yet);
  sample.text += parts.text;
  sample.reasoning += parts.reasoning;
  for (const ParsedCall& call : parts.calls)
    sample.tool_calls.push_back({call.id, call.name, call.arguments});
  if (!update.text.empty()) observer().on_text(update.sample, update.text);
  if (update.finish != Finish::not_yet) {
    sample.finish_reason = finish_reason(update, !sample.tool_calls.empty());
    --unfinished;
  }
  return parts;
}

TextGenerator::TextGenerator(const LanguageModel& model, const Tokenizer* tokenizer,
                             const SchedulerLimits& limits)
    : scheduler_(model, limits) {
  add_tokenizer(tokenizer);
}

void TextGenerator::add_tokenizer(const Tokenizer* tokenizer) {
  Vocabulary& vocabulary = vocabularies_.emplace_back(Vocabulary{tokenizer});
  if (tokenizer == nullptr) return;
  for (const ListedToken& added : tokenizer->added_tokens()) {
    if (added.is_special) vocabulary.special_tokens.insert(added.token.id);
  }
}

int64_t TextGenerator::submit(GenerationRequest request) {
  const Vocabulary& vocabulary = vocabularies_.at(request.adapter);
  const Sample blank{{vocabulary.tokenizer, request.stop_strings, request.starts_text},
                     request.stop_tokens,
                     request.shown_tokens,
                     request.skips_special_tokens ? &vocabulary.special_tokens : nullptr};
  const int64_t samples = request.samples, number = scheduler_.submit(std::move(request));
  for (int64_t sample = 0; sample < samples; ++sample) samples_.insert({{number, sample}, blank});
  return number;
}

void TextGenerator::cancel(int64_t request) {
  scheduler_.cancel(request);
  samples_.erase(samples_.lower_bound({request, 0}), samples_.lower_bound({request + 1, 0}));
}

std::vector<TextUpdate> TextGenerator::step() {
  std::vector<TextUpdate> ready;
  for (SampleUpdate& update : scheduler_.step()) {
    // One step may bring the results of two passes, and a stop string may have come in the first.
    const auto place = samples_.find({update.request, update.sample});
    if (place == samples_.end()) continue;
    auto& [stream, stop_tokens, shown_tokens, hidden_tokens, held] = place->second;
    held.request = update.request;
    held.sample = update.sample;
    held.finish = update.finish;
    held.cached_tokens = update.cached_tokens;
    held.failure = update.failure;
    std::ranges::move(update.prompt_scores, std::back_inserter(held.prompt_scores));
    for (ScoredToken& token : update.tokens) {
      held.offsets.push_back(stream.length());
      const bool is_hidden = hidden_tokens != nullptr && hidden_tokens->contains(token.id) &&
                             std::ranges::count(shown_tokens, token.id) == 0;
      if (std::ranges::count(stop_tokens, token.id) == 0)
        held.text += is_hidden ? stream.add_hidden(token.id) : stream.add(token.id);
      held.tokens.push_back(std::move(token));
      if (stream.has_stopped()) break;
    }
    if (held.finish != Finish::not_yet) held.text += stream.finish();
    if (stream.has_stopped()) {
      scheduler_.cancel(update.request, update.sample);
      held.finish = Finish::stop;
    }
    if (stream.is_unsure()) continue;
    ready.push_back(std::exchange(held, {}));
    if (ready.back().finish != Finish::not_yet) samples_.erase(place);
  }
  return ready;
}

const char* finish_reason(const SampleUpdate& last, bool has_calls) {
  if (last.finish == Finish::failed) std::rethrow_exception(last.failure);
  return last.finish != Finish::stop ? "length" : has_calls ? "tool_calls" : "stop";
}

JsonValue call_as_json(const ToolCall& call) {
  return {{"id", call.id},
          {"type", "function"},
          {"function", {{"name", call.name}, {"arguments", call.arguments}}}};
}

void add_reply_parts(JsonValue& object, const Completion& sample) {
  if (!sample.reasoning.empty()) object["reasoning"] = sample.reasoning;
  for (const ToolCall& call : sample.tool_calls) object["tool_calls"].push_back(call_as_json(call));
}

void generate_all(const LanguageModel& model, const Tokenizer* tokenizer,
                  std::span<const GenerationRequest> requests,
                  const std::function<void(Completions)>& take, Progress* tokens) {
  const SchedulerLimits limits = limits_for(requests);
  TextGenerator generator(model, tokenizer, limits);
  const bool can_stop = Group::world().size() == 1;  // Ranks would not all stop at the same token.
  std::map<int64_t, GrowingResult> begun;
  for (auto next = requests.begin(); next != requests.end() || !begun.empty();) {
    for (; next != requests.end() && generator.stats().waiting < limits.sequences; ++next)
      begun.emplace(generator.submit(*next), *next);
    for (const TextUpdate& update : generator.step()) begun.at(update.request).add(update);
    if (tokens != nullptr) tokens->update(generator.stats().drawn_tokens);
    const bool stops = can_stop && stop_requested();
    for (; !begun.empty() && (stops || begun.begin()->second.unfinished == 0);
         begun.erase(begun.begin()))
      take(std::move(begun.begin()->second.result));
    if (stops) return;
  }
}

Completions generate(const LoadedModel& model, const GenerationRequest& request) {
  const ComputeScope compute(model.runtime);
  Completions result;
  generate_all(*model.network, model.source.tokenizer.get(), {&request, 1},
               [&](Completions done) { result = std::move(done); });
  return result;
}

}  // namespace backspool
