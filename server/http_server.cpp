#include "server/http_server.h"

#include <array>
#include <set>
#include <thread>
#include <utility>

// Boost 1.74 needs <utility> first.
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>

#include "framework/core/reporting.h"
#include "server/request_reader.h"

namespace backspool::server {
namespace {

namespace asio = boost::asio;
using Tcp = asio::ip::tcp;
using ErrorCode = boost::system::error_code;

constexpr size_t kMostConnections = 4096, kWorkers = 4, kSlowWorkers = 16;
/// A client that has this much of a stream still to read is dropped.
constexpr size_t kMostUnsent = 64 << 20;
/// Closing a socket with unread input resets it, and the client may then lose the last response. So
/// it has this long to close first.
constexpr double kLingerSeconds = 3;
/// Slow work may go on for this long once the server drains.
constexpr double kGraceSeconds = 5;
/// What the log calls a request whose header has not been read.
constexpr const char* kUnknownRoute = "a request";

}  // namespace

struct HttpServer::Network {
  void accept();
  /// Several times a second: ends the connections whose time is up.
  void sweep();

  asio::io_context context{1};
  std::stop_source slow_stop;
  asio::thread_pool workers{kWorkers}, slow_workers{kSlowWorkers};
  Tcp::acceptor acceptor{context};
  asio::steady_timer timer{context};
  Tcp::endpoint address;
  double idle_seconds = 0;
  HttpHandler* handler = nullptr;
  std::set<std::shared_ptr<Connection>> connections;
  HttpStats stats;
  bool is_accepting = false;
  Task on_drained;
  Stopwatch draining;
};

/// It goes on reading while it answers, since that is how it learns that the client has left.
class HttpServer::Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Network& network, Tcp::socket socket) : network_(network), socket_(std::move(socket)) {
    ErrorCode ignored;
    socket_.set_option(Tcp::no_delay(true), ignored);
  }

  void read() {
    if (is_reading_ || state_ == State::closed) return;
    if (state_ != State::lingering && reader_.unread_bytes() > kLargestHeader) return;
    is_reading_ = true;
    socket_.async_read_some(asio::buffer(input_),
                            [self = shared_from_this()](ErrorCode error, size_t size) {
                              self->is_reading_ = false;
                              if (error) return self->close();
                              self->receive({self->input_.data(), size});
                            });
  }

  void check_time() {
    const bool is_waiting = state_ == State::receiving && !reader_.has_begun() && sending_.empty();
    if (is_waiting && !network_.acceptor.is_open()) return close();
    if (state_ == State::answering && sending_.empty()) return;  // It is the client that waits.
    if (idle_.seconds() < (state_ == State::lingering ? kLingerSeconds : network_.idle_seconds))
      return;
    if (state_ != State::receiving || is_waiting) return close();
    give_up(HttpError(408, fmt::format("the request took more than {} s to arrive",
                                       network_.idle_seconds))
                .response());
  }

 private:
  friend class Answer;
  enum class State : uint8_t { receiving, answering, answered, lingering, closed };

  void receive(std::string_view bytes) {
    if (state_ == State::receiving && !reader_.has_begun() &&
        bytes.find_first_not_of("\r\n") != std::string_view::npos)
      idle_ = {};
    if (state_ != State::lingering) reader_.add(bytes);
    if (state_ == State::receiving) take_request();
    read();
  }

  void take_request();

  /// Answers a request whose end cannot be found, so no other may follow.
  void give_up(const HttpResponse& response) {
    keeps_alive_ = false;
    respond(response);
  }

  void send_header(const HttpResponse& response, std::string_view framing) {
    ++network_.stats.responses[response.status];
    keeps_alive_ = keeps_alive_ && network_.acceptor.is_open();
    unsent_ += fmt::format(
        "HTTP/1.1 {} {}\r\nContent-Type: {}\r\nCache-Control: no-store\r\n"
        "X-Content-Type-Options: nosniff\r\n{}{}{}\r\n",
        response.status, reason_phrase(response.status), response.content_type, response.headers,
        framing, keeps_alive_ ? "" : "Connection: close\r\n");
  }

  void respond(const HttpResponse& response) {
    if (response.status >= 400) note("{} for {}: {}", response.status, route_, response.cause);
    send_header(response, fmt::format("Content-Length: {}\r\n", response.body.size()));
    if (!omits_body_) unsent_ += response.body;
    end_answer();
  }

  void begin_stream() {
    send_header({.content_type = "text/event-stream", .headers = "X-Accel-Buffering: no\r\n"},
                takes_chunks_ ? "Transfer-Encoding: chunked\r\n" : "");
    write();
  }

  void stream(std::string_view text, bool is_last) {
    if (unsent_.size() > kMostUnsent) return close();
    if (!takes_chunks_) {
      unsent_ += text;
    } else {
      if (!text.empty()) unsent_ += fmt::format("{:x}\r\n{}\r\n", text.size(), text);
      if (is_last) unsent_ += "0\r\n\r\n";
    }
    is_last ? end_answer() : write();
  }

  void end_answer() {
    state_ = State::answered;
    on_abandoned_ = nullptr;
    write();
  }

  /// What is added during one write goes out in the next, all together.
  void write() {
    if (!sending_.empty() || unsent_.empty()) return;
    sending_ = std::exchange(unsent_, {});
    write_from(0);
  }

  void write_from(size_t first) {
    idle_ = {};
    socket_.async_write_some(asio::buffer(sending_) + first,
                             [self = shared_from_this(), first](ErrorCode error, size_t size) {
                               if (error || self->state_ == State::closed) return self->close();
                               if (first + size < self->sending_.size())
                                 return self->write_from(first + size);
                               std::string().swap(self->sending_);
                               self->write();
                               if (self->state_ == State::answered && self->sending_.empty())
                                 self->go_on();
                             });
  }

  void go_on() {
    state_ = keeps_alive_ ? State::receiving : State::lingering;
    omits_body_ = false;
    route_ = kUnknownRoute;
    ErrorCode ignored;
    if (!keeps_alive_) socket_.shutdown(Tcp::socket::shutdown_send, ignored);
    receive("");
  }

  void close() {
    const State earlier = std::exchange(state_, State::closed);
    ErrorCode ignored;
    socket_.close(ignored);
    if (earlier == State::answering) ++network_.stats.abandoned;
    if (on_abandoned_) std::exchange(on_abandoned_, nullptr)();
    network_.connections.erase(shared_from_this());
  }

  Network& network_;
  Tcp::socket socket_;
  RequestReader reader_;
  std::array<char, 16 << 10> input_{};
  std::string sending_, unsent_, route_ = kUnknownRoute;
  State state_ = State::receiving;
  Stopwatch idle_;
  int64_t requests_ = 0;
  bool is_reading_ = false, keeps_alive_ = false, takes_chunks_ = false, omits_body_ = false;
  Task on_abandoned_;
};

class HttpServer::Answer final : public Responder {
 public:
  explicit Answer(std::shared_ptr<Connection> connection)
      : connection_(std::move(connection)), request_(++connection_->requests_) {}

  void respond(const HttpResponse& response) override {
    if (is_open()) connection_->respond(response);
  }
  void begin_stream() override {
    if (is_open()) connection_->begin_stream();
  }
  void stream(std::string_view text, bool is_last) override {
    if (is_open()) connection_->stream(text, is_last);
  }
  void on_abandoned(Task task) override {
    if (!is_open()) return task();
    connection_->on_abandoned_ = std::move(task);
  }

 private:
  bool is_open() const {
    return connection_->state_ == Connection::State::answering &&
           connection_->requests_ == request_;
  }

  std::shared_ptr<Connection> connection_;
  int64_t request_;
};

void HttpServer::Connection::take_request() {
  std::optional<HttpRequest> request;
  try {
    request = reader_.next([&](const HttpRequest& header) {
      omits_body_ = header.method == "HEAD";
      route_ = excerpt(header.method + " " + header.path);
      network_.handler->screen(header);
      if (header.expects_continue) unsent_ += "HTTP/1.1 100 Continue\r\n\r\n";
    });
  } catch (const std::exception&) {
    return give_up(error_response());
  }
  write();
  if (!request) return;
  state_ = State::answering;
  keeps_alive_ = request->keeps_alive;
  takes_chunks_ = request->takes_chunks;
  const auto answer = std::make_shared<Answer>(shared_from_this());
  try {
    network_.handler->handle(std::move(*request), answer);
  } catch (const std::exception&) {
    answer->respond(error_response());
  }
}

void HttpServer::Network::accept() {
  if (is_accepting || !acceptor.is_open() || connections.size() >= kMostConnections) return;
  is_accepting = true;
  acceptor.async_accept([this](ErrorCode error, Tcp::socket socket) {
    is_accepting = false;
    if (error) return;  // Such as too many open files. The next sweep tries again.
    const auto connection = std::make_shared<Connection>(*this, std::move(socket));
    connections.insert(connection);
    connection->read();
    accept();
  });
}

void HttpServer::Network::sweep() {
  for (auto next = connections.begin(); next != connections.end();) {
    const std::shared_ptr<Connection> connection = *next++;
    connection->check_time();
  }
  if (on_drained && draining.seconds() > kGraceSeconds) slow_stop.request_stop();
  if (on_drained && connections.empty()) std::exchange(on_drained, nullptr)();
  accept();
  timer.expires_after(std::chrono::milliseconds(100));
  timer.async_wait([this](ErrorCode /*error*/) { sweep(); });
}

HttpServer::HttpServer(const std::string& host, int port, double idle_seconds)
    : network_(std::make_unique<Network>()) {
  network_->idle_seconds = idle_seconds;
  ErrorCode error;
  const auto found = Tcp::resolver(network_->context).resolve(host, std::to_string(port), error);
  if (error) refuse("host is {}; give an address of this machine", excerpt(host));
  Tcp::endpoint address = found.begin()->endpoint();
  for (const auto& entry : found) {  // Not every client tries both of localhost's.
    if (address.address().is_v6() && entry.endpoint().address().is_v4()) address = entry.endpoint();
  }
  Tcp::acceptor& acceptor = network_->acceptor;
  acceptor.open(address.protocol(), error);
  if (!error) acceptor.set_option(Tcp::acceptor::reuse_address(true), error);
  if (!error) acceptor.bind(address, error);
  if (!error) acceptor.listen(kMostConnections, error);
  if (error) {
    refuse("cannot listen on port {} of {}: {}; choose another --port or --host", port, host,
           error.message());
  }
  network_->address = acceptor.local_endpoint();
}

HttpServer::~HttpServer() = default;

std::string HttpServer::url() const {
  const asio::ip::address address = network_->address.address();
  return fmt::format("http://{}:{}",
                     address.is_v6() ? "[" + address.to_string() + "]" : address.to_string(),
                     network_->address.port());
}

bool HttpServer::is_loopback() const { return network_->address.address().is_loopback(); }

std::shared_ptr<void> HttpServer::start(HttpHandler& handler) {
  network_->handler = &handler;
  post([this] { network_->sweep(); });
  const auto thread = std::make_shared<std::thread>([this, log = &observer()] {
    const ControlScope scope({log});
    network_->context.run();
  });
  return {nullptr, [this, thread](void* /*none*/) {
            post([this] { network_->context.stop(); });  // After what has been posted so far.
            thread->join();
            network_->slow_stop.request_stop();
            for (asio::thread_pool* pool : {&network_->workers, &network_->slow_workers}) {
              pool->stop();
              pool->join();
            }
          }};
}

void HttpServer::drain(Task on_drained) {
  post([this, on_drained = std::move(on_drained)] {
    ErrorCode ignored;
    network_->acceptor.close(ignored);
    network_->on_drained = on_drained;
    network_->draining = {};
  });
}

void HttpServer::post(Task task) { asio::post(network_->context, std::move(task)); }

void HttpServer::offload(std::shared_ptr<Responder> responder, std::function<Task()> work,
                         Pace pace) {
  asio::thread_pool& pool = pace == Pace::slow ? network_->slow_workers : network_->workers;
  asio::post(pool, [this, responder = std::move(responder), work = std::move(work), pace] {
    const ControlScope scope(
        {.stop = pace == Pace::slow ? network_->slow_stop.get_token() : std::stop_token()});
    Task then;
    try {
      then = work();
    } catch (const std::exception&) {
      then = [responder, response = error_response()] { responder->respond(response); };
    }
    post([responder, then = std::move(then)] {
      try {
        then();
      } catch (const std::exception&) {
        responder->respond(error_response());
      }
    });
  });
}

HttpStats HttpServer::stats() const {
  HttpStats stats = network_->stats;
  stats.connections = std::ssize(network_->connections);
  return stats;
}

}  // namespace backspool::server
