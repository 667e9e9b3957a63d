#include "framework/io/download.h"

#include <curl/curl.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <exception>
#include <functional>
#include <memory>
#include <thread>

#include "framework/core/error.h"
#include "framework/core/reporting.h"
#include "framework/io/text.h"

namespace backspool {
namespace {

constexpr int kMostRedirects = 10, kAttempts = 5;
constexpr long kTooManyRequests = 429, kMostSecondsToWait = 600;

/// "scheme host port"; empty for what is not a URL.
std::string site_of(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return "";
  std::string site;
  for (const CURLUPart part : {CURLUPART_SCHEME, CURLUPART_HOST, CURLUPART_PORT}) {
    char* text = nullptr;
    if (curl_url_get(parsed.get(), part, &text, CURLU_DEFAULT_PORT) == CURLUE_OK)
      site.append(text).append(" ");
    curl_free(text);
  }
  return site;
}

/// One request and the redirects after it.
class Exchange {
 public:
  /// Gets the status and each piece of a successful body. Without one, only headers are asked for.
  using Sink = std::function<void(long, std::string_view)>;

  Exchange(const Request& request, int64_t first_byte, Sink sink)
      : request_(request), sink_(std::move(sink)) {
    require(curl_ != nullptr, "libcurl cannot start");
    set(CURLOPT_USERAGENT, "backspool");
    set(CURLOPT_NOSIGNAL, 1L);
    set(CURLOPT_CONNECTTIMEOUT, request.timeout > 0 ? request.timeout : 15L);
    set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    set(CURLOPT_LOW_SPEED_TIME, request.timeout > 0 ? request.timeout : 60L);
    set(CURLOPT_NOBODY, sink_ ? 0L : 1L);
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_HEADERFUNCTION, &take_header);
    set(CURLOPT_HEADERDATA, this);
    set(CURLOPT_WRITEFUNCTION, &take_body);
    set(CURLOPT_WRITEDATA, this);
    if (first_byte > 0) set(CURLOPT_RANGE, fmt::format("{}-", first_byte).c_str());
    for (const char* name : {"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"}) {
      if (!environment(name).empty()) set(CURLOPT_CAINFO, environment(name).c_str());
    }
  }

  Response run() {
    std::string url = request_.url;
    for (int hop = 0; hop < kMostRedirects && is_url(url) && !url.starts_with(kHubScheme); ++hop) {
      const bool is_trusted =
          !request_.token.empty() && site_of(url) == site_of(request_.token_site);
      set(CURLOPT_XOAUTH2_BEARER, is_trusted ? request_.token.c_str() : nullptr);
      set(CURLOPT_URL, url.c_str());
      latest_.clear();
      const CURLcode code = curl_easy_perform(curl_.get());
      if (failure_) std::rethrow_exception(failure_);
      response_.status = code == CURLE_OK ? status() : 0;
      if (code != CURLE_OK) return failed(curl_easy_strerror(code));
      char* next = nullptr;
      curl_easy_getinfo(curl_.get(), CURLINFO_REDIRECT_URL, &next);
      if (next != nullptr) {
        latest_.erase("content-length");
        latest_.erase("etag");
      }
      response_.headers.merge(latest_);
      response_.retry_after = seconds_asked_for();
      if (status() >= 400) return failed(fmt::format("HTTP status {}", status()));
      if (next == nullptr || (!sink_ && site_of(next) != site_of(url))) return response_;
      url = next;
    }
    return failed("its redirects lead nowhere");
  }

 private:
  template <class T>
  void set(CURLoption option, T value) {
    curl_easy_setopt(curl_.get(), option, value);
  }
  long status() const {
    long code = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
  }
  long seconds_asked_for() const {
    // The hub's own header says that none are left, and for how long: "resolvers";r=0;t=55
    const std::string limit = replaced(response_.header("ratelimit"), " ", "");
    if (const size_t at = limit.find(";r=0;t="); at != std::string::npos)
      return std::strtol(limit.c_str() + at + 7, nullptr, 10);
    curl_off_t seconds = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RETRY_AFTER, &seconds);
    return seconds;
  }
  Response failed(std::string problem) {
    response_.problem = std::move(problem);
    return response_;
  }

  static size_t take_header(char* data, size_t /*one*/, size_t size, void* self) {
    const std::string_view line(data, size);
    if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      static_cast<Exchange*>(self)->latest_[lowered(line.substr(0, colon))] =
          trimmed(line.substr(colon + 1));
    }
    return size;
  }

  static size_t take_body(char* data, size_t /*one*/, size_t size, void* self) {
    Exchange& exchange = *static_cast<Exchange*>(self);
    try {
      if (exchange.status() / 100 == 2) exchange.sink_(exchange.status(), {data, size});
      return size;
    } catch (...) {  // It must not pass through libcurl.
      exchange.failure_ = std::current_exception();
      return 0;
    }
  }

  const Request& request_;
  Sink sink_;
  std::unique_ptr<CURL, void (*)(CURL*)> curl_{curl_easy_init(), curl_easy_cleanup};
  Response response_;
  std::map<std::string, std::string> latest_;
  std::exception_ptr failure_;
};

void wait_to_retry(int64_t tenths) {
  for (; tenths > 0; --tenths) {
    check_stop();
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

/// An attempt that takes `bytes_held` higher than ever starts the count again.
Response with_retries(int attempts, const std::function<Response()>& attempt,
                      const std::function<int64_t()>& bytes_held) {
  int64_t most_held = bytes_held();
  for (int tried = 1;; ++tried) {
    Response response = attempt();
    const bool is_limited = response.status == kTooManyRequests;
    if (response.status != 0 && !is_limited && response.status < 500) return response;
    if (bytes_held() > most_held) {
      most_held = bytes_held();
      tried = 0;
    }
    if (response.retry_after > 0)
      response.problem += fmt::format(", and it asks for a wait of {} s", response.retry_after);
    if (tried >= (is_limited ? kAttempts : attempts) || response.retry_after > kMostSecondsToWait)
      return response;
    const long asked = response.retry_after > 0 ? response.retry_after
                       : is_limited             ? 1 << tried
                                                : 0;
    if (asked > 0) note("The server is busy; trying again in {} s", asked);
    wait_to_retry(asked > 0 ? 10 * asked + 1 : 1 << tried);
  }
}

std::string sha256_of(const fs::path& path) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> state(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  require(state && EVP_DigestInit(state.get(), EVP_sha256()) == 1, "OpenSSL has no SHA-256");
  File file = File::open(path);
  for (std::string piece; !(piece = file.read(1 << 20)).empty(); check_stop())
    EVP_DigestUpdate(state.get(), piece.data(), piece.size());
  std::array<unsigned char, 32> digest{};
  EVP_DigestFinal(state.get(), digest.data(), nullptr);
  return fmt::format("{:02x}", fmt::join(digest, ""));
}

/// Adds to `partial` until it has `size` bytes.
Response complete(const Request& request, const File& partial, int64_t size,
                  const std::string& label) {
  Progress progress(label, "MiB", std::max<int64_t>(size, 0) >> 20, partial.size() >> 20);
  const auto attempt = [&]() -> Response {
    int64_t done = partial.size();
    if (done == size) return {.status = 200};
    bool has_begun = false;
    Response result = Exchange(request, done, [&](long status, std::string_view bytes) {
                        // A server that ignores ranges sends everything again.
                        if (!std::exchange(has_begun, true) && status != 206)
                          partial.resize(done = 0);
                        partial.write_at(done, bytes.data(), std::ssize(bytes));
                        check_stop();
                        progress.update((done += std::ssize(bytes)) >> 20);
                      }).run();
    if (!result.problem.empty() || size < 0 || done == size) return result;
    if (done > size) partial.resize(0);
    return {.problem = fmt::format("{} bytes came, not {}", done, size)};
  };
  return with_retries(kAttempts, attempt, [&] { return partial.size(); });
}

}  // namespace

std::string Response::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found != headers.end() ? found->second : "";
}

bool is_url(std::string_view name) {
  return name.starts_with("https://") || name.starts_with("http://") ||
         name.starts_with(kHubScheme);
}

Response fetch_headers(const Request& request) {
  return with_retries(
      3, [&] { return Exchange(request, 0, nullptr).run(); }, [] { return 0; });
}

Response download(const Request& request, const fs::path& file, int64_t size,
                  const std::string& label, const std::string& sha256) {
  make_folder(file.parent_path());
  const File partial = File::edit(file.string() + ".incomplete");
  partial.lock();
  if (fs::exists(file)) {  // Another process got there first.
    fs::remove(partial.path());
    return {.status = 200};
  }
  if (partial.size() > size) partial.resize(0);
  const auto is_damaged = [&](const Response& response) {
    if (!response.problem.empty() || sha256.empty() || sha256_of(partial.path()) == sha256)
      return false;
    partial.resize(0);
    return true;
  };
  Response response = complete(request, partial, size, label);
  if (is_damaged(response)) {
    note("{} is damaged, so it is downloaded again", label);
    response = complete(request, partial, size, label);
    if (is_damaged(response)) return {.problem = "twice, what came had the wrong SHA-256"};
  }
  if (!response.problem.empty()) return response;
  partial.sync();
  fs::rename(partial.path(), file);
  return response;
}

}  // namespace backspool
