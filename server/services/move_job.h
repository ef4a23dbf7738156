// Moving a stopped job to other shards.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "server/runtime/runtime.h"

namespace gradwire::server {

// `servers` starts with this server, and is empty for it alone. Each exchange moves whole or not at
// all, and the job's own list changes last, so a move that fails can be made again. Workers that
// join meanwhile wait. It is for the job strand, and does not block.
void MoveToShards(Runtime& runtime, const std::shared_ptr<Job>& job,
                  const std::vector<std::string>& servers,
                  std::function<void(const absl::Status&)> done);

}  // namespace gradwire::server
