#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace gradwire {

using Sha256Digest = std::array<uint8_t, 32>;

// Of the parts joined together.
Sha256Digest Sha256(std::span<const std::string_view> parts);
std::string Sha256Hex(std::span<const std::string_view> parts);

}  // namespace gradwire
