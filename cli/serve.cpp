#include <sys/resource.h>

#include "cli/commands.h"
#include "cli/console.h"
#include "framework/io/json_writer.h"
#include "framework/io/text.h"
#include "server/server.h"

namespace backspool::cli {

void serve_command(const Invocation& invocation) {
  server::ServerOptions wanted;
  bool json = false;
  Options options;
  wanted.add_options(options);
  options.add("json", &json, "print the URL as a JSON object");
  invocation.parse(options);
  if (wanted.model.empty()) refuse("name a model with -m");
  if (!options.is_given("api_key")) wanted.api_key = environment("BACKSPOOL_API_KEY");
  if ((options.is_given("api_key") || !wanted.api_key.empty()) && trimmed(wanted.api_key).empty())
    refuse("api_key is empty; give a key, or leave the option out");

  rlimit files{};  // Each connection is one, and the usual limit is 1,024.
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  std::signal(SIGPIPE, SIG_IGN);
  std::optional<DeferredSignals> signals;
  const auto on_ready = [&](const std::string& url) {
    signals.emplace();
    print_result(json ? json_line({{"url", url}}) : url + "\n");
  };
  const auto on_draining = [&] {
    if (Group::world().size() > 1) return note("finishing the requests under way");
    signals.reset();  // Not among ranks, whose signals come at different times.
    note("finishing the requests under way; another signal ends them");
  };
  server::serve(wanted, {on_ready, on_draining});
}

}  // namespace backspool::cli
