#include "runs/measuring/timing.h"

#include <set>

#include "framework/core/reporting.h"

namespace backspool {

GenerationTimes time_generation(Scheduler& scheduler, std::span<const GenerationRequest> requests) {
  const Stopwatch watch;
  size_t samples = 0;
  for (const GenerationRequest& request : requests) {
    scheduler.submit(request);
    samples += request.samples;
  }
  GenerationTimes times;
  std::set<std::pair<int64_t, int64_t>> begun;
  std::vector<double> first_tokens;
  double tokens = 0, decoded = 0;
  for (bool any_ended = false; !scheduler.is_idle();) {
    const bool all_decode = begun.size() == samples && !any_ended;
    const std::vector<SampleUpdate> updates = scheduler.step();
    for (const SampleUpdate& update : updates) {
      if (begun.size() < samples && begun.emplace(update.request, update.sample).second)
        first_tokens.push_back(watch.seconds());
      const auto count = static_cast<double>(update.tokens.size());
      tokens += count;
      decoded += all_decode ? count : 0;
      any_ended = any_ended || update.finish != Finish::not_yet;
    }
    if (all_decode) times.decode_tokens_per_s = decoded / (watch.seconds() - first_tokens.back());
  }
  times.first_token_seconds = first_tokens[samples / 2];
  times.output_tokens_per_s = tokens / watch.seconds();
  return times;
}

}  // namespace backspool
