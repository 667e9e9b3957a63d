// The engine's updates, as /v1/responses sends them: a list of items, each of which is reasoning, a
// message or a call.
#pragma once

#include "server/api_request.h"
#include "server/reply_writer.h"

namespace backspool::server {

class ResponseWriter final : public ReplyWriter {
 public:
  ResponseWriter(const ApiRequest& request, const std::string& model_name);

  void add(TextUpdate update) override;
  bool is_finished() const override { return is_finished_; }
  void add_failure(const std::string& error) override;
  std::string whole() override { return object(); }

 private:
  enum class Kind : uint8_t { none, reasoning, message };

  void add_text(Kind kind, const std::string& text);
  void add_call(const ParsedCall& call);
  void begin_item(std::string_view prefix, JsonValue item);
  /// Ends any reasoning or message.
  void end_text(const char* status);
  JsonValue text_part() const;
  void send(std::string_view type, JsonValue fields);
  void send_about_item(std::string_view type, JsonValue fields);
  void send_response(std::string_view type);
  std::string object() const;

  ReplyParser parser_;
  bool streams_, is_finished_ = false;
  std::string id_, settings_;
  JsonValue response_;
  Kind open_ = Kind::none;
  std::string text_;  ///< Of the open item.
  int64_t prompt_tokens_, cached_tokens_ = 0, drawn_tokens_ = 0, reasoning_tokens_ = 0, sent_ = 0;
};

}  // namespace backspool::server
