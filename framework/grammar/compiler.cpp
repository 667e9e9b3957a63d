#include "framework/grammar/compiler.h"

#include <omp.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <list>
#include <mutex>

#include "framework/core/error.h"
#include "framework/core/host_limits.h"
#include "framework/core/plugins.h"
#include "framework/core/reporting.h"
#include "framework/grammar/schema_grammar.h"
#include "framework/grammar/xgrammar/plugin.h"

namespace backspool {
namespace {

std::atomic<int> grammars_compiling = 0;

int cores_of_process() {
  static const int kCores = std::min(omp_get_num_procs(), cpu_quota());
  return kCores;
}

int threads_per_grammar() { return std::clamp(cores_of_process() / 4, 1, 8); }

std::vector<std::string> tokens_for_grammars(const Tokenizer& tokenizer, int64_t vocab_size) {
  std::vector<std::string> tokens(vocab_size);
  for (int32_t id = 0; id < vocab_size; ++id) {
    const std::string_view bytes = tokenizer.bytes_of(id);
    if (bytes.find(kSpecialMark) == std::string_view::npos) tokens[id] = bytes;
  }
  for (const ListedToken& added : tokenizer.added_tokens()) {
    if (added.is_special && added.token.id < vocab_size)
      tokens[added.token.id] = kSpecialMark + added.token.text;
  }
  return tokens;
}

/// One for each vocabulary, for as long as its tokenizer lives.
class GrammarCompilers {
 public:
  static GrammarCompilers& all() {
    static GrammarCompilers compilers;
    return compilers;
  }

  std::shared_ptr<GrammarCompiler> find(const std::shared_ptr<const Tokenizer>& tokenizer,
                                        int64_t vocab_size) {
    const std::scoped_lock lock(lock_);
    entries_.remove_if([](const Entry& entry) { return entry.tokenizer.expired(); });
    for (const Entry& entry : entries_) {
      if (entry.tokenizer.lock() == tokenizer && entry.vocab_size == vocab_size)
        return entry.compiler;
    }
    return nullptr;
  }

  std::shared_ptr<GrammarCompiler> open(const std::shared_ptr<const Tokenizer>& tokenizer,
                                        int64_t vocab_size) {
    const std::scoped_lock opening(opening_);
    if (auto known = find(tokenizer, vocab_size)) return known;
    std::shared_ptr<GrammarCompiler> compiler =
        plugin().open(tokens_for_grammars(*tokenizer, vocab_size), threads_per_grammar());
    const std::scoped_lock lock(lock_);
    entries_.push_back({tokenizer, vocab_size, compiler});
    return compiler;
  }

 private:
  struct Entry {
    std::weak_ptr<const Tokenizer> tokenizer;
    int64_t vocab_size;
    std::shared_ptr<GrammarCompiler> compiler;
  };

  static const GrammarPlugin& plugin() try {
    return load_plugin<GrammarPlugin>("grammar");
  } catch (const Error& error) {
    refuse("a reply cannot be constrained: {}; build with BACKSPOOL_GRAMMAR=ON", error.what());
  }

  std::mutex opening_;  ///< Reading a vocabulary is slow, and `find` must not wait for it.
  std::mutex lock_;
  std::list<Entry> entries_;
};

}  // namespace

Ebnf grammar_for(const Tokenizer& tokenizer) {
  std::vector<std::string> special;
  for (const ListedToken& added : tokenizer.added_tokens()) {
    if (added.is_special) special.push_back(added.token.text);
  }
  return Ebnf(std::move(special));
}

std::string schema_expression(Ebnf& grammar, std::string_view schema) {
  const SchemaDocument document(schema, grammar.effort());
  const auto value = SchemaGrammar(grammar).value(Schema(document));
  if (!value) refuse("no value can obey the schema");
  return *value;
}

std::string regex_expression(Ebnf& grammar, const std::string& pattern) {
  const auto text = string_expression(grammar, {.pattern = pattern}, {});
  if (!text) refuse("no text can match the pattern");
  return *text;
}

std::shared_ptr<const Constraint> cached_grammar(const std::shared_ptr<const Tokenizer>& tokenizer,
                                                 int64_t vocab_size, const std::string& ebnf) {
  const auto compiler = GrammarCompilers::all().find(tokenizer, vocab_size);
  return compiler ? compiler->find(ebnf) : nullptr;
}

std::shared_ptr<const Constraint> compile_grammar(const std::shared_ptr<const Tokenizer>& tokenizer,
                                                  int64_t vocab_size, const std::string& ebnf,
                                                  double most_seconds) {
  if (auto cached = cached_grammar(tokenizer, vocab_size, ebnf)) return cached;
  ++grammars_compiling;
  const std::shared_ptr<void> ending(nullptr, [](void* /*none*/) { --grammars_compiling; });
  std::stop_source stop;
  // On Linux, niceness is a thread's own, and the threads that XGrammar starts inherit it.
  const auto compile = [&] {
    [[maybe_unused]] const int niceness = nice(5);
    return GrammarCompilers::all().open(tokenizer, vocab_size)->compile(ebnf, stop.get_token());
  };
  const Stopwatch watch;
  auto compiled = std::async(std::launch::async, compile);
  while (compiled.wait_for(std::chrono::milliseconds(10)) != std::future_status::ready) {
    if (stop_requested() || watch.seconds() > most_seconds) stop.request_stop();
  }
  if (auto constraint = compiled.get()) return constraint;
  check_stop();
  refuse("the schema or regex takes more than {} s to compile; use fewer or shorter repetitions",
         most_seconds);
}

SparedCores::SparedCores() : earlier_(omp_get_max_threads()) {
  const int taken = grammars_compiling * threads_per_grammar(), cores = cores_of_process();
  if (taken > 0) omp_set_num_threads(std::min(earlier_, cores - std::min(taken, cores / 2)));
}

SparedCores::~SparedCores() { omp_set_num_threads(earlier_); }

}  // namespace backspool
