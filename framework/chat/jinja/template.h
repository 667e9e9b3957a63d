// Jinja, as transformers sets it up for chat templates: a sandbox with trim_blocks, lstrip_blocks,
// break and continue, {% generation %}, raise_exception, strftime_now and its own tojson.
//
// A template is cut into tokens (lexer), parsed into a tree (parser, syntax) and run (renderer) on
// Python's values (value, operators, builtins), within a budget. What the engine lacks, it refuses
// by name.
#pragma once

#include <ctime>
#include <memory>
#include <string>
#include <vector>

#include "framework/chat/jinja/value.h"
#include "framework/core/range.h"

namespace backspool::jinja {

struct Syntax;

struct Rendering {
  std::string text;
  /// The bytes that each {% generation %} wrote, unless a filter then changed them.
  std::vector<Range> generations;
};

/// Any number of threads may render one. Every failure is an InputError with the name and a line.
class Template {
 public:
  Template(std::string_view source, std::string name);

  Rendering render(const Entries& variables, const std::tm& now, const Limits& limits = {}) const;
  bool marks_generation() const;

 private:
  std::string name_;
  std::shared_ptr<const Syntax> syntax_;
};

}  // namespace backspool::jinja
