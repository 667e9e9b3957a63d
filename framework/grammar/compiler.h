// From a grammar to the masks of one tokenizer's tokens.
#pragma once

#include "framework/generation/constraint.h"
#include "framework/grammar/ebnf.h"
#include "framework/tokenizer/tokenizer.h"

namespace backspool {

/// An empty grammar that knows the tokenizer's special tokens.
Ebnf grammar_for(const Tokenizer& tokenizer);

/// The grammar of the JSON that obeys a schema, and of the texts that a pattern matches whole.
std::string schema_expression(Ebnf& grammar, std::string_view schema);
std::string regex_expression(Ebnf& grammar, const std::string& pattern);

constexpr double kMostCompileSeconds = 60;

/// This may take seconds, on a few threads of low priority. The result is cached for as long as
/// the tokenizer lives. Any thread may call it. It throws Stopped if that thread's work is asked to
/// stop, and refuses a grammar that takes more than `most_seconds`.
std::shared_ptr<const Constraint> compile_grammar(const std::shared_ptr<const Tokenizer>& tokenizer,
                                                  int64_t vocab_size, const std::string& ebnf,
                                                  double most_seconds = kMostCompileSeconds);
/// The same at once, or null if it is not in the cache.
std::shared_ptr<const Constraint> cached_grammar(const std::shared_ptr<const Tokenizer>& tokenizer,
                                                 int64_t vocab_size, const std::string& ebnf);

/// While it lives, this thread's parallel loops leave up to half of the cores to the grammars that
/// were being compiled when it was made. A thread that waits for a core holds up every loop.
class SparedCores {
 public:
  SparedCores();
  SparedCores(const SparedCores&) = delete;
  SparedCores& operator=(const SparedCores&) = delete;
  ~SparedCores();

 private:
  int earlier_;
};

}  // namespace backspool
