// Looking at and managing a server's jobs, without holding a rank.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/rpc/endpoint.h"
#include "gradwire/v1/jobs.pb.h"

namespace gradwire {

class JobsClient {
 public:
  JobsClient(Endpoint endpoint, absl::Duration timeout)
      : endpoint_(std::move(endpoint)), timeout_(timeout) {}

  absl::StatusOr<v1::ListJobsResponse> List() const;
  absl::StatusOr<v1::JobInfo> Get(const std::string& job) const;
  absl::Status Restart(const std::string& job) const;
  absl::Status Delete(const std::string& job) const;

 private:
  Endpoint endpoint_;
  absl::Duration timeout_;
};

}  // namespace gradwire
