#include "framework/chat/jinja/expression_parser.h"

#include <algorithm>
#include <array>

#include "framework/core/error.h"
#include "framework/core/reporting.h"

namespace backspool::jinja {

const Token& ExpressionParser::peek(size_t ahead) const {
  return tokens_[std::min(at_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::next() {
  const Token& token = peek();
  ++at_;
  line_ = token.line;
  return token;
}

bool ExpressionParser::sees(std::string_view text, size_t ahead) const {
  return peek(ahead).type != Token::Type::text && peek(ahead).text == text;
}

bool ExpressionParser::accept(std::string_view text) {
  if (!sees(text)) return false;
  next();
  return true;
}

void ExpressionParser::expect(std::string_view text) {
  if (!accept(text)) refuse_token(text);
}

std::string ExpressionParser::expect_name() {
  if (peek().type != Token::Type::name) refuse_token("a name");
  return next().text;
}

void ExpressionParser::refuse_token(std::string_view expected) const {
  line_ = peek().line;
  refuse("{} should come, not {}", expected,
         peek().type == Token::Type::text ? "text" : peek().text);
}

void ExpressionParser::attach(Node& node, Node part) {
  constexpr int kTallest = 300;  // The tree is walked and freed recursively.
  if (part.height >= kTallest) refuse("the template is nested more than {} deep", kTallest);
  node.height = std::max(node.height, part.height + 1);
  node.parts.push_back(std::move(part));
}

Node ExpressionParser::constant(Value value) {
  return {.form = Form::constant, .line = line_, .value = std::move(value)};
}

Node ExpressionParser::expressions(bool allows_conditional) {
  const auto one = [&] { return allows_conditional ? expression() : logic("or"); };
  Node first = one();
  if (!sees(",")) return first;
  Node tuple = make(Form::tuple, "", std::move(first));
  while (accept(",") && !sees(")") && !sees("}}") && !sees("%}")) attach(tuple, one());
  return tuple;
}

Node ExpressionParser::expression() {
  const Deeper deeper;
  Node value = logic("or");
  while (accept("if")) {
    Node condition = logic("or");
    Node otherwise = accept("else") ? expression() : constant({});
    value =
        make(Form::conditional, "", std::move(condition), std::move(value), std::move(otherwise));
  }
  return value;
}

Node ExpressionParser::logic(const std::string& word) {
  const auto operand = [&] { return word == "or" ? logic("and") : negation(); };
  Node left = operand();
  while (accept(word)) left = make(Form::logic, word, std::move(left), operand());
  return left;
}

Node ExpressionParser::negation() {
  const Deeper deeper;
  return accept("not") ? make(Form::negation, "", negation()) : comparison();
}

Node ExpressionParser::comparison() {
  constexpr std::array kSigns = {"==", "!=", "<", "<=", ">", ">=", "in"};
  Node chain = make(Form::comparison, "", arithmetic(0));
  while ((sees("not") && sees("in", 1)) ||
         std::ranges::any_of(kSigns, [&](const char* sign) { return sees(sign); })) {
    std::string sign = accept("not") ? "not " : "";
    sign += next().text;
    attach(chain, make(Form::argument, sign, arithmetic(0)));
  }
  return chain.parts.size() > 1 ? std::move(chain) : std::move(chain.parts[0]);
}

Node ExpressionParser::arithmetic(size_t level) {
  static const std::vector<std::vector<std::string_view>> kLevels = {
      {"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}};
  if (level == kLevels.size()) return with_filters(signed_operand());
  Node left = arithmetic(level + 1);
  while (std::ranges::any_of(kLevels[level], [&](std::string_view sign) { return sees(sign); })) {
    const std::string& sign = next().text;
    left = make(Form::arithmetic, sign, std::move(left), arithmetic(level + 1));
  }
  return left;
}

Node ExpressionParser::signed_operand() {
  const Deeper deeper;
  if (!sees("-") && !sees("+")) return with_postfixes(primary());
  const std::string& sign = next().text;
  return make(Form::sign, sign, signed_operand());
}

Node ExpressionParser::with_filters(Node value) {
  while (true) {
    if (accept("|")) {
      value = filter(std::move(value));
    } else if (accept("is")) {
      value =
          accept("not") ? make(Form::negation, "", test(std::move(value))) : test(std::move(value));
    } else if (sees("(")) {
      value = with_arguments(make(Form::call, "", std::move(value)));
    } else {
      return value;
    }
  }
}

Node ExpressionParser::filter(Node value) {
  Node node = make(Form::filter, expect_name(), std::move(value));
  return sees("(") ? with_arguments(std::move(node)) : std::move(node);
}

Node ExpressionParser::test(Node value) {
  Node node = make(Form::test, expect_name(), std::move(value));
  if (sees("(")) return with_arguments(std::move(node));
  // One argument needs no brackets.
  const bool is_word =
      peek().type == Token::Type::name && !sees("else") && !sees("or") && !sees("and");
  if (is_word || peek().type == Token::Type::literal || sees("[") || sees("{"))
    attach(node, with_postfixes(primary()));
  return node;
}

Node ExpressionParser::with_postfixes(Node value) {
  while (true) {
    if (sees(".") && peek(1).value.is(Kind::integer)) {
      next();
      value = make(Form::item, "", std::move(value), constant(next().value));
    } else if (accept(".")) {
      value = make(Form::attribute, "", std::move(value));
      value.value = expect_name();
    } else if (accept("[")) {
      value = subscript(std::move(value));
      expect("]");
    } else if (sees("(")) {
      value = with_arguments(make(Form::call, "", std::move(value)));
    } else {
      return value;
    }
  }
}

Node ExpressionParser::subscript(Node owner) {
  const auto bound = [&] {
    return sees(":") || sees("]") ? constant(Value::none()) : expression();
  };
  if (sees("]")) refuse_token("an index");
  Node node = make(Form::item, "", std::move(owner), bound());
  if (!accept(":")) return node;
  node.form = Form::slice;
  attach(node, bound());
  attach(node, accept(":") ? bound() : constant(Value::none()));
  return node;
}

Node ExpressionParser::with_arguments(Node node) {
  expect("(");
  while (!sees(")")) {
    std::string name;
    if (sees("*") || sees("**")) {
      name = next().text;
    } else if (sees("=", 1)) {
      name = expect_name();
      next();
    }
    attach(node, name.empty() ? expression() : make(Form::argument, name, expression()));
    if (!accept(",")) break;
  }
  expect(")");
  return node;
}

Node ExpressionParser::primary() {
  if (accept("true") || accept("True")) return constant(true);
  if (accept("false") || accept("False")) return constant(false);
  if (accept("none") || accept("None")) return constant(Value::none());
  if (peek().type == Token::Type::name)
    return make(Form::variable, *read_.insert(next().text).first);
  if (peek().value.is(Kind::string)) {
    std::string text;
    while (peek().value.is(Kind::string)) text += next().value.string();
    return constant(std::move(text));
  }
  if (peek().type == Token::Type::literal) return constant(next().value);
  if (accept("(")) {
    Node inner = sees(")") ? make(Form::tuple) : expressions();
    expect(")");
    return inner;
  }
  if (!sees("[") && !sees("{")) refuse_token("a value");
  Node node = make(next().text == "[" ? Form::list : Form::dict);
  const std::string_view closing = node.form == Form::list ? "]" : "}";
  while (!sees(closing)) {
    attach(node, expression());
    if (node.form == Form::dict) {
      expect(":");
      attach(node, expression());
    }
    if (!accept(",")) break;
  }
  expect(closing);
  return node;
}

}  // namespace backspool::jinja
