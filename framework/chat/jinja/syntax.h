// A parsed template: a tree of statements and expressions.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "framework/chat/jinja/value.h"

namespace backspool::jinja {

/// Each with what its node's `parts` are.
enum class Form : uint8_t {
  // Expressions.
  constant,
  variable,
  list,         ///< The items.
  tuple,        ///< The items.
  dict,         ///< Keys and values in turn.
  attribute,    ///< The owner; `value` is the name.
  item,         ///< The owner, the key.
  slice,        ///< The owner, start, stop, step.
  call,         ///< The callee, the arguments.
  filter,       ///< The value, the arguments.
  test,         ///< The value, the arguments.
  argument,     ///< Its value; `name` is a keyword, * or **.
  negation,     ///< The operand of `not`.
  sign,         ///< The operand; `name` is + or -.
  arithmetic,   ///< The operands; `name` is the sign.
  comparison,   ///< The first operand, then an `argument` for each sign and operand.
  logic,        ///< The operands; `name` is `and` or `or`.
  conditional,  ///< The condition, then, else.
  capture,      ///< Statements, whose output is the value.
  macro,        ///< An `argument` for each parameter and default, implied parameters, a capture.
  // Statements. An expression among them is printed.
  block,       ///< Statements.
  branches,    ///< Conditions and blocks in turn.
  loop,        ///< The target, the items, the condition, the body, else.
  jump,        ///< `name` is `break` or `continue`.
  assignment,  ///< The target, the value.
  with,        ///< Assignments, the body.
  generation   ///< A capture, which is a reply of the model.
};

struct Node {
  Form form;
  int line = 0;
  std::string name;
  Value value;
  std::vector<Node> parts;
  int height = 1;
};

struct Syntax {
  Node root;
  /// Variables that the outermost level sets before it reads them. In Jinja, a loop or a macro that
  /// reads one earlier finds it undefined, even if the caller passed it.
  std::set<std::string> own_variables;
  bool marks_generation = false;
};

/// `line` follows the work, for the caller's message.
Syntax parse(std::string_view source, int& line);

}  // namespace backspool::jinja
