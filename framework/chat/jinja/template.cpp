#include "framework/chat/jinja/template.h"

#include "framework/chat/jinja/renderer.h"
#include "framework/core/error.h"
#include "framework/core/reporting.h"

namespace backspool::jinja {

Template::Template(std::string_view source, std::string name) : name_(std::move(name)) {
  constexpr int64_t kLargestTemplate = 1 << 20;
  if (std::ssize(source) > kLargestTemplate)
    refuse("{} is larger than {}, the limit for a template", name_, format_bytes(kLargestTemplate));
  int line = 1;
  try {
    const Budget budget({.bytes = Limits::kUncounted, .depth = 300});
    syntax_ = std::make_shared<Syntax>(parse(source, line));
  } catch (const InputError& error) {
    refuse("{}, line {}: {}", name_, line, error.what());
  }
}

Rendering Template::render(const Entries& variables, const std::tm& now,
                           const Limits& limits) const {
  int line = 1;
  try {
    const Budget budget(limits);
    return run(*syntax_, variables, now, line);
  } catch (const InputError& error) {
    refuse("{}, line {}: {}", name_, line, error.what());
  }
}

bool Template::marks_generation() const { return syntax_->marks_generation; }

}  // namespace backspool::jinja
