// How a leader reaches its shards.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/runtime/runtime.h"
#include "server/shards/shard_set.h"

namespace gradwire::server {

// The result keeps its connections, and blocks until the shards have answered, a connection fails
// or the server stops. An empty command is left out. `runtime` and `job` outlive it.
CallShards LinkToShards(Runtime& runtime, Job& job, std::vector<std::string> servers,
                        const std::string& exchange = "", uint32_t placement = 0);

}  // namespace gradwire::server
