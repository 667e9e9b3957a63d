// What the masks allow. That all of it is valid is checked against `jsonschema`, in tests/oracle.
#include <gmock/gmock.h>

#include <iostream>
#include <random>
#include <regex>

#include "framework/core/reporting.h"
#include "framework/io/json_writer.h"
#include "tests/support/templates.h"

namespace backspool {
namespace {

class Masks {
 public:
  explicit Masks(const ReplyOptions& reply) {
    SampleOptions options;
    options.seed = 0;
    options.reply = reply;
    request_ = RequestMaker(source(), "").from_text(options, "a");
  }
  bool allow(std::string_view text) const { return masks_allow(request_, source(), text); }

 private:
  static const ModelSource& source() {
    static const ModelSource kSource = source_with_template("tests/fixtures/templates/bare.jinja");
    return kSource;
  }

  GenerationRequest request_;
};

void check_masks(const ReplyOptions& reply, const std::vector<std::string>& good,
                 const std::vector<std::string>& bad) {
  SCOPED_TRACE(reply.json_schema + reply.regex);
  const Masks masks(reply);
  for (const std::string& text : good) EXPECT_TRUE(masks.allow(text)) << text;
  for (const std::string& text : bad) EXPECT_FALSE(masks.allow(text)) << text;
}

TEST(Masks, CountCharactersAndKeepJsonsEscapes) {
  check_masks({R"({"type": "string", "minLength": 2, "maxLength": 3})"},
              {R"("é木")", R"("\n\"\u00e9")", R"("a\ud83d\ude00")"},
              {R"("é")", R"("abcd")", "\"a\tb\"", R"("a\ud83d")", R"("\ud83d\ude00")",
               "\"a\xed\xa0\x80\"", "\"a\xe0\x80\x80\"", "\"a\xc0\x80\"", "\"a\xf4\x90\x80\x80\""});
  const auto quoted = [](size_t count) { return '"' + std::string(count, 'a') + '"'; };
  check_masks({R"({"type": "string", "minLength": 2, "maxLength": 300})"},
              {quoted(2), quoted(300), R"("two\nlines")"}, {quoted(1), quoted(301)});
  check_masks({R"({"type": "string"})"}, {R"("<s")"}, {R"("<s>")"});  // That is a special token.
}

TEST(Masks, SearchASchemasPatternAndMatchARegexWhole) {
  check_masks({R"({"type": "string", "pattern": "b+\\d|^x$"})"}, {R"("a\"b1c")", R"("x")"},
              {R"("b")", R"("xx")"});
  check_masks({R"({"type": "string", "pattern": "^[^a]*$", "maxLength": 2})"}, {R"("\\\"")"},
              {R"(""")", R"("bbb")", R"("\u0061")"});
  check_masks({.regex = R"((é|\d{2,}) "x"?)"}, {"é \"x", "123 \"x\""}, {"1 \"x", "é \"x\"\""});
}

TEST(Masks, AllowNothingThatPythonsValidatorsWouldRefuse) {
  check_masks({.regex = R"(\D[^\d]\W[^\w])"}, {"éé-!"}, {"٣a--", "a٣--", "aaé-", "aa-é"});
  check_masks({.regex = R"([\w\W][\D\d])"}, {"é٣"}, {});
  check_masks({R"({"type": "number", "exclusiveMinimum": 1, "exclusiveMaximum": 2})"},
              {"1.0000000000000002", "1.9999999999999998"},
              {"1", "1.0000000000000001", "1.99999999999999999"});
}

std::string random_pattern(std::mt19937& random, int depth) {
  static const std::vector<std::string> kAtoms = {"a", "b", "c", "[ab]", "[^a]", "."};
  static const std::vector<std::string> kCounts = {"",  "",    "",      "?",    "*",
                                                   "+", "{2}", "{1,2}", "{2,}", "{0,2}"};
  std::string pattern;
  for (int i = 1 + static_cast<int>(random() % 3); i > 0; --i) {
    pattern += depth > 0 && random() % 2 == 0 ? "(" + random_pattern(random, depth - 1) + ")"
                                              : kAtoms[random() % kAtoms.size()];
    pattern += kCounts[random() % kCounts.size()];
    if (random() % 5 == 0) pattern += "|";
  }
  return pattern;
}

TEST(Masks, AgreeWithTheStandardLibrarysRegex) {
  std::vector<std::string> texts = {""};
  for (size_t i = 0; texts[i].size() < 4; ++i) {
    for (const char letter : {'a', 'b', 'c'}) texts.push_back(texts[i] + letter);
  }
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const std::string pattern = random_pattern(random, 1 + round % 2);
    const Masks masks({.regex = pattern});
    const std::regex reference(pattern, std::regex::nosubs | std::regex_constants::__polynomial);
    for (const std::string& text : texts)
      ASSERT_EQ(masks.allow(text), std::regex_match(text, reference)) << pattern << " " << text;
  }
}

TEST(Masks, KeepNamedPropertiesApartFromOthers) {
  check_masks(
      {R"({"type": "object", "required": ["ab"], "properties": {"a": {"type": "null"},
                   "ab": {"type": "null"}}})"},
      {R"({"ab": null, "abc": 1, "b": [{}], "": 2})", "{\n  \"a\": null,\n  \"ab\":null\n}"},
      {R"({"ab": null, "a": 1})", R"({"ab": null, "\u0061": 1})", R"({"a": null})",
       R"({"ab": null,})", "{" + std::string(50, ' ') + R"("ab": null})", "{\n\n\"ab\": null}"});
}

TEST(Masks, KeepNumbersWithinTheirBounds) {
  std::mt19937 random(1);
  const auto number = [&] {
    return (static_cast<int>(random() % 2400) - 1200) / (random() % 2 ? 1.0 : 100);
  };
  for (int round = 0; round < 60; ++round) {
    const double a = round == 0 ? 0 : number(), b = number(), low = std::min(a, b),
                 high = std::max(a, b) + 2;
    const bool is_integer = round % 2 == 0, is_exclusive = round % 3 == 0, has_high = round % 5 > 0;
    JsonValue schema = {{"type", is_integer ? "integer" : "number"},
                        {is_exclusive ? "exclusiveMinimum" : "minimum", low}};
    if (has_high) schema[is_exclusive ? "exclusiveMaximum" : "maximum"] = high;
    const Masks masks({schema.dump()});
    for (int i = 0; i < 60; ++i) {
      const double x = i < 2    ? (i == 0 ? low : high)
                       : i < 20 ? std::round((i % 2 ? low : high) * 10 + i - 10) / 10 + 0.0
                                : number();
      const bool fits = (is_exclusive ? x > low : x >= low) &&
                        (!is_integer || x == std::floor(x)) &&
                        (!has_high || (is_exclusive ? x < high : x <= high));
      EXPECT_EQ(masks.allow(fmt::format("{}", x)), fits) << schema << " " << x;
    }
  }
}

TEST(Masks, KeepLargeNumbersWithinTheirBounds) {
  check_masks({R"({"type": "integer", "minimum": 1e25})"},
              {"10000000000000000905969664", "200000000000000000000000000"},
              {"10000000000000000905969663", "1"});
  check_masks({R"({"type": "integer", "minimum": 1e24, "maximum": 10000000000000000000000001})"},
              {"9000000000000000000000000"}, {"10000000000000000000000002"});
  check_masks({R"({"type": "number", "maximum": 9223372036854775807})"}, {"9223372036854774000.5"},
              {"9223372036854775807.0"});
}

TEST(Masks, RefuseWhatMultipliesWithoutEnd) {
  std::string nested = "a";
  for (int depth = 0; depth < 30; ++depth) nested = fmt::format("({})+", nested);
  EXPECT_THAT([&] { Masks({.regex = nested}); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("states")));
  JsonValue schema = {{"type", "null"}, {"anyOf", std::vector(4000, JsonValue::object())}};
  for (int i = 0; i < 15'000; ++i) schema["enum"].push_back(i);
  EXPECT_THAT([&] { Masks({schema.dump()}); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("too many ways")));
}

TEST(Masks, AllowThePublicSchemasValidInstances) {
  if (environment("BACKSPOOL_TEST_DATA").empty()) GTEST_SKIP() << "BACKSPOOL_TEST_DATA is not set";
  TextReader lines(fs::path(environment("BACKSPOOL_TEST_DATA")) / "schemas/schemas.jsonl");
  int refused = 0, instances = 0;
  while (const auto line = lines.next_line()) {
    const JsonValue record = JsonValue::parse(*line);
    try {
      const Masks masks({record["schema"].dump()});
      for (const JsonValue& test : record["tests"]) {
        if (!test["valid"]) continue;
        ++instances;
        for (const std::string& text :
             {test["data"].dump(), json_text(test["data"]), test["data"].dump(2)})
          EXPECT_TRUE(masks.allow(text)) << record["name"] << " " << text.substr(0, 300);
      }
    } catch (const InputError& error) {
      ++refused;
      std::cout << record["name"] << ": " << error.what() << "\n";
    }
  }
  std::cout << refused << " are refused, and the others have " << instances << " instances\n";
  EXPECT_LE(refused, 15);
}

}  // namespace
}  // namespace backspool
