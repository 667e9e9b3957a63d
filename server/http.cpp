#include "server/http.h"

#include "framework/core/observer.h"
#include "framework/io/json_writer.h"
#include "framework/io/text.h"

namespace backspool::server {

HttpResponse HttpError::response() const {
  const auto or_null = [](const std::string& text) {
    return text.empty() ? JsonValue() : JsonValue(text);
  };
  const char* type = status_ >= 500   ? "server_error"
                     : status_ == 429 ? "rate_limit_error"
                                      : "invalid_request_error";
  const JsonValue error = {
      {"message", what()}, {"type", type}, {"param", or_null(param_)}, {"code", or_null(code_)}};
  return {.status = status_,
          .body = json_text({{"error", error}}),
          .headers = headers_,
          .cause = cause()};
}

HttpError HttpError::renamed(const std::map<std::string, std::string>& names) const {
  const auto place = names.find(param_);
  if (place == names.end()) return *this;
  const std::string& name = place->second;
  std::string message = what();
  if (message.starts_with(param_)) message.replace(0, param_.size(), name);
  return {status_, message, name.substr(0, name.find('.')), code_};
}

// A message has the request's text only between quotes, or in what a template says of it. Those
// that have a code quote nothing but names.
std::string HttpError::cause() const {
  std::string text = what();
  if (!code_.empty()) return text;
  if (const size_t line = text.find(", line "); line != std::string::npos)
    text.resize(std::min(text.find(':', line), text.size()));
  const size_t open = (" " + text).find(" '");
  if (open != std::string::npos) text.replace(open, text.rfind('\'') + 1 - open, "'...'");
  return replaced(text, "\n", " ");
}

HttpResponse error_response() try { throw; } catch (const HttpError& error) {
  return error.response();
} catch (const InputError& error) {
  return HttpError(400, error.what()).response();
} catch (const Stopped&) {
  return HttpError(503, "the server is shutting down").response();
} catch (const std::exception& error) {
  return HttpError(500, error.what()).response();
}

}  // namespace backspool::server
