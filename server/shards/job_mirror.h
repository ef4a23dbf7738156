// A job is its leader's. Each other shard has a copy of its record and its tokens, so that it can
// check a site's rights by itself.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "gradwire/stored/v1/commands.pb.h"
#include "server/runtime/runtime.h"

namespace gradwire::server {

// Brings the copies up to date, and then calls `done` on another thread; or at once, for a job on
// one server. Whatever fails is tried again every two seconds. Does not block.
void Mirror(Runtime& runtime, const std::shared_ptr<Job>& job,
            std::function<void(const absl::Status&)> done = nullptr);

// Gives these servers a copy, or removes theirs. The first is the leader, and is left out. It
// blocks.
absl::Status MirrorTo(Runtime& runtime, Job& job, const std::vector<std::string>& servers,
                      bool remove);

// The other end. For the job strand.
absl::Status AdoptMirror(Runtime& runtime, const stored::v1::MirrorJob& mirror);

}  // namespace gradwire::server
