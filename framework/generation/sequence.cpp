#include "framework/generation/sequence.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "framework/core/error.h"
#include "framework/core/random.h"

namespace backspool {
namespace {

static_assert(GenerationRequest::kLongestDraft <= kernel::Draw::kMostRecent);

constexpr int64_t kShortestNgram = 2, kLongestNgram = 16;

constexpr const char* kNoWayOn =
    "no token that the model may draw can continue the reply within its schema or pattern";

bool has_penalty(const Sampling& s) {
  return s.repetition_penalty != 1 || s.frequency_penalty != 0 || s.presence_penalty != 0;
}

}  // namespace

void Sequence::begin(int64_t vocab_size, int64_t context) {
  const GenerationRequest& r = *request_;
  if (std::ssize(tokens_) > context) {
    const int64_t half = ceil_div(context, 2);
    const int64_t kept = std::min({r.kept_tokens, std::ssize(r.prompt), context - half});
    tokens_.erase(tokens_.begin() + kept, tokens_.end() - half);
  }
  if (!tokens_.empty()) return;
  tokens_ = r.prompt;
  // Most banned tokens pad the vocabulary at its end, and those need no adjustments.
  std::vector<int32_t> banned = r.banned_tokens;
  std::ranges::sort(banned);
  drawable_ = classes_ = static_cast<int32_t>(vocab_size);
  for (; !banned.empty() && banned.back() >= drawable_ - 1; banned.pop_back())
    drawable_ = banned.back();
  for (const auto& [token, bias] : r.logit_bias) adjustment(token).bias = bias;
  for (const int32_t token : banned) adjustment(token).bias = -HUGE_VALF;
  if (r.sampling.repetition_penalty == 1) return;
  for (const int32_t token : r.prompt) adjustment(token).in_prompt = 1;
}

kernel::Adjustment& Sequence::adjustment(int32_t token) {
  const auto [place, is_new] = adjustment_of_.emplace(token, adjustments_.size());
  if (is_new) adjustments_.push_back({.token = token});
  return adjustments_[place->second];
}

bool Sequence::is_scoring() const {
  return request_->scores_prompt && scored_ + 1 < std::ssize(request_->prompt);
}

int64_t Sequence::first_wanted() const { return is_scoring() ? scored_ : std::ssize(tokens_) - 1; }

kernel::Draw Sequence::draw_at(int64_t position) const {
  const Sampling& s = request_->sampling;
  const int64_t ahead = position + 1 - std::ssize(tokens_);
  // The noise depends on the draw's number alone. So neither the batch nor a draft changes it.
  const uint64_t key = random_bits(random_bits(s.seed, sample_), drawn_ + ahead);
  return {.key_low = static_cast<uint32_t>(key),
          .key_high = static_cast<uint32_t>(key >> 32),
          .repetition_penalty = s.repetition_penalty,
          .frequency_penalty = s.frequency_penalty,
          .presence_penalty = s.presence_penalty,
          .temperature = s.temperature,
          .top_p = s.top_p,
          .min_p = s.min_p,
          .top_k = static_cast<int32_t>(s.top_k < drawable_ ? s.top_k : 0),
          .drawable = drawable_,
          .given = ahead < 0 ? tokens_[position + 1] : -1,
          .adjustments = static_cast<int32_t>(ahead < 0 ? 0 : adjustments_.size()),
          .recent = static_cast<int32_t>(ahead > 0 && has_penalty(s) ? ahead : 0),
          .alternatives = std::min(static_cast<int32_t>(request_->alternatives), classes_),
          .mask = ahead >= 0 && request_->constraint ? 0 : -1};
}

void Sequence::take(ScoredToken token, SampleUpdate& update) {
  if (std::isnan(token.logprob)) {
    failure_ = std::make_exception_ptr(
        Error("the model's logits are not finite; its weights may be damaged"));
  }
  if (dead_end_ && dead_end_->drawn == drawn_ && !is_scoring() && !failure_) {
    update.finish = Finish::stop;
    if (dead_end_->is_complete) return;
    failure_ = std::make_exception_ptr(Error(kNoWayOn));
  }
  if (failure_) {
    update.finish = Finish::failed;
    update.failure = failure_;
    return;
  }
  if (is_scoring()) {
    ++scored_;
    update.prompt_scores.push_back(std::move(token));
  } else {
    ++drawn_;
    tokens_.push_back(token.id);
    if (request_->constraint) unmatched_.push_back(token.id);
    if (has_penalty(request_->sampling)) ++adjustment(token.id).draws;
    if (std::ranges::count(request_->stop_tokens, token.id) > 0) update.finish = Finish::stop;
    update.tokens.push_back(std::move(token));
  }
  if (update.finish == Finish::not_yet && room() == 0 && !is_scoring())
    update.finish = Finish::length;
}

void Sequence::fill_masks(std::span<const int32_t> draft, std::span<int32_t> masks) noexcept try {
  const size_t words = masks.size() / (draft.size() + 1);
  if (!matcher_) matcher_ = request_->constraint->start(request_->stop_tokens);
  for (const int32_t token : std::exchange(unmatched_, {}))
    require(matcher_->accept(token), kNoWayOn);
  dead_end_.reset();
  // A draft token that the constraint refuses cannot be drawn, so the masks after it are not used.
  size_t accepted = 0;
  for (;; ++accepted) {
    const std::span<int32_t> mask = masks.subspan(accepted * words, words);
    matcher_->fill(mask);
    if (std::ranges::all_of(mask, [](int32_t bits) { return bits == 0; }))
      dead_end_ = {drawn_ + static_cast<int64_t>(accepted), matcher_->is_complete()};
    if (accepted == draft.size() || !matcher_->accept(draft[accepted])) break;
  }
  matcher_->roll_back(static_cast<int64_t>(accepted));
} catch (...) {
  failure_ = std::current_exception();
}

// Prompt lookup: if the latest tokens have come before, what followed then may follow now. A longer
// match earns a longer draft, and each that was wholly rejected discounts the match by a token.
std::vector<int32_t> Sequence::propose_draft(int64_t most) const {
  const int64_t count = std::ssize(tokens_);
  int64_t longest = 0, next = 0;
  for (int64_t end = count - 1; end > 0 && most > 0 && longest < kLongestNgram; --end) {
    int64_t alike = 0;
    while (alike < std::min(end, kLongestNgram) &&
           tokens_[end - 1 - alike] == tokens_[count - 1 - alike])
      ++alike;
    if (alike > longest) {
      longest = alike;
      next = end;
    }
  }
  std::vector<int32_t> draft;
  const int64_t trusted = longest - rejected_drafts_ - kShortestNgram + 1;
  for (int64_t i = next; i < next + std::min(most, 2 * trusted); ++i)
    draft.push_back(i < count ? tokens_[i] : int32_t{draft[i - count]});
  return draft;
}

void Sequence::record_draft(bool was_any_accepted) {
  rejected_drafts_ = was_any_accepted
                         ? rejected_drafts_ / 2
                         : std::min(rejected_drafts_ + 1, kLongestNgram - kShortestNgram);
}

}  // namespace backspool
