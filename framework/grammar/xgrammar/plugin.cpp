#include "framework/grammar/xgrammar/plugin.h"

#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>
#include <set>

#include "framework/core/error.h"
#include "framework/core/plugins.h"
#include "framework/grammar/xgrammar/stopping.h"

// XGrammar reports through these two. It warns only of what its caller is told anyway.
namespace xgrammar {

// NOLINTNEXTLINE(readability-identifier-naming)
[[noreturn]] void LogFatalImpl(const std::string& /*file*/, int /*line*/,
                               const std::string& message) {
  backspool::refuse("the grammar cannot be compiled: {}",
                    message.substr(0, std::min<size_t>(message.find('\n'), 200)));
}

// NOLINTNEXTLINE(readability-identifier-naming)
void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& /*message*/) {}

}  // namespace xgrammar

namespace backspool {
namespace {

class XGrammarMatcher final : public Matcher {
 public:
  XGrammarMatcher(const xgrammar::CompiledGrammar& grammar, std::vector<int> stop_tokens)
      : matcher_(grammar, stop_tokens.empty() ? std::nullopt : std::optional(stop_tokens)),
        words_(xgrammar::GetBitmaskSize(grammar.GetTokenizerInfo().GetVocabSize())),
        stop_tokens_(std::move(stop_tokens)) {}

  bool accept(int32_t token) override {
    return std::ranges::count(stop_tokens_, token) == 0 && matcher_.AcceptToken(token);
  }
  bool is_complete() const override { return matcher_.IsCompleted(); }
  void roll_back(int64_t count) override { matcher_.Rollback(static_cast<int>(count)); }
  void fill(std::span<int32_t> mask) override {
    require(std::ssize(mask) >= words_, "Matcher::fill: the mask is too short");
    std::ranges::fill(mask.subspan(words_), 0);  // Another adapter may have added tokens.
    DLTensor tensor{.data = mask.data(),
                    .device = {kDLCPU, 0},
                    .ndim = 1,
                    .dtype = xgrammar::GetBitmaskDLType(),
                    .shape = &words_};
    matcher_.FillNextTokenBitmask(&tensor);
  }

 private:
  xgrammar::GrammarMatcher matcher_;
  int64_t words_;
  std::vector<int> stop_tokens_;
};

class XGrammarConstraint final : public Constraint {
 public:
  explicit XGrammarConstraint(xgrammar::CompiledGrammar grammar) : grammar_(std::move(grammar)) {}

  std::unique_ptr<Matcher> start(std::span<const int32_t> stop_tokens) const override {
    std::vector<int> known(stop_tokens.begin(), stop_tokens.end());
    const int size = grammar_.GetTokenizerInfo().GetVocabSize();
    std::erase_if(known, [&](int id) { return id < 0 || id >= size; });
    return std::make_unique<XGrammarMatcher>(grammar_, std::move(known));
  }

 private:
  xgrammar::CompiledGrammar grammar_;
};

class XGrammarCompiler final : public GrammarCompiler {
 public:
  static constexpr int64_t kCacheBytes = 256 << 20;

  XGrammarCompiler(const std::vector<std::string>& tokens, int threads)
      : compiler_(xgrammar::TokenizerInfo(tokens, xgrammar::VocabType::RAW, std::nullopt,
                                          std::vector<int32_t>()),
                  threads, true, kCacheBytes) {}

  std::shared_ptr<const Constraint> compile(const std::string& ebnf,
                                            const std::stop_token& stop) override {
    {  // Of several threads with one grammar, one compiles it. If that is stopped, the next does.
      std::unique_lock lock(lock_);
      if (!has_ended_.wait(lock, stop, [&] { return under_way_.insert(ebnf).second; }))
        return nullptr;
    }
    const std::shared_ptr<void> ending(nullptr, [&](void* /*none*/) {
      const std::scoped_lock lock(lock_);
      under_way_.erase(ebnf);
      has_ended_.notify_all();
    });
    if (auto known = find(ebnf)) return known;
    const std::optional<xgrammar::CompiledGrammar> grammar = compile_until(ebnf, stop);
    if (!grammar) return nullptr;
    Kept fresh{ebnf, std::make_shared<XGrammarConstraint>(*grammar),
               std::ssize(ebnf) + static_cast<int64_t>(grammar->MemorySizeBytes())};
    const std::scoped_lock lock(lock_);
    int64_t bytes = fresh.bytes;
    kept_.remove_if([&](const Kept& other) { return (bytes += other.bytes) > kCacheBytes; });
    if (kept_.size() >= kMostKept) kept_.pop_back();
    return kept_.emplace_front(std::move(fresh)).constraint;
  }

  std::shared_ptr<const Constraint> find(const std::string& ebnf) override {
    const std::scoped_lock lock(lock_);
    const auto place = std::ranges::find(kept_, ebnf, &Kept::ebnf);
    if (place == kept_.end()) return nullptr;
    kept_.splice(kept_.begin(), kept_, place);
    return place->constraint;
  }

 private:
  struct Kept {
    std::string ebnf;
    std::shared_ptr<const Constraint> constraint;
    int64_t bytes;
  };
  static constexpr size_t kMostKept = 1024;

  std::optional<xgrammar::CompiledGrammar> compile_until(const std::string& ebnf,
                                                         const std::stop_token& stop) try {
    std::atomic<bool> is_stopped = false;
    xgrammar::own_stop = &is_stopped;
    const std::shared_ptr<void> ending(nullptr, [&](void* /*none*/) {
      xgrammar::own_stop = nullptr;
      if (is_stopped) --xgrammar::stops_pending;
    });
    const std::stop_callback on_stop(stop, [&] {
      is_stopped = true;
      ++xgrammar::stops_pending;
    });
    return compiler_.CompileGrammar(ebnf);
  } catch (const xgrammar::CompilationStopped&) {
    return std::nullopt;
  }

  xgrammar::GrammarCompiler compiler_;
  std::list<Kept> kept_;  ///< The latest used comes first.
  std::set<std::string> under_way_;
  std::mutex lock_;
  std::condition_variable_any has_ended_;
};

constexpr GrammarPlugin kGrammarPlugin{
    [](const std::vector<std::string>& tokens, int threads) -> std::unique_ptr<GrammarCompiler> {
      return std::make_unique<XGrammarCompiler>(tokens, threads);
    }};

}  // namespace
}  // namespace backspool

BACKSPOOL_PLUGIN_ENTRY const void* backspool_plugin() { return &backspool::kGrammarPlugin; }
