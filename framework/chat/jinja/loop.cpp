#include "framework/chat/jinja/loop.h"

#include "framework/core/error.h"

namespace backspool::jinja {

bool Loop::has_item(int64_t index) {
  while (index >= std::ssize(items_) && accepts_) {
    std::optional<Value> item = cursor_.next();
    if (!item) break;
    if (!accepts_(*item)) continue;
    held_.add(sizeof(Value));
    items_.push_back(std::move(*item));
  }
  return index >= 0 && index < std::ssize(items_);
}

std::optional<Value> Loop::advance() {
  if (!has_item(index_ + 1)) return std::nullopt;
  return items_[++index_];
}

std::optional<Value> Loop::attribute(const std::string& name) {
  const int64_t origin = name.ends_with('0') ? 0 : 1;
  if (name == "index" || name == "index0") return index_ + origin;
  if (name == "depth" || name == "depth0") return origin;
  if (name == "first") return index_ == 0;
  if (name == "last") return !has_item(index_ + 1);
  if (name == "previtem" || name == "nextitem") {
    const int64_t index = index_ + (name == "nextitem" ? 1 : -1);
    return has_item(index) ? items_[index] : Value::undefined("the loop has no " + name);
  }
  if (name != "length" && name != "revindex" && name != "revindex0") return std::nullopt;
  has_item(INT64_MAX);
  return std::ssize(items_) - (name == "length" ? 0 : index_ + 1 - origin);
}

Value Loop::as_value(const std::shared_ptr<Loop>& loop) {
  const auto cycle = [loop](Arguments& a) {
    const List items = a.rest().positional;
    if (items.empty()) refuse("loop.cycle has no items");
    return items[loop->index_ % items.size()];
  };
  const auto changed = [loop](Arguments& a) -> Value {
    const Value text = to_repr(a.rest().positional);
    return std::exchange(loop->last_change_, text) != text;
  };
  const auto object = std::make_shared<Object>();
  object->name = "loop";
  object->attribute = [=](const std::string& name) -> std::optional<Value> {
    if (name == "cycle") return make_function("loop.cycle", cycle, loop->depth_);
    if (name == "changed") return make_function("loop.changed", changed, loop->depth_);
    return loop->attribute(name);
  };
  return {object, loop->depth_};
}

}  // namespace backspool::jinja
