#include "runs/feedback/reward.h"

#include <cmath>

#include "framework/core/reporting.h"
#include "framework/distributed/mesh.h"
#include "framework/io/json.h"
#include "framework/io/json_writer.h"
#include "framework/io/text.h"
#include "runs/feedback/numbers.h"
#include "runs/feedback/records.h"
#include "runs/feedback/reward_command.h"

namespace backspool {
namespace {

/// Refuses an answer that no reply, or only an empty one, could match.
JsonValue answer_of_record(const Json& record, const std::string& field) {
  const Json answer = record.in_any_case(field);
  if (!answer) {
    refuse("{}: the record has no field {} to check a reply against; add it, or set answer_field",
           record.place(), excerpt(field));
  }
  JsonValue value = JsonValue::parse(answer.dump());
  if (value.is_structured())
    answer.refuse_value("make it one text or number, or check it with a reward of your own");
  if (value.is_string() && trimmed(answer.string()).empty())
    answer.refuse_value("give the record an answer, or remove it");
  if (value.is_number_float() && std::abs(value.get<double>()) >= 0x1p63)
    answer.refuse_value("so large a number loses digits, so write it as a text");
  return value;
}

std::string text_of_answer(const JsonValue& answer) {
  return answer.is_string() ? answer.get<std::string>() : answer.dump();
}

/// A number or a truth in JSON has no spelling of its own, so 43.0 equals 43, and true True.
bool is_exactly(const JsonValue& answer, const std::string& reply) {
  if (answer.is_string()) return trimmed(reply) == trimmed(text_of_answer(answer));
  return JsonValue::accept(lowered(reply)) && JsonValue::parse(lowered(reply)) == answer;
}

bool is_right(const JsonValue& answer, const std::string& reply, bool is_number) {
  return is_number ? last_number(reply) == last_number(text_of_answer(answer))
                   : is_exactly(answer, reply);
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
  options.add("answer_field", &answer_field,
              answer_field.empty() ? "the field with a record's answer [answer, or the run's]"
                                   : "the field with a record's answer");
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
  const std::string answer =
      text_of_answer(answer_of_record(Json::parse(record, place), answer_field));
  if (reward == "number" && !last_number(answer))
    refuse("{}: the answer {} has no number; correct it, or set reward to exact", place,
           excerpt(answer));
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
      const JsonValue answer =
          answer_of_record(Json::parse(reply.record, "a record"), spec_.answer_field);
      sums[i] = is_right(answer, reply.completion, spec_.reward == "number") ? 1 : 0;
    }
  }
  if (spec_.command.empty()) return sums;
  std::string lines;
  for (const Rollout& reply : request.replies)
    lines += line_of_record(reply.record, {{"completion", reply.completion}});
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
