// The server's side of the exchange protocol, as a state machine that knows nothing of gRPC: it
// takes whole requests and the time, and hands whole replies to peers.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/rpc/chunks.h"
#include "gradwire/v1/jobs.pb.h"
#include "server/exchange/ledger.h"
#include "server/jobs/quorum.h"
#include "server/runtime/limits.h"

namespace gradwire::server {

struct Reply {
  Whole<v1::RunResponse> message;
  BitCounts counts = {};
  bool catch_up = false;
};

// One worker's stream. Neither call may call back into the coordinator.
class Peer {
 public:
  virtual ~Peer() = default;
  virtual void Send(Reply reply) = 0;
  // Ends the stream with an error.
  virtual void Fail(const absl::Status& status) = 0;
};

struct Request {
  Whole<v1::RunRequest> message;
  MemoryBudget::Reservation memory = {};  // For the payload.
};

// What a coordinator works with. All of it outlives the coordinator.
struct CoordinatorContext {
  const v1::JobPolicy& policy;
  const Membership& membership;
  const Limits& limits;
  MemoryBudget& memory;
  JobMetrics& metrics;
};

// A bad request fails its own peer and changes nothing. A returned error is the store's: the
// caller must then FailAll and drop the coordinator. Not thread-safe.
class Coordinator {
 public:
  Coordinator(CoordinatorContext context, std::unique_ptr<Ledger> ledger);

  // Requires an Open whose spec the caller has compared with the ledger's.
  void Attach(const std::shared_ptr<Peer>& peer, const v1::Open& open);
  absl::Status Handle(const Peer* peer, Request request, absl::Time now);
  // Forgets the peer and any push of it in the open round; a worker that comes back pushes again.
  void Detach(const Peer* peer);
  // Acts on the passing of time and on changes of membership.
  absl::Status Poll(absl::Time now);
  void FailAll(const absl::Status& status);

  bool has_peers() const { return !links_.empty(); }
  Ledger& ledger() { return *ledger_; }
  // Fills in the version and who is awaited, as of the last Poll.
  void Describe(absl::Time now, v1::ExchangeInfo& info) const;

 private:
  struct HeldPush {
    v1::Push head;
    Layout layout;  // Only if the exchange has none.
    std::vector<CompressedTensor> tensors;
    MemoryBudget::Reservation payload_memory;
    MemoryBudget::Reservation decoded_memory;
  };

  struct Link {
    std::shared_ptr<Peer> peer;
    std::optional<uint32_t> rank;  // Empty for an observer.
    uint64_t incarnation = 0;
    std::optional<HeldPush> push = std::nullopt;
    std::optional<v1::Fetch> fetch = std::nullopt;
  };

  absl::Status Dispatch(Link& link, Request request, absl::Time now);
  absl::Status OnPush(Link& link, Request request, absl::Time now);
  absl::StatusOr<HeldPush> DecodePush(Request request);
  absl::Status OnFetch(Link& link, const v1::Fetch& fetch);
  absl::Status OnFirstWeights(Link& link, const Whole<v1::RunRequest>& message);

  void Refresh(absl::Time now);
  void FindWeightsSource();
  void AskForWeights(const Link& link);
  void CountStragglers(const RoundDecision& decision, absl::Time now);
  absl::Status CloseRound(RoundReason reason, absl::Time now);
  std::optional<std::string> SkipReason() const;
  void StartRound();
  void AnswerPush(const Link& link, const v1::Push& push);
  void AnswerFetch(Link& link);

  CoordinatorContext context_;
  std::unique_ptr<Ledger> ledger_;
  const size_t quorum_;
  std::map<const Peer*, Link> links_;
  std::vector<Link*> links_by_rank_;
  const Peer* weights_source_ = nullptr;  // Has been asked for the first weights.

  // The open round.
  std::vector<RankState> ranks_;
  size_t pushes_ = 0;
  absl::Time first_push_time_;
  struct {
    uint32_t rank = 0;
    absl::Time time;
    absl::Duration gap;  // Since the push before it.
  } last_push_;
  absl::Time straggler_deadline_;
  MemoryBudget::Reservation working_memory_;  // Only if the exchange has no layout.
};

}  // namespace gradwire::server
