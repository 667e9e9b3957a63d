// HTTP's messages, and what the server allows of them.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "framework/core/error.h"

namespace backspool::server {

constexpr int64_t kLargestHeader = 32 << 10, kLargestBody = 8 << 20;

struct HttpRequest {
  std::string method, path;  ///< The path has no query.
  std::string host, authorization, content_type;
  bool has_origin = false;  ///< Then a browser sent it, for some page.
  bool keeps_alive = false, takes_chunks = false, expects_continue = false;
  std::string body;
};

struct HttpResponse {
  int status = 200;
  std::string content_type = "application/json";
  std::string body;
  std::string headers;  ///< Whole lines, each with its CRLF.
  std::string cause;    ///< Of an error, for the log. It has none of a prompt's text.
};

/// A refusal that has a status. `param` is the field at fault.
class HttpError : public InputError {
 public:
  HttpError(int status, const std::string& message, std::string param = "", std::string code = "")
      : InputError(message), status_(status), param_(std::move(param)), code_(std::move(code)) {}

  HttpError with_header(const std::string& line) && {
    headers_ += line + "\r\n";
    return *this;
  }
  /// For a request that was rewritten: with the client's own names, in `param` and the message.
  HttpError renamed(const std::map<std::string, std::string>& names) const;
  /// In the shape of OpenAI's errors.
  HttpResponse response() const;

 private:
  std::string cause() const;

  int status_;
  std::string param_, code_, headers_;
};

/// For the exception that is being handled. Bad input is a 400, and any other failure a 500.
HttpResponse error_response();

}  // namespace backspool::server
