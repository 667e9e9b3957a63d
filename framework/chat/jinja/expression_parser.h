// Recursive descent over a tag's tokens, from the loosest operator to the tightest.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "framework/chat/jinja/lexer.h"
#include "framework/chat/jinja/syntax.h"

namespace backspool::jinja {

class ExpressionParser {
 public:
  ExpressionParser(std::vector<Token> tokens, int& line)
      : tokens_(std::move(tokens)), line_(line) {}

 protected:
  const Token& peek(size_t ahead = 0) const;
  const Token& next();
  /// Whether a name or a sign comes.
  bool sees(std::string_view text, size_t ahead = 0) const;
  bool accept(std::string_view text);
  void expect(std::string_view text);
  std::string expect_name();
  [[noreturn]] void refuse_token(std::string_view expected) const;

  /// Moves the parts in, which a list in braces cannot.
  template <class... Parts>
  Node make(Form form, std::string name = "", Parts... parts) {
    Node node{form, line_, std::move(name)};
    (attach(node, std::move(parts)), ...);
    return node;
  }
  static void attach(Node& node, Node part);
  Node constant(Value value);

  /// Expressions with commas between them are a tuple.
  Node expressions(bool allows_conditional = true);
  Node expression();
  /// The next filter, applied to `value`.
  Node filter(Node value);

  std::set<std::string> read_;  ///< The variables that have been read.

 private:
  Node logic(const std::string& word);
  Node negation();
  Node comparison();
  Node arithmetic(size_t level);
  Node signed_operand();
  Node with_filters(Node value);
  Node test(Node value);
  Node with_postfixes(Node value);
  Node subscript(Node owner);
  Node with_arguments(Node node);
  Node primary();

  std::vector<Token> tokens_;
  size_t at_ = 0;
  int& line_;
};

}  // namespace backspool::jinja
