// Turns the engine's updates for one request into what its client is sent.
#pragma once

#include <utility>

#include "framework/io/json_writer.h"
#include "runs/generating/text_generator.h"

namespace backspool::server {

class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  /// An update's `request` is the place of its prompt. Throws for a sample that failed.
  virtual void add(TextUpdate update) = 0;
  virtual bool is_finished() const = 0;

  /// Of a stream: the server-sent events since the last call.
  std::string take_events() { return std::exchange(events_, {}); }
  /// Ends a stream. `error` is the body that would have been sent in place of one.
  virtual void add_failure(const std::string& error) { events_ += "data: " + error + "\n\n"; }
  /// Otherwise: the body, once it has finished.
  virtual std::string whole() = 0;

 protected:
  static std::string compact(const JsonValue& value) {
    return value.dump(-1, ' ', false, JsonValue::error_handler_t::replace);
  }

  std::string events_;
};

}  // namespace backspool::server
