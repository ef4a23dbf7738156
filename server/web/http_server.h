// A read-only HTTP server for a fixed set of pages.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "common/rpc/credentials.h"

namespace gradwire::server {

struct Page {
  std::string path;
  std::string content_type;
  std::function<std::string()> render;  // Called from the server's thread.
};

// Serves until it is destroyed. Its one thread never waits for a client, so a slow one holds up
// nothing.
class HttpServer {
 public:
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Address& address,
                                                           std::vector<Page> pages);
  ~HttpServer();

  int port() const { return port_; }

 private:
  class Routes;

  HttpServer();
  void Serve(const std::stop_token& stop);

  std::unique_ptr<Routes> routes_;
  int port_ = 0;
  std::jthread thread_;
};

}  // namespace gradwire::server
