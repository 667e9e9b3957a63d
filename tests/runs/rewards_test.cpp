#include <gmock/gmock.h>

#include "framework/core/reporting.h"
#include "runs/feedback/reward.h"

namespace backspool {
namespace {

TEST(LastNumber, IsTheSameInEverySpelling) {
  const std::vector<std::vector<const char*>> kinds = {
      {"1000", "1,000", "1000.0", "\\boxed{1000}", "\\boxed{1{,}000}", "3, then $1,000.00.",
       "01000", "5-1000"},
      {"-1000", "it is -1,000", "−1000", "-$1000"},
      {"0.5", ".50", "about 0.5%"},
      {"0", "-0.0"},
      {"5", "1,2,5", "Well...5", "(2+3)-5"},
      {"2345", "1,2345"},
      {"12345678901234567890"},
      {"12345678901234567891"}};
  std::set<std::optional<std::string>> seen = {last_number("none - at. all")};
  EXPECT_EQ(*seen.begin(), std::nullopt);
  for (const auto& kind : kinds) {
    EXPECT_TRUE(seen.insert(last_number(kind[0])).second) << kind[0];
    for (const char* text : kind) EXPECT_EQ(last_number(text), last_number(kind[0])) << text;
  }
}

TEST(Rewards, ComeFromTheCallersControl) {
  std::vector<double> given = {2, 3};
  const ControlScope scope({.reward = [&](const RewardRequest& /*request*/) { return given; }});
  RewardSpec spec;
  spec.adopt_function();
  Reward reward(spec);
  EXPECT_EQ(reward.of(std::vector<Rollout>(2)), given);
  EXPECT_THAT([&] { reward.of(std::vector<Rollout>(3)); },
              testing::ThrowsMessage<RewardFailed>(testing::HasSubstr("2 numbers for 3 replies")));
}

}  // namespace
}  // namespace backspool
