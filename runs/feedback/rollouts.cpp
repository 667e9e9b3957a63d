#include "runs/feedback/rollouts.h"

#include <algorithm>
#include <numeric>

#include "framework/core/random.h"

namespace backspool {
namespace {

std::vector<const PromptRecord*> prompts_at(const std::vector<PromptRecord>& all,
                                            const std::vector<int64_t>& items) {
  std::vector<const PromptRecord*> chosen;
  chosen.reserve(items.size());
  for (const int64_t item : items) chosen.push_back(&all[item]);
  return chosen;
}

/// Every rank's numbers, end to end.
std::vector<double> gathered(const Group& ranks, const std::vector<double>& own) {
  std::vector<double> sizes(ranks.size());
  sizes[ranks.rank()] = static_cast<double>(own.size());
  ranks.sum_on_host(sizes);
  const auto before = [&](int rank) {
    return static_cast<int64_t>(std::accumulate(sizes.begin(), sizes.begin() + rank, 0.0));
  };
  std::vector<double> all(before(ranks.size()));
  std::ranges::copy(own, all.begin() + before(ranks.rank()));
  ranks.sum_on_host(all);
  return all;
}

/// Fills `all`, which has room for its replies, from every rank's own.
void gather_replies(const Group& ranks, const std::vector<ReplyGroup>& own,
                    std::vector<ReplyGroup>& all) {
  std::vector<double> sent;
  const auto put = [&](const auto& items) {
    sent.push_back(static_cast<double>(items.size()));
    sent.insert(sent.end(), items.begin(), items.end());
  };
  for (const ReplyGroup& group : own) {
    for (const DrawnReply& reply : group.replies) {
      put(reply.ids);
      put(reply.logprobs);
      put(reply.text);
      sent.push_back(reply.is_cut ? 1 : 0);
    }
  }
  const std::vector<double> received = gathered(ranks, sent);
  auto next = received.begin();
  const auto take = [&](auto& items) {
    const auto count = static_cast<int64_t>(*next++);
    items.assign(next, next + count);
    next += count;
  };
  for (ReplyGroup& group : all) {
    for (DrawnReply& reply : group.replies) {
      take(reply.ids);
      take(reply.logprobs);
      take(reply.text);
      reply.is_cut = *next++ != 0;
    }
  }
}

/// On one line, and without the middle of a long one.
std::string shown_reply(const std::string& text) {
  constexpr size_t kAtEachEnd = 200;
  if (text.size() <= 2 * kAtEachEnd) return json_text(text);
  return json_text(text.substr(0, kAtEachEnd) + " … " + text.substr(text.size() - kAtEachEnd));
}

}  // namespace

std::vector<ReplyGroup> draw_replies(TextGenerator& generator,
                                     std::vector<GenerationRequest> requests, Progress* progress) {
  std::vector<ReplyGroup> groups;
  std::vector<std::vector<ReplyParser>> parsers;
  for (GenerationRequest& request : requests) {
    parsers.emplace_back(request.samples, ReplyParser(request.reply));
    groups.push_back({request.prompt, std::vector<DrawnReply>(request.samples)});
    generator.submit(std::move(request));
  }
  for (int64_t finished = 0; !generator.is_idle();) {
    for (const TextUpdate& update : generator.step()) {
      DrawnReply& reply = groups[update.request].replies[update.sample];
      for (const ScoredToken& token : update.tokens) {
        reply.ids.push_back(token.id);
        reply.logprobs.push_back(token.logprob);
      }
      const bool ends = update.finish != Finish::not_yet;
      reply.text += parsers[update.request][update.sample].add(update.text, ends).text;
      if (!ends) continue;
      finish_reason(update);  // It throws at a failure.
      reply.is_cut = update.finish == Finish::length;
      ++finished;
    }
    if (progress == nullptr) continue;
    progress->update(finished);
    if (Group::world().size() == 1) check_stop();
  }
  return groups;
}

void reward_replies(Reward& reward, const std::vector<const PromptRecord*>& prompts,
                    std::vector<ReplyGroup>& groups) {
  std::vector<Rollout> asked;
  for (size_t i = 0; i < groups.size(); ++i) {
    for (const DrawnReply& reply : groups[i].replies)
      asked.push_back({prompts[i]->record, prompts[i]->prompt, reply.text, reply.ids});
  }
  const std::vector<double> rewards = reward.of(std::move(asked));
  auto next = rewards.begin();
  for (ReplyGroup& group : groups) {
    for (DrawnReply& reply : group.replies) reply.reward = *next++;
  }
}

Rollouts::Rollouts(const LanguageModel& model, std::shared_ptr<const Tokenizer> tokenizer,
                   std::shared_ptr<const PromptSplits> prompts, const Drawing& drawing,
                   std::unique_ptr<Reward> reward)
    : model_(model),
      tokenizer_(std::move(tokenizer)),
      prompts_(std::move(prompts)),
      drawing_(drawing),
      reward_(std::move(reward)) {
  const int64_t own = ceil_div(drawing.prompts, model.mesh().data.size()) * drawing.replies;
  limits_.sequences = std::min(own, std::max(limits_.sequences, drawing.replies));
  for (const std::vector<PromptRecord>& split : *prompts_) {
    for (const PromptRecord& prompt : split)
      limits_.context = std::max(limits_.context, limits_for({&prompt.request, 1}).context);
  }
}

// Every cache has the size of the first, and so finds the block that the last one left. Where the
// activations needed that memory, the device takes it back from them, and only then.
std::unique_ptr<TextGenerator> Rollouts::make_generator(float temperature) {
  limits_.temperature = temperature;
  if (limits_.cache_tokens > 0) {
    try {
      return std::make_unique<TextGenerator>(model_, tokenizer_.get(), limits_);
    } catch (const OutOfMemory&) {  // A graph, such as Muon's, keeps the activations' memory.
      limits_.cache_tokens = 0;
    }
  }
  auto generator = std::make_unique<TextGenerator>(model_, tokenizer_.get(), limits_);
  limits_.cache_tokens =
      ceil_div(generator->stats().pages, model_.cache_shape().groups()) * KvCache::kPageSize;
  return generator;
}

std::vector<ReplyGroup> Rollouts::draw_for(const std::vector<const PromptRecord*>& prompts,
                                           int64_t replies, bool is_greedy, uint64_t key,
                                           Progress* progress) {
  const Group& ranks = model_.mesh().data;
  const Range share = ranks.share({0, std::ssize(prompts)});
  std::vector<GenerationRequest> requests;
  for (int64_t i = share.first; i < share.end; ++i) {
    GenerationRequest& request = requests.emplace_back(prompts[i]->request);
    request.samples = replies;
    request.sampling.temperature = is_greedy ? 0 : 1;
    request.sampling.seed = random_bits(key, i);
  }
  const auto generator = make_generator(is_greedy ? 1 : drawing_.temperature);
  std::vector<ReplyGroup> own = draw_replies(*generator, std::move(requests), progress);
  model_.store().device().synchronize();  // A GPU may have begun one more step.
  if (ranks.size() == 1) return own;
  std::vector<ReplyGroup> all;
  all.reserve(prompts.size());
  for (const PromptRecord* prompt : prompts)
    all.push_back({prompt->request.prompt, std::vector<DrawnReply>(replies)});
  gather_replies(ranks, own, all);
  return all;
}

std::vector<ReplyGroup> Rollouts::draw(int64_t iter) {
  const std::vector<PromptRecord>& all = (*prompts_)[0];
  const auto prompts =
      prompts_at(all, items_of_update(std::ssize(all), random_key(drawing_.seed, "batches"),
                                      drawing_.prompts, iter));
  model_.store().device().synchronize();  // The last update is no part of the time to draw.
  const Stopwatch watch;
  std::vector<ReplyGroup> groups = draw_for(
      prompts, drawing_.replies, false, random_bits(random_key(drawing_.seed, "replies"), iter));
  const double seconds = watch.seconds();
  if (reward_) reward_replies(*reward_, prompts, groups);
  parts_ = {{"generate_seconds", seconds}, {"reward_seconds", watch.seconds() - seconds}};
  return groups;
}

std::vector<ReplyGroup> Rollouts::draw_held_out(int64_t count) {
  const std::vector<PromptRecord>& all = (*prompts_)[1];
  const uint64_t key = random_key(drawing_.seed, "evaluation");
  const auto prompts = prompts_at(all, items_of_update(std::ssize(all), key, count, 0));
  Progress progress("evaluating", "replies",
                    model_.mesh().data.share({0, std::ssize(prompts)}).count());
  std::vector<ReplyGroup> groups = draw_for(prompts, 1, reward_ != nullptr, key, &progress);
  if (reward_) reward_replies(*reward_, prompts, groups);
  return groups;
}

UpdateReport Rollouts::report(int64_t iter, const std::vector<ReplyGroup>& groups) const {
  UpdateReport report{.parts = parts_};
  double rewards = 0, cut = 0;
  const DrawnReply *best = groups[0].replies.data(), *worst = best;
  for (const ReplyGroup& group : groups) {
    for (const DrawnReply& reply : group.replies) {
      report.tokens += std::ssize(group.prompt) + std::ssize(reply.ids);
      rewards += reply.reward;
      cut += reply.is_cut ? 1 : 0;
      if (reply.reward > best->reward) best = &reply;
      if (reply.reward <= worst->reward) worst = &reply;
      report.rollouts += json_line({{"iter", iter},
                                    {"prompt_ids", group.prompt},
                                    {"ids", reply.ids},
                                    {"text", reply.text},
                                    {"logprobs", decimals(reply.logprobs)},
                                    {"reward", reward_ ? JsonValue(reply.reward) : JsonValue()}});
    }
  }
  const auto count = static_cast<double>(std::ssize(groups) * drawing_.replies);
  if (reward_) report.metrics.push_back({"reward", rewards / count});
  report.metrics.push_back({"reply_tokens", static_cast<double>(drawn_tokens(groups)) / count});
  report.metrics.push_back({"cut_share", cut / count});
  const auto line = [&](const char* which, const DrawnReply& reply) {
    return fmt::format("iter {}: the {} reply has the reward {:g}: {}", iter, which, reply.reward,
                       shown_reply(reply.text));
  };
  report.remarks =
      reward_ ? std::vector{line("best", *best), line("worst", *worst)}
              : std::vector{fmt::format("iter {}: a reply: {}", iter, shown_reply(best->text))};
  return report;
}

}  // namespace backspool
