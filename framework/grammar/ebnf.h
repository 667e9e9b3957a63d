// Writes a grammar in XGrammar's EBNF. Each function returns an expression, which is text too.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace backspool {

/// To a grammar, a special token's text begins with this, and no other token has it. So a special
/// token is drawn only where the grammar names it, or allows any text at all.
constexpr char kSpecialMark = '\x01';

/// Bounds the work of reading one request's schemas, whose parts may multiply without end.
class Effort {
 public:
  /// A step is about one look at a keyword, or one byte. Past the limit, every call refuses.
  void spend(int64_t steps);

 private:
  int64_t spent_ = 0;
};

class Ebnf {
 public:
  static constexpr int64_t kMostStates = 100'000;

  explicit Ebnf(std::vector<std::string> special_tokens = {});

  /// Just this text, written with ordinary tokens.
  static std::string literal(std::string_view text);
  /// The same for a template's own text, in which a special token is that token.
  std::string marker(std::string_view text) const;
  /// With the mark before each special token.
  std::string marked(std::string_view text) const;
  static std::string either(const std::vector<std::string>& expressions);

  /// Names a body. Equal bodies share a rule. `attribute` is one of XGrammar's, in brackets.
  std::string rule(const std::string& body, const std::string& attribute = "");
  /// A name for a rule that may refer to itself, which `define` gives its body later.
  std::string declare();
  void define(const std::string& name, const std::string& body);
  /// What matches a regular expression of XGrammar's. Saying what may `follow` it speeds the masks.
  /// Its only quantifiers may be `*` and `{m,n}`: XGrammar's `?` and `{m,}` match too much of a
  /// group.
  std::string regex(std::string_view pattern, std::string_view follow = "");
  /// Any text that has none of these.
  std::string text_without(const std::vector<std::string>& excluded);
  /// Any text, in which whatever follows a `trigger` is `then`.
  std::string text_with(std::string_view trigger, const std::string& then, bool repeats);

  /// Counts what makes a grammar slow to compile, and refuses more than the limit.
  void spend(int64_t states);
  void spend_once(const std::string& body, int64_t states);
  Effort& effort() { return effort_; }
  std::string finish(const std::string& root) const;

 private:
  std::vector<std::string> special_tokens_;
  std::map<std::string, std::string> names_;
  std::set<std::string> paid_;
  std::string rules_;
  Effort effort_;
  int64_t declared_ = 0, spent_ = 0;
};

}  // namespace backspool
