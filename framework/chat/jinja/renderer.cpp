#include "framework/chat/jinja/renderer.h"

#include <map>

#include "framework/chat/jinja/builtins.h"
#include "framework/chat/jinja/loop.h"
#include "framework/chat/jinja/operators.h"
#include "framework/chat/jinja/strings.h"
#include "framework/core/error.h"

namespace backspool::jinja {
namespace {

/// Each pass of a loop has one, as have a macro, a `with` and a captured block. An `if` has none.
struct Scope {
  const Scope* outer = nullptr;
  std::map<std::string_view, Value> variables;
  /// A macro that is defined here holds this weakly, in case it is kept for longer.
  std::shared_ptr<const Scope*> self;
};

enum class Flow : uint8_t { onward, next_pass, leave_loop };

class Renderer {
 public:
  Renderer(const std::tm& now, int& line) : now_(now), line_(line) {}
  Renderer(const Renderer&) = delete;
  Renderer& operator=(const Renderer&) = delete;
  ~Renderer() {
    for (const auto& object : namespaces_) object->fields.reset();  // They may hold each other.
  }

  Rendering run(const Syntax& syntax, const Entries& variables) {
    Scope scope;
    for (const auto& [name, value] : variables) scope.variables[name.string()] = value;
    for (const std::string& name : syntax.own_variables) scope.variables.erase(name);
    execute(syntax.root, scope, output_);
    Rendering result{output_.take()};
    // Within a macro, it is only known that a reply comes after what had been written.
    int64_t end = 0;
    for (const auto& [written, reply] : generations_) {
      const size_t at = find_text(result.text, reply.string(), std::max<size_t>(written, end));
      if (at == std::string::npos) continue;
      end = static_cast<int64_t>(at + reply.string().size());
      result.generations.push_back({static_cast<int64_t>(at), end});
    }
    return result;
  }

 private:
  Flow execute(const Node& node, Scope& scope, Buffer& out) {
    const Deeper deeper;
    const std::vector<Node>& parts = node.parts;
    switch (node.form) {
      case Form::block:
        for (const Node& part : parts) {
          if (const Flow flow = execute(part, scope, out); flow != Flow::onward) return flow;
        }
        break;
      case Form::branches:
        for (size_t i = 0; i < parts.size(); i += 2) {
          if (evaluate(parts[i], scope).is_true()) return execute(parts[i + 1], scope, out);
        }
        break;
      case Form::loop:
        return run_loop(node, scope, out);
      case Form::jump:
        return node.name == "break" ? Flow::leave_loop : Flow::next_pass;
      case Form::assignment:
        assign(parts[0], evaluate(parts[1], scope), scope);
        break;
      case Form::with: {
        Scope inner{&scope};
        for (size_t i = 0; i + 1 < parts.size(); ++i)
          assign(parts[i].parts[0], evaluate(parts[i].parts[1], scope), inner);
        return execute(parts.back(), inner, out);
      }
      case Form::generation: {
        const Value reply = evaluate(parts[0], scope);
        generations_.emplace_back(output_.size(), reply);
        out << reply.string();
        break;
      }
      default:
        out << to_text(evaluate(node, scope));
    }
    return Flow::onward;
  }

  Flow run_loop(const Node& node, Scope& scope, Buffer& out) {
    const Node &target = node.parts[0], &condition = node.parts[2];
    const auto loop =
        std::make_shared<Loop>(evaluate(node.parts[1], scope), [&](const Value& item) {
          if (condition.form == Form::constant) return condition.value.is_true();
          Scope inner{&scope};
          assign(target, item, inner);
          return evaluate(condition, inner).is_true();
        });
    const Value state = Loop::as_value(loop);
    bool has_finished_pass = false;
    while (const std::optional<Value> item = loop->advance()) {
      Scope inner{&scope, {{"loop", state}}};
      assign(target, *item, inner);
      const Flow flow = execute(node.parts[3], inner, out);
      if (flow == Flow::leave_loop) break;
      has_finished_pass |= flow == Flow::onward;
    }
    loop->close();
    Scope inner{&scope};
    return has_finished_pass ? Flow::onward : execute(node.parts[4], inner, out);
  }

  void assign(const Node& target, const Value& value, Scope& scope) {
    line_ = target.line;
    spend(1);
    if (target.form == Form::variable) {
      scope.variables[target.name] = value;
    } else if (target.form == Form::attribute) {
      const Value owner = evaluate(target.parts[0], scope);
      if (!owner.is(Kind::object) || !owner.object().fields)
        owner.refuse_for("setting an attribute");
      put(*owner.object().fields, target.value, value);
    } else {
      const List items = list_of(value);
      if (items.size() != target.parts.size())
        refuse("{} values cannot be unpacked into {}", items.size(), target.parts.size());
      for (size_t i = 0; i < items.size(); ++i) assign(target.parts[i], items[i], scope);
    }
  }

  Value evaluate(const Node& node, Scope& scope) {
    const Deeper deeper;
    line_ = node.line;
    const auto part = [&](size_t i) { return evaluate(node.parts[i], scope); };
    switch (node.form) {
      case Form::constant:
        return node.value;
      case Form::variable:
        return look_up(node.name, scope);
      case Form::list:
      case Form::tuple:
        return {arguments_of(node, 0, scope).positional,
                node.form == Form::list ? Kind::list : Kind::tuple};
      case Form::dict: {
        Entries entries;
        for (size_t i = 0; i < node.parts.size(); i += 2) put(entries, part(i), part(i + 1));
        return entries;
      }
      case Form::conditional:
        return part(part(0).is_true() ? 1 : 2);
      case Form::capture: {
        Scope inner{&scope};
        Buffer text;
        execute(node.parts[0], inner, text);
        return text.take();
      }
      case Form::macro:
        return define_macro(node, scope);
      default:
        return operate(node, part(0), scope);
    }
  }

  /// The expressions that begin with a value.
  Value operate(const Node& node, Value first, Scope& scope) {
    const auto part = [&](size_t i) { return evaluate(node.parts[i], scope); };
    switch (node.form) {
      case Form::attribute:
        return attribute_of(first, node.value);
      case Form::item:
        return item_of(first, part(1));
      case Form::slice:
        return slice_of(first, part(1), part(2), part(3));
      case Form::call:
        return call(first, arguments_of(node, 1, scope));
      case Form::filter:
        return apply_filter(node.name, first, arguments_of(node, 1, scope));
      case Form::test:
        return apply_test(node.name, first, arguments_of(node, 1, scope));
      case Form::negation:
        return !first.is_true();
      case Form::sign:
        if (!first.is_number()) first.refuse_for("a sign");
        return calculate("*", first, node.name == "-" ? -1 : 1);
      case Form::arithmetic:
        return calculate(node.name, first, part(1));
      case Form::logic:
        return first.is_true() == (node.name == "or") ? first : part(1);
      case Form::comparison:
        for (size_t i = 1; i < node.parts.size(); ++i) {
          Value second = part(i);
          if (!compare(node.parts[i].name, first, second)) return false;
          first = std::move(second);
        }
        return true;
      default:  // An argument.
        return first;
    }
  }

  Arguments arguments_of(const Node& node, size_t first, Scope& scope) {
    Arguments arguments;
    Held held;
    for (size_t i = first; i < node.parts.size(); ++i) {
      const Node& part = node.parts[i];
      Value value = evaluate(part, scope);
      if (part.form != Form::argument) {
        arguments.positional.push_back(std::move(value));
      } else if (part.name == "*") {
        for (Value& item : list_of(value)) {
          held.add(sizeof(Value));
          arguments.positional.push_back(std::move(item));
        }
      } else if (part.name == "**") {
        for (const auto& [name, item] : value.entries()) put(arguments.named, name.string(), item);
      } else {
        put(arguments.named, part.name, std::move(value));
      }
    }
    return arguments;
  }

  Value look_up(const std::string& name, const Scope& scope) {
    for (const Scope* level = &scope; level != nullptr; level = level->outer) {
      spend(1);
      const auto found = level->variables.find(name);
      if (found != level->variables.end()) return found->second;
    }
    if (name == "namespace") {
      return make_function("the function namespace", [this](Arguments& arguments) {
        const std::shared_ptr<Object> object = namespaces_.emplace_back(std::make_shared<Object>());
        object->name = "a namespace";
        object->held.add(2 * static_cast<int64_t>(sizeof(Value)) *
                         std::ssize(object->fields.emplace(entries_from(arguments))));
        return Value(object, 0);
      });
    }
    const std::optional<Value> function = global_function(name, now_);
    return function ? *function : Value::undefined(name + " is undefined");
  }

  Value define_macro(const Node& macro, Scope& scope) {
    if (!scope.self) scope.self = std::make_shared<const Scope*>(&scope);
    const auto run_macro = [this, &macro, home = std::weak_ptr(scope.self)](Arguments& arguments) {
      if (home.expired()) refuse("calling {} outside its block is not supported", macro.name);
      Scope inner{*home.lock()};
      for (size_t i = 0; i + 1 < macro.parts.size(); ++i)
        inner.variables[macro.parts[i].name] = parameter(macro.parts[i], arguments, inner);
      return evaluate(macro.parts.back(), inner);
    };
    return make_function("the macro " + macro.name, run_macro);
  }

  Value parameter(const Node& declared, Arguments& arguments, Scope& scope) {
    if (declared.form == Form::argument) {
      const std::optional<Value> given = arguments.take_if_given(declared.name);
      return given ? *given : evaluate(declared, scope);
    }
    if (declared.name == "kwargs") return std::exchange(arguments.named, {});
    Arguments keywords;
    keywords.named = std::exchange(arguments.named, {});
    Value value = declared.name == "varargs"
                      ? Value(arguments.rest().positional, Kind::tuple)
                      : keywords.take("caller", Value::undefined("the macro has no caller"));
    arguments.named = std::move(keywords.named);
    return value;
  }

  const std::tm& now_;
  int& line_;
  Buffer output_;
  std::vector<std::pair<size_t, Value>> generations_;
  std::vector<std::shared_ptr<Object>> namespaces_;
};

}  // namespace

Rendering run(const Syntax& syntax, const Entries& variables, const std::tm& now, int& line) {
  return Renderer(now, line).run(syntax, variables);
}

}  // namespace backspool::jinja
