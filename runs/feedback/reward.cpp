#include "runs/feedback/reward.h"

#include <cmath>

#include "framework/core/reporting.h"
#include "framework/distributed/mesh.h"
#include "framework/io/json.h"
#include "framework/io/json_writer.h"
#include "framework/io/text.h"
#include "runs/feedback/reward_command.h"

namespace backspool {
namespace {

std::string answer_of_record(const Json& record, const std::string& field) {
  const Json answer = record.in_any_case(field);
  if (!answer) {
    refuse("{}: the record has no field {} to check a reply against; add it, or set answer_field",
           record.place(), excerpt(field));
  }
  return answer.is_string() ? answer.string() : answer.dump();
}

double checked_against(const std::string& answer, const std::string& reply, bool is_number) {
  return (is_number ? last_number(reply) == last_number(answer) : trimmed(reply) == trimmed(answer))
             ? 1
             : 0;
}

void add_rewards(const std::vector<double>& given, const std::string& giver,
                 std::vector<double>& sums) {
  if (given.size() != sums.size())
    fail("{} gave {} for {} replies", giver, format_count(std::ssize(given), "number"),
         sums.size());
  for (size_t i = 0; i < sums.size(); ++i) {
    if (!std::isfinite(given[i])) fail("{} gave {} for reply {}", giver, given[i], i + 1);
    sums[i] += given[i];
  }
}

}  // namespace

void RewardSpec::add_options(Options& options) {
  const Heading heading(options, "Rewards");
  options.add("reward", &reward, "compare a reply with the answer, or call a program's function")
      .one_of({"none", "exact", "number", "function"});
  options.add("answer_field", &answer_field, "the field with a record's answer");
  options.add("reward_command", &command,
              "reads a line of JSON for each reply, and writes a number");
  options.add("reward_timeout", &timeout, "the seconds that it may stay silent")
      .between(0, 1e6)
      .above(0);
}

void RewardSpec::adopt_function() {
  if (reward == "none" && reward_function()) reward = "function";
}

void RewardSpec::check(const std::string& record, const std::string& place) const {
  if (reward != "exact" && reward != "number") return;
  const std::string answer = answer_of_record(Json::parse(record, place), answer_field);
  if (reward == "number" && !last_number(answer))
    refuse("{}: the answer {} has no number; correct it, or set reward to exact", place,
           excerpt(answer));
}

std::optional<std::string> last_number(std::string_view given) {
  const std::string text =
      replaced(replaced(replaced(replaced(given, "{,}", ","), "\\,", ","), "\\!", ""), "−", "-");
  const auto is_digit = [&](size_t at) {
    return at < text.size() && text[at] >= '0' && text[at] <= '9';
  };
  const auto follows_word = [&](size_t at) {
    return at > 0 && (std::isalnum(static_cast<unsigned char>(text[at - 1])) != 0 ||
                      text[at - 1] == ')' || text[at - 1] == '.');
  };
  const auto has_thousands = [&](size_t at) {
    return text[at] == ',' && is_digit(at + 1) && is_digit(at + 2) && is_digit(at + 3) &&
           !is_digit(at + 4);
  };
  std::optional<std::string> last;
  for (size_t at = 0; at < text.size();) {
    if (!is_digit(at) && !(text[at] == '.' && is_digit(at + 1) && !follows_word(at))) {
      ++at;
      continue;
    }
    const size_t start = at > 0 && text[at - 1] == '$' ? at - 1 : at;
    const bool is_negative = start > 0 && text[start - 1] == '-' && !follows_word(start - 1);
    std::string whole, fraction;
    for (; is_digit(at) || has_thousands(at); ++at) {
      if (is_digit(at) && (text[at] != '0' || !whole.empty())) whole += text[at];
    }
    if (text[at] == '.' && is_digit(at + 1)) {
      while (is_digit(++at)) fraction += text[at];
    }
    fraction.erase(fraction.find_last_not_of('0') + 1);
    const bool is_zero = whole.empty() && fraction.empty();
    last = fmt::format("{}{}.{}", is_negative && !is_zero ? "-" : "", whole, fraction);
  }
  return last;
}

Reward::Reward(RewardSpec spec) : spec_(std::move(spec)), function_(reward_function()) {
  if (spec_.reward == "function" && !function_)
    refuse("reward is function, but only Python or C++ can give one; pass it again, or set reward");
}

Reward::~Reward() = default;

std::vector<double> Reward::on_first_rank(const RewardRequest& request) {
  std::vector<double> sums(request.replies.size());
  if (spec_.reward == "function") {
    std::vector<double> given;
    try {
      given = function_(request);
    } catch (const std::exception& error) {
      fail("the reward function failed: {}", error.what());
    }
    add_rewards(given, "the reward function", sums);
  } else if (spec_.reward != "none") {
    for (size_t i = 0; i < sums.size(); ++i) {
      const Rollout& reply = request.replies[i];
      sums[i] = checked_against(
          answer_of_record(Json::parse(reply.record, "a record"), spec_.answer_field),
          reply.completion, spec_.reward == "number");
    }
  }
  if (spec_.command.empty()) return sums;
  std::string lines;
  for (const Rollout& reply : request.replies) {
    JsonValue line = JsonValue::parse(reply.record);
    line["completion"] = reply.completion;
    lines += json_line(line);
  }
  if (!command_) command_ = std::make_unique<RewardCommand>(spec_.command);
  add_rewards(command_->ask(lines, sums.size(), spec_.timeout), command_->name(), sums);
  return sums;
}

std::vector<double> Reward::of(std::vector<Rollout> replies) {
  const Group world = Group::world();
  std::vector<double> rewards(replies.size());
  std::string failure;
  try {
    if (world.is_first()) rewards = on_first_rank({std::move(replies), spec_.timeout});
  } catch (const Error& error) {
    failure = error.what();
  }
  // Any rank may be the one that reports, so each needs the cause.
  if (const size_t length = world.from_first(static_cast<uint32_t>(failure.size())); length > 0) {
    std::vector<double> bytes(failure.begin(), failure.end());
    bytes.resize(length);
    world.sum_on_host(bytes);
    throw RewardFailed(std::string(bytes.begin(), bytes.end()));
  }
  world.sum_on_host(rewards);
  return rewards;
}

}  // namespace backspool
