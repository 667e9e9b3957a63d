// The functions that Jinja and transformers give every template.
#include <array>

#include "framework/chat/jinja/builtins.h"
#include "framework/chat/jinja/operators.h"
#include "framework/chat/jinja/strings.h"
#include "framework/core/error.h"
#include "framework/io/text.h"

namespace backspool::jinja {
namespace {

Value range_function(Arguments& a) {
  constexpr size_t kLongestRange = 100'000;  // As in the sandbox.
  const int64_t first = a.positional.size() > 1 ? a.take("start").integer() : 0;
  const int64_t end = a.take("stop").integer(), step = a.take("step", 1).integer();
  if (step == 0) refuse("range has a step of zero");
  List items;
  for (int64_t at = first; step > 0 ? at < end : at > end;) {
    if (items.size() == kLongestRange) refuse("range passes the limit of {} items", kLongestRange);
    items.emplace_back(at);
    if (__builtin_add_overflow(at, step, &at)) break;
  }
  return {std::move(items), Kind::range};
}

Value raise_function(Arguments& a) {
  const std::string message = to_text(a.take("message"));
  std::string line = repaired(message.substr(0, offset_of(message, 300)));
  for (char& c : line) c = c >= 0 && c < ' ' ? ' ' : c;
  refuse("the template objects: {}", line);
}

Value joiner_function(Arguments& a) {
  const Value separator = a.take("sep", ", ");
  const auto next = [separator, is_first = true](Arguments&) mutable {
    return std::exchange(is_first, false) ? "" : separator;
  };
  return make_function("a joiner", next, separator.depth());
}

Value strftime_function(const std::tm& now, Arguments& a) {
  const Value pattern = a.take("format");
  const std::string fields = replace(pattern.string(), "%%", "");
  for (const char* field : {"%f", "%z", "%Z"}) {
    if (find_text(fields, field) != std::string::npos)
      refuse("strftime_now does not support {}", field);
  }
  std::array<char, 1024> text{};
  const size_t length = std::strftime(text.data(), text.size(), pattern.string().c_str(), &now);
  if (length == 0 && pattern.is_true()) refuse("strftime_now has too long a format");
  return std::string(text.data(), length);
}

}  // namespace

Entries entries_from(Arguments& arguments) {
  Entries entries;
  const Value first = arguments.positional.empty() ? Entries() : arguments.take("mapping");
  if (first.is(Kind::dict)) {
    spend(first.length());
    entries = first.entries();
  } else {
    for (const Value& pair : list_of(first)) {
      const List both = list_of(pair);
      if (both.size() != 2) refuse("a dict is made of pairs");
      put(entries, both[0], both[1]);
    }
  }
  for (auto& [name, value] : std::exchange(arguments.named, {})) put(entries, name, value);
  return entries;
}

std::optional<Value> global_function(const std::string& name, const std::tm& now) {
  std::function<Value(Arguments&)> function;
  if (name == "range") function = range_function;
  if (name == "dict") function = entries_from;
  if (name == "joiner") function = joiner_function;
  if (name == "raise_exception") function = raise_function;
  if (name == "strftime_now") function = [now](Arguments& a) { return strftime_function(now, a); };
  if (name == "cycler" || name == "lipsum")
    function = [name](Arguments&) -> Value { refuse("the function {} is not supported", name); };
  if (!function) return std::nullopt;
  return make_function("the function " + name, std::move(function));
}

}  // namespace backspool::jinja
