// The real state machines of both ends and the real store, joined by a network that drops,
// duplicates and delays, while server and workers restart at random.
#include <deque>
#include <map>
#include <memory>

#include "common/base/random.h"
#include "server/exchange/coordinator.h"
#include "tests/support/checks.h"
#include "tests/support/tensors.h"
#include "worker/client/exchange/participant.h"

namespace gradwire::server {
namespace {

constexpr size_t kSimulatedSize = 24;
constexpr uint64_t kSimulatedRounds = 8;

struct Connection : Peer {
  void Send(Reply reply) override { down.push_back(std::move(reply.message)); }
  void Fail(const absl::Status& status) override { failure = status; }

  std::deque<Whole<v1::RunRequest>> up;
  std::deque<Whole<v1::RunResponse>> down;
  absl::Status failure;
  bool abandoned = false;   // By the worker. What it had sent may still arrive.
  bool duplicated = false;  // Which no real stream does, so either end may refuse it.
};

struct SimulatedWorker {
  v1::Join join;
  Membership::Ticket ticket = {};
  std::unique_ptr<client::Participant> participant;
  std::shared_ptr<Connection> connection;
  Values model = Values(kSimulatedSize);
  Values in_flight;                        // What the unfinished push holds.
  Values unsent = Values(kSimulatedSize);  // All updates, less what was counted.
  bool has_turn = false;
};

struct Tally {
  uint64_t counted = 0, missed = 0, skipped = 0, snapshots = 0, resent = 0, restarts = 0;
};

class Simulation {
 public:
  Simulation(uint64_t seed, Store& store, Tally& tally)
      : random_(seed), store_(store), tally_(tally), workers_(2 + random_.Below(3)) {
    job_.set_name("simulated");
    job_.set_generation(seed + 1);
    v1::JobPolicy& policy = *job_.mutable_policy();
    policy.set_world_size(static_cast<uint32_t>(workers_.size()));
    policy.set_participation(random_.Below(4) == 0 ? 0.5 : 1);
    policy.set_min_workers(
        policy.participation() < 1 ? 1 : static_cast<uint32_t>(1 + random_.Below(workers_.size())));
    policy.set_straggler_seconds(1);
    CHECK_OK(store.WriteJob(job_));
    const Compressor sparse = {.method = Method::kDgc, .density = 0.2};
    spec_.recipe.uplink = random_.Below(4) == 0 ? Dense() : sparse;
    spec_.recipe.downlink = random_.Below(2) == 0 ? Dense() : Stc(0.2);
    limits_.max_ring_bytes = random_.Below(2) == 0 ? 0 : 1 << 20;
    StartServer();
    for (uint32_t rank = 0; rank < workers_.size(); ++rank) {
      workers_[rank].join.set_rank(rank);
      workers_[rank].join.set_generation(job_.generation());
      *workers_[rank].join.mutable_policy() = policy;
      StartWorker(workers_[rank]);
    }
  }

  void Run() {
    for (int step = 0; !Finished(); ++step) {
      ASSERT_LT(step, 200'000) << "the schedule is stuck";
      ASSERT_NO_FATAL_FAILURE(Step());
    }
    Check();
  }

 private:
  void StartServer() {
    coordinator_.reset();
    membership_.emplace(workers_.size(), absl::Hours(1), Membership::Origin::kRecovered);
    const LedgerContext context = {
        {job_.generation(), "model"}, store_, memory_, metrics_, limits_.max_ring_bytes};
    std::unique_ptr<Ledger> ledger = Ledger::Load(context).value();
    if (!ledger) ledger = Ledger::Create(context, spec_).value();
    coordinator_.emplace(
        CoordinatorContext{job_.policy(), *membership_, limits_, memory_, metrics_},
        std::move(ledger));
  }

  void RestartServer() {
    ++tally_.restarts;
    if (random_.Below(3) == 0) CHECK_OK(coordinator_->ledger().Checkpoint());
    StartServer();
    connections_.clear();
    for (SimulatedWorker& worker : workers_) {
      worker.ticket =
          membership_->Join(worker.join.rank(), worker.join.incarnation(), now_).value();
      Reconnect(worker);
    }
  }

  void StartWorker(SimulatedWorker& worker) {
    const std::string state = worker.participant ? worker.participant->SaveState() : "";
    if (worker.participant) membership_->Leave(worker.ticket);
    worker.join.set_incarnation(random_.Next() | 1);
    worker.ticket = membership_->Join(worker.join.rank(), worker.join.incarnation(), now_).value();
    worker.participant = std::make_unique<client::Participant>(worker.join, "model", spec_, meter_);
    if (!state.empty()) CHECK_OK(worker.participant->LoadState(state, OtherJob::kRefuse));
    // Only rank 0's first weights, which are zero, may reach the server.
    worker.model.assign(kSimulatedSize, static_cast<float>(worker.join.rank()));
    CHECK_OK(worker.participant->Sync(std::array{MutableView(worker.model)}));
    worker.has_turn = false;
    Reconnect(worker);
  }

  void Reconnect(SimulatedWorker& worker) {
    if (worker.connection) worker.connection->abandoned = true;
    const bool was_pushing = worker.participant->pushing();
    worker.participant->Disconnect();
    if (worker.participant->pushing()) {
      ++tally_.resent;
    } else if (was_pushing) {
      Settle(worker);
    }
    worker.connection = connections_.emplace_back(std::make_shared<Connection>());
  }

  void DeliverToServer(const std::shared_ptr<Connection>& connection) {
    if (connection->up.empty() || !connection->failure.ok()) {
      if (!connection->abandoned) return;
      coordinator_->Detach(connection.get());
      std::erase(connections_, connection);
      return;
    }
    const Whole<v1::RunRequest> request = connection->up.front();
    const bool duplicate = request.head.has_push() && random_.Below(30) == 0;
    connection->duplicated |= duplicate;
    if (!duplicate) connection->up.pop_front();
    if (request.head.has_open()) {
      coordinator_->Attach(connection, request.head.open());
    } else {
      CHECK_OK(coordinator_->Handle(connection.get(), {request}, now_));
    }
  }

  void DeliverToWorker(SimulatedWorker& worker) {
    Connection& connection = *worker.connection;
    if (connection.down.empty()) {
      if (connection.failure.ok()) return;
      // A delayed Open of an abandoned connection displaces the present one.
      if (!connection.duplicated)
        ASSERT_THAT(connection.failure, FailsWith("opened the exchange again"));
      return Reconnect(worker);
    }
    const Whole<v1::RunResponse> response = std::move(connection.down.front());
    connection.down.pop_front();
    tally_.snapshots += response.head.snapshot().version() > 0 ? 1 : 0;
    worker.participant->Preview(response.head);
    if (random_.Below(50) == 0) return Reconnect(worker);  // In the middle of the payload.
    const bool was_pushing = worker.participant->pushing();
    if (const absl::Status status = worker.participant->Handle(response); !status.ok()) {
      ASSERT_TRUE(connection.duplicated) << status;
      ASSERT_THAT(status, FailsWith("out of turn"));
      return Reconnect(worker);
    }
    if (was_pushing && !worker.participant->pushing()) Settle(worker);
  }

  void Settle(SimulatedWorker& worker) {
    const RoundOutcome& outcome = worker.participant->outcome();
    ++(outcome.counted ? tally_.counted : outcome.skip_reason ? tally_.skipped : tally_.missed);
    if (!outcome.counted) return;
    counted_[outcome.round].push_back(worker.in_flight);
    if (outcome.contributors > 0) contributors_[outcome.round] = outcome.contributors;
    for (size_t i = 0; i < kSimulatedSize; ++i) worker.unsent[i] -= worker.in_flight[i];
  }

  void Train(SimulatedWorker& worker) {
    client::Participant& participant = *worker.participant;
    if (!std::exchange(worker.has_turn, !worker.has_turn)) {
      CHECK_OK(participant.AwaitTurn(kSimulatedRounds));
    } else if (random_.Below(25) == 0) {
      CHECK_OK(participant.Skip("overflow"));
    } else {
      participant.weights().value().CopyTo(std::array{MutableView(worker.model)});
      for (size_t i = 0; i < kSimulatedSize; ++i) {
        const float before = worker.model[i];
        worker.model[i] += static_cast<float>(random_.Below(19)) - 9;
        worker.unsent[i] += worker.model[i] - before;
      }
      CHECK_OK(participant.Push(std::array{Slot{MutableView(worker.model)}}, {}));
    }
  }

  void Act(SimulatedWorker& worker) {
    if (worker.participant->done() && worker.participant->version() < kSimulatedRounds)
      Train(worker);
    if (std::optional<Whole<v1::RunRequest>> request = worker.participant->NextRequest()) {
      if (request->head.has_push() && !request->bytes().empty()) {
        worker.in_flight = DecodeValues(request->bytes(), kSimulatedSize);
      }
      worker.connection->up.push_back(*std::move(request));
    }
  }

  void Step() {
    SimulatedWorker& worker = workers_[random_.Below(workers_.size())];
    const uint64_t event = random_.Below(1000);
    if (event < 300) {
      Act(worker);
    } else if (event < 620) {
      DeliverToServer(std::shared_ptr(connections_[random_.Below(connections_.size())]));
    } else if (event < 920) {
      DeliverToWorker(worker);
    } else if (event < 978) {
      now_ += absl::Milliseconds(random_.Below(800));
      CHECK_OK(coordinator_->Poll(now_));
    } else if (event < 992) {
      Reconnect(worker);
    } else if (event < 997) {
      StartWorker(worker);
    } else {
      RestartServer();
    }
  }

  bool Finished() const {
    return std::ranges::all_of(workers_, [](const SimulatedWorker& worker) {
      return worker.participant->done() && worker.participant->version() >= kSimulatedRounds;
    });
  }

  static Values OrZeros(std::span<const float> residual) {
    return residual.empty() ? Values(kSimulatedSize) : Values(residual.begin(), residual.end());
  }

  void Check() {
    const SharedBytes published = coordinator_->ledger().Snapshot();
    for (const SimulatedWorker& worker : workers_) {
      EXPECT_EQ(worker.participant->weights().value().Encode(), *published) << "workers disagree";
      EXPECT_THAT(OrZeros(worker.participant->uplink().state().feedback[0].residual()),
                  Pointwise(FloatNear(1e-3F), worker.unsent))
          << "sent + residual is not the total";
    }
    // The server holds the means of exactly those pushes that their workers were told had counted.
    Values expected(kSimulatedSize);
    for (const auto& [round, pushes] : counted_) {
      if (contributors_.contains(round)) EXPECT_EQ(contributors_[round], pushes.size());
      for (const Values& push : pushes) {
        for (size_t i = 0; i < kSimulatedSize; ++i)
          expected[i] += push[i] / static_cast<float>(pushes.size());
      }
    }
    Values held = OrZeros(coordinator_->ledger().downlink().state().feedback[0].residual());
    AddTo(DecodePayload(published, spec_.layout).value()[0], 1, MutableView(held));
    EXPECT_THAT(held, Pointwise(FloatNear(1e-3F), expected)) << "a push was lost or counted twice";
  }

  SeededRandom random_;
  Store& store_;
  Tally& tally_;
  absl::Time now_ = absl::UnixEpoch();
  stored::v1::Job job_;
  ExchangeSpec spec_ = {ExchangeKind::kWeights, LayoutOf({kSimulatedSize})};
  Limits limits_;
  MemoryBudget memory_{1 << 30};
  JobMetrics metrics_{"simulated"};
  client::Meter meter_;
  std::optional<Membership> membership_;
  std::optional<Coordinator> coordinator_;
  std::vector<SimulatedWorker> workers_;
  std::vector<std::shared_ptr<Connection>> connections_;
  std::map<uint64_t, std::vector<Values>> counted_;
  std::map<uint64_t, int> contributors_;
};

TEST(Simulation, NoPushIsLostOrCountedTwiceAndAllWorkersAgree) {
  const ScratchFolder folder;
  const auto store = Store::Open(folder.path(), Durability::kProcess).value();
  Tally tally;
  for (uint64_t seed = 0; seed < 1000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Simulation(seed, *store, tally).Run();
  }
  // The schedules did reach the paths that they are for.
  EXPECT_THAT((std::array{tally.counted, tally.missed, tally.skipped, tally.snapshots, tally.resent,
                          tally.restarts}),
              testing::Each(testing::Gt(200)));
}

}  // namespace
}  // namespace gradwire::server
