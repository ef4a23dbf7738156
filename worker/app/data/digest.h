#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <string_view>

#include "common/base/sha256.h"

namespace gradwire::app {

// A hash of the parts joined together, which is never 0. Jobs store it, so it never changes.
inline uint64_t Digest(std::initializer_list<std::string_view> parts) {
  const Sha256Digest digest = Sha256(parts);
  uint64_t number = 0;
  for (size_t i = 0; i < sizeof(number); ++i) number = number << 8 | digest[i];
  return std::max<uint64_t>(number, 1);
}

}  // namespace gradwire::app
