#include "server/cli/run_download.h"

#include <optional>
#include <utility>

#include "common/base/random.h"
#include "common/rpc/exchange_connection.h"
#include "common/rpc/rpc_stream.h"
#include "proto/convert.h"
#include "proto/policy.h"

namespace gradwire::jobs {
namespace {

absl::Status TimedOut(const Request& request, std::string_view cause) {
  return absl::DeadlineExceededError(
      absl::StrCat("timed out after ", absl::ToDoubleSeconds(request.timeout), " s", cause));
}

// Opens the exchange, fetches a snapshot, and tells the server that it has it.
class Observer : public Conversation {
 public:
  Observer(const std::string& job, const std::string& exchange, uint32_t run,
           std::optional<uint64_t> round)
      : round_(round) {
    open_.set_run(run);
    open_.set_job(job);
    open_.set_exchange(exchange);
    open_.set_observer(true);
    open_.set_incarnation(RandomId());
  }

  bool done() const override { return released_; }
  uint64_t max_payload_bytes() const override { return MaxPayloadBytes(spec_.layout); }
  void Disconnect() override {
    opened_ = awaiting_reply_ = false;
    released_ = exported_.has_value();
  }

  std::optional<Whole<v1::RunRequest>> NextRequest() override {
    if (std::exchange(awaiting_reply_, true)) return std::nullopt;
    Whole<v1::RunRequest> request;
    if (opened_) {
      request.head.mutable_fetch()->set_release(exported_.has_value());
      if (round_ && !exported_) request.head.mutable_fetch()->set_kept_round(*round_);
    } else {
      *request.head.mutable_open() = open_;
    }
    releasing_ = exported_.has_value();
    return request;
  }

  absl::Status Handle(Whole<v1::RunResponse> response, absl::Time /*now*/) override {
    const v1::RunResponse& head = response.head;
    if (head.has_snapshot()) {
      ABSL_ASSIGN_OR_RETURN(Weights weights, Weights::Decode(spec_.layout, response.bytes()));
      if (head.snapshot().checksum() != weights.Checksum())
        return Damaged("the weights were damaged on the way");
      exported_ = {spec_, head.snapshot().version(), head.snapshot().rounds_without_buffers(),
                   std::move(weights)};
      return absl::OkStatus();
    }
    if (head.has_opened()) {
      ABSL_ASSIGN_OR_RETURN(spec_, FromProto(head.opened().spec()));
      opened_ = true;
    }
    released_ = releasing_;
    awaiting_reply_ = false;
    return absl::OkStatus();
  }

  std::optional<DownloadedWeights>& exported() { return exported_; }

 private:
  const std::optional<uint64_t> round_;
  v1::Open open_;
  ExchangeSpec spec_;
  std::optional<DownloadedWeights> exported_;
  bool opened_ = false;
  bool awaiting_reply_ = false;
  bool releasing_ = false;
  bool released_ = false;
};

}  // namespace

absl::StatusOr<DownloadedWeights> DownloadWeights(const Request& request,
                                                  const std::string& exchange, uint32_t run) {
  Observer observer(request.job, exchange, run, request.round);
  ExchangeConnection connection(request.endpoint, observer, request.timeout, absl::Seconds(10));
  Deadline deadline(request.timeout);
  absl::Status status = connection.Run(deadline);
  if (observer.exported()) return *std::move(observer.exported());
  return deadline.timed_out() ? TimedOut(request, connection.ExplainTimeout()) : status;
}

absl::StatusOr<v1::Extras> DownloadExtras(const Request& request, const std::string& exchange,
                                          uint32_t run) {
  v1::TransferExtrasRequest ask;
  ask.set_job(request.job);
  ask.set_exchange(exchange);
  ask.set_run(run);
  std::string bytes;
  Deadline deadline(request.timeout);
  const auto attempt = [&]() -> absl::Status {
    RpcStream<v1::TransferExtrasRequest, v1::TransferExtrasResponse> stream(
        request.endpoint, absl::Seconds(10), "/gradwire.v1.ExchangeService/TransferExtras");
    for (bytes.clear();; deadline.Renew()) {
      ask.set_offset(bytes.size());
      ABSL_RETURN_IF_ERROR(stream.Write(ask, deadline));
      ABSL_ASSIGN_OR_RETURN(const v1::TransferExtrasResponse part, stream.Read(deadline));
      bytes += part.data();
      if (bytes.size() >= std::min<uint64_t>(part.total_bytes(), kMaxExtrasBytes) ||
          part.data().empty())
        return absl::OkStatus();
    }
  };
  absl::Status status = attempt();
  while (Endpoint::WorthRetrying(status) && deadline.BackOff()) status = attempt();
  if (deadline.timed_out())
    return TimedOut(request, absl::StrCat(": ", request.endpoint.Explain(status).message()));
  ABSL_RETURN_IF_ERROR(status);
  v1::Extras extras;
  if (!extras.ParseFromString(bytes)) return Damaged("the run's extras are unreadable");
  return extras;
}

}  // namespace gradwire::jobs
