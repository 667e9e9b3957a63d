#include "server/http.h"

#include "framework/data/json_writer.h"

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
  return {.status = status_, .body = json_text({{"error", error}}), .headers = headers_};
}

HttpResponse error_response() try { throw; } catch (const HttpError& error) {
  return error.response();
} catch (const InputError& error) {
  return HttpError(400, error.what()).response();
} catch (const std::exception& error) {
  return HttpError(500, error.what()).response();
}

}  // namespace backspool::server
