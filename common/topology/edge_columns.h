// Which column of an edge list is which, by the names in its header.
#pragma once

#include <optional>
#include <string_view>

namespace gradwire::topology {

struct EdgeColumns {
  size_t count = 0;
  size_t sender = 0;
  size_t receiver = 1;
  std::optional<size_t> weight = std::nullopt;
};

struct Header {
  size_t names = 0;
  // Empty if the names do not say which way the edges go, or if another column might be the weight.
  std::optional<EdgeColumns> columns = std::nullopt;
};

Header ReadHeader(std::string_view line);

}  // namespace gradwire::topology
