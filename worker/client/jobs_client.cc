#include "worker/client/jobs_client.h"

#include <utility>

#include "gradwire/v1/jobs.grpc.pb.h"
#include "proto/convert.h"
#include "worker/client/exchange_stream.h"

namespace gradwire::client {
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
      FromGrpc((Stub(endpoint.NewChannel()).*method)(&context, request, &response));
  if (absl::IsDeadlineExceeded(status)) {
    return endpoint.Explain(absl::UnavailableError("it did not answer in time"));
  }
  if (!status.ok()) return endpoint.Explain(status);
  return response;
}

absl::StatusOr<ExportedWeights> Observe(const Endpoint& endpoint, Patience& patience,
                                        v1::RunRequest request) {
  Meter meter;
  ExchangeStream stream(endpoint, absl::Seconds(10), meter);
  ABSL_RETURN_IF_ERROR(stream.Send({request}, patience));
  ABSL_ASSIGN_OR_RETURN(const auto opened, stream.Receive(0, patience));
  ABSL_ASSIGN_OR_RETURN(const ExchangeSpec spec, FromProto(opened.head.opened().spec()));
  request.mutable_fetch();
  ABSL_RETURN_IF_ERROR(stream.Send({request}, patience));
  ABSL_ASSIGN_OR_RETURN(const auto snapshot,
                        stream.Receive(MaxPayloadBytes(spec.layout), patience));
  ABSL_ASSIGN_OR_RETURN(Weights weights, Weights::Decode(spec.layout, snapshot.bytes()));
  ABSL_ASSIGN_OR_RETURN(const auto current, stream.Receive(0, patience));
  if (current.head.current().checksum() != weights.Checksum()) {
    return Damaged("the weights were damaged on the way");
  }
  return ExportedWeights{spec.layout, snapshot.head.snapshot().version(), std::move(weights)};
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

absl::StatusOr<ExportedWeights> JobsClient::Export(const std::string& job,
                                                   const std::string& exchange) const {
  v1::RunRequest request;
  request.mutable_open()->set_job(job);
  request.mutable_open()->set_exchange(exchange);
  request.mutable_open()->set_observer(true);
  Patience patience(timeout_);
  absl::StatusOr<ExportedWeights> exported = Observe(endpoint_, patience, std::move(request));
  if (exported.ok()) return exported;
  return endpoint_.Explain(patience.timed_out()
                               ? absl::UnavailableError("it did not answer in time")
                               : exported.status());
}

}  // namespace gradwire::client
