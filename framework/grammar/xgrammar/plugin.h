// XGrammar is in a plug-in, because it is large, and its source is fetched when it is built.
#pragma once

#include <stop_token>
#include <string>
#include <vector>

#include "framework/generation/constraint.h"

namespace backspool {

/// For one vocabulary. Any number of threads may use it.
class GrammarCompiler {
 public:
  virtual ~GrammarCompiler() = default;
  /// It keeps the latest grammars, and the parts that they share. Returns null if it was stopped,
  /// and throws an InputError.
  virtual std::shared_ptr<const Constraint> compile(const std::string& ebnf,
                                                    const std::stop_token& stop) = 0;
  /// One of those that it keeps, without waiting for any other; or null.
  virtual std::shared_ptr<const Constraint> find(const std::string& ebnf) = 0;
};

struct GrammarPlugin {
  /// A token without text is never allowed. Each grammar is compiled by this many threads.
  std::unique_ptr<GrammarCompiler> (*open)(const std::vector<std::string>& tokens, int threads);
};

}  // namespace backspool
