#include "framework/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

/// The expressions are written for Oniguruma, whose \s is Unicode's White_Space. PCRE2's also has
/// U+180E.
std::string translated(const std::string& expression) {
  std::string result;
  for (size_t i = 0; i < expression.size(); ++i) {
    const std::string item = expression.substr(i, expression[i] == '\\' ? 2 : 1);
    result += item == "\\s" ? "\\p{White_Space}" : item == "\\S" ? "\\P{White_Space}" : item;
    i += item.size() - 1;
  }
  return result;
}

/// A thread's working memory.
struct MatchMemory {
  MatchMemory() { pcre2_jit_stack_assign(context, nullptr, stack); }
  MatchMemory(const MatchMemory&) = delete;
  MatchMemory& operator=(const MatchMemory&) = delete;
  ~MatchMemory() {
    pcre2_match_data_free(data);
    pcre2_match_context_free(context);
    pcre2_jit_stack_free(stack);
  }

  pcre2_match_data* data = pcre2_match_data_create(1, nullptr);
  pcre2_match_context* context = pcre2_match_context_create(nullptr);
  pcre2_jit_stack* stack = pcre2_jit_stack_create(32 << 10, 1 << 30, nullptr);
};

}  // namespace

Pattern::Pattern(const std::string& expression, bool is_literal) {
  const std::string text = is_literal ? expression : translated(expression);
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(
      reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(),
      PCRE2_UTF |
          (is_literal ? PCRE2_LITERAL : PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C),
      &error, &offset, nullptr);
  if (code == nullptr)
    refuse("the tokenizer's pattern {} is bad: {}", excerpt(expression), message_of(error));
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
  code_.reset(code, pcre2_code_free);
}

void Pattern::split(std::string_view text,
                    const std::function<void(std::string_view, bool)>& use) const {
  thread_local const MatchMemory matcher;
  const PCRE2_SIZE* span = pcre2_get_ovector_pointer(matcher.data);
  // Real patterns go back over a text a few times at most.
  pcre2_set_match_limit(matcher.context, std::min<size_t>(100'000 + 100 * text.size(), UINT32_MAX));
  while (!text.empty()) {
    const std::string_view valid = text.substr(0, valid_length(text));
    for (size_t at = 0; at < valid.size();) {
      const int found = pcre2_match(
          static_cast<const pcre2_code*>(code_.get()), reinterpret_cast<PCRE2_SPTR>(valid.data()),
          valid.size(), at, PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, matcher.data, matcher.context);
      if (found < PCRE2_ERROR_NOMATCH)
        refuse("the tokenizer's pattern cannot split this text: {}", message_of(found));
      const size_t begin = found < 0 ? valid.size() : span[0],
                   end = found < 0 ? valid.size() : span[1];
      if (begin > at) use(valid.substr(at, begin - at), false);
      if (end > begin) use(valid.substr(begin, end - begin), true);
      at = end;
    }
    text.remove_prefix(valid.size());
    if (text.empty()) return;
    use(text.substr(0, 1), false);
    text.remove_prefix(1);
  }
}

}  // namespace backspool
