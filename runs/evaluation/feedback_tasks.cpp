#include "runs/evaluation/feedback_tasks.h"

#include <cmath>

#include "framework/core/random.h"
#include "framework/engine/evaluator.h"
#include "framework/engine/tasks.h"
#include "runs/feedback/pairs.h"
#include "runs/feedback/rollouts.h"

namespace backspool {
namespace {

/// Less is rounding. It is what training takes for a tie under the usual `dpo_beta`.
constexpr double kTiedPreference = 1e-4;

/// Checks that the data is still the run's, and says what was left out of it.
template <class Data>
auto records_chosen(const Data& read, const RecordChoice& choice, const EvalOptions& options) {
  const std::string& name = choice.data.dataset[0];
  if (!choice.saved.empty() && !read.data.has_fingerprint(choice.saved))
    refuse("the dataset {} has changed since the run was saved; restore it, or give --data", name);
  if (read.left_out.count > 0) {
    note_once(fmt::format("note: {} left out, as longer than {} tokens",
                          format_count(read.left_out.count, "record"),
                          choice.data.block_size.value_or(0)));
  }
  auto all = (*read.splits)[0];
  if (!choice.takes_training) all.clear();
  if (choice.takes_held_out) std::ranges::copy((*read.splits)[1], std::back_inserter(all));
  if (all.empty()) refuse("{} has no validation split; give --data", name);
  all.resize(std::min(std::ssize(all), options.limit.value_or(INT64_MAX)));
  return all;
}

/// For each pair, the log-probability of its chosen reply less that of its rejected one.
std::vector<double> preferences_of(const LanguageModel& model, const std::vector<Passage>& sides) {
  const std::vector<PassageScore> scores = score_passages(model, sides, model.context_length());
  std::vector<double> all(scores.size() / 2);
  for (size_t i = 0; i < all.size(); ++i) all[i] = scores[2 * i + 1].loss - scores[2 * i].loss;
  return all;
}

void write_replies(const fs::path& file, const std::vector<PromptRecord>& prompts,
                   const std::vector<ReplyGroup>& groups, bool has_rewards) {
  if (file.empty() || !Group::world().is_first()) return;
  std::string lines;
  for (size_t i = 0; i < groups.size(); ++i) {
    const DrawnReply& reply = groups[i].replies[0];
    lines += line_of_record(prompts[i].record,
                            {{"completion", reply.text},
                             {"ids", reply.ids},
                             {"finish_reason", reply.is_cut ? "length" : "stop"},
                             {"reward", has_rewards ? JsonValue(reply.reward) : JsonValue()}});
  }
  write_file(file, lines);
}

/// Refuses a place that cannot be written, or that holds the very data.
fs::path checked_replies_file(const std::string& name, const DataSpec& data) {
  if (name.empty()) return {};
  fs::path file = fs::absolute(expand_home(name));
  if (fs::is_directory(status_of(file)) || !fs::is_directory(status_of(file.parent_path())))
    refuse("replies is {}; name a file in a folder that exists", name);
  std::error_code missing;
  for (const DataFile& read : RunFiles(data).all()) {
    if (fs::equivalent(read.path, file, missing))
      refuse("replies would replace the data in {}", name);
  }
  return file;
}

}  // namespace

uint64_t RecordChoice::digest() const {
  std::vector<uint64_t> each;
  const std::vector<bool> is_held_out = read_split_records(data, [&](const EditableRecord& record) {
    each.push_back(checksum(json_text(record.fields)));
  });
  uint64_t all = 0;
  for (size_t i = 0; i < each.size(); ++i) {
    if (is_held_out[i] ? takes_held_out : takes_training) all = random_bits(all, each[i]);
  }
  return all;
}

std::function<Scores(const LanguageModel&)> prepare_generation(const EvalOptions& options,
                                                               const ModelSource& source,
                                                               const RecordChoice& records) {
  RewardSpec spec = options.reward;
  spec.adopt_function();
  if (!spec.is_set())
    refuse("the task generate needs a reward; give --reward exact or number, or --reward-command");
  const auto reward = std::make_shared<Reward>(spec);
  const PromptData read(records.data, source, options.max_new_tokens.value_or(kUsualNewTokens),
                        records.saved);
  const std::vector<PromptRecord> prompts = records_chosen(read, records, options);
  for (const PromptRecord& prompt : prompts) spec.check(prompt.record, prompt.place);
  const fs::path file = checked_replies_file(options.replies, records.data);
  return [=, tokenizer = source.tokenizer](const LanguageModel& model) {
    std::vector<GenerationRequest> requests;
    std::vector<const PromptRecord*> asked;
    for (const PromptRecord& prompt : prompts) {
      requests.emplace_back(prompt.request).sampling.temperature = 0;
      asked.push_back(&prompt);
    }
    Progress progress("generating", "replies", std::ssize(prompts));
    TextGenerator generator(model, tokenizer.get(), limits_for(requests));
    std::vector<ReplyGroup> groups = draw_replies(generator, std::move(requests), &progress);
    try {
      reward_replies(*reward, asked, groups);
    } catch (const RewardFailed&) {
      write_replies(file, prompts, groups, false);
      throw;
    }
    write_replies(file, prompts, groups, true);
    const auto count = static_cast<double>(groups.size());
    double total = 0, squares = 0;
    for (const ReplyGroup& group : groups) total += group.replies[0].reward;
    for (const ReplyGroup& group : groups)
      squares += std::pow(group.replies[0].reward - total / count, 2);
    return Scores{{{"reward", total / count},
                   {"reward_stderr", std::sqrt(squares / std::max(count - 1, 1.0) / count)},
                   {"examples", count, true}}};
  };
}

std::function<Scores(const LanguageModel&, const LanguageModel*)> prepare_pairs(
    const EvalOptions& options, const ModelSource& source, const RecordChoice& records) {
  std::vector<Passage> sides;
  for (const Examples& pair :
       records_chosen(PairData(records.data, source, records.saved), records, options)) {
    for (const auto& side : pair) sides.push_back({side->ids, side->size() - 1, side->counts});
  }
  return [sides, folder = source.folder](const LanguageModel& model,
                                         const LanguageModel* reference) {
    const std::vector<double> own = preferences_of(model, sides);
    const std::vector<double> others =
        reference != nullptr ? preferences_of(*reference, sides) : std::vector<double>(own.size());
    const auto count = static_cast<double>(own.size());
    double wins = 0;
    for (size_t i = 0; i < own.size(); ++i) {
      require(!std::isnan(own[i] - others[i]),
              "{} gives a loss that is not a number; its weights may be damaged", folder.string());
      wins += own[i] - others[i] > kTiedPreference ? 1 : 0;
    }
    return Scores{{{"reward_accuracy", wins / count},
                   {"reward_accuracy_stderr", standard_error(wins / count, std::ssize(own))},
                   {"examples", count, true}}};
  };
}

}  // namespace backspool
