#include "server/response_writer.h"

#include <ctime>
#include <random>

namespace backspool::server {

ResponseWriter::ResponseWriter(const ApiRequest& request, const std::string& model_name)
    : parser_(request.requests[0].reply),
      streams_(request.streams),
      settings_(request.response_settings),
      prompt_tokens_(std::ssize(request.requests[0].prompt)) {
  std::random_device random;
  id_ = fmt::format("{:08x}{:08x}{:08x}", random(), random(), random());
  response_ = {
      {"id", "resp_" + id_}, {"object", "response"},          {"created_at", std::time(nullptr)},
      {"model", model_name}, {"status", "in_progress"},       {"output", JsonValue::array()},
      {"error", nullptr},    {"incomplete_details", nullptr}, {"usage", nullptr},
      {"store", false}};
  send_response("response.created");
  send_response("response.in_progress");
}

std::string ResponseWriter::object() const {
  std::string text = compact(response_);
  text.back() = ',';
  return text + settings_.substr(1);
}

void ResponseWriter::send(std::string_view type, JsonValue fields) {
  if (!streams_) return;
  fields["type"] = type;
  fields["sequence_number"] = sent_++;
  events_ += fmt::format("event: {}\ndata: {}\n\n", type, compact(fields));
}

void ResponseWriter::send_about_item(std::string_view type, JsonValue fields) {
  fields["item_id"] = response_["output"].back()["id"];
  fields["output_index"] = response_["output"].size() - 1;
  if (open_ != Kind::none) fields["content_index"] = 0;
  if (type.starts_with("response.output_text")) fields["logprobs"] = JsonValue::array();
  send(type, std::move(fields));
}

void ResponseWriter::send_response(std::string_view type) {
  if (!streams_) return;
  events_ += fmt::format(
      "event: {0}\ndata: {{\"type\":\"{0}\",\"sequence_number\":{1},\"response\":{2}}}\n\n", type,
      sent_++, object());
}

void ResponseWriter::begin_item(std::string_view prefix, JsonValue item) {
  JsonValue& output = response_["output"];
  item["id"] = fmt::format("{}_{}{}", prefix, id_, output.size());
  item["status"] = "in_progress";
  send("response.output_item.added", {{"output_index", output.size()}, {"item", item}});
  output.push_back(std::move(item));
}

JsonValue ResponseWriter::text_part() const {
  if (open_ == Kind::reasoning) return {{"type", "reasoning_text"}, {"text", text_}};
  return {{"type", "output_text"}, {"text", text_}, {"annotations", JsonValue::array()}};
}

void ResponseWriter::add_text(Kind kind, const std::string& text) {
  const JsonValue none = JsonValue::array();
  if (open_ != kind) {
    end_text("completed");
    open_ = kind;
    if (kind == Kind::reasoning) {
      begin_item("rs", {{"type", "reasoning"}, {"summary", none}, {"content", none}});
    } else {
      begin_item("msg", {{"type", "message"}, {"role", "assistant"}, {"content", none}});
    }
    send_about_item("response.content_part.added", {{"part", text_part()}});
  }
  text_ += text;
  send_about_item(
      kind == Kind::reasoning ? "response.reasoning_text.delta" : "response.output_text.delta",
      {{"delta", text}});
}

void ResponseWriter::end_text(const char* status) {
  if (open_ == Kind::none) return;
  send_about_item(
      open_ == Kind::reasoning ? "response.reasoning_text.done" : "response.output_text.done",
      {{"text", text_}});
  send_about_item("response.content_part.done", {{"part", text_part()}});
  JsonValue& item = response_["output"].back();
  item["content"].push_back(text_part());
  item["status"] = status;
  send("response.output_item.done",
       {{"output_index", response_["output"].size() - 1}, {"item", item}});
  open_ = Kind::none;
  text_.clear();
}

void ResponseWriter::add_call(const ParsedCall& call) {
  end_text("completed");
  begin_item(
      "fc",
      {{"type", "function_call"}, {"call_id", call.id}, {"name", call.name}, {"arguments", ""}});
  send_about_item("response.function_call_arguments.delta", {{"delta", call.arguments}});
  send_about_item("response.function_call_arguments.done",
                  {{"name", call.name}, {"arguments", call.arguments}});
  JsonValue& item = response_["output"].back();
  item["arguments"] = call.arguments;
  item["status"] = "completed";
  send("response.output_item.done",
       {{"output_index", response_["output"].size() - 1}, {"item", item}});
}

void ResponseWriter::add(TextUpdate update) {
  const bool is_last = update.finish != Finish::not_yet;
  if (is_last) finish_reason(update);  // It throws for a failure.
  cached_tokens_ = std::max(cached_tokens_, update.cached_tokens);
  drawn_tokens_ += std::ssize(update.tokens);
  const ReplyParts parts = parser_.add(update.text, is_last);
  if (!parts.reasoning.empty()) {
    add_text(Kind::reasoning, parts.reasoning);
    reasoning_tokens_ = drawn_tokens_;
  }
  const bool says_nothing = is_last && response_["output"].empty() && parts.calls.empty();
  if (!parts.text.empty() || says_nothing) add_text(Kind::message, parts.text);
  for (const ParsedCall& call : parts.calls) add_call(call);
  if (!is_last) return;

  const char* status = update.finish == Finish::stop ? "completed" : "incomplete";
  end_text(status);
  response_["status"] = status;
  if (update.finish != Finish::stop)
    response_["incomplete_details"] = {{"reason", "max_output_tokens"}};
  response_["usage"] = {
      {"input_tokens", prompt_tokens_},
      {"input_tokens_details", {{"cached_tokens", cached_tokens_}, {"cache_write_tokens", 0}}},
      {"output_tokens", drawn_tokens_},
      {"output_tokens_details", {{"reasoning_tokens", reasoning_tokens_}}},
      {"total_tokens", prompt_tokens_ + drawn_tokens_}};
  send_response(fmt::format("response.{}", status));
  is_finished_ = true;
}

void ResponseWriter::add_failure(const std::string& error) {
  response_["status"] = "failed";
  response_["error"] = {{"code", "server_error"},
                        {"message", JsonValue::parse(error)["error"]["message"]}};
  send_response("response.failed");
}

}  // namespace backspool::server
