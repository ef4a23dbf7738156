// What an admin's change makes of a job's ranks and quorum.
#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "server/jobs/membership.h"

namespace gradwire::server {

// Changes the policy and the roster of `job`, whose ranks have these presences, and says how. The
// other ranks keep their numbers, so a job may have gaps, which new ranks fill first.
absl::StatusOr<v1::SetJobResponse> ChangeRoster(const v1::SetJobRequest& request,
                                                std::span<const Presence> presences,
                                                stored::v1::Job& job);

}  // namespace gradwire::server
