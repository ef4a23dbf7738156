#include "common/rpc/jobs_client.h"

#include <utility>

#include "common/rpc/channel.h"
#include "gradwire/v1/jobs.grpc.pb.h"

namespace gradwire {
namespace {

using Stub = v1::JobService::Stub;

template <typename Request, typename Response>
absl::StatusOr<Response> Call(const Endpoint& endpoint, absl::Duration timeout,
                              grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                           Response*),
                              const std::string& job) {
  Request request;
  if constexpr (requires { request.set_job(job); }) request.set_job(job);
  grpc::ClientContext context;
  endpoint.Authorize(context);
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
  Response response;
  const absl::Status status =
      FromGrpc((Stub(endpoint.NewChannel()).*method)(&context, request, &response), context);
  if (absl::IsDeadlineExceeded(status)) {
    return endpoint.Explain(absl::UnavailableError("it did not answer in time"));
  }
  if (!status.ok()) return endpoint.Explain(status);
  return response;
}

}  // namespace

absl::StatusOr<v1::ListJobsResponse> JobsClient::List() const {
  return Call(endpoint_, timeout_, &Stub::ListJobs, "");
}

absl::StatusOr<v1::JobInfo> JobsClient::Get(const std::string& job) const {
  ABSL_ASSIGN_OR_RETURN(const auto response, Call(endpoint_, timeout_, &Stub::GetJob, job));
  return response.job();
}

absl::Status JobsClient::Restart(const std::string& job) const {
  return Call(endpoint_, timeout_, &Stub::RestartJob, job).status();
}

absl::Status JobsClient::Delete(const std::string& job) const {
  return Call(endpoint_, timeout_, &Stub::DeleteJob, job).status();
}

}  // namespace gradwire
