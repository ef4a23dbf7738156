// The status page's list of a job's sites.
#pragma once

#include <string>

#include "gradwire/v1/jobs.pb.h"

namespace gradwire::server {

// Of many sites, those that need attention come first, and all but eight have the class "more".
std::string SiteRows(const v1::JobInfo& info);

}  // namespace gradwire::server
