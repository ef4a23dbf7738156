#include "common/rpc/jobs_client.h"

#include "absl/status/status_macros.h"

namespace gradwire {
namespace {

template <typename Request>
Request Naming(const std::string& job) {
  Request request;
  request.set_job(job);
  return request;
}

}  // namespace

absl::StatusOr<v1::ListJobsResponse> JobsClient::List() const { return Call(&Stub::ListJobs, {}); }

absl::StatusOr<v1::JobInfo> JobsClient::Get(const std::string& job) const {
  ABSL_ASSIGN_OR_RETURN(const auto response, Call(&Stub::GetJob, Naming<v1::GetJobRequest>(job)));
  return response.job();
}

absl::Status JobsClient::Restart(const std::string& job) const {
  return Call(&Stub::RestartJob, Naming<v1::RestartJobRequest>(job)).status();
}

absl::Status JobsClient::Delete(const std::string& job) const {
  return Call(&Stub::DeleteJob, Naming<v1::DeleteJobRequest>(job)).status();
}

}  // namespace gradwire
