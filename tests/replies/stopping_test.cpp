// A grammar that would take hours to compile ends when it is asked to, or when its time is up.
#include <gmock/gmock.h>

#include <future>

#include "framework/core/plugins.h"
#include "framework/core/reporting.h"
#include "framework/grammar/compiler.h"
#include "framework/grammar/xgrammar/plugin.h"

namespace backspool {
namespace {

constexpr const char* kEndlessRegex = "((a?){100}){300}";

std::string grammar_of_regex(const std::string& pattern) {
  Ebnf grammar;
  return grammar.finish(regex_expression(grammar, pattern));
}

TEST(Compiling, EndsAtItsLimitOrWhenItsWorkIsStopped) {
  const std::shared_ptr<const Tokenizer> tokenizer = Tokenizer::of_bytes();
  const std::string endless = grammar_of_regex(kEndlessRegex);
  EXPECT_THAT([&] { compile_grammar(tokenizer, 256, endless, 0.25); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("0.25 s to compile")));
  std::stop_source stop;
  const ControlScope scope({.stop = stop.get_token()});
  stop.request_stop();
  EXPECT_THROW(compile_grammar(tokenizer, 256, endless), Stopped);
}

TEST(Compiling, StopsOnAllOfItsThreadsAndLeavesOthersAlone) {
  const auto compiler = load_plugin<GrammarPlugin>("grammar").open({"a", "b", "aa", "aaa"}, 3);
  const std::string easy = grammar_of_regex("a+b");
  std::stop_source stop;
  auto endless = std::async(std::launch::async, [&] {
    return compiler->compile(grammar_of_regex(kEndlessRegex), stop.get_token());
  });
  endless.wait_for(std::chrono::seconds(1));
  stop.request_stop();
  EXPECT_EQ(compiler->compile(easy, stop.get_token()), nullptr);
  EXPECT_NE(compiler->compile(easy, {}), nullptr);
  EXPECT_EQ(endless.get(), nullptr);
}

}  // namespace
}  // namespace backspool
