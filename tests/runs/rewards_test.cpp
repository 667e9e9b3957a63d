#include <gmock/gmock.h>

#include "framework/core/reporting.h"
#include "runs/feedback/numbers.h"
#include "runs/feedback/reward.h"

namespace backspool {
namespace {

TEST(LastNumber, IsTheSameInEverySpelling) {
  const std::vector<std::vector<const char*>> kinds = {
      {"1000", "1,000", "1000.0", "\\boxed{1000}", "\\boxed{1{,}000}", "3, then $1,000.00.",
       "01000", "5-1000", "1\\,000", "1\u202F000", "1e3", "10^3", "1 \\times 10^{3}", "1000 cm^2",
       "50%-1000", "1/2/1000"},
      {"-1000", "it is -1,000", "−1000", "–1000", "-$1000", "-\\$1{,}000", "-€1000"},
      {"0.5", ".50", "about 0.5%", "1/2", "2/4.", "\\frac{1}{2}", "\\dfrac12", "5E-1"},
      {"-0.5", "-1/2", "-\\frac{1}{2}", "\\frac{-1}{2}"},
      {"1.5", "3/2", "1 1/2", "1\\frac{1}{2}"},
      {"4/3", "8/6", "1 1/3"},
      {"1.333"},
      {"0.00001", "1e-05", "1.0 × 10^-5", "0.1 x 10^{-4} m^2"},
      {"0", "-0.0", "0/3", "1/0"},
      {"2", "2 eggs", "3 x 2", "2^\\circ", "\\frac{x}{2}"},
      {"5", "1,2,5", "Well...5", "(2+3)-5", "5e"},
      {"2^5"},
      {"3^5", "3^{5}"},
      {"2345", "1,2345"},
      {"567", "1234,567"},
      {"12345678901234567890"},
      {"12345678901234567891"}};
  std::set<std::optional<std::string>> seen = {last_number("none - at. all")};
  EXPECT_EQ(*seen.begin(), std::nullopt);
  for (const auto& kind : kinds) {
    EXPECT_TRUE(seen.insert(last_number(kind[0])).second) << kind[0];
    for (const char* text : kind) EXPECT_EQ(last_number(text), last_number(kind[0])) << text;
  }
}

double reward_for(const RewardSpec& spec, const std::string& answer, const std::string& reply) {
  return Reward(spec).of({{R"({"answer": )" + answer + "}", "", reply}})[0];
}

TEST(Rewards, ReadAnAnswerAsJsonMeansIt) {
  const RewardSpec exact{"exact"}, number{"number"};
  EXPECT_EQ(reward_for(number, "0.00001", "It is 0.00001."), 1);
  EXPECT_EQ(reward_for(number, "0.00001", "It is 5."), 0);
  EXPECT_EQ(reward_for(exact, "43.0", " 43\n"), 1);
  EXPECT_EQ(reward_for(exact, "43", "43 or so"), 0);
  EXPECT_EQ(reward_for(exact, "\"43.0\"", "43"), 0);
  EXPECT_EQ(reward_for(exact, "true", "True"), 1);
  EXPECT_EQ(reward_for(exact, "true", "1"), 0);
  for (const std::string answer : {"[1, 2]", "{\"a\": 1}", "\" \"", "123456789012345678901234"}) {
    for (const RewardSpec& spec : {exact, number})
      EXPECT_THROW(spec.check(R"({"answer": )" + answer + "}", "here"), InputError) << answer;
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
