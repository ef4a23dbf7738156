// A read-only HTTP server for a fixed set of pages.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "common/rpc/credentials.h"

namespace httplib {
class Server;
}

namespace gradwire::server {

struct Page {
  std::string path;
  std::string content_type;
  std::function<std::string()> render;  // Called from several threads.
};

// Serves until it is destroyed.
class HttpServer {
 public:
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const Address& address,
                                                           std::vector<Page> pages);
  ~HttpServer();

  int port() const { return port_; }

 private:
  HttpServer();

  std::unique_ptr<httplib::Server> server_;
  int port_ = 0;
  std::thread thread_;
};

}  // namespace gradwire::server
