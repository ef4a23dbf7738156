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

// These two block. The first of `servers` is the leader, and is left out.
absl::Status MirrorTo(Runtime& runtime, Job& job, const std::vector<std::string>& servers);
// It spares a server whose copy has the list `moved_to`, as one server can have two addresses.
absl::Status RemoveCopies(Runtime& runtime, Job& job, const std::vector<std::string>& servers,
                          const std::vector<std::string>& moved_to = {});

// The other end, for the job strand. Deleting a copy deletes its tokens too, since no revocation
// would reach them any more.
absl::Status DeleteCopy(Runtime& runtime, const std::string& job);
absl::Status AdoptMirror(Runtime& runtime, const stored::v1::MirrorJob& mirror);

}  // namespace gradwire::server
