// The state of a `for`, which a template sees as `loop`.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "framework/chat/jinja/value.h"

namespace backspool::jinja {

/// It tests an item only when it is needed, since the condition may read what the body sets.
class Loop {
 public:
  Loop(const Value& items, std::function<bool(const Value&)> accepts)
      : cursor_(items), accepts_(std::move(accepts)), depth_(items.depth()) {}

  /// Moves to the next item.
  std::optional<Value> advance();
  /// Takes no more items. A template may keep `loop` after its condition's variables are gone.
  void close() { accepts_ = nullptr; }
  static Value as_value(const std::shared_ptr<Loop>& loop);

 private:
  bool has_item(int64_t index);
  std::optional<Value> attribute(const std::string& name);

  Cursor cursor_;
  std::function<bool(const Value&)> accepts_;
  int depth_;
  List items_;
  Held held_;
  int64_t index_ = -1;
  Value last_change_;
};

}  // namespace backspool::jinja
