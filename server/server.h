// OpenAI's API over one model and its adapters.
#pragma once

#include <functional>
#include <string>

#include "runs/generating/generation_queue.h"
#include "runs/generating/sampling.h"

namespace backspool::server {

struct ServerOptions {
  std::string model, served_model_name, host = "127.0.0.1", api_key;
  std::vector<std::string> allowed_hosts, adapters;
  int64_t port = 8000, max_queue = 1024;
  double idle_timeout = 60;
  SchedulerLimits limits;
  SampleOptions sampling;  ///< For the fields that a request leaves out.
  Runtime runtime;

  void add_options(Options& options);
};

struct ServerEvents {
  std::function<void(const std::string& url)> on_ready;
  /// It takes no more requests, and is finishing those that it has.
  std::function<void()> on_draining;
};

/// Serves until it has been asked to stop and has drained. The calling thread is the engine's, and
/// has the events. All ranks call it together; the first listens, and the others have no URL.
void serve(const ServerOptions& options, const ServerEvents& events);

}  // namespace backspool::server
