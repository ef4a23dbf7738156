// The server's side of the exchange protocol, as a state machine that knows nothing of gRPC. It
// takes chunks and the time, and hands whole replies to peers. Who counts in a round, how pushes
// combine and how a worker catches up are each another class's business.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/base/clock.h"
#include "server/exchange/aggregator.h"
#include "server/exchange/catch_up.h"
#include "server/exchange/pace_keeper.h"
#include "server/exchange/round_policy.h"
#include "server/exchange/runs.h"
#include "server/exchange/uploads.h"

namespace gradwire::server {

// What a coordinator works with. The references outlive the coordinator.
struct CoordinatorContext {
  v1::JobPolicy policy;
  Membership& membership;
  const Limits& limits;
  MemoryBudget& memory;
  JobMetrics& metrics;
  std::string name = "";    // Of the exchange.
  uint64_t generation = 0;  // Of its job.
  Runs* runs = nullptr;     // Hears who pushes and finishes.
  uint32_t run = 0;
  Clock clock = SteadyNow;  // For the time that closing a round takes.
};

// A bad request fails its own peer and changes nothing. A returned error is the log's: the caller
// must then FailAll and drop the coordinator. Not thread-safe.
class Coordinator {
 public:
  Coordinator(CoordinatorContext context, std::unique_ptr<Ledger> ledger);

  // Requires an Open whose spec the caller has compared with the ledger's.
  void Attach(const std::shared_ptr<Peer>& peer, const v1::Open& open, absl::Time now);
  absl::Status Handle(const Peer* peer, v1::RunRequest chunk, absl::Time now);
  // An error of code kInternal is the log's, and any other the request's. Poll should follow.
  absl::StatusOr<v1::SupplyResponse> Supply(const v1::SupplyRequest& request, absl::Time now);
  // Forgets the peer, and takes any push of it out of the open round. Its bytes are kept, for a
  // worker that comes back and names them.
  void Detach(const Peer* peer, absl::Time now);
  // Acts on the passing of time and on changes of membership.
  absl::Status Poll(absl::Time now);
  absl::Status Readmit(uint32_t rank);
  void FailAll(const absl::Status& status);

  bool has_peers() const { return !streams_.empty(); }
  bool has_observers() const;
  Ledger& ledger() { return *ledger_; }
  // Fills in the version and who is awaited, as of the last Poll.
  void Describe(absl::Time now, v1::ExchangeInfo& info) const;

 private:
  struct Stream {
    std::shared_ptr<Peer> peer;
    std::optional<uint32_t> rank;  // Empty for an observer.
    uint64_t incarnation = 0;
    uint64_t attempt = 0;
    uint64_t fingerprint = 0;
    float weights_norm = 0;
    v1::Partial partial = {};
    // The request that waits for its answer, unless that is a push.
    std::optional<v1::Fetch> fetch = std::nullopt;
    bool ready = false;
    absl::Time fetched_time = absl::InfinitePast();
    // Of its Waiting messages: how often, and the time and the version as of the last.
    absl::Duration waiting_interval = absl::InfiniteDuration();
    absl::Time told_time = absl::InfinitePast();
    uint64_t told_version = 0;

    CatchUp::Reader reader() const { return {!rank, rank ? *rank : incarnation}; }
  };

  // Those who hold up a request.
  struct Awaited {
    std::vector<uint32_t> ranks;
    std::string text;
    Membership::Activity activity;
    bool waits_elsewhere = false;
  };

  // Takes in any change of the job's ranks.
  void Refresh(absl::Time now);
  void ShowGuardRecord(uint32_t rank) const;

  absl::Status Receive(Stream& stream, v1::RunRequest chunk, absl::Time now);
  absl::Status OnPush(Stream& stream, Whole<v1::RunRequest> request, absl::Time now);
  absl::Status CheckBase(uint32_t rank, const v1::Push& push) const;
  absl::Status OnFetch(Stream& stream, const v1::Fetch& fetch);
  absl::Status SendKeptRound(Stream& stream, uint64_t round);
  absl::Status OnReady(Stream& stream, const v1::Ready& ready);

  void Send(Stream& stream, Reply reply);
  void Dismiss(Stream& stream, const absl::Status& status, absl::Time now);
  void WithdrawPush(uint32_t rank);
  bool HasPush(const Stream& stream) const {
    return stream.rank && aggregator_.pushes().contains(*stream.rank);
  }
  static absl::Status ModelDiffers(uint32_t rank, std::string_view others, uint64_t round);

  // In coordinator_rounds.cc. The first two are for an exchange on shards.
  absl::Status ScreenPushes(absl::Time now);
  void DismissPushes(const absl::Status& status, absl::Time now);
  absl::Status CloseRoundIfDue(absl::Time now);
  // `held` is how long the push has waited for its round.
  void AnswerPush(Stream& stream, const v1::Push& push, absl::Duration held = absl::ZeroDuration());
  void AnswerFetch(Stream& stream, absl::Time now);
  void AnswerReady(bool skip);
  // Whether it is an export's, which waits for a round that brings the buffers up to date.
  bool AwaitsBuffers(const Stream& stream, absl::Time now) const;

  // In coordinator_first_weights.cc.
  Stream* ChooseWeightsSource(absl::Time now) const;
  absl::Status FindWeightsSource(absl::Time now);
  void AskForWeights(Stream& stream);
  absl::Status OnFirstWeights(Stream& stream, std::string_view payload);
  void RebaseAll();
  bool StartsFromReplacedWeights(const v1::Push& push) const;
  void Rebase(Stream& stream);
  bool RoundAwaitsSupply() const;

  // In coordinator_waiting.cc.
  Awaited WhoIsAwaited(bool by_ready, absl::Time now) const;
  std::string DescribeSupply(absl::Time now) const;
  void TellWaiting(absl::Time now);

  CoordinatorContext context_;
  std::unique_ptr<Ledger> ledger_;
  RoundPolicy policy_;
  Aggregator aggregator_;
  PaceKeeper pace_;
  CatchUp catch_up_;
  Uploads uploads_;

  std::map<const Peer*, Stream> streams_;
  std::vector<Stream*> streams_by_rank_;
  std::map<uint32_t, absl::Time> detached_;  // Ranks that have left an upload behind, and when.
  size_t ready_streams_ = 0;
  Stream* weights_source_ = nullptr;  // Has been asked for the first weights.
  uint32_t promiser_ = 0;             // The rank that has promised them instead.
  absl::Time last_piece_time_ = absl::InfinitePast();
  absl::Time last_round_time_ = absl::InfinitePast();
};

}  // namespace gradwire::server
