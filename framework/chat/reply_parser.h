// Splits a reply into its reasoning, its text and its tool calls, as it grows.
#pragma once

#include <memory>

#include "framework/chat/call_arguments.h"

namespace backspool {

struct Tool {
  std::string name;
  std::string parameters;  ///< A JSON Schema.
  bool is_strict = false;
  ParameterTypes types;
};

/// What one reply may hold.
struct ReplyRules {
  enum class Reasoning : uint8_t { none, may_open, is_open };

  std::shared_ptr<const ReplyForm> form;
  Reasoning reasoning = Reasoning::none;
  std::vector<Tool> tools;    ///< Without any, no call is looked for.
  bool has_one_call = false;  ///< Then any others are dropped.
  /// Whether its text obeys a schema, so that no marker within the text means anything.
  bool has_format = false;
  /// Whether only the template's own line ends follow a marker, so that any more are text.
  bool has_exact_gaps = false;
  /// Whether a mask sees to it. Otherwise a reply may end with calls and never close its reasoning.
  bool closes_reasoning = false;
};

struct ParsedCall {
  int64_t index = 0;  ///< Among the reply's.
  std::string id, name;
  std::string arguments;  ///< A JSON object.
};

struct ReplyParts {
  std::string reasoning, text;
  std::vector<ParsedCall> calls;

  bool empty() const { return reasoning.empty() && text.empty() && calls.empty(); }
  void append(const ReplyParts& more);
};

/// The result does not depend on how the reply is cut into pieces. A call is returned once it is
/// whole, since one that is cut short or malformed is text.
class ReplyParser {
 public:
  /// Without rules, all is text.
  explicit ReplyParser(std::shared_ptr<const ReplyRules> rules = nullptr);

  /// Takes whole characters, and returns what is now certain.
  ReplyParts add(std::string_view piece, bool is_last);
  int64_t calls() const { return calls_; }

 private:
  enum class Stage : uint8_t { start, reasoning, answer, text };

  /// Each reads from `rest`, and returns false when it needs more.
  bool read_start(std::string_view& rest, ReplyParts& parts);
  bool read_reasoning(std::string_view& rest, ReplyParts& parts);
  bool read_answer(std::string_view& rest, ReplyParts& parts);
  bool read_text(std::string_view& rest, ReplyParts& parts);
  /// Only if nothing follows them.
  Found take_final_calls(std::string_view& rest, ReplyParts& parts);
  /// The line ends that come next are no text. The template writes `usual` of them.
  void open_gap(int64_t usual) { gap_ = rules_->has_exact_gaps ? usual : INT64_MAX; }
  bool skip_gap(std::string_view& rest);
  Found take_calls(std::string_view& rest, bool is_at_start, ReplyParts& parts);
  Found take_call(std::string_view& rest, ParsedCall& call) const;
  /// At the reply's end, what has not come never will.
  Found settled(Found found) const {
    return is_last_ && found == Found::not_yet ? Found::no : found;
  }

  std::shared_ptr<const ReplyRules> rules_;
  Stage stage_ = Stage::start;
  std::string unread_;
  size_t tried_ = 0;  ///< How much was unread when it was last looked at.
  int64_t calls_ = 0, gap_ = 0;
  bool is_last_ = false, has_reasoned_ = false;
};

}  // namespace backspool
