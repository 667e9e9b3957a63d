// The methods of strings, lists and dicts.
#include <algorithm>

#include "framework/chat/jinja/builtins.h"
#include "framework/chat/jinja/operators.h"
#include "framework/chat/jinja/printing.h"
#include "framework/chat/jinja/strings.h"
#include "framework/core/error.h"

namespace backspool::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

std::optional<std::string_view> string_unless_none(const Value& value) {
  if (value.is(Kind::none)) return std::nullopt;
  return value.string();
}

template <Ends kEnds>
Value strip_method(const Value& self, Arguments& a) {
  return strip(self.string(), kEnds, string_unless_none(a.take("chars", Value::none())));
}

template <Case kCase>
Value case_method(const Value& self, Arguments& /*a*/) {
  return in_case(self.string(), kCase);
}

template <char kSide>
Value pad_method(const Value& self, Arguments& a) {
  const int64_t width = a.take("width").integer();
  return pad(self.string(), width, kSide, a.take("fillchar", " ").string());
}

template <bool (*kHolds)(char32_t)>
Value class_method(const Value& self, Arguments& /*a*/) {
  return self.is_true() && std::ranges::all_of(list_of(self), [](const Value& character) {
           return kHolds(code_of(character.string()));
         });
}

/// Python takes ² for a digit and ⅔ not, by a table that utf8proc lacks.
bool is_any_digit(char32_t code) {
  if (is_alphanumeric(code) && !is_letter(code) && !is_digit(code))
    refuse("isdigit supports no numerals but decimal ones");
  return is_digit(code);
}

Value backwards(const Value& value) { return slice_of(value, Value::none(), Value::none(), -1); }

template <bool kIsFromEnd>
Value split_method(const Value& self, Arguments& a) {
  const Value separator = a.take("sep", Value::none());
  const int64_t most = a.take("maxsplit", -1).integer();
  if (separator == Value("")) refuse("split has an empty separator");
  if (!kIsFromEnd) return split(self.string(), string_unless_none(separator), most);
  List parts =
      split(backwards(self).string(),
            string_unless_none(separator.is_null() ? separator : backwards(separator)), most);
  for (Value& part : parts) part = backwards(part);
  return backwards(parts);
}

template <bool kIsFromEnd>
Value partition_method(const Value& self, Arguments& a) {
  const Value separator = a.take("sep");
  Arguments once;
  once.positional = {separator, 1};
  const List parts = split_method<kIsFromEnd>(self, once).items();
  if (parts.size() == 2) return {List{parts[0], separator, parts[1]}, Kind::tuple};
  return {kIsFromEnd ? List{"", "", self} : List{self, "", ""}, Kind::tuple};
}

/// The part of a string between the arguments `start` and `end`.
struct Window {
  Window(const Value& self, Arguments& a) {
    const Value start = a.take("start", Value::none());
    text = slice_of(self, start, a.take("end", Value::none()), Value::none());
    if (!start.is(Kind::none)) before = slice_of(self, 0, start, Value::none()).length();
  }
  Value text;
  int64_t before = 0;
};

template <bool kIsAtEnd>
Value affix_method(const Value& self, Arguments& a) {
  const Value affix = a.take("affix");
  const Value text = a.positional.size() > 1 ? Window(self, a).text : self;
  return std::ranges::any_of(affix.is(Kind::tuple) ? affix.items() : List{affix}, [&](auto& one) {
    spend_on(one.string());
    return kIsAtEnd ? text.string().ends_with(one.string())
                    : text.string().starts_with(one.string());
  });
}

template <bool kIsAtEnd>
Value remove_method(const Value& self, Arguments& a) {
  const Value affix = a.take("affix");
  const std::string &text = self.string(), &part = affix.string();
  spend_on(part);
  if (kIsAtEnd ? !text.ends_with(part) : !text.starts_with(part)) return self;
  return text.substr(kIsAtEnd ? 0 : part.size(), text.size() - part.size());
}

template <bool kIsFromEnd, bool kMustFind>
Value find_method(const Value& self, Arguments& a) {
  const Value part = a.take("sub");
  const Window window(self, a);
  const Value text = kIsFromEnd ? backwards(window.text) : window.text;
  const size_t at = find_text(text.string(), (kIsFromEnd ? backwards(part) : part).string());
  if (at == kNowhere && kMustFind) refuse("index does not find its substring");
  if (at == kNowhere) return -1;
  const int64_t passed = count_characters(std::string_view(text.string()).substr(0, at));
  return window.before + (kIsFromEnd ? text.length() - passed - part.length() : passed);
}

Value count_method(const Value& self, Arguments& a) {
  const Value part = a.take("sub"), text = Window(self, a).text;
  if (part.string().empty()) return text.length() + 1;
  return std::ssize(split(text.string(), part.string(), -1)) - 1;
}

Value replace_method(const Value& self, Arguments& a) {
  const Value from = a.take("old"), to = a.take("new");
  return replace(self.string(), from.string(), to.string(), a.take("count", -1).integer());
}

Value join_method(const Value& self, Arguments& a) {
  Buffer text;
  std::string_view separator;
  for (const Value& item : list_of(a.take("iterable")))
    text << std::exchange(separator, self.string()) << item.string();
  return text.take();
}

Value zfill_method(const Value& self, Arguments& a) {
  const std::string& text = self.string();
  const int signs = text.starts_with('-') || text.starts_with('+') ? 1 : 0;
  const int64_t width = std::max<int64_t>(a.take("width").integer(), 0);
  return text.substr(0, signs) + pad(text.substr(signs), width - signs, '>', "0");
}

const Builtins& string_methods() {
  static const Builtins kMethods = {
      {"capitalize", case_method<Case::capitalized>},
      {"center", pad_method<'^'>},
      {"count", count_method},
      {"endswith", affix_method<true>},
      {"find", find_method<false, false>},
      {"format",
       [](auto& self, auto& a) -> Value { return format_braces(self.string(), a.rest()); }},
      {"index", find_method<false, true>},
      {"isalnum", class_method<is_alphanumeric>},
      {"isalpha", class_method<is_letter>},
      {"isdecimal", class_method<is_digit>},
      {"isdigit", class_method<is_any_digit>},
      {"islower", [](auto& self, auto&) -> Value { return has_only_case(self.string(), false); }},
      {"isspace", class_method<is_space>},
      {"isupper", [](auto& self, auto&) -> Value { return has_only_case(self.string(), true); }},
      {"join", join_method},
      {"ljust", pad_method<'<'>},
      {"lower", case_method<Case::lower>},
      {"lstrip", strip_method<Ends::left>},
      {"partition", partition_method<false>},
      {"removeprefix", remove_method<false>},
      {"removesuffix", remove_method<true>},
      {"replace", replace_method},
      {"rfind", find_method<true, false>},
      {"rindex", find_method<true, true>},
      {"rjust", pad_method<'>'>},
      {"rpartition", partition_method<true>},
      {"rsplit", split_method<true>},
      {"rstrip", strip_method<Ends::right>},
      {"split", split_method<false>},
      {"splitlines",
       [](auto& self, auto& a) -> Value {
         return split_lines(self.string(), a.take("keepends", false).is_true());
       }},
      {"startswith", affix_method<false>},
      {"strip", strip_method<Ends::both>},
      {"title", case_method<Case::title>},
      {"upper", case_method<Case::upper>},
      {"zfill", zfill_method}};
  return kMethods;
}

Value index_in_list(const Value& self, Arguments& a) {
  const auto found = std::ranges::find(self.items(), a.take("value"));
  if (found == self.items().end()) refuse("index does not find its item");
  return found - self.items().begin();
}

const Builtins& list_methods() {
  static const Builtins kMethods = {{"copy", [](auto& self, auto&) { return self; }},
                                    {"count",
                                     [](auto& self, auto& a) -> Value {
                                       return std::ranges::count(self.items(), a.take("value"));
                                     }},
                                    {"index", index_in_list}};
  return kMethods;
}

Value get_method(const Value& self, Arguments& a) {
  const Value* found = self.find(a.take("key"));
  const Value fallback = a.take("default", Value::none());
  return found != nullptr ? *found : fallback;
}

template <bool kHasKeys>
Value view_method(const Value& self, Arguments& /*a*/) {
  List items;
  for (const auto& [key, value] : self.entries())
    items.push_back(kHasKeys ? Value(List{key, value}, Kind::tuple) : value);
  return {std::move(items), Kind::view};
}

const Builtins& dict_methods() {
  static const Builtins kMethods = {
      {"copy", [](auto& self, auto&) { return self; }},
      {"get", get_method},
      {"items", view_method<true>},
      {"keys", [](auto& self, auto&) { return Value(list_of(self), Kind::view); }},
      {"values", view_method<false>}};
  return kMethods;
}

/// Python's other methods: those that the sandbox forbids, and those that are not supported.
struct Methods {
  const Builtins* supported = nullptr;
  std::string_view forbidden, others;
};

Methods methods_for(const Value& owner) {
  if (owner.is(Kind::dict))
    return {&dict_methods(), " clear pop popitem setdefault update ", " fromkeys "};
  if (owner.is(Kind::list))
    return {&list_methods(), " append clear extend insert pop remove reverse sort "};
  if (owner.is(Kind::tuple) || owner.is(Kind::range)) return {&list_methods()};
  if (owner.is_number()) return {.others = " bit_length conjugate hex imag is_integer real "};
  if (!owner.is(Kind::string)) return {};
  return {&string_methods(), "",
          " casefold encode expandtabs format_map isascii isidentifier isnumeric isprintable "
          "istitle maketrans swapcase translate "};
}

/// A method of markup gives markup. Those that would escape their arguments are left out.
Value on_markup(const std::string& name, const Value& result) {
  if (name == "format" || name == "join" || name == "replace")
    refuse("the method {} is not supported after the filter safe", name);
  if (!result.has_items()) return result.as_markup();
  List items = result.items();
  for (Value& item : items) item = item.as_markup();
  return {std::move(items), result.kind()};
}

}  // namespace

std::optional<Value> method_of(const Value& owner, const std::string& name) {
  const Methods methods = methods_for(owner);
  if (name.size() > 20 || name.find(' ') != kNowhere) return std::nullopt;
  const auto is_in = [&](std::string_view names) {
    return names.find(" " + name + " ") != kNowhere;
  };
  if (is_in(methods.forbidden))
    return Value::undefined(
        fmt::format("{} changes a value, which transformers forbids too", name));
  const bool is_supported = methods.supported != nullptr && methods.supported->contains(name);
  if (!is_supported && !is_in(methods.others)) return std::nullopt;
  const Builtin method = is_supported ? methods.supported->at(name) : nullptr;
  const auto bound = [=](Arguments& arguments) {
    if (method == nullptr) refuse("the method {} is not supported", name);
    const Value result = method(owner, arguments);
    return owner.is_markup() ? on_markup(name, result) : result;
  };
  return make_function("the method " + name, bound, owner.depth());
}

}  // namespace backspool::jinja
