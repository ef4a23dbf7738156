// One accepted socket that never blocks, in plain text or under TLS.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"
#include "common/rpc/credentials.h"

struct ssl_ctx_st;
struct ssl_st;

namespace gradwire::server {

using TlsContext = std::shared_ptr<ssl_ctx_st>;

// Null for a pair without certificates.
absl::StatusOr<TlsContext> MakeTlsContext(const KeyPair& pair);

class Connection {
 public:
  // It owns the socket.
  Connection(int fd, const TlsContext& tls);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  // The bytes moved, which are 0 if the socket is not ready; or nothing once the connection is
  // over.
  std::optional<size_t> Receive(std::span<char> into);
  std::optional<size_t> Send(std::string_view bytes);

  int fd() const { return fd_; }
  // What to poll for before the last of those calls is repeated.
  int16_t awaited_event() const { return awaited_event_; }

 private:
  std::optional<size_t> AfterTls(int count);

  const int fd_;
  ssl_st* const tls_;
  const bool encrypted_;
  int16_t awaited_event_;
};

}  // namespace gradwire::server
