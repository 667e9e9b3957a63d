// A pattern is parsed and written again, because it describes a string's characters, and a grammar
// its spelling: in JSON, `.` stands for `\"` and `\u00e9` too, and never for a bare quote.
#include "framework/grammar/patterns.h"

#include <fmt/ranges.h>
#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

constexpr int64_t kNoBound = StringRule::kUnbounded;
/// XGrammar gives each of this many repetitions states of its own. It would count any more, which
/// makes each mask take tens of milliseconds.
constexpr int64_t kMostUnrolled = 128;
/// A state at which most tokens are allowed takes about this many times longer to compile.
constexpr int64_t kWideState = 50;
constexpr std::string_view kAfterString = R"([,:}\] \n])";

class CharacterSet {
 public:
  using Ranges = std::vector<std::pair<char32_t, char32_t>>;

  CharacterSet(Ranges ranges = {}) : ranges_(std::move(ranges)) { std::ranges::sort(ranges_); }
  static CharacterSet of(char32_t code) { return Ranges{{code, code}}; }

  CharacterSet operator|(const CharacterSet& other) const {
    Ranges both = ranges_;
    both.insert(both.end(), other.ranges_.begin(), other.ranges_.end());
    return both;
  }
  CharacterSet operator~() const {
    constexpr char32_t kLast = 0x10ffff;
    Ranges gaps;
    char32_t next = 0;
    for (const auto& [first, last] : ranges_) {
      if (first > next) gaps.emplace_back(next, first - 1);
      next = std::max<char32_t>(next, last + 1);
    }
    if (next <= kLast) gaps.emplace_back(next, kLast);
    return gaps;
  }
  CharacterSet operator-(const CharacterSet& other) const { return ~(~*this | other); }

  bool empty() const { return ranges_.empty(); }
  bool has(char32_t code) const { return (of(code) - *this).empty(); }
  bool is_wide() const { return has('e') && has('t') && has('a'); }
  std::optional<char32_t> only() const {
    if (ranges_.size() != 1 || ranges_[0].first != ranges_[0].second) return std::nullopt;
    return ranges_[0].first;
  }
  /// It has no surrogate, and not the mark of special tokens. Characters of three bytes have a
  /// class of their own, since XGrammar allows overlong UTF-8 within a range that crosses into
  /// them.
  std::string text() const {
    const CharacterSet never(Ranges{{0, kSpecialMark}, {0xd800, 0xdfff}});
    const CharacterSet of_three_bytes(Ranges{{0x800, 0xffff}});
    std::vector<std::string> classes;
    for (const CharacterSet& others : {of_three_bytes, ~of_three_bytes}) {
      std::string listed;
      for (const auto& [first, last] : (*this - never - others).ranges_)
        listed += fmt::format("\\u{{{:x}}}-\\u{{{:x}}}", uint32_t{first}, uint32_t{last});
      if (!listed.empty()) classes.push_back("[" + listed + "]");
    }
    if (classes.size() < 2) return classes.empty() ? "" : classes[0];
    return fmt::format("(?:{})", fmt::join(classes, "|"));
  }

 private:
  Ranges ranges_;
};

const CharacterSet& escaped_in_json() {
  static const CharacterSet kSet({{0, 0x1f}, {'"', '"'}, {'\\', '\\'}});
  return kSet;
}

const CharacterSet& digits_of_all_scripts() {
  static const CharacterSet kSet = [] {
    CharacterSet::Ranges ranges;
    for (char32_t code = 0; code < 0x20000; ++code) {
      if (utf8proc_category(static_cast<int32_t>(code)) == UTF8PROC_CATEGORY_ND)
        ranges.emplace_back(code, code);
    }
    return ~~CharacterSet(ranges);  // That joins the neighbours.
  }();
  return kSet;
}

/// One of these characters, however JSON may write it. Only a set that has nearly all has `\u`.
std::string json_character(const CharacterSet& set) {
  std::vector<std::string> ways = {(set - escaped_in_json()).text()};
  CharacterSet letters;
  for (const std::string_view pair : {"\"\"", "\\\\", "\bb", "\ff", "\nn", "\rr", "\tt"}) {
    if (set.has(pair[0])) letters = letters | CharacterSet::of(pair[1]);
  }
  if (!letters.empty()) ways.push_back(R"(\\)" + letters.text());
  if ((~set).empty()) {
    ways.emplace_back(R"(\\/|\\u(?:[0-9a-cA-CefEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2})"
                      R"(|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})");
  }
  std::erase(ways, "");
  return ways.empty() ? "" : fmt::format("(?:{})", fmt::join(ways, "|"));
}

/// A part of a pattern, with its quantifier.
struct PatternItem {
  std::optional<CharacterSet> set;                ///< If it is one character.
  std::string group;                              ///< Otherwise, as XGrammar reads it.
  int64_t shortest = 1, longest = 1, states = 1;  ///< Of one repetition.
  int64_t least = 1, most = 1;
  bool starts = false, ends = false;  ///< Whether it has ^ or $.

  /// How often it is written out: `a+` becomes `aa*`.
  int64_t copies() const { return std::max<int64_t>(most < kNoBound ? most : least + 1, 1); }
};
using PatternBranch = std::vector<PatternItem>;

int64_t bounded_product(int64_t a, int64_t b) { return std::min(a * b, kNoBound); }

class PatternReader {
 public:
  PatternReader(std::string_view pattern, StringSpelling spelling)
      : pattern_(pattern), rest_(pattern), spelling_(spelling) {}

  std::vector<PatternBranch> read() {
    std::vector<PatternBranch> all = branches(0);
    if (!rest_.empty()) reject("a ) that closes nothing");
    return all;
  }

  /// Several branches as one item.
  PatternItem joined(const std::vector<PatternBranch>& all) const {
    PatternItem whole{.shortest = kNoBound, .longest = 0};
    std::vector<std::string> texts;
    for (const PatternBranch& branch : all) {
      std::string& text = texts.emplace_back();
      int64_t shortest = 0, longest = 0;
      for (const PatternItem& item : branch) {
        text += written(item);
        shortest += bounded_product(item.shortest, item.least);
        longest += bounded_product(item.longest, item.most);
        whole.states += bounded_product(item.states, item.copies());
        whole.starts |= item.starts;
        whole.ends |= item.ends;
      }
      whole.shortest = std::min(whole.shortest, shortest);
      whole.longest = std::clamp(longest, whole.longest, kNoBound);
    }
    whole.states = std::min(whole.states, kNoBound);
    whole.group = fmt::format("(?:{})", fmt::join(texts, "|"));
    return whole;
  }

  static PatternItem one_of(const CharacterSet& set) {
    return {.set = set, .states = set.is_wide() ? kWideState : 1};
  }

  [[noreturn]] void reject(std::string_view what) const {
    refuse("the pattern {} has {}, which cannot be enforced", excerpt(pattern_), what);
  }

 private:
  std::string written(const PatternItem& item) const {
    std::string unit = item.group;
    if (item.set) {
      unit = spelling_.is_json ? json_character(*item.set)
                               : (*item.set - CharacterSet::of(spelling_.forbidden)).text();
      if (unit.empty()) reject("a character that cannot be written here");
    }
    if (item.least == 1 && item.most == 1) return unit;
    // What is past the limit of states is refused before anyone reads this.
    const bool is_too_large = bounded_product(item.states, item.copies()) > Ebnf::kMostStates;
    return unit.empty() || is_too_large ? "" : repeated(unit, item.least, item.most);
  }

  static std::string repeated(const std::string& unit, int64_t least, int64_t most) {
    if (most == 0) return "";
    if (most <= kMostUnrolled) return fmt::format("{}{{{},{}}}", unit, least, most);
    if (most == kNoBound) return repeated(unit, least, least) + unit + "*";
    std::string longer =
        repeated(unit, kMostUnrolled, kMostUnrolled) +
        repeated(unit, std::max<int64_t>(least - kMostUnrolled, 0), most - kMostUnrolled);
    if (least >= kMostUnrolled) return longer;
    return fmt::format("(?:{}|{})", repeated(unit, least, kMostUnrolled - 1), longer);
  }

  bool take(std::string_view start) {
    const bool has_it = rest_.starts_with(start);
    if (has_it) rest_.remove_prefix(start.size());
    return has_it;
  }

  char32_t next_character() {
    const size_t length = rest_.empty() ? 0 : character_length(rest_);
    if (length == 0) reject("an unfinished end");
    return code_point(std::exchange(rest_, rest_.substr(length)).substr(0, length));
  }

  std::vector<PatternBranch> branches(int depth) {
    constexpr int kDeepestGroup = 32;
    if (depth > kDeepestGroup) reject(fmt::format("groups more than {} deep", kDeepestGroup));
    std::vector<PatternBranch> all(1);
    while (!rest_.empty() && rest_[0] != ')') {
      if (take("|")) {
        all.emplace_back();
        continue;
      }
      PatternItem item = atom(depth);
      read_quantifier(item);
      PatternBranch& branch = all.back();
      const bool follows_text = !branch.empty() && branch.back().longest > 0;
      if ((item.starts && follows_text) || ((item.starts || item.ends) && item.most > 1) ||
          (!branch.empty() && branch.back().ends && item.longest > 0))
        reject("^ or $ in its middle");
      branch.push_back(std::move(item));
    }
    return all;
  }

  PatternItem atom(int depth) {
    if (take("^")) return {.shortest = 0, .longest = 0, .starts = true};
    if (take("$")) return {.shortest = 0, .longest = 0, .ends = true};
    if (take(".")) return one_of(~CharacterSet({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}));
    if (take("[")) return one_of(bracketed());
    if (rest_[0] == '*' || rest_[0] == '+' || rest_[0] == '?') reject("a stray quantifier");
    if (!take("(")) return one_of(character(false, false));
    if (take("?=") || take("?!") || take("?<=") || take("?<!")) reject("a lookahead or lookbehind");
    if (take("?<") || take("?P<")) {
      while (next_character() != '>') continue;
    } else if (!take("?:") && take("?")) {
      reject("a flag or a special group");
    }
    PatternItem group = joined(branches(depth + 1));
    if (!take(")")) reject("a ( that is never closed");
    return group;
  }

  CharacterSet bracketed() {
    const bool is_negated = take("^");
    if (rest_.starts_with(']')) reject("an empty class");
    for (const char* all :
         {R"(\s\S])", R"(\S\s])", R"(\w\W])", R"(\W\w])", R"(\d\D])", R"(\D\d])"}) {
      if (!is_negated && take(all)) return ~CharacterSet();  // Disputed characters are among them.
    }
    CharacterSet set;
    while (!take("]")) {
      CharacterSet part = character(true, is_negated);
      if (const auto first = part.only(); first && !rest_.starts_with("-]") && take("-")) {
        const auto last = character(true, is_negated).only();
        if (!last || *last < *first) reject("a range that is out of order");
        part = CharacterSet::Ranges{{*first, *last}};
      }
      set = set | part;
    }
    return is_negated ? ~set : set;
  }

  CharacterSet character(bool is_in_class, bool is_negated) {
    if (!take("\\")) return CharacterSet::of(next_character());
    CharacterSet digits(CharacterSet::Ranges{{'0', '9'}});
    CharacterSet word = digits | CharacterSet({{'A', 'Z'}, {'_', '_'}, {'a', 'z'}});
    CharacterSet space({{9, 13},
                        {' ', ' '},
                        {0xa0, 0xa0},
                        {0x1680, 0x1680},
                        {0x2000, 0x200a},
                        {0x2028, 0x2029},
                        {0x202f, 0x202f},
                        {0x205f, 0x205f},
                        {0x3000, 0x3000}});
    const char32_t code = next_character();
    // JavaScript and Python dispute some characters, so neither a class nor its opposite has them.
    if ((code == 'S') != is_negated)
      space = space | CharacterSet({{0x1c, 0x1f}, {0x85, 0x85}, {0xfeff, 0xfeff}});
    if (code == (is_negated ? U'd' : U'D')) digits = digits_of_all_scripts();
    if (code == (is_negated ? U'w' : U'W'))
      word = word | ~CharacterSet(CharacterSet::Ranges{{0, 0x7f}});
    const std::map<char32_t, CharacterSet> named = {{'d', digits}, {'D', ~digits}, {'w', word},
                                                    {'W', ~word},  {'s', space},   {'S', ~space}};
    if (named.contains(code)) return named.at(code);
    for (const std::string_view pair : {"n\n", "r\r", "t\t", "f\f", "v\v"}) {
      if (code == static_cast<char32_t>(pair[0])) return CharacterSet::of(pair[1]);
    }
    if (code == 'b' && is_in_class) return CharacterSet::of('\b');
    if (code == 'x' || code == 'u') return CharacterSet::of(hexadecimal(code == 'x' ? 2 : 4));
    if (code != '_' && word.has(code)) reject("\\" + to_utf8(code));
    return CharacterSet::of(code);
  }

  char32_t hexadecimal(size_t length) {
    uint32_t code = 0;
    if (rest_.size() < length ||
        std::from_chars(rest_.begin(), rest_.begin() + length, code, 16).ptr !=
            rest_.begin() + length)
      reject("an escape without its digits");
    rest_.remove_prefix(length);
    return code;
  }

  std::optional<int64_t> count() {
    uint64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.begin(), rest_.end(), value);
    if (end == rest_.begin()) return std::nullopt;
    if (error != std::errc() || value >= kNoBound) reject("a count that is too large");
    rest_.remove_prefix(end - rest_.begin());
    return value;
  }

  void read_quantifier(PatternItem& item) {
    const std::string_view before = rest_;
    if (take("*") || take("+") || take("?")) {
      item.least = before[0] == '+' ? 1 : 0;
      item.most = before[0] == '?' ? 1 : kNoBound;
    } else if (take("{")) {
      const std::optional<int64_t> least = count();
      const std::optional<int64_t> most = take(",") ? count().value_or(kNoBound) : least;
      if (!most || !take("}")) {  // Then the brace is a character.
        rest_ = before;
        return;
      }
      item.least = least.value_or(0);
      item.most = *most;
      if (item.least > item.most) reject("a count that is out of order");
    } else {
      return;
    }
    take("?");  // Laziness changes no language.
  }

  std::string_view pattern_, rest_;
  StringSpelling spelling_;
};

PatternItem any_characters() {
  PatternItem item = PatternReader::one_of(~CharacterSet());
  item.least = 0;
  item.most = kNoBound;
  return item;
}

/// Narrows a branch to the rule's lengths. Returns false if none of its strings has such a length.
bool fit_length(PatternBranch& branch, const StringRule& rule, const PatternReader& reader) {
  const PatternItem whole = reader.joined({branch});
  if (whole.shortest >= rule.shortest && whole.longest <= rule.longest) return true;
  if (whole.shortest > rule.longest || whole.longest < rule.shortest) return false;
  const auto varies = [](const PatternItem& item) {
    return item.least != item.most || item.shortest != item.longest;
  };
  PatternItem& item = *std::ranges::find_if(branch, varies);
  if (std::ranges::count_if(branch, varies) > 1 || !item.set)
    reader.reject("several parts that vary, beside minLength or maxLength");
  const int64_t others = whole.shortest - item.least;
  item.least = std::max(item.least, rule.shortest - others);
  if (rule.longest < kNoBound) item.most = std::min(item.most, rule.longest - others);
  return true;
}

/// A long run of one class is too slow to compile a state at a time. So it loses its bound, and
/// XGrammar ends it after that many characters, of which an escape takes several.
std::optional<int64_t> take_budget(PatternBranch& branch) {
  std::erase_if(branch, [](const PatternItem& item) { return item.longest == 0; });
  if (branch.size() != 1 || !branch[0].set || branch[0].most <= kMostUnrolled ||
      branch[0].most == kNoBound)
    return std::nullopt;
  return std::exchange(branch[0].most, kNoBound);
}

/// The rest of a key whose first `depth` characters begin all of `taken`. What leaves them all is a
/// rule that depends only on their next characters, so few such rules are ever compiled.
std::string keys_other_than(Ebnf& grammar, std::span<const std::u32string> taken, size_t depth) {
  constexpr size_t kLongestSharedStart = 64;
  std::vector<std::string> ways;
  CharacterSet fresh = ~escaped_in_json();
  if (taken[0].size() > depth) ways.push_back(Ebnf::literal("\""));
  for (auto first = taken.begin(), end = first; first != taken.end(); first = end) {
    const std::u32string_view start = std::u32string_view(*first).substr(0, depth + 1);
    end = start.size() == depth ? first + 1 : std::find_if(first, taken.end(), [&](auto& key) {
      return !key.starts_with(start);
    });
    if (start.size() == depth || !fresh.has(start.back())) continue;
    const CharacterSet next = CharacterSet::of(start.back());
    fresh = fresh - next;
    if (depth < kLongestSharedStart) {
      ways.push_back(Ebnf::literal(to_utf8(start.back())) + " " +
                     keys_other_than(grammar, {first, end}, depth + 1));
    }
  }
  const std::string rest = fresh.text() + (~escaped_in_json()).text() + "*\"";
  grammar.spend_once(rest, kWideState);
  ways.push_back(grammar.regex(rest, kAfterString));
  return grammar.rule(Ebnf::either(ways));
}

}  // namespace

std::optional<std::string> string_expression(Ebnf& grammar, const StringRule& rule,
                                             StringSpelling spelling) {
  constexpr size_t kLongestPattern = 4096;
  constexpr int64_t kStepsOfPatternByte = 100;
  const std::string pattern = rule.pattern.value_or("");
  PatternReader reader(pattern, spelling);
  if (pattern.size() > kLongestPattern)
    reader.reject(fmt::format("more than {} bytes", kLongestPattern));
  grammar.effort().spend(kStepsOfPatternByte * std::ssize(pattern));
  std::vector<PatternBranch> branches;
  for (PatternBranch& branch : rule.pattern ? reader.read() : std::vector<PatternBranch>(1)) {
    const PatternItem whole = reader.joined({branch});
    if (!rule.pattern || (rule.searches && !whole.ends)) branch.push_back(any_characters());
    if (rule.pattern && rule.searches && !whole.starts)
      branch.insert(branch.begin(), any_characters());
    if (fit_length(branch, rule, reader)) branches.push_back(std::move(branch));
  }
  if (branches.empty()) return std::nullopt;
  const std::optional<int64_t> budget =
      branches.size() == 1 ? take_budget(branches[0]) : std::nullopt;
  const PatternItem whole = reader.joined(branches);
  const std::string body = fmt::format("Regex({})", Ebnf::literal(whole.group));
  grammar.spend_once(body, whole.states);
  grammar.effort().spend(std::ssize(body));
  const std::string quote = spelling.is_json ? "\"" : "";
  if (!budget)
    return grammar.regex(quote + whole.group + quote, spelling.is_json ? kAfterString : "");
  return fmt::format("{0} {1} {0}", Ebnf::literal(quote),
                     grammar.rule(body + (spelling.is_json ? R"( (="\""))" : ""),
                                  fmt::format("[max_chars={}]", *budget)));
}

std::string other_key_expression(Ebnf& grammar, std::span<const std::string> taken) {
  std::vector<std::u32string> keys;
  for (std::string_view name : taken) {
    std::u32string& key = keys.emplace_back();
    for (; !name.empty(); name.remove_prefix(character_length(name)))
      key += code_point(name.substr(0, character_length(name)));
  }
  std::ranges::sort(keys);
  return Ebnf::literal("\"") + " " + keys_other_than(grammar, keys, 0);
}

}  // namespace backspool
