#include "server/cli/export.h"

#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/random.h"
#include "common/rpc/exchange_connection.h"
#include "proto/convert.h"

namespace gradwire {
namespace {

// The names under which transformers and peft load tensors: without torch.compile's wrapper, and
// in a file that has only an adapter, without the name that peft gives an unnamed one.
Layout WithLibraryNames(Layout layout, bool adapter) {
  for (TensorSpec& tensor : layout) {
    std::vector<std::string_view> parts = absl::StrSplit(tensor.name, '.');
    std::erase(parts, "_orig_mod");
    if (adapter && parts.size() > 2 && parts[0] == "base_model") {
      std::erase(parts, "default");
      std::erase(parts, "modules_to_save");
    }
    tensor.name = absl::StrJoin(parts, ".");
  }
  return layout;
}

// Opens the exchange, fetches a snapshot, and tells the server that it has it.
class Observer : public Conversation {
 public:
  Observer(const std::string& job, const std::string& exchange, std::optional<uint64_t> round)
      : round_(round) {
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
      ABSL_ASSIGN_OR_RETURN(Weights weights, Weights::Decode(layout_, response.bytes()));
      if (head.snapshot().checksum() != weights.Checksum())
        return Damaged("the weights were damaged on the way");
      exported_ = {WithLibraryNames(layout_, has_frozen_base_), head.snapshot().version(),
                   std::move(weights)};
      return absl::OkStatus();
    }
    if (head.has_opened()) {
      ABSL_ASSIGN_OR_RETURN(ExchangeSpec spec, FromProto(head.opened().spec()));
      layout_ = std::move(spec.layout);
      has_frozen_base_ = !spec.frozen.empty();
      opened_ = true;
    }
    released_ = releasing_;
    awaiting_reply_ = false;
    return absl::OkStatus();
  }

  std::optional<ExportedWeights>& exported() { return exported_; }

 private:
  const std::optional<uint64_t> round_;
  v1::Open open_;
  Layout layout_;
  std::optional<ExportedWeights> exported_;
  bool has_frozen_base_ = false;
  bool opened_ = false;
  bool awaiting_reply_ = false;
  bool releasing_ = false;
  bool released_ = false;
};

}  // namespace

absl::StatusOr<ExportedWeights> ExportWeights(const Endpoint& endpoint, absl::Duration timeout,
                                              const std::string& job, const std::string& exchange,
                                              std::optional<uint64_t> round) {
  Observer observer(job, exchange, round);
  ExchangeConnection connection(endpoint, observer, timeout, absl::Seconds(10));
  Deadline deadline(timeout);
  absl::Status status = connection.Run(deadline);
  if (observer.exported()) return *std::move(observer.exported());
  if (!deadline.timed_out()) return status;
  return absl::DeadlineExceededError(absl::StrCat(
      "timed out after ", absl::ToDoubleSeconds(timeout), " s", connection.ExplainTimeout()));
}

}  // namespace gradwire
