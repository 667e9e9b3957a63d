#include "framework/grammar/ebnf.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "framework/core/error.h"

namespace backspool {

void Effort::spend(int64_t steps) {
  constexpr int64_t kMostSteps = 20'000'000;
  spent_ += steps;
  if (spent_ > kMostSteps)
    refuse(
        "the schema's parts combine in too many ways; use fewer branches, constants or patterns");
}

Ebnf::Ebnf(std::vector<std::string> special_tokens) : special_tokens_(std::move(special_tokens)) {
  std::erase(special_tokens_, "");
  std::ranges::stable_sort(special_tokens_, std::greater(), &std::string::size);
}

std::string Ebnf::literal(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') quoted += '\\';
    quoted += static_cast<uint8_t>(c) < ' ' ? fmt::format("\\u{:04x}", int{c}) : std::string(1, c);
  }
  return quoted + '"';
}

std::string Ebnf::marked(std::string_view text) const {
  std::string result;
  while (!text.empty()) {
    const auto token = std::ranges::find_if(
        special_tokens_, [&](const std::string& special) { return text.starts_with(special); });
    const size_t length = token == special_tokens_.end() ? 1 : token->size();
    if (token != special_tokens_.end()) result += kSpecialMark;
    result += text.substr(0, length);
    text.remove_prefix(length);
  }
  return result;
}

std::string Ebnf::marker(std::string_view text) const { return literal(marked(text)); }

std::string Ebnf::either(const std::vector<std::string>& expressions) {
  return fmt::format("({})", fmt::join(expressions, " | "));
}

std::string Ebnf::rule(const std::string& body, const std::string& attribute) {
  const auto [place, is_new] = names_.emplace(attribute + body, "");
  if (is_new) {
    place->second = declare();
    define(place->second + attribute, body);
  }
  return place->second;
}

std::string Ebnf::declare() { return fmt::format("r{}", declared_++); }

void Ebnf::define(const std::string& name, const std::string& body) {
  rules_ += fmt::format("{} ::= {}\n", name, body);
}

std::string Ebnf::regex(std::string_view pattern, std::string_view follow) {
  return rule(fmt::format("Regex({}){}", literal(pattern),
                          follow.empty() ? "" : fmt::format(" (={})", follow)));
}

std::string Ebnf::text_without(const std::vector<std::string>& excluded) {
  std::vector<std::string> literals;
  literals.reserve(excluded.size());
  for (const std::string& text : excluded) literals.push_back(literal(text));
  return rule(fmt::format("TagDispatch(excludes=({},))", fmt::join(literals, ", ")));
}

std::string Ebnf::text_with(std::string_view trigger, const std::string& then, bool repeats) {
  return rule(fmt::format("TagDispatch(({}, {}), loop_after_dispatch={})", literal(trigger),
                          rule(then), repeats));
}

void Ebnf::spend(int64_t states) {
  spent_ += states;
  if (spent_ > kMostStates) {
    refuse("the grammar passes the limit of {} states; use fewer properties or shorter repetitions",
           kMostStates);
  }
}

void Ebnf::spend_once(const std::string& body, int64_t states) {
  if (paid_.insert(body).second) spend(states);
}

std::string Ebnf::finish(const std::string& root) const {
  return fmt::format("root ::= {}\n{}", root, rules_);
}

}  // namespace backspool
