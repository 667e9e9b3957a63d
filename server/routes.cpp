#include "server/routes.h"

#include <fmt/ranges.h>
#include <malloc.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <ctime>
#include <set>

#include "framework/io/text.h"
#include "server/reply.h"
#include "server/response_writer.h"

namespace backspool::server {
namespace {

constexpr std::string_view kPage =
#include "page.html.inc"
    ;
constexpr std::string_view kPagePolicy =
    "Content-Security-Policy: default-src 'none'; script-src 'unsafe-inline'; "
    "style-src 'unsafe-inline'; img-src data:; connect-src 'self'; frame-ancestors 'none'\r\n";

constexpr std::string_view kOneModel = "/v1/models/";
const std::set<std::string_view> kGetPaths = {"/", "/health", "/metrics", "/v1/models"},
                                 kPostPaths = {"/v1/completions", "/v1/chat/completions",
                                               "/v1/responses", "/tokenize", "/detokenize"};

/// Digests have one length, so the time tells nothing of the key, nor of how long it is.
bool is_same_key(std::string_view given, std::string_view key) {
  const auto digest_of = [](std::string_view text) {
    std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
    SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), digest.data());
    return digest;
  };
  return CRYPTO_memcmp(digest_of(given).data(), digest_of(key).data(), SHA256_DIGEST_LENGTH) == 0;
}

/// Parsing a body takes many times its size, in small blocks, and each worker's heap would keep
/// them all. So they go back to the system when a large body has been dealt with.
std::shared_ptr<void> trimming_after(const std::string& body) {
  constexpr size_t kLargeBody = 256 << 10;
  if (body.size() < kLargeBody) return nullptr;
  return {nullptr, [](void* /*none*/) { malloc_trim(0); }};
}

std::unique_ptr<ReplyWriter> writer_for(const ApiRequest& request, const ApiReader& reader) {
  if (!request.response_settings.empty())
    return std::make_unique<ResponseWriter>(request, reader.model_name());
  return std::make_unique<Reply>(request, reader.tokenizer(), reader.model_name());
}

}  // namespace

/// Carries one request's updates from the engine's thread to its client. That thread only adds to a
/// list, and the further the network's thread falls behind, the more it sends with each write.
class Routes::Job : public std::enable_shared_from_this<Job> {
 public:
  Job(Routes& routes, const ApiReader& reader, ApiRequest request,
      std::shared_ptr<Responder> responder, Stopwatch age)
      : routes_(routes),
        request_(std::move(request)),
        reply_(writer_for(request_, reader)),
        responder_(std::move(responder)),
        age_(age) {}

  void start() {
    GenerationQueue& queue = routes_.queue_;
    try {
      number_ = queue.submit(
          std::move(request_.requests),
          [self = shared_from_this()](TextUpdate update) { self->hand_over(std::move(update)); });
    } catch (const QueueFull& error) {
      throw HttpError(429, error.what(), "", "queue_full").with_header("Retry-After: 1");
    }
    responder_->on_abandoned([&queue, number = number_] { queue.cancel(number); });
    if (request_.streams) responder_->begin_stream();
  }

 private:
  void hand_over(TextUpdate update) {
    const std::scoped_lock lock(lock_);
    updates_.push_back(std::move(update));
    if (updates_.size() == 1) routes_.http_.post([self = shared_from_this()] { self->send(); });
  }

  std::vector<TextUpdate> take_updates() {
    const std::scoped_lock lock(lock_);
    return std::exchange(updates_, {});
  }

  void send() try {
    if (has_failed_) return;
    for (TextUpdate& update : take_updates()) {
      if (!update.tokens.empty() && !std::exchange(has_token_, true))
        routes_.latencies_.first_token.add(age_.seconds());
      reply_->add(std::move(update));
    }
    if (reply_->is_finished()) routes_.latencies_.last_token.add(age_.seconds());
    if (request_.streams) return responder_->stream(reply_->take_events(), reply_->is_finished());
    if (!reply_->is_finished()) return;
    routes_.http_.offload(responder_, [self = shared_from_this()]() -> Task {
      return [self, body = self->reply_->whole()]() mutable {
        self->responder_->respond({.body = std::move(body)});
      };
    });
  } catch (const std::exception& error) {
    has_failed_ = true;
    routes_.queue_.cancel(number_);
    const HttpResponse failure = HttpError(500, error.what()).response();
    if (!request_.streams) return responder_->respond(failure);
    note("500 within a stream: {}", failure.cause);
    reply_->add_failure(failure.body);
    responder_->stream(reply_->take_events(), true);
  }

  Routes& routes_;
  ApiRequest request_;
  std::unique_ptr<ReplyWriter> reply_;
  std::shared_ptr<Responder> responder_;
  Stopwatch age_;
  int64_t number_ = 0;
  bool has_token_ = false, has_failed_ = false;
  std::mutex lock_;
  std::vector<TextUpdate> updates_;
};

Routes::Routes(HttpServer& http, GenerationQueue& queue, const ServedModels& models,
               std::string_view api_key, const std::vector<std::string>& host_names)
    : http_(http),
      queue_(queue),
      models_(models),
      api_key_(trimmed(api_key)),
      start_time_(std::time(nullptr)) {
  for (const std::string& name : host_names) host_names_.insert(lowered(name));
  // Left alone, glibc raises these until each worker's heap keeps a free end of 64 MiB, which
  // `malloc_trim` does not reach.
  constexpr int kLargeBlock = 2 << 20;
  mallopt(M_MMAP_THRESHOLD, kLargeBlock);
  mallopt(M_TRIM_THRESHOLD, kLargeBlock);
}

void Routes::screen(const HttpRequest& header) {
  check_host(header.host);
  const std::string& path = header.path;
  if (!api_key_.empty() && path != "/" && path != "/health") {
    constexpr std::string_view kScheme = "bearer ";
    const std::string_view given = header.authorization;
    if (lowered(given.substr(0, kScheme.size())) != kScheme ||
        !is_same_key(trimmed(given.substr(kScheme.size())), api_key_))
      throw HttpError(401, "the API key is missing or wrong; send Authorization: Bearer KEY", "",
                      "invalid_api_key")
          .with_header("WWW-Authenticate: Bearer");
  }
  const bool takes_post = kPostPaths.contains(path);
  if (!takes_post && !kGetPaths.contains(path) && !path.starts_with(kOneModel))
    throw HttpError(404,
                    fmt::format("there is nothing at {}; the routes are {}, {}", excerpt(path),
                                fmt::join(kPostPaths, ", "), fmt::join(kGetPaths, ", ")),
                    "", "unknown_url");
  if (takes_post ? header.method != "POST" : header.method != "GET" && header.method != "HEAD")
    throw HttpError(405, fmt::format("{} takes {}", excerpt(path), takes_post ? "POST" : "GET"))
        .with_header(takes_post ? "Allow: POST" : "Allow: GET, HEAD");
  // Any site may make a browser post a form here. To post JSON it must ask first, and is refused.
  if (takes_post && header.has_origin && !header.content_type.starts_with("application/json"))
    throw HttpError(415, "from a browser, the Content-Type must be application/json");
}

// A site that points its own name at this machine (DNS rebinding) may read any route, and its GETs
// have no Origin. But no site can own `localhost` or an address.
void Routes::check_host(std::string_view host) const {
  if (!api_key_.empty() || !http_.is_loopback()) return;
  const std::string_view name = host.substr(0, host.rfind(':'));
  const bool is_address =
      name.starts_with('[') || name.find_first_not_of("0123456789.") == std::string_view::npos;
  if (is_address || name == "localhost" || host_names_.contains(name)) return;
  throw HttpError(403,
                  fmt::format("the Host is {}; use localhost, or start the server with --api-key "
                              "or with that name in --allowed-hosts",
                              excerpt(name)),
                  "", "host_not_allowed");
}

void Routes::handle(HttpRequest request, const std::shared_ptr<Responder>& responder) {
  if (request.method != "POST") return responder->respond(get(request.path));
  // Bodies whose clients have left would otherwise pile up before the workers.
  std::stop_source client;
  responder->on_abandoned([client]() mutable { client.request_stop(); });
  http_.offload(responder, [this, request = std::move(request), responder,
                            leaving = client.get_token(), age = Stopwatch()] {
    const std::shared_ptr<void> trimming = trimming_after(request.body);
    return leaving.stop_requested() ? Task([] {}) : post(request, responder, age, leaving);
  });
}

HttpResponse Routes::get(const std::string& path) const {
  if (path == "/")
    return {200, "text/html; charset=utf-8", std::string(kPage), std::string(kPagePolicy)};
  if (path == "/health") return {.body = json_text({{"status", "ok"}})};
  if (path == "/metrics")
    return {200, "text/plain; version=0.0.4",
            metrics_text(queue_.stats(), http_.stats(), latencies_)};
  JsonValue models;
  for (const ApiReader& reader : models_.readers()) {
    models.push_back({{"id", reader.model_name()},
                      {"object", "model"},
                      {"created", start_time_},
                      {"owned_by", "backspool"},
                      {"max_model_len", reader.context()},
                      {"has_chat_template", reader.can_chat()}});
  }
  if (path == "/v1/models") return {.body = json_text({{"object", "list"}, {"data", models}})};
  return {.body = json_text(models[models_.named(percent_decoded(path.substr(kOneModel.size())))])};
}

Task Routes::post(const HttpRequest& request, const std::shared_ptr<Responder>& responder,
                  Stopwatch age, const std::stop_token& leaving) {
  const int32_t adapter = models_.chosen_by(request.body);
  const ApiReader& reader = models_.readers()[adapter];
  if (request.path.starts_with("/v1/")) {
    ApiRequest asked = request.path == "/v1/completions" ? reader.completion(request.body)
                       : request.path == "/v1/responses" ? reader.response(request.body)
                                                         : reader.chat(request.body);
    for (GenerationRequest& one : asked.requests) one.adapter = adapter;
    const bool is_ready = reader.find_compiled(asked);
    const auto prepare = [this, &reader, api = std::make_shared<ApiRequest>(std::move(asked)),
                          responder, age, leaving]() -> Task {
      const ControlScope scope({.stop = leaving});
      check_stop();
      reader.compile(*api);
      return [job = std::make_shared<Job>(*this, reader, std::move(*api), responder, age)] {
        job->start();
      };
    };
    if (is_ready) return prepare();
    return
        [this, responder, prepare] { http_.offload(responder, prepare, HttpServer::Pace::slow); };
  }
  JsonValue answer;
  if (request.path == "/tokenize") {
    const std::vector<int32_t> ids = reader.tokenize(request.body);
    answer = {{"count", ids.size()}, {"max_model_len", reader.context()}, {"tokens", ids}};
  } else {
    answer["prompt"] = reader.detokenize(request.body);
  }
  return [responder, body = json_text(answer)] { responder->respond({.body = body}); };
}

}  // namespace backspool::server
