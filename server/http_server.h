// HTTP/1.1 over TCP. One thread, the network's, has all the connections and waits for none of them.
// What takes long goes to a few workers.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string_view>

#include "server/http.h"

namespace backspool::server {

using Task = std::function<void()>;

/// Answers one request, on the network's thread. Once the client has left, or the answer has
/// ended, calls do nothing.
class Responder {
 public:
  virtual ~Responder() = default;

  virtual void respond(const HttpResponse& response) = 0;
  /// In place of `respond`, for server-sent events.
  virtual void begin_stream() = 0;
  virtual void stream(std::string_view text, bool is_last) = 0;
  /// `task` runs if the client leaves before the answer's end, or at once if it has left.
  virtual void on_abandoned(Task task) = 0;
};

/// Called on the network's thread. What it throws becomes the response.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  /// Before the request's body is read.
  virtual void screen(const HttpRequest& header) = 0;
  virtual void handle(HttpRequest request, const std::shared_ptr<Responder>& responder) = 0;
};

struct HttpStats {
  int64_t connections = 0;
  std::map<int, int64_t> responses;  ///< By status.
  int64_t abandoned = 0;
};

class HttpServer {
 public:
  /// Takes the port, or for 0 any free one. Clients wait until `start`. A request must arrive
  /// within `idle_seconds`, and a client may go that long without sending one or reading a reply.
  HttpServer(const std::string& host, int port, double idle_seconds);
  ~HttpServer();

  std::string url() const;
  bool is_loopback() const;

  /// Serves for as long as the result lives, which `handler` must outlast.
  std::shared_ptr<void> start(HttpHandler& handler);
  /// Takes no more connections, and ends each after its answer. Then it runs `on_drained`.
  void drain(Task on_drained);

  /// From any thread: runs `task` on the network's.
  void post(Task task);
  /// What may take seconds has workers of its own, so that it holds up nothing else. It is asked to
  /// stop a few seconds after `drain`, and when serving ends.
  enum class Pace : uint8_t { quick, slow };
  /// Runs `work` on a worker, and then the task that it returns on the network's thread. What
  /// either throws becomes the response.
  void offload(std::shared_ptr<Responder> responder, std::function<Task()> work,
               Pace pace = Pace::quick);
  /// For the network's thread.
  HttpStats stats() const;

 private:
  struct Network;
  class Connection;
  class Answer;

  std::unique_ptr<Network> network_;
};

}  // namespace backspool::server
