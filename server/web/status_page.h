// The page at /. The server draws all of it, so it reads the same without scripts; its one script
// only fetches it again.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "server/jobs/job.h"

namespace gradwire::server {

std::string RenderStatusPage(std::span<const std::shared_ptr<Job>> jobs);

}  // namespace gradwire::server
