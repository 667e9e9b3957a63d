#include "framework/engine/generator.h"

#include <algorithm>
#include <cmath>
#include <deque>

#include "framework/backends/backend.h"
#include "framework/core/error.h"
#include "framework/core/reporting.h"

namespace backspool {
namespace {

constexpr int64_t kMostTokens = 1 << 26;

GenerationRequest checked(GenerationRequest request, const LanguageModel& model) {
  request.check(model.vocab_size(), model.context_length());
  return request;
}

/// The last row of each sequence, as [samples, width]. A single sequence is repeated.
Tensor last_rows(const Tensor& hidden, int64_t samples) {
  const int64_t width = hidden.columns(), each = hidden.shape()[1] * width;
  Tensor rows = hidden.empty_like({samples, width});
  launch(hidden.device(), kernel::Copy{.from = hidden.view(each - width, {width}),
                                       .to = {rows},
                                       .rows = samples,
                                       .columns = width,
                                       .from_stride = hidden.shape()[0] == 1 ? 0 : each,
                                       .to_stride = width});
  return rows;
}

}  // namespace

void GenerationRequest::check(int64_t vocab_size, int64_t context) const {
  if (prompt.empty()) refuse("the prompt has no tokens");
  if (std::ssize(prompt) > context) {
    refuse("the prompt has {} tokens, and the model's context is {}; shorten it", prompt.size(),
           context);
  }
  for (const int32_t id : prompt) {
    if (id < 0 || id >= vocab_size)
      refuse("the prompt has token id {}, past the vocabulary of {}", id, vocab_size);
  }
  if (samples < 1 || max_new_tokens < 0 || max_new_tokens > kMostTokens / samples) {
    refuse("{} samples of {} tokens pass the limit of {} in all", samples, max_new_tokens,
           kMostTokens);
  }
}

Generator::Generator(const LanguageModel& model, GenerationRequest request)
    : model_(model),
      request_(checked(std::move(request), model)),
      device_(model.store().device()),
      cache_(model.make_cache(
          request_.samples,
          std::min(model.context_length(), std::ssize(request_.prompt) + request_.max_new_tokens))),
      tokens_(Tensor::empty(device_, {request_.samples, 1}, DType::int32)),
      draws_(tokens_.empty_like()),
      history_(device_.allocate_pinned(request_.max_new_tokens * tokens_.bytes())),
      logprobs_(device_.allocate_pinned(request_.max_new_tokens * tokens_.bytes())),
      decode_(device_, [this] { draw(model_.hidden_states(tokens_, {.cache = &cache_})); }) {
  if (request_.sampling.presence_penalty != 0)
    seen_ = tokens_.empty_like({request_.samples, model.vocab_size()});
  if (request_.banned_tokens.empty()) return;
  std::vector<int32_t> is_banned(model.vocab_size());
  for (const int32_t id : request_.banned_tokens) is_banned.at(id) = 1;
  banned_ = Tensor::from_ints(device_, {model.vocab_size()}, is_banned);
}

void Generator::draw(const Tensor& hidden) {
  const Tensor logits = model_.logits(hidden);
  launch(device_, kernel::Sample{.logits = logits.data<float>(),
                                 .draws = draws_.data<int32_t>(),
                                 .tokens = tokens_.data<int32_t>(),
                                 .history = static_cast<int32_t*>(history_.get()),
                                 .logprobs = static_cast<float*>(logprobs_.get()),
                                 .seen = seen_.data<int32_t>(),
                                 .rows = request_.samples,
                                 .columns = logits.columns(),
                                 .classes = model_.vocab_size(),
                                 .sampling = request_.sampling,
                                 .banned = banned_.data<int32_t>()});
}

void Generator::prefill(std::span<const int32_t> ids, int64_t rows) {
  // Chunked prefill keeps the activations' memory fixed, whatever the prompt's length.
  const int64_t length = std::ssize(ids) / rows;
  const int64_t most = std::max<int64_t>((device_.info().is_gpu ? 8192 : 512) / rows, 1);
  // Chunks also keep several of a pipeline's stages busy at once.
  const int64_t overlapped =
      std::min<int64_t>(4 * (model_.mesh().pipeline.size() - 1), length / 64);
  const int64_t step = ceil_div(length, std::max(ceil_div(length, most), overlapped));
  cache_.clear();
  Tensor hidden;
  for (int64_t first = 0; first < length; first += step) {
    const int64_t count = std::min(step, length - first);
    std::vector<int32_t> chunk(rows * count);
    for (int64_t r = 0; r < rows; ++r)
      std::copy_n(&ids[r * length + first], count, &chunk[r * count]);
    hidden = model_.hidden_states(Tensor::from_ints(device_, {rows, count}, chunk),
                                  {.cache = &cache_, .last_only = true});
  }
  if (rows == 1) cache_.broadcast_first();
  draw(last_rows(hidden, request_.samples));
}

int64_t Generator::refill(int64_t drawn) {
  device_.synchronize();
  const auto* history = static_cast<const int32_t*>(history_.get());
  const int64_t half = ceil_div(model_.context_length(), 2);
  const int64_t kept =
      std::min({request_.kept_tokens, std::ssize(request_.prompt), model_.context_length() - half});
  std::vector<int32_t> ids;
  for (int64_t sample = 0; sample < request_.samples; ++sample) {
    ids.insert(ids.end(), request_.prompt.begin(), request_.prompt.begin() + kept);
    for (int64_t i = drawn - half; i < drawn; ++i) {
      ids.push_back(i < 0 ? request_.prompt.end()[i] : history[i * request_.samples + sample]);
    }
  }
  prefill(ids, request_.samples);
  return kept + half;
}

bool Generator::deliver(int64_t index, Generation& result, const Listener& listener) const {
  const auto is_stop = [&](int32_t id) { return std::ranges::count(request_.stop_tokens, id) > 0; };
  bool goes_on = false;
  for (int64_t i = 0; i < request_.samples; ++i) {
    Continuation& sample = result.samples[i];
    if (index > 0 && is_stop(sample.ids.back())) continue;
    sample.ids.push_back(static_cast<const int32_t*>(history_.get())[index * request_.samples + i]);
    sample.logprobs.push_back(
        static_cast<const float*>(logprobs_.get())[index * request_.samples + i]);
    require(!std::isnan(sample.logprobs.back()),
            "the model's logits are not finite; its weights may be damaged");
    result.decoded_tokens += index > 0 ? 1 : 0;
    if (listener && !listener(i, sample.ids.back())) return false;
    goes_on = goes_on || !is_stop(sample.ids.back());
  }
  return goes_on;
}

Generation Generator::run(const Listener& listener) {
  Generation result{std::vector<Continuation>(request_.samples)};
  if (request_.max_new_tokens == 0) return result;
  device_.synchronize();
  const Stopwatch watch;
  draws_.fill(0);
  if (seen_) seen_.fill(0);
  prefill(request_.prompt, 1);
  device_.synchronize();
  result.prefill_seconds = watch.seconds();

  // A GPU draws the next token while the host hands on the last.
  const size_t ahead = device_.info().is_gpu ? 2 : 1;
  std::deque<std::unique_ptr<Event>> pending;
  int64_t drawn = 1, held = std::ssize(request_.prompt);
  for (int64_t index = 0; deliver(index, result, listener) && index + 1 < request_.max_new_tokens;
       ++index) {
    for (; pending.size() < ahead && drawn < request_.max_new_tokens; ++drawn) {
      if (held++ < model_.context_length()) {
        decode_();
      } else {
        held = refill(drawn);
      }
      pending.push_back(device_.record());
    }
    pending.front()->wait();
    pending.pop_front();
  }
  result.decode_seconds = watch.seconds() - result.prefill_seconds;
  return result;
}

}  // namespace backspool
