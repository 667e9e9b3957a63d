// What each path does, and who may ask.
#pragma once

#include <set>

#include "framework/core/reporting.h"
#include "runs/generating/generation_queue.h"
#include "server/http_server.h"
#include "server/metrics.h"
#include "server/served_models.h"

namespace backspool::server {

class Routes final : public HttpHandler {
 public:
  /// An empty `api_key` lets anyone in. Then on loopback, a request must call the server by an
  /// address, `localhost` or one of `host_names`.
  Routes(HttpServer& http, GenerationQueue& queue, const ServedModels& models,
         std::string_view api_key, const std::vector<std::string>& host_names);

  void screen(const HttpRequest& header) override;
  void handle(HttpRequest request, const std::shared_ptr<Responder>& responder) override;

 private:
  class Job;

  void check_host(std::string_view host) const;
  HttpResponse get(const std::string& path) const;
  /// On a worker. Returns what is left for the network's thread.
  Task post(const HttpRequest& request, const std::shared_ptr<Responder>& responder, Stopwatch age,
            const std::stop_token& leaving);

  HttpServer& http_;
  GenerationQueue& queue_;
  const ServedModels& models_;
  std::string api_key_;
  std::set<std::string, std::less<>> host_names_;
  int64_t start_time_;
  Latencies latencies_;
};

}  // namespace backspool::server
