#include "server/server.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "server/routes.h"

namespace backspool::server {
namespace {

/// The model's, and then its adapters'.
std::vector<std::string> served_names(const ServerOptions& options) {
  std::vector<std::string> names = {options.served_model_name.empty() ? options.model
                                                                      : options.served_model_name};
  for (const std::string& adapter : options.adapters) {
    const size_t equals = adapter.find('=');
    if (equals == 0 || equals >= adapter.size() - 1)
      refuse("adapter is {}; write it as NAME=FOLDER", excerpt(adapter));
    const std::string name = adapter.substr(0, equals);
    if (std::ranges::count(names, name) > 0)
      refuse("two models are called {}; give each adapter a name of its own", excerpt(name));
    names.push_back(name);
  }
  return names;
}

LoadedModel load_served(const ServerOptions& options) {
  ModelSource source(options.model, options.runtime.base_model);
  std::vector<ModelSource> adapters;
  adapters.reserve(options.adapters.size());
  for (const std::string& adapter : options.adapters)
    adapters.push_back(source.open_adapter(adapter.substr(adapter.find('=') + 1)));
  return {std::move(source), options.runtime, true, std::move(adapters)};
}

}  // namespace

void ServerOptions::add_options(Options& options) {
  options.add("model", &model, "a model folder, a run's out_dir or a hub name").alias("m");
  options.add("served_model_name", &served_model_name, "what requests call it [as given to -m]");
  options.add("adapter", &adapters,
              "NAME=FOLDER: an adapter of it that requests may name; repeatable");
  const Heading network(options, "Network");
  options.add("host", &host, "the address to listen on; 0.0.0.0 is all of them");
  options.add("port", &port, "0 is any that is free").between(0, 65535);
  options.add("api_key", &api_key, "what requests must bear [BACKSPOOL_API_KEY, or none]");
  options.add("allowed_hosts", &allowed_hosts,
              "more names that it answers to on loopback without a key");
  const Heading capacity(options, "Capacity");
  options.add("max_sequences", &limits.sequences, "sequences that run at once").between(1, 4096);
  options.add("max_queue", &max_queue, "sequences that may wait beyond those").between(0, 1e6);
  options.add("context", &limits.context, "the longest sequence; 0 is the model's")
      .between(0, INT32_MAX);
  options
      .add("cache_tokens", &limits.cache_tokens, "the KV cache's size; 0 goes by the free memory")
      .between(0, INT32_MAX);
  const Heading timeout(options, "Network");
  options.add("idle_timeout", &idle_timeout, "seconds that a client may keep the server waiting")
      .above(0);
  sampling.defaults = kOpenAiDefaults;
  Options shared;
  sampling.add_sampling_options(shared);
  for (Option option : shared.all()) {
    if (option.name == "max_new_tokens") option.help += "; in a chat, as many as fit";
    options.add(std::move(option));
  }
  runtime.add_options(options);
}

void serve(const ServerOptions& options, const ServerEvents& events) {
  const std::vector<std::string> names = served_names(options);
  std::optional<HttpServer> http;  // First, so that a port in use is refused before a long load.
  if (Group::world().is_first())
    http.emplace(options.host, static_cast<int>(options.port), options.idle_timeout);
  const LoadedModel model = load_served(options);
  GenerationQueue queue(model, options.limits, options.max_queue);
  if (!http) {
    events.on_ready("");
    return queue.run(events.on_draining);
  }
  const ServedModels models(model, names, options.sampling, queue.context(), queue.capacity());
  std::vector<std::string> host_names = options.allowed_hosts;
  host_names.push_back(options.host);
  Routes routes(*http, queue, models, options.api_key, host_names);
  if (options.api_key.empty() && !http->is_loopback())
    note("warning: anyone who can reach this machine can use the model; set --api-key");
  note("serving {}, with a context of {} tokens", fmt::join(names, ", "),
       format_count(queue.context()));
  const std::shared_ptr<void> serving = http->start(routes);
  events.on_ready(http->url());
  queue.run([&] {
    http->drain([&] { queue.close(); });
    events.on_draining();
  });
}

}  // namespace backspool::server
