#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "absl/strings/str_format.h"

namespace gradwire {

// For example "1.88 MB".
inline std::string FormatBytes(uint64_t bytes) {
  constexpr std::array kUnits = {"B", "kB", "MB", "GB", "TB"};
  auto amount = static_cast<double>(bytes);
  size_t unit = 0;
  for (; amount >= 999.5 && unit + 1 < kUnits.size(); ++unit) amount /= 1000;
  return absl::StrFormat("%.3g %s", amount, kUnits[unit]);
}

}  // namespace gradwire
