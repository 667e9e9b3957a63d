// Reasoning and tool calls, in each form that a template may give them.
#include <gmock/gmock.h>

#include <iostream>

#include "framework/chat/jinja/printing.h"
#include "framework/core/reporting.h"
#include "tests/support/templates.h"

namespace backspool {
namespace {

constexpr const char* kTools = R"([
    {"type": "function", "function": {"name": "find", "description": "Finds.", "parameters": {
      "type": "object", "required": ["zip"], "properties": {
        "days": {"type": "integer", "description": "Days."},
        "more": {"type": "array", "description": "More.", "items": {}},
        "note": {"type": "string", "description": "A note."},
        "zip": {"type": "string", "description": "A code."}}}}},
    {"type": "function", "function": {"name": "time.now", "description": "Tells.", "parameters": {
      "type": "object", "required": [], "properties": {}}}}])";

Chat chat_with_tools() {
  Chat chat{.variables = {{"tools", jinja::Value::from_json(kTools)}}};
  chat.add("user", "Where?");
  return chat;
}

SampleOptions asking(ReplyOptions reply) {
  SampleOptions options;
  options.seed = 0;
  options.reply = std::move(reply);
  options.reply.needs_calls = true;
  return options;
}

struct OwnTemplate {
  explicit OwnTemplate(const std::string& name, const ReplyOptions& reply = {})
      : source(source_with_template("tests/fixtures/templates/" + name + ".jinja")),
        request(RequestMaker(source, "").from_chat(asking(reply), chat_with_tools())) {}

  /// The same in pieces of every size.
  std::string read(std::string_view text) const {
    std::string whole = described(parse_in_pieces(request, text, text.size()));
    for (size_t piece = 1; piece < 12; ++piece)
      EXPECT_EQ(described(parse_in_pieces(request, text, piece)), whole) << piece;
    return whole;
  }
  bool allows(std::string_view text) const { return masks_allow(request, source, text); }

  ModelSource source;
  GenerationRequest request;
};

TEST(Calls, BetweenMarkers) {
  const OwnTemplate model("json");
  EXPECT_EQ(model.read(" Just <text>. "), "| Just <text>. ");
  EXPECT_EQ(model.read("<think>\nA <call>\n</think>\n\nB <think>"), "A <call>|B <think>");
  EXPECT_EQ(model.read("<think>Cut </thi"), "Cut </thi|");
  EXPECT_EQ(model.read(R"(Well. <call> {"arguments":{"zip":"</call>}"},"name":"find"} </call>)"
                       "\n"
                       R"(<call>{"name": "time.now"}</call> )"),
            R"(|Well.|find{"zip": "</call>}"}|time.now{})");
}

TEST(Calls, ThatAreCutShortOrMalformedAreText) {
  const OwnTemplate model("json");
  const std::string call = R"(<call>{"name": "find", "arguments": {"zip": "é"}}</call>)";
  for (size_t end = 0; end < call.size(); ++end)
    EXPECT_EQ(described(parse_in_pieces(model.request, call.substr(0, end), 3)),
              "|" + call.substr(0, end));
  for (const std::string bad : {R"(<call>{"name": "find", "arguments": {zip}}</call>)",
                                R"(<call>{"name": 1, "arguments": {}}</call>)",
                                R"(<call>{"name": "find", "arguments": []}</call>)"})
    EXPECT_EQ(model.read(bad + call), "|" + bad + R"(|find{"zip": "é"})");
}

TEST(Calls, TakeTheirTypesFromTheSchema) {
  EXPECT_EQ(
      OwnTemplate("tagged").read(
          "Hm.\n</think>\n<use=find>\n<with=zip>\n01234\n</with>\n<with=note>\n 12\n\n</with>"
          "<with=days>12</with>\n<with=more>\n[True, 'it\\'s', None]\n</with>\n</use>"),
      R"(Hm.||find{"zip": "01234", "note": " 12\n", "days": 12, "more": [true, "it's", null]})");
}

TEST(Calls, MayHoldTheirClosingTagInTheStringsOfAList) {
  const OwnTemplate model("tagged");
  const auto read = [&](const std::string& key, const std::string& value) {
    return model.read("</think><use=find><with=" + key + ">" + value + "</with></use>");
  };
  EXPECT_EQ(read("more", R"([{"a": "it's \"</with>"}, '"</with></use>'])"),
            R"(||find{"more": [{"a": "it's \"</with>"}, "\"</with></use>"]})");
  EXPECT_EQ(read("note", "[it's"), R"(||find{"note": "[it's"})");
  EXPECT_EQ(read("more", R"(["a)"), R"(|<use=find><with=more>["a</with></use>)");
}

TEST(Calls, CountWithinReasoningOnlyIfTheyEndTheReply) {
  const OwnTemplate model("tagged");
  const std::string call = "<use=time.now>\n</use>";
  EXPECT_EQ(model.read("Hm.\n" + call + "\n" + call + "\n"), "Hm.||time.now{}|time.now{}");
  EXPECT_EQ(model.read("Try " + call + " first."), "Try " + call + " first.|");
  EXPECT_EQ(model.read(call + "\n</think>\n" + call), call + "||time.now{}");
  EXPECT_EQ(model.read(call + "<use=ti"), call + "<use=ti|");
  EXPECT_EQ(parse_in_pieces(model.request, call + "." + call, 1).calls.at(0).index, 0);
  EXPECT_EQ(OwnTemplate("tagged", {.tool_choice = "required"}).read(call), call + "|");
}

OwnTemplate requiring_argument(std::string_view schema) {
  OwnTemplate model("tagged");
  const std::string tools = fmt::format(
      R"([{{"function": {{"name": "f", "parameters": {{"properties": {{"a": {}}}}}}}}}])", schema);
  Chat chat;
  chat.add("user", "Where?");
  model.request = RequestMaker(model.source, "")
                      .from_chat(asking({.tools = tools, .tool_choice = "required"}), chat);
  return model;
}

TEST(Calls, HaveNoBareStringThatIsReadAsAnInvalidValue) {
  const auto call = [](const std::string& value) {
    return "\n</think>\n<use=f>\n<with=a>\n" + value + "\n</with>\n</use>";
  };
  const OwnTemplate names = requiring_argument(
      R"({"type": ["string", "array", "integer"], "items": {"type": "string"}, "minimum": 5})");
  for (const char* value : {"", "a [1]", "é", "<b>", R"(["a"])", "7"})
    EXPECT_TRUE(names.allows(call(value))) << value;
  for (const char* value : {"[1]", " [1]", "3", "-7", "</with>"})
    EXPECT_FALSE(names.allows(call(value))) << value;
  const OwnTemplate counts = requiring_argument(R"({"type": ["string", "integer"]})");
  EXPECT_TRUE(counts.allows(call("1.5")));
  EXPECT_EQ(counts.read(call("1.5")), R"(||f{"a": "1.5"})");
  EXPECT_TRUE(requiring_argument(R"({"enum": ["fast", false]})").allows(call("fast")));
  for (const auto& [keyword, schema] :
       {std::pair("enum", R"({"enum": ["1", 2]})"),
        {"pattern", R"({"type": ["string", "array"], "pattern": "a", "maxItems": 0})"}}) {
    EXPECT_THAT([given = schema] { requiring_argument(given); },
                testing::ThrowsMessage<InputError>(testing::HasSubstr(keyword)));
  }
}

TEST(Reasoning, LeavesARegexItsLineEnds) {
  for (const auto& [name, reasoning] :
       {std::pair("tagged", "Hm.\n</think>\n"),
        {"json", "<think>Hm.</think>"},
        {"channels", "<|on|>notes<|says|>Hm.<|over|><|from|>assistant<|on|>final<|says|>"}}) {
    const OwnTemplate model(name, {.regex = R"(\na)"});
    const std::string start = reasoning;
    EXPECT_TRUE(model.allows(start + "\na")) << name;
    EXPECT_FALSE(model.allows(start + "a") || model.allows(start + "\n\na")) << name;
    EXPECT_EQ(model.read(start + "\na"), "Hm.|\na");
  }
}

TEST(Calls, WithoutMarkersBeginTheReplyAndNameATool) {
  const OwnTemplate model("bare");
  const std::string call = R"({"name": "find", "parameters": {"zip": "1"}})";
  EXPECT_EQ(model.read(call), R"(||find{"zip": "1"})");
  for (const std::string& text : {"See " + call, replaced(call, "find", "Ann"), std::string("{}")})
    EXPECT_EQ(model.read(text), "|" + text);
}

TEST(Calls, OnChannelsHaveTheirHeaderInEitherOrder) {
  const OwnTemplate model("channels");
  const std::string notes = "<|on|>notes<|says|>Hm.<|over|><|from|>assistant";
  EXPECT_EQ(model.read(notes + "<|on|>final<|says|>Go to=x"), "Hm.|Go to=x");
  for (const char* header :
       {" to=find<|on|>work json", "<|on|>work to=find json", "<|on|>work to=find"})
    EXPECT_EQ(model.read(notes + header + R"(<|says|>{"days":1})"), R"(Hm.||find{"days": 1})");
  EXPECT_EQ(model.read("<|on|>work<|says|>Wait.<|over|><|from|>assistant to=time.now<|says|>{}"),
            "|Wait.|time.now{}");
  EXPECT_THAT(model.request.stop_tokens,
              testing::Contains(model.source.tokenizer->added_token("<|wait|>")));
}

TEST(Calls, AreEnforcedAsToolChoiceSays) {
  const std::string find = R"(<call>{"name": "find", "arguments": {"zip": "1"}}</call>)";
  const std::string now = R"(<call>{"name": "time.now", "arguments": {}}</call>)";
  const std::string wrong = replaced(find, R"("1")", "1");
  const OwnTemplate required("json", {.tool_choice = "required"});
  EXPECT_TRUE(required.allows(find + now));
  EXPECT_TRUE(required.allows("<think>Any <call></think>" + now));
  for (const std::string& text : {wrong, "So " + find, std::string(), std::string("<think>")})
    EXPECT_FALSE(required.allows(text)) << text;
  const OwnTemplate named("json", {.tool_choice = "find"});
  EXPECT_TRUE(named.allows(find));
  EXPECT_FALSE(named.allows(now) || named.allows(find + find));
  const OwnTemplate none("json", {.tool_choice = "none"});
  EXPECT_TRUE(none.allows("So <cal"));
  EXPECT_FALSE(none.allows("So " + find));
  const OwnTemplate either("json", {.json_schema = R"({"const": "<call>"})"});
  EXPECT_TRUE(either.allows(wrong) && either.allows(R"("<call>")"));
  EXPECT_FALSE(either.allows("So"));
  EXPECT_EQ(OwnTemplate("json", {.parallel_tool_calls = false}).read(find + now),
            R"(||find{"zip": "1"})");

  OwnTemplate strict("json");
  EXPECT_FALSE(strict.request.constraint);
  Chat chat = chat_with_tools();
  chat.variables[0].second =
      jinja::Value::from_json(replaced(kTools, R"("find",)", R"("find", "strict": true,)"));
  strict.request = RequestMaker(strict.source, "").from_chat(asking({}), chat);
  EXPECT_TRUE(strict.allows("So " + find + " and " + replaced(now, "{}", R"({"a": 1})")));
  EXPECT_FALSE(strict.allows("So " + wrong));
}

/// Renders the calls, and reads back what the model would have written. Returns false if the
/// template writes fewer.
bool check_round_trip(const ModelSource& source, const std::vector<ParsedCall>& calls) {
  const RequestMaker maker(source, "");
  const ChatTemplate& format = maker.chat_template();
  Chat chat = chat_with_tools();
  GenerationRequest request = maker.from_chat(asking({.tool_choice = "required"}), chat);
  const std::string prompt = format.render(chat).text;
  jinja::List listed;
  for (const ParsedCall& call : calls) {
    const jinja::Entries function = {{"name", call.name}, {"arguments", call.arguments}};
    listed.emplace_back(
        jinja::Entries{{"id", call.id}, {"type", "function"}, {"function", function}});
  }
  chat.messages.emplace_back(jinja::Entries{{"role", "assistant"}, {"tool_calls", listed}});
  chat.add_generation_prompt = false;
  const ReplyForm& form = *request.reply->form;
  if (calls.size() > 1 && !form.calls->between) return false;
  std::string text = format.render(format.normalized(chat, true)).text;
  if (text.starts_with(prompt)) {
    text.erase(0, prompt.size());
  } else {  // The template writes a finished reply's start otherwise than it asks for one.
    text.erase(0, text.find(head_of(form.calls->before[0]), text.rfind("Where?")));
    if (request.reply->reasoning == ReplyRules::Reasoning::is_open)
      text = form.reasoning_close + text;
  }
  for (const int32_t id : request.stop_tokens)
    text = text.substr(0, text.find(source.tokenizer->bytes_of(id)));
  for (const char* mark :
       {"<|START_OF_TURN_TOKEN|>", "\n<|end|>"})  // These come before a stop token.
    text = text.substr(0, text.find(mark));

  SCOPED_TRACE(text);
  for (const size_t piece : {1, 2, 3, 5, 17, 10'000})
    EXPECT_EQ(described(parse_in_pieces(request, text, piece)), described({.calls = calls}));
  // Some templates write Python's values, where a constrained model writes JSON.
  const bool is_pythons = text.find("True") != text.npos || text.find("None") != text.npos;
  EXPECT_TRUE(is_pythons || masks_allow(request, source, text));
  return true;
}

void check_round_trips(const ModelSource& source) {
  const ParsedCall plain{0, "abcdefghi", "find", R"({"days": -3, "note": "12", "zip": "01234"})"};
  const ParsedCall hard{0, "bcdefghij", "find",
                        R"({"more": [true, 2.5, {"a": "b"}], "zip": "é \"x\"\n{<y>, z}\\"})"};
  const ParsedCall none{0, "cdefghijk", "time.now", "{}"};
  for (const ParsedCall& call : {plain, hard, none}) check_round_trip(source, {call});
  check_round_trip(source, {plain, none, hard});
}

TEST(Calls, ReadBackUnderOurTemplates) {
  for (const fs::path& file : fs::directory_iterator("tests/fixtures/templates")) {
    SCOPED_TRACE(file.string());
    check_round_trips(source_with_template(file));
  }
}

TEST(Calls, ReadBackUnderPublicTemplates) {
  if (environment("BACKSPOOL_TEST_DATA").empty()) GTEST_SKIP() << "BACKSPOOL_TEST_DATA is not set";
  std::set<std::string> read, refused;
  for (const fs::path& file :
       fs::directory_iterator(fs::path(environment("BACKSPOOL_TEST_DATA")) / "chat_templates")) {
    SCOPED_TRACE(file.string());
    const ModelSource source = source_with_template(file);
    try {
      RequestMaker(source, "").from_chat(asking({}), chat_with_tools());
    } catch (const InputError& error) {
      EXPECT_THAT(error.what(), testing::HasSubstr("the chat template"));
      if (read_file(file).find("tools") != std::string::npos) refused.insert(file.stem());
      continue;
    }
    EXPECT_NO_THROW(check_round_trips(source));
    read.insert(file.stem());
  }
  std::cout << read.size() << " are read, and " << refused.size()
            << " are refused: " << testing::PrintToString(refused) << "\n";
  EXPECT_THAT(read, testing::IsSupersetOf({"Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B",
                                           "Qwen3.5-4B", "meta-llama-Llama-3.1-8B-Instruct",
                                           "mistralai-Mistral-Nemo-Instruct-2407",
                                           "Mistral-Small-3.2-24B-Instruct-2506",
                                           "google-gemma-4-31B-it", "openai-gpt-oss-120b"}));
}

TEST(Reasoning, ReadsBackUnderPublicTemplates) {
  if (environment("BACKSPOOL_TEST_DATA").empty()) GTEST_SKIP() << "BACKSPOOL_TEST_DATA is not set";
  const std::map<std::string, std::string> replies = {
      {"Qwen-Qwen3-0.6B", "<think>\nHm.\n</think>\n\n[1]"},
      {"Qwen3.5-4B", "Hm.\n</think>\n\n[1]"},
      {"deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "Hm.\n</think>\n\n[1]"},
      {"ByteDance-Seed-OSS", "<seed:think>Hm.</seed:think>\n[1]"},
      {"mistralai-Ministral-3-14B-Reasoning-2512", "[THINK]Hm.[/THINK][1]"},
      {"google-gemma-4-31B-it", "<|channel>thought\nHm.\n<channel|>[1]"},
      {"Cohere2MoE", "Hm.<|END_THINKING|><|START_TEXT|>[1]"},
      {"openai-gpt-oss-120b",
       "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>[1]"}};
  for (const auto& [name, reply] : replies) {
    SCOPED_TRACE(name);
    const ModelSource source = source_with_template(fs::path(environment("BACKSPOOL_TEST_DATA")) /
                                                    "chat_templates" / (name + ".jinja"));
    Chat chat;
    chat.add("user", "Count.");
    const GenerationRequest request =
        RequestMaker(source, "")
            .from_chat(asking({.json_schema = R"({"type": "array"})", .reasoning_effort = "high"}),
                       chat);
    EXPECT_EQ(described(parse_in_pieces(request, reply, 1)), "Hm.|[1]");
    EXPECT_TRUE(masks_allow(request, source, reply));
    EXPECT_FALSE(masks_allow(request, source, replaced(reply, "[1]", "1")));
  }
}

}  // namespace
}  // namespace backspool
