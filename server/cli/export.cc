#include "server/cli/export.h"

#include "common/rpc/chunks.h"
#include "common/rpc/rpc_stream.h"
#include "gradwire/v1/exchange.pb.h"
#include "proto/convert.h"

namespace gradwire {
namespace {

absl::StatusOr<ExportedWeights> Observe(const Endpoint& endpoint, Deadline& deadline,
                                        v1::RunRequest request) {
  RpcStream<v1::RunRequest, v1::RunResponse> stream(endpoint, absl::Seconds(10),
                                                    "/gradwire.v1.ExchangeService/Run");
  const auto receive = [&](uint64_t max_bytes) -> absl::StatusOr<Whole<v1::RunResponse>> {
    for (Assembler<v1::RunResponse> assembler;; deadline.NoteProgress()) {
      ABSL_ASSIGN_OR_RETURN(v1::RunResponse chunk, stream.Read(deadline));
      ABSL_RETURN_IF_ERROR(assembler.CheckLength(chunk, max_bytes).status());
      ABSL_ASSIGN_OR_RETURN(auto whole, assembler.Add(std::move(chunk)));
      if (whole) return *std::move(whole);
    }
  };
  ABSL_RETURN_IF_ERROR(stream.Write(request, deadline));
  ABSL_ASSIGN_OR_RETURN(const auto opened, receive(0));
  ABSL_ASSIGN_OR_RETURN(const ExchangeSpec spec, FromProto(opened.head.opened().spec()));
  request.mutable_fetch();
  ABSL_RETURN_IF_ERROR(stream.Write(request, deadline));
  ABSL_ASSIGN_OR_RETURN(const auto snapshot, receive(MaxPayloadBytes(spec.layout)));
  ABSL_ASSIGN_OR_RETURN(Weights weights, Weights::Decode(spec.layout, snapshot.bytes()));
  ABSL_ASSIGN_OR_RETURN(const auto current, receive(0));
  if (current.head.current().checksum() != weights.Checksum()) {
    return Damaged("the weights were damaged on the way");
  }
  return ExportedWeights{spec.layout, snapshot.head.snapshot().version(), std::move(weights)};
}

}  // namespace

absl::StatusOr<ExportedWeights> ExportWeights(const Endpoint& endpoint, absl::Duration timeout,
                                              const std::string& job, const std::string& exchange) {
  v1::RunRequest request;
  request.mutable_open()->set_job(job);
  request.mutable_open()->set_exchange(exchange);
  request.mutable_open()->set_observer(true);
  Deadline deadline(timeout);
  absl::StatusOr<ExportedWeights> exported = Observe(endpoint, deadline, std::move(request));
  if (exported.ok()) return exported;
  return endpoint.Explain(deadline.timed_out() ? absl::UnavailableError("it did not answer in time")
                                               : exported.status());
}

}  // namespace gradwire
