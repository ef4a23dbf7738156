#include "server/web/http_server.h"

#include <sys/socket.h>

#include <utility>

#include "common/base/errors.h"
#include "httplib.h"

namespace gradwire::server {

HttpServer::HttpServer() : server_(std::make_unique<httplib::Server>()) {}

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const Address& address,
                                                              std::vector<Page> pages) {
  std::unique_ptr<HttpServer> http(new HttpServer);
  httplib::Server& server = *http->server_;
  server.new_task_queue = [] { return new httplib::ThreadPool(4, 4, 256); };
  // The library's default of SO_REUSEPORT would let a second server share the port.
  server.set_socket_options([](socket_t socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  });
  // An idle or slow client must hold neither a thread nor the shutdown for long.
  server.set_keep_alive_max_count(1);
  server.set_keep_alive_timeout(1);
  server.set_read_timeout(1);
  server.set_write_timeout(2);
  server.set_payload_max_length(0);
  server.set_default_headers(
      {{"X-Content-Type-Options", "nosniff"}, {"Cache-Control", "no-store"}});
  for (Page& page : pages) {
    const std::string path = page.path;
    server.Get(path, [page = std::move(page)](const httplib::Request&, httplib::Response& out) {
      out.set_content(page.render(), page.content_type);
    });
  }
  http->port_ = address.port;
  if (address.port == 0) {
    http->port_ = server.bind_to_any_port(address.host);
  } else if (!server.bind_to_port(address.host, address.port)) {
    http->port_ = -1;
  }
  if (http->port_ < 0) return Refused("cannot listen for HTTP on ", address.ToString());
  http->thread_ = std::thread([&server] { server.listen_after_bind(); });
  server.wait_until_ready();
  return http;
}

HttpServer::~HttpServer() {
  server_->stop();
  if (thread_.joinable()) thread_.join();
}

}  // namespace gradwire::server
