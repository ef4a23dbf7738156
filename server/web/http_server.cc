#include "server/web/http_server.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <list>
#include <utility>

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "common/base/clock.h"
#include "common/base/errors.h"
#include "httplib.h"

namespace gradwire::server {
namespace {

constexpr size_t kMaxHttpClients = 256;
constexpr size_t kMaxRequestBytes = 32 << 10;
constexpr absl::Duration kHttpClientTime = absl::Seconds(30);

// One request and its response.
struct HttpClient {
  explicit HttpClient(int socket) : fd(socket) {}
  HttpClient(const HttpClient&) = delete;
  HttpClient& operator=(const HttpClient&) = delete;
  ~HttpClient() { close(fd); }

  const int fd;
  const absl::Time deadline = SteadyNow() + kHttpClientTime;
  std::string request;
  std::string response;
  size_t sent_bytes = 0;
};

}  // namespace

// The library parses, routes and formats. It would give each client a thread, so it gets no socket.
class HttpServer::Routes : public httplib::Server {
 public:
  ~Routes() override {
    if (listener() != INVALID_SOCKET) close(listener());
  }

  int listener() const { return svr_sock_; }

  // Moves what the socket allows, and says whether the client is still to be served.
  bool Advance(HttpClient& client) {
    if (client.response.empty()) {
      std::array<char, 4096> block;
      const ssize_t count = recv(client.fd, block.data(), block.size(), 0);
      if (count <= 0) return count < 0 && errno == EAGAIN;
      client.request.append(block.data(), static_cast<size_t>(count));
      const bool whole =
          absl::StrContains(client.request, "\n\r\n") || absl::StrContains(client.request, "\n\n");
      if (!whole && client.request.size() < kMaxRequestBytes) return true;
      client.response = Respond(client.request);
    }
    const std::string_view rest = std::string_view(client.response).substr(client.sent_bytes);
    const ssize_t count = send(client.fd, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (count < 0) return errno == EAGAIN;
    client.sent_bytes += static_cast<size_t>(count);
    return client.sent_bytes < client.response.size();
  }

 private:
  // Reads from the request, and collects what is written.
  class Memory : public httplib::Stream {
   public:
    explicit Memory(std::string_view request) : unread_(request) {}

    ssize_t read(char* into, size_t size) override {
      const size_t count = unread_.copy(into, size);
      unread_.remove_prefix(count);
      return static_cast<ssize_t>(count);
    }
    ssize_t write(const char* from, size_t size) override {
      written.append(from, size);
      return static_cast<ssize_t>(size);
    }
    bool is_readable() const override { return !unread_.empty(); }
    bool wait_readable() const override { return true; }
    bool wait_writable() const override { return true; }
    void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
    void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
    socket_t socket() const override { return INVALID_SOCKET; }
    time_t duration() const override { return 0; }

    std::string written;

   private:
    std::string_view unread_;
  };

  std::string Respond(std::string_view request) {
    Memory memory(request);
    bool closed = false;
    process_request(memory, "", 0, "", 0, /*close_connection=*/true, closed, nullptr);
    return std::move(memory.written);
  }
};

HttpServer::HttpServer() : routes_(std::make_unique<Routes>()) {}

HttpServer::~HttpServer() = default;

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Address& address,
                                                              std::vector<Page> pages) {
  std::unique_ptr<HttpServer> http(new HttpServer);
  Routes& routes = *http->routes_;
  // The library's default of SO_REUSEPORT would let a second server share the port.
  routes.set_socket_options([](socket_t socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  });
  routes.set_payload_max_length(0);
  routes.set_default_headers(
      {{"X-Content-Type-Options", "nosniff"}, {"Cache-Control", "no-store"}});
  for (Page& page : pages) {
    const std::string path = page.path;
    routes.Get(path, [page = std::move(page)](const httplib::Request&, httplib::Response& out) {
      out.set_content(page.render(), page.content_type);
    });
  }
  http->port_ = address.port;
  if (address.port == 0) {
    http->port_ = routes.bind_to_any_port(address.host);
  } else if (!routes.bind_to_port(address.host, address.port)) {
    http->port_ = -1;
  }
  if (http->port_ < 0) return Refused("cannot listen for HTTP on ", address.ToString());
  fcntl(routes.listener(), F_SETFL, O_NONBLOCK);
  listen(routes.listener(), SOMAXCONN);
  http->thread_ =
      std::jthread([server = http.get()](const std::stop_token& stop) { server->Serve(stop); });
  return http;
}

void HttpServer::Serve(const std::stop_token& stop) {
  constexpr int kSliceMilliseconds = 50;
  std::list<HttpClient> clients;  // Oldest first.
  while (!stop.stop_requested()) {
    std::vector<pollfd> sockets = {{routes_->listener(), POLLIN}};
    for (const HttpClient& client : clients) {
      sockets.push_back(
          {client.fd, static_cast<int16_t>(client.response.empty() ? POLLIN : POLLOUT)});
    }
    poll(sockets.data(), sockets.size(), kSliceMilliseconds);
    auto client = clients.begin();
    for (size_t i = 1; i < sockets.size(); ++i) {
      const bool stays =
          (sockets[i].revents == 0 || routes_->Advance(*client)) && SteadyNow() < client->deadline;
      client = stays ? std::next(client) : clients.erase(client);
    }
    if (sockets[0].revents == 0) continue;
    if (clients.size() == kMaxHttpClients) clients.pop_front();
    const int fd = accept4(routes_->listener(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0) {
      clients.emplace_back(fd);
    } else if (errno != EAGAIN) {
      absl::SleepFor(absl::Milliseconds(kSliceMilliseconds));  // No file is free.
    }
  }
}

}  // namespace gradwire::server
