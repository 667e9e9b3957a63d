// Finds HTTP/1 requests in the bytes of a connection.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include "server/http.h"

namespace backspool::server {

class RequestReader {
 public:
  RequestReader();
  ~RequestReader();

  void add(std::string_view bytes) { unread_ += bytes; }
  /// The next request, if all of it has come. `on_header` sees it before any of its body is read.
  /// Throws an HttpError for one that is malformed or too large, and is then of no more use.
  std::optional<HttpRequest> next(const std::function<void(const HttpRequest&)>& on_header);

  int64_t unread_bytes() const { return std::ssize(unread_); }
  bool has_begun() const { return parser_ != nullptr || !unread_.empty(); }

 private:
  struct Parser;

  std::string unread_;
  std::unique_ptr<Parser> parser_;  ///< Of the request whose header has come.
  HttpRequest request_;
};

/// Such as "Not Found".
std::string reason_phrase(int status);

}  // namespace backspool::server
