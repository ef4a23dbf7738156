#include "server/cli/export.h"

#include <optional>
#include <utility>

#include "common/base/random.h"
#include "common/rpc/exchange_connection.h"
#include "proto/convert.h"

namespace gradwire {
namespace {

// Opens the exchange, fetches a snapshot, and tells the server that it has it.
class Observer : public Conversation {
 public:
  Observer(const std::string& job, const std::string& exchange) {
    open_.set_job(job);
    open_.set_exchange(exchange);
    open_.set_observer(true);
    open_.set_incarnation(RandomId());
  }

  bool done() const override { return released_; }
  uint64_t max_payload_bytes() const override { return MaxPayloadBytes(layout_); }
  void Disconnect() override {
    opened_ = awaiting_reply_ = false;
    released_ = exported_.has_value();
  }

  std::optional<Whole<v1::RunRequest>> NextRequest() override {
    if (std::exchange(awaiting_reply_, true)) return std::nullopt;
    Whole<v1::RunRequest> request;
    if (opened_) {
      request.head.mutable_fetch()->set_release(exported_.has_value());
    } else {
      *request.head.mutable_open() = open_;
    }
    releasing_ = exported_.has_value();
    return request;
  }

  absl::Status Handle(Whole<v1::RunResponse> response, absl::Time /*now*/) override {
    const v1::RunResponse& head = response.head;
    if (head.has_snapshot()) {
      ABSL_ASSIGN_OR_RETURN(Weights weights, Weights::Decode(layout_, response.bytes()));
      if (head.snapshot().checksum() != weights.Checksum())
        return Damaged("the weights were damaged on the way");
      exported_ = {layout_, head.snapshot().version(), std::move(weights)};
      return absl::OkStatus();
    }
    if (head.has_opened()) {
      ABSL_ASSIGN_OR_RETURN(ExchangeSpec spec, FromProto(head.opened().spec()));
      layout_ = std::move(spec.layout);
      opened_ = true;
    }
    released_ = releasing_;
    awaiting_reply_ = false;
    return absl::OkStatus();
  }

  std::optional<ExportedWeights>& exported() { return exported_; }

 private:
  v1::Open open_;
  Layout layout_;
  std::optional<ExportedWeights> exported_;
  bool opened_ = false;
  bool awaiting_reply_ = false;
  bool releasing_ = false;
  bool released_ = false;
};

}  // namespace

absl::StatusOr<ExportedWeights> ExportWeights(const Endpoint& endpoint, absl::Duration timeout,
                                              const std::string& job, const std::string& exchange) {
  Observer observer(job, exchange);
  ExchangeConnection connection(endpoint, observer, timeout, absl::Seconds(10));
  Deadline deadline(timeout);
  absl::Status status = connection.Run(deadline);
  if (observer.exported()) return *std::move(observer.exported());
  if (!deadline.timed_out()) return status;
  return absl::DeadlineExceededError(absl::StrCat(
      "timed out after ", absl::ToDoubleSeconds(timeout), " s", connection.ExplainTimeout()));
}

}  // namespace gradwire
