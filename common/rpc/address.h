// Reading and resolving network addresses.
#pragma once

#include <netdb.h>

#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace gradwire {

struct Address {
  std::string host;  // Without the brackets of an IPv6 address.
  int port = 0;

  std::string ToString() const;
};

// Reads HOST:PORT or [HOST]:PORT.
absl::StatusOr<Address> ParseAddress(std::string_view text);

using AddressList = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

absl::StatusOr<AddressList> Resolve(const Address& address);

// Whether every address that the host resolves to is a loopback address.
absl::StatusOr<bool> IsLoopback(const Address& address);

// This machine's address on the route to `address`. It sends nothing.
absl::StatusOr<std::string> OwnHostTowards(const Address& address);

}  // namespace gradwire
