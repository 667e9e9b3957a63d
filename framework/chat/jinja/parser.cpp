// The statements of a template.
#include <algorithm>

#include "framework/chat/jinja/expression_parser.h"
#include "framework/core/error.h"

namespace backspool::jinja {
namespace {

bool mentions(const Node& node, const std::string& variable) {
  spend(1);
  return (node.form == Form::variable && node.name == variable) ||
         std::ranges::any_of(node.parts,
                             [&](const Node& part) { return mentions(part, variable); });
}

class Parser : ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  Syntax run() {
    syntax_.root = statements();
    if (peek().type != Token::Type::end) {
      next();
      refuse_token("a statement");
    }
    return std::move(syntax_);
  }

 private:
  /// Up to a tag that ends or divides a statement.
  Node statements() {
    const Deeper deeper;
    Node block = make(Form::block);
    while (peek().type != Token::Type::end) {
      if (peek().type == Token::Type::text) {
        attach(block, constant(next().text));
      } else if (accept("{{")) {
        attach(block, expressions());
        expect("}}");
      } else if (peek(1).text.starts_with("end") || sees("else", 1) || sees("elif", 1)) {
        break;
      } else {
        expect("{%");
        attach(block, statement(expect_name()));
        expect("%}");
      }
    }
    return block;
  }

  /// From the end of a tag to the first word of the next one at its level.
  Node body() {
    accept(":");
    expect("%}");
    ++nesting_;
    Node block = statements();
    --nesting_;
    accept("{%");
    return block;
  }

  /// A body that has its own variables. `break` and `continue` leave it only if `is_in_loop`.
  Node inner_body(bool is_in_loop) {
    std::set<std::string> outer = std::exchange(read_, {});
    const bool was_in_loop = std::exchange(is_in_loop_, is_in_loop);
    Node block = body();
    is_in_loop_ = was_in_loop;
    read_ = std::move(outer);
    return block;
  }

  Node captured_until(std::string_view end) {
    Node capture = make(Form::capture, "", inner_body(false));
    expect(end);
    return capture;
  }

  Node statement(const std::string& word) {
    if (word == "if") return branches();
    if (word == "for") return loop();
    if (word == "set") return assignment();
    if (word == "with") return with();
    if (word == "filter") return filtered_until("endfilter", true);
    if (word == "call") return call_block();
    if (word == "macro") {
      const std::string name = expect_name();
      return make(Form::assignment, "", make(Form::variable, name),
                  macro(name, parameters(), "endmacro"));
    }
    if (word == "generation") {
      syntax_.marks_generation = true;
      return make(Form::generation, "", captured_until("endgeneration"));
    }
    if (word != "break" && word != "continue") refuse("the tag {} is not supported", word);
    if (!is_in_loop_) refuse("{} is outside a loop", word);
    return make(Form::jump, word);
  }

  Node branches() {
    Node node = make(Form::branches);
    do {
      attach(node, expressions(false));
      attach(node, body());
    } while (accept("elif"));
    if (accept("else")) {
      attach(node, constant(true));
      attach(node, body());
    }
    expect("endif");
    return node;
  }

  /// A name, a namespace's attribute, or a tuple of targets.
  Node target() {
    const Deeper deeper;
    Node tuple = make(Form::tuple);
    do {
      if (!tuple.parts.empty() && sees(")")) break;
      const bool is_nested = accept("(");
      Node one = is_nested ? target() : make(Form::variable, expect_name());
      if (is_nested) {
        expect(")");
      } else if (accept(".")) {
        read_.insert(one.name);
        one = make(Form::attribute, "", std::move(one));
        one.value = expect_name();
      }
      if (tuple.parts.empty() && !sees(",")) return one;
      attach(tuple, std::move(one));
    } while (accept(","));
    return tuple;
  }

  Node loop() {
    Node node = make(Form::loop, "", target());
    expect("in");
    attach(node, expressions(false));
    attach(node, accept("if") ? expression() : constant(true));
    if (sees("recursive")) refuse("recursive loops are not supported");
    attach(node, inner_body(true));
    attach(node, accept("else") ? inner_body(is_in_loop_) : make(Form::block));
    expect("endfor");
    return node;
  }

  Node assignment() {
    Node node = make(Form::assignment, "", target());
    attach(node, accept("=") ? expressions() : filtered_until("endset", false));
    const Node& set = node.parts[0];
    if (set.form == Form::variable && read_.insert(set.name).second && nesting_ == 0)
      syntax_.own_variables.insert(set.name);
    return node;
  }

  /// Filters, and then the body that they apply to.
  Node filtered_until(std::string_view end, bool begins_with_filter) {
    std::vector<Node> filters;
    while (std::exchange(begins_with_filter, false) || accept("|"))
      filters.push_back(filter(constant({})));
    Node value = captured_until(end);
    for (Node& applied : filters) {
      Node node = make(Form::filter, applied.name, std::move(value));
      for (size_t i = 1; i < applied.parts.size(); ++i) attach(node, std::move(applied.parts[i]));
      value = std::move(node);
    }
    return value;
  }

  Node with() {
    Node node = make(Form::with);
    while (!sees("%}")) {
      if (!node.parts.empty()) expect(",");
      Node set = target();
      expect("=");
      attach(node, make(Form::assignment, "", std::move(set), expression()));
    }
    attach(node, inner_body(is_in_loop_));
    expect("endwith");
    return node;
  }

  Node parameters() {
    Node node = make(Form::macro);
    expect("(");
    while (!sees(")")) {
      const std::string name = expect_name();
      attach(node, make(Form::argument, name,
                        accept("=")
                            ? expression()
                            : constant(Value::undefined("the argument " + name + " is missing"))));
      if (!accept(",")) break;
    }
    expect(")");
    return node;
  }

  /// A macro that mentions `caller`, `varargs` or `kwargs` has it as a further parameter.
  Node macro(const std::string& name, Node node, std::string_view end) {
    Node capture = captured_until(end);
    node.name = name;
    for (const std::string extra : {"caller", "varargs", "kwargs"}) {
      const bool is_declared =
          std::ranges::any_of(node.parts, [&](auto& p) { return p.name == extra; });
      if (!is_declared && mentions(capture, extra)) attach(node, make(Form::variable, extra));
    }
    attach(node, std::move(capture));
    return node;
  }

  Node call_block() {
    Node taken = sees("(") ? parameters() : make(Form::macro);
    Node node = expression();
    if (node.form != Form::call) refuse("the tag call needs a call");
    attach(node, make(Form::argument, "caller", macro("caller", std::move(taken), "endcall")));
    return node;
  }

  Syntax syntax_{};
  int nesting_ = 0;
  bool is_in_loop_ = false;
};

}  // namespace

Syntax parse(std::string_view source, int& line) {
  return Parser(tokens_of(source, line), line).run();
}

}  // namespace backspool::jinja
