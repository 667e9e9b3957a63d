#include "server/metrics.h"

namespace backspool::server {

void Histogram::add(double seconds) {
  for (size_t i = 0; i < kBounds.size(); ++i) within[i] += seconds <= kBounds[i] ? 1 : 0;
  ++count;
  sum += seconds;
}

std::string metrics_text(const SchedulerStats& engine, const HttpStats& http,
                         const Latencies& latencies) {
  std::string text;
  const auto describe = [&](std::string_view name, std::string_view type, std::string_view help) {
    text += fmt::format("# HELP backspool_{0} {1}\n# TYPE backspool_{0} {2}\n", name, help, type);
  };
  const auto add = [&](std::string_view name, int64_t value, std::string_view help) {
    describe(name, name.ends_with("_total") ? "counter" : "gauge", help);
    text += fmt::format("backspool_{} {}\n", name, value);
  };
  const auto add_histogram = [&](std::string_view name, const Histogram& times,
                                 std::string_view help) {
    describe(name, "histogram", help);
    for (size_t i = 0; i < times.within.size(); ++i)
      text += fmt::format("backspool_{}_bucket{{le=\"{}\"}} {}\n", name, Histogram::kBounds[i],
                          times.within[i]);
    text += fmt::format(
        "backspool_{0}_bucket{{le=\"+Inf\"}} {1}\nbackspool_{0}_sum {2}\nbackspool_{0}_count {1}\n",
        name, times.count, times.sum);
  };
  add("running_sequences", engine.running, "Sequences in the batch.");
  add("waiting_sequences", engine.waiting, "Sequences that wait for a place or for pages.");
  add("cache_pages", engine.pages, "Pages of the KV cache.");
  add("free_cache_pages", engine.free_pages, "Pages that no sequence holds.");
  add("steps_total", engine.steps, "Passes of the model.");
  add("generated_tokens_total", engine.drawn_tokens, "Tokens drawn.");
  add("prompt_tokens_total", engine.prompt_tokens, "Tokens of prompts that were computed.");
  add("cached_tokens_total", engine.cached_tokens,
      "Tokens of prompts that were found in the cache.");
  add("preemptions_total", engine.preemptions, "Times that a sequence gave up its pages.");
  add("guesses_total", engine.draft_tokens, "Tokens guessed by speculation.");
  add("right_guesses_total", engine.accepted_tokens, "Guesses that were kept.");
  add("connections", http.connections, "Open connections.");
  add("abandoned_requests_total", http.abandoned, "Requests whose client left before the end.");
  describe("responses_total", "counter", "Responses, by HTTP status.");
  for (const auto& [status, count] : http.responses)
    text += fmt::format("backspool_responses_total{{status=\"{}\"}} {}\n", status, count);
  add_histogram("first_token_seconds", latencies.first_token, "From a request to its first token.");
  add_histogram("request_seconds", latencies.last_token, "From a request to its last token.");
  return text;
}

}  // namespace backspool::server
