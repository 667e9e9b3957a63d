#include "server/request_reader.h"

#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include "framework/core/reporting.h"
#include "framework/io/text.h"

namespace backspool::server {
namespace {

namespace http = boost::beast::http;

HttpError header_too_large() {
  return {431, fmt::format("the header passes the limit of {}", format_bytes(kLargestHeader))};
}

HttpError body_too_large() {
  return {413, fmt::format("the body passes the limit of {}", format_bytes(kLargestBody))};
}

}  // namespace

struct RequestReader::Parser : http::request_parser<http::string_body> {
  Parser() {
    header_limit(kLargestHeader);
    body_limit(kLargestBody);
  }

  /// Returns how many bytes it took, which is 0 if it needs more.
  size_t take(std::string_view bytes) {
    boost::beast::error_code error;
    const size_t taken = put(boost::asio::const_buffer(bytes.data(), bytes.size()), error);
    if (!error || error == http::error::need_more) return taken;
    if (error == http::error::header_limit) throw header_too_large();
    if (error == http::error::body_limit) throw body_too_large();
    throw HttpError(400, "the request is not valid HTTP: " + error.message());
  }

  HttpRequest header() const {
    const auto text = [](auto view) { return std::string(view.data(), view.size()); };
    const auto& message = get();
    if (message.count(http::field::transfer_encoding) > 0 && !chunked())
      throw HttpError(400, "the only Transfer-Encoding is chunked");
    const std::string target = text(message.target()),
                      encoding = lowered(text(message[http::field::content_encoding]));
    if (!encoding.empty() && encoding != "identity")
      throw HttpError(415, "the body has a Content-Encoding; send it plain");
    return {.method = text(message.method_string()),
            .path = target.substr(0, target.find('?')),
            .host = lowered(text(message[http::field::host])),
            .authorization = text(message[http::field::authorization]),
            .content_type = lowered(text(message[http::field::content_type])),
            .has_origin = message.count(http::field::origin) > 0,
            .keeps_alive = message.version() >= 11 && keep_alive(),
            .takes_chunks = message.version() >= 11,
            .expects_continue = message.version() >= 11 &&
                                lowered(text(message[http::field::expect])) == "100-continue"};
  }
};

RequestReader::RequestReader() = default;
RequestReader::~RequestReader() = default;

std::optional<HttpRequest> RequestReader::next(
    const std::function<void(const HttpRequest&)>& on_header) {
  size_t taken = 0;
  if (!parser_) {
    unread_.erase(0, unread_.find_first_not_of("\r\n"));  // Some clients end a body with these.
    if (unread_.empty()) return std::nullopt;
    // Given a header in pieces, Beast would apply its limit to each. So each try starts afresh.
    auto parser = std::make_unique<Parser>();
    taken = parser->take(std::string_view(unread_).substr(0, kLargestHeader));
    if (!parser->is_header_done()) {
      if (unread_bytes() >= kLargestHeader) throw header_too_large();
      return std::nullopt;
    }
    parser_ = std::move(parser);
    request_ = parser_->header();
    on_header(request_);
  }
  // Between the runs of a body lie chunks' sizes and the trailer, which have the header's limit.
  for (size_t more = 1; more > 0 && taken < unread_.size() && !parser_->is_done(); taken += more)
    more = parser_->take(std::string_view(unread_).substr(taken, kLargestHeader));
  unread_.erase(0, taken);
  if (!parser_->is_done()) {
    if (unread_bytes() >= kLargestHeader) throw header_too_large();
    return std::nullopt;
  }
  request_.body = std::move(parser_->get().body());
  parser_.reset();
  return std::move(request_);
}

std::string reason_phrase(int status) {
  const auto phrase = http::obsolete_reason(http::int_to_status(status));
  return {phrase.data(), phrase.size()};
}

}  // namespace backspool::server
