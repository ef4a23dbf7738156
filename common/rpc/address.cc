#include "common/rpc/address.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "common/base/errors.h"

namespace gradwire {
namespace {

bool IsLoopbackEntry(const addrinfo& entry) {
  if (entry.ai_family == AF_INET) {
    return ntohl(reinterpret_cast<const sockaddr_in*>(entry.ai_addr)->sin_addr.s_addr) >> 24 == 127;
  }
  return entry.ai_family == AF_INET6 &&
         IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6*>(entry.ai_addr)->sin6_addr);
}

}  // namespace

std::string Address::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

absl::StatusOr<Address> ParseAddress(std::string_view text) {
  const size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  const auto allowed = [bracketed](char c) {
    return absl::ascii_isalnum(static_cast<unsigned char>(c)) ||
           absl::StrContains(bracketed ? ".:%" : ".-_", c);
  };
  Address address = {std::string(host)};
  if (colon == std::string_view::npos || host.empty() || !std::ranges::all_of(host, allowed) ||
      !absl::SimpleAtoi(text.substr(colon + 1), &address.port) || address.port < 0 ||
      address.port > UINT16_MAX) {
    return Invalid("address ", Quote(text), " must have the form HOST:PORT");
  }
  return address;
}

absl::StatusOr<AddressList> Resolve(const Address& address) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  const int error =
      getaddrinfo(address.host.c_str(), absl::StrCat(address.port).c_str(), &hints, &list);
  if (error != 0) return Refused("cannot resolve ", address.ToString(), ": ", gai_strerror(error));
  return AddressList(list, freeaddrinfo);
}

absl::StatusOr<bool> IsLoopback(const Address& address) {
  ABSL_ASSIGN_OR_RETURN(const AddressList list, Resolve(address));
  for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
    if (!IsLoopbackEntry(*entry)) return false;
  }
  return true;
}

absl::StatusOr<std::string> OwnHostTowards(const Address& address) {
  ABSL_ASSIGN_OR_RETURN(const AddressList list, Resolve(address));
  for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
    const int fd = socket(entry->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0) continue;
    sockaddr_storage storage = {};
    auto* own = reinterpret_cast<sockaddr*>(&storage);
    socklen_t length = sizeof(storage);
    std::array<char, NI_MAXHOST> host = {};
    const bool found =
        connect(fd, entry->ai_addr, entry->ai_addrlen) == 0 && getsockname(fd, own, &length) == 0 &&
        getnameinfo(own, length, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) == 0;
    close(fd);
    if (found) return host.data();
  }
  return Refused("there is no route to ", address.ToString());
}

}  // namespace gradwire
