// Looking at and managing a server's jobs, without holding a rank.
#pragma once

#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "common/rpc/channel.h"
#include "common/rpc/endpoint.h"
#include "gradwire/v1/jobs.grpc.pb.h"

namespace gradwire {

class JobsClient {
 public:
  using Stub = v1::JobService::Stub;

  JobsClient(Endpoint endpoint, absl::Duration timeout)
      : endpoint_(std::move(endpoint)), timeout_(timeout) {}

  absl::StatusOr<v1::ListJobsResponse> List() const;
  absl::StatusOr<v1::JobInfo> Get(const std::string& job) const;
  absl::Status Restart(const std::string& job) const;
  absl::Status Delete(const std::string& job) const;

  // Any unary method, as in Call(&Stub::SetJob, request).
  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request) const {
    grpc::ClientContext context;
    endpoint_.Authorize(context);
    context.set_deadline(absl::ToChronoTime(absl::Now() + timeout_));
    Response response;
    const absl::Status status =
        FromGrpc((Stub(endpoint_.NewChannel()).*method)(&context, request, &response), context);
    if (status.ok()) return response;
    return endpoint_.Explain(absl::IsDeadlineExceeded(status)
                                 ? absl::UnavailableError("it did not answer in time")
                                 : status);
  }

 private:
  Endpoint endpoint_;
  absl::Duration timeout_;
};

}  // namespace gradwire
