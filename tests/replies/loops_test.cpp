// Conversations with calls and results, as OpenAI's clients send them back.
#include <gmock/gmock.h>

#include "framework/core/reporting.h"
#include "tests/support/templates.h"

namespace backspool {
namespace {

using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;

/// The results come out of order, an id is used again, and a tool has nothing but its name.
constexpr const char* kLoop = R"({"tools": [
    {"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": {
      "type": "object", "properties": {"zip": {"type": "string", "description": "A code."}}}}},
    {"type": "function", "function": {"name": "wait"}}],
  "messages": [
    {"role": "system", "content": "RuleA"},
    {"role": "developer", "content": "RuleB"},
    {"role": "user", "content": "Where?"},
    {"role": "assistant", "content": null, "refusal": null, "tool_calls": [
      {"id": "call_0", "index": 0, "type": "function", "function": {
        "arguments": "{\"zip\": \"ZipA\"}", "name": "find", "parsed_arguments": {"zip": "Again"}}},
      {"id": "call_1", "type": "function", "function": {"arguments": "", "name": "wait"}}]},
    {"role": "tool", "tool_call_id": "call_1", "content": "ResultB"},
    {"role": "tool", "tool_call_id": "call_0", "content": [{"type": "text", "text": "ResultA"}]},
    {"role": "assistant", "content": "Said", "reasoning_content": "Hm.", "tool_calls": [
      {"id": "call_0", "type": "function", "function": {
        "arguments": "{\"zip\": \"ZipC\"}", "name": "find"}}]},
    {"role": "tool", "tool_call_id": "call_0", "content": "ResultC"}]})";

std::string prompt_of(const fs::path& file, std::string_view conversation) {
  const ModelSource source = source_with_template(file);
  SampleOptions options;
  options.seed = 0;
  options.reply.needs_calls = true;
  return source.tokenizer->decode(
      RequestMaker(source, "").from_chat(options, Chat::from_json(conversation, "")).prompt);
}

void check_loop(const fs::path& file) {
  SCOPED_TRACE(file.string());
  std::string prompt;
  ASSERT_NO_THROW(prompt = prompt_of(file, kLoop));
  SCOPED_TRACE(prompt.substr(prompt.find("Where?")));
  size_t at = 0;
  for (const char* part : {"Where?", "ZipA", "ResultA", "ResultB", "ZipC", "ResultC"}) {
    at = prompt.find(part, at);
    ASSERT_NE(at, std::string::npos) << part;
  }
  EXPECT_THAT(prompt.substr(at), Not(HasSubstr("Said")));
  EXPECT_THAT(prompt, testing::AllOf(HasSubstr("RuleA"), HasSubstr("RuleB")));
  EXPECT_THAT(prompt, Not(HasSubstr("Again")));
}

TEST(Loops, KeepEachResultWithItsCallUnderOurTemplates) {
  for (const fs::path& file : fs::directory_iterator("tests/fixtures/templates")) check_loop(file);
  EXPECT_THAT(prompt_of("tests/fixtures/templates/channels.jinja", kLoop),
              HasSubstr("ResultA</s><|from|>assistant to=wait"));
}

TEST(Loops, PairResultsWithoutIdsByNameAndThenInOrder) {
  EXPECT_THAT(prompt_of("tests/fixtures/templates/json.jinja", R"([
      {"role": "assistant", "content": [], "tool_calls": [
        {"function": {"name": "a"}}, {"function": {"name": "b"}}, {"function": {"name": "c"}}]},
      {"role": "tool", "name": "c", "content": "3"}, {"role": "tool", "content": "1"},
      {"role": "tool", "content": "2"}, {"role": "tool", "content": "4"}])"),
              EndsWith("[tool]1</s>[tool]2</s>[tool]3</s>[tool]4</s>[assistant]"));
}

TEST(Loops, KeepEachResultWithItsCallUnderPublicTemplates) {
  if (environment("BACKSPOOL_TEST_DATA").empty()) GTEST_SKIP() << "BACKSPOOL_TEST_DATA is not set";
  const fs::path folder = fs::path(environment("BACKSPOOL_TEST_DATA")) / "chat_templates";
  for (const fs::path& file : fs::directory_iterator(folder)) {
    const ModelSource source = source_with_template(file);
    if (ReplyForm(RequestMaker(source, "").chat_template(), *source.tokenizer).calls)
      check_loop(file);
  }
  const std::map<std::string, std::string> parts = {
      {"google-gemma-4-31B-it-interleaved", R"(response:wait{value:<|"|>ResultB)"},
      {"mistralai-Mistral-Nemo-Instruct-2407",
       R"({"name": "find", "arguments": {"zip": "ZipA"}, "id": "id0000000"})"},
      {"moonshotai-Kimi-K2", "Return of functions.wait:1"},
      {"openai-gpt-oss-120b", "Hm.\n\nSaid"}};
  for (const auto& [name, part] : parts)
    EXPECT_THAT(prompt_of(folder / (name + ".jinja"), kLoop), HasSubstr(part));
}

}  // namespace
}  // namespace backspool
