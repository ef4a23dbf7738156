// Where a server keeps its state when it is not told where.
#pragma once

#include <string>

#include "absl/status/statusor.h"

namespace gradwire::server {

// The folder of that port under $XDG_STATE_HOME/gradwire, or a new one there for port 0. It and its
// missing parents are made, for their owner alone.
absl::StatusOr<std::string> MakeDefaultStateFolder(int port);

}  // namespace gradwire::server
