// HTTP through libcurl, with retries and resumed transfers.
#pragma once

#include <map>
#include <string>

#include "framework/io/files.h"

namespace backspool {

struct Request {
  std::string url;
  /// A bearer token. It is sent only to the scheme, host and port of `token_site`, whatever
  /// redirects there are.
  std::string token, token_site;
  long timeout = 0;  ///< The seconds that a server may stay silent; 0 for the usual.
};

struct Response {
  long status = 0;      ///< 0 if no server answered.
  std::string problem;  ///< In words; empty after a success.
  /// With names in lower case. Of a header that several redirects carry, the first counts.
  std::map<std::string, std::string> headers;
  long retry_after = 0;  ///< The seconds that the server asks for.

  std::string header(const std::string& name) const;
};

constexpr std::string_view kHubScheme = "hf://";
/// Of the web, or of the hub.
bool is_url(std::string_view name);

/// Asks for the headers alone, and follows redirects only within the site.
Response fetch_headers(const Request& request);

/// Downloads into `<file>.incomplete`, going on from what that holds, and then renames it.
/// A `size` of -1 is unknown. Bytes that do not have the `sha256`, if one is given, are dropped.
Response download(const Request& request, const fs::path& file, int64_t size,
                  const std::string& label, const std::string& sha256 = "");

}  // namespace backspool
