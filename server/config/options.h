#pragma once

#include <string>

#include "server/config/limits.h"

namespace gradwire::server {

// The flags of gradwire-server; docs/operations.md explains them.
struct ServerOptions {
  std::string listen = "127.0.0.1:7070";
  std::string http = "127.0.0.1:9470";
  std::string state_dir = "";  // If empty, the port's own folder.
  bool no_state = false;
  std::string durability = "power";
  std::string tls_cert = "";
  std::string tls_key = "";
  std::string tls_client_ca = "";
  std::string tls_ca = "";
  std::string token_file = "";
  std::string token = "";
  std::string worker_token_file = "";
  std::string worker_shards = "";
  std::string audit_log = "";
  bool http_tls = false;
  std::string http_token_file = "";
  bool insecure = false;
  double lease_seconds = 10;
  double idle_seconds = 600;
  size_t threads = 2;
  Limits limits = {};
};

}  // namespace gradwire::server
