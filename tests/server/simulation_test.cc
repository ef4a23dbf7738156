// Training in every mode over links that are slow, cut or black holes, while the server and the
// workers restart at random. Ranks must agree bit for bit, or get an error that names the rank and
// the round.
#include <map>
#include <memory>

#include "server/storage/store.h"
#include "tests/support/checks.h"
#include "tests/support/simulated_worker.h"

namespace gradwire::simulation {
namespace {

using server::Coordinator;
using server::Ledger;
using server::Membership;

// How often the schedules reached each path that they are for.
using Tally = std::map<std::string, uint64_t>;

struct Scenario {
  Program program;
  v1::JobPolicy policy;
  uint64_t ring_bytes = 0;
  std::vector<Fate> fates = {};
  bool faults = true;
  uint64_t generation = 1;

  bool awaits_all() const { return policy.min_workers() == 0 && policy.participation() == 1; }
  bool kills() const { return std::ranges::count(fates, Fate::kKilled) > 0; }
};

class Simulation {
 public:
  Simulation(const Scenario& scenario, uint64_t seed, server::Log& log, Tally& tally,
             SimulatedShards* shards = nullptr)
      : scenario_(scenario),
        random_(seed),
        log_(log),
        tally_(tally),
        shards_(shards),
        seats_(scenario.policy.world_size()) {
    StartServer();
    for (uint32_t rank = 0; rank < seats_.size(); ++rank) {
      Seat& seat = seats_[rank];
      seat.slowness = scenario.faults && random_.Below(4) == 0 ? 4 : 1;
      seat.worker = std::make_unique<SimulatedWorker>(
          scenario.program,
          SimulatedWorker::Hooks{
              [this, rank] { return JoinAnew(rank); },
              [this, rank](uint64_t round, std::string_view weights) {
                if (weights_by_round_.try_emplace(round, weights).first->second == weights) return;
                // The hook's weights are the user's, so others may learn of it only when they push.
                EXPECT_TRUE(scenario_.program.hooked())
                    << "rank " << rank << " differs after round " << round;
                disagreed_ = true;
              }});
    }
  }

  ~Simulation() {
    for (const Seat& seat : seats_) {
      while (!seat.worker->fiber().finished()) {
        seat.worker->Interrupt(Fate::kEnds);
        seat.worker->fiber().Resume();
      }
    }
  }

  // Returns the error with which a worker has ended, if one has.
  absl::Status Run() {
    for (int step = 0; step < 2'000'000; ++step) {
      size_t finished = 0;
      for (const Seat& seat : seats_) {
        if (!seat.worker->fiber().finished()) continue;
        ABSL_RETURN_IF_ERROR(seat.worker->error());
        ++finished;
      }
      if (finished == seats_.size()) {
        return disagreed_ ? absl::InternalError("the ranks drifted apart, and none was told")
                          : absl::OkStatus();
      }
      Step();
    }
    return absl::InternalError("the schedule is stuck");
  }

  const std::string& final_weights() const { return weights_by_round_.rbegin()->second; }
  const std::string& state_of_rank_0() const { return seats_[0].worker->final_state(); }

  void CheckNothingIsLostOrCountedTwice() {
    const size_t size = scenario_.program.size();
    for (Seat& seat : seats_) {
      if (scenario_.program.spec.stateless()) break;  // It drops a push that was not counted.
      Values sent_or_kept = seat.worker->residual();
      for (size_t i = 0; i < size; ++i)
        sent_or_kept[i] += seat.counted.empty() ? 0 : seat.counted[i];
      EXPECT_THAT(sent_or_kept, Pointwise(FloatNear(1e-2F), seat.worker->updates()))
          << "sent + residual is not the total";
    }
    const std::span<const float> residual =
        coordinator_->ledger().downlink().state().feedback[0].residual();
    Values held = residual.empty() ? Values(size) : Values(residual.begin(), residual.end());
    AddTo({size, DenseForm{View(final_weights(), DType::kFloat32), nullptr}}, 1, MutableView(held));
    means_.resize(size);
    EXPECT_THAT(held, Pointwise(FloatNear(1e-2F), means_)) << "a push was lost or counted twice";
  }

  void CountStats() const {
    for (const Seat& seat : seats_) {
      tally_["missed rounds"] += seat.worker->stats().missed_rounds;
      tally_["skipped rounds"] += seat.worker->stats().skipped_rounds;
    }
  }

 private:
  struct Seat {
    v1::Join join;
    std::optional<Membership::Ticket> ticket;
    uint64_t slowness = 1;
    std::map<uint32_t, SharedBytes> pushes;  // By digest.
    Values counted;                          // The sum of those that the server counted.
    std::unique_ptr<SimulatedWorker> worker;
  };

  v1::Join JoinAnew(uint32_t rank) {
    Seat& seat = seats_[rank];
    if (seat.ticket) membership_->Leave(*seat.ticket);
    seat.join.set_rank(rank);
    seat.join.set_generation(scenario_.generation);
    seat.join.set_incarnation(random_.Next() | 1);
    *seat.join.mutable_policy() = scenario_.policy;
    seat.ticket = membership_->Join(rank, seat.join.incarnation(), now_).value();
    return seat.join;
  }

  void StartServer() {
    coordinator_.reset();
    membership_.emplace(seats_.size(), absl::Hours(100), Membership::Origin::kRecovered);
    server::LedgerContext context = {log_, memory_, metrics_, scenario_.ring_bytes};
    context.connect = [this](const stored::v1::Placement& /*placement*/) {
      return
          [this](const std::vector<std::string>& commands) { return shards_->Command(commands); };
    };
    std::unique_ptr<Ledger> ledger = Ledger::Load(context).value();
    if (!ledger)
      ledger = Ledger::Create(context, scenario_.program.spec,
                              shards_ != nullptr ? shards_->placement() : stored::v1::Placement())
                   .value();
    coordinator_.emplace(
        server::CoordinatorContext{scenario_.policy, *membership_, limits_, memory_, metrics_},
        std::move(ledger));
  }

  void RestartServer() {
    ++tally_["server restarts"];
    if (random_.Below(3) == 0) CHECK_OK(coordinator_->ledger().Checkpoint());
    StartServer();
    for (const auto& wire : std::exchange(wires_, {}))
      wire->failure = absl::UnavailableError("restarted");
    for (Seat& seat : seats_) {
      if (seat.ticket)
        seat.ticket = membership_->Join(seat.join.rank(), seat.join.incarnation(), now_).value();
    }
  }

  // Follows the server's own account of which pushes it has counted.
  void NoteRound() {
    Ledger& ledger = coordinator_->ledger();
    if (ledger.sharded() || std::exchange(version_, ledger.version()) == ledger.version()) return;
    const size_t size = scenario_.program.size();
    if (ledger.spec().kind == ExchangeKind::kWeights) {
      const Values published = DecodeValues(*ledger.Snapshot()->payload, size);
      weights_by_round_.emplace(version_, View(published).bytes());
    }
    const auto contributors =
        static_cast<float>(ledger.ring().Find(version_)->result.contributors());
    means_.resize(size);
    for (Seat& seat : seats_) {
      const stored::v1::Mark mark = ledger.MarkOf(seat.join.rank());
      if (!seat.ticket || mark.round() != version_) continue;
      const Values pushed = DecodeValues(*seat.pushes.at(mark.digest()), size);
      seat.counted.resize(size);
      for (size_t i = 0; i < size; ++i) {
        seat.counted[i] += pushed[i];
        means_[i] += pushed[i] / contributors;
      }
    }
  }

  void DeliverToServer() {
    if (wires_.empty()) return;
    const std::shared_ptr<Wire> wire = wires_[random_.Below(wires_.size())];
    if (wire->up.empty() || wire->swallows || !wire->failure.ok()) {
      // The end of a black hole reaches the server late, if ever.
      if (!wire->abandoned || (wire->swallows && random_.Below(50) > 0)) return;
      coordinator_->Detach(wire.get(), now_);
      std::erase(wires_, wire);
      return;
    }
    const v1::RunRequest chunk = std::move(wire->up.front());
    wire->up.pop_front();
    tally_["resumed uploads"] += chunk.offset() > 0 ? 1 : 0;
    tally_["inquiries"] += chunk.push().inquiry() ? 1 : 0;
    if (chunk.has_open()) {
      coordinator_->Attach(wire, chunk.open(), now_);
    } else {
      CHECK_OK(coordinator_->Handle(wire.get(), chunk, now_));
    }
  }

  void MoveChunk(Seat& seat, SimulatedTransport& transport, bool up) {
    if (!transport.active() || random_.Below(seat.slowness) > 0) return;
    if (transport.awaits_slices()) return transport.MoveSlices(*shards_, now_);
    if (up) {
      if (const auto& push = transport.client().push(); push && push->payload)
        seat.pushes[push->head.digest()] = push->payload;
      if (std::shared_ptr<Wire> wire = transport.SendChunk(now_)) wires_.push_back(std::move(wire));
      return;
    }
    if (transport.wire() && !transport.wire()->down.empty()) {
      const v1::RunResponse& chunk = transport.wire()->down.front();
      tally_["resumed downloads"] += chunk.offset() > 0 ? 1 : 0;
      tally_["snapshots"] += chunk.snapshot().version() > 0 ? 1 : 0;
      tally_["rebases"] += chunk.has_rebase() ? 1 : 0;
    }
    transport.ReceiveChunk(now_);
  }

  void Disturb(SimulatedWorker& worker, SimulatedTransport& transport) {
    const uint64_t fault = random_.Below(20);
    if (shards_ != nullptr && fault < 3) {
      shards_->KillOne();
    } else if (fault < 10) {
      if (transport.wire())
        transport.wire()->up.resize(random_.Below(transport.wire()->up.size() + 1));
      transport.Drop(true);
    } else if (fault < 12) {
      if (transport.wire()) transport.wire()->swallows = true;
      ++tally_["black holes"];
    } else if (fault < 18) {
      tally_["interrupted waits"] += transport.blocked() ? 1 : 0;
      worker.Interrupt(scenario_.fates[random_.Below(scenario_.fates.size())]);
    } else {
      RestartServer();
    }
  }

  void Step() {
    Seat& seat = seats_[random_.Below(seats_.size())];
    SimulatedWorker& worker = *seat.worker;
    SimulatedTransport* const transport = worker.transport();
    const uint64_t event = random_.Below(1000);
    if (event < 300) {
      DeliverToServer();
    } else if (event < 350) {
      now_ += absl::Milliseconds(random_.Below(400));
      CHECK_OK(coordinator_->Poll(now_));
    } else if (event < 450 || transport == nullptr) {
      if (!worker.fiber().finished() && !(transport != nullptr && transport->blocked()))
        worker.fiber().Resume();
    } else if (event < 985) {
      MoveChunk(seat, *transport, /*up=*/event < 650);
    } else if (scenario_.faults) {
      Disturb(worker, *transport);
    }
    NoteRound();
  }

  const Scenario& scenario_;
  SeededRandom random_;
  server::Log& log_;
  Tally& tally_;
  SimulatedShards* const shards_;
  absl::Time now_ = absl::UnixEpoch();
  server::Limits limits_;
  server::MemoryBudget memory_{1 << 30};
  server::JobMetrics metrics_{"simulated"};
  std::optional<Membership> membership_;
  std::optional<Coordinator> coordinator_;
  std::vector<std::shared_ptr<Wire>> wires_;
  uint64_t version_ = 0;
  bool disagreed_ = false;
  std::map<uint64_t, std::string> weights_by_round_;
  Values means_;  // The sum of each round's mean.
  std::vector<Seat> seats_;
};

Scenario DrawScenario(SeededRandom& random) {
  const auto one_in = [&](uint64_t count) { return random.Below(count) == 0; };
  Scenario scenario;
  Program& program = scenario.program;
  // The larger takes several chunks.
  program.spec = {one_in(4) ? ExchangeKind::kReduce : ExchangeKind::kWeights,
                  LayoutOf({one_in(5) ? 2600U : 24U})};
  program.spec.recipe.uplink =
      one_in(4) ? Dense() : Compressor{.method = Method::kDgc, .density = 0.2};
  program.spec.recipe.downlink = one_in(2) ? Dense() : Stc(0.2);
  scenario.ring_bytes = one_in(2) ? 0 : 1 << 20;

  v1::JobPolicy& policy = scenario.policy;
  policy.set_world_size(static_cast<uint32_t>(2 + random.Below(3)));
  policy.set_straggler_seconds(1);
  policy.set_participation(!program.hooked() && one_in(6) ? 0.5 : 1);
  program.training.overlap = !program.hooked() && policy.participation() == 1 && one_in(2);
  // With overlap, a rank that lags pushes once more after the others have finished.
  const bool any_one = program.training.overlap || policy.participation() < 1;
  if (policy.participation() < 1 || one_in(3)) {
    policy.set_min_workers(
        static_cast<uint32_t>(any_one ? 1 : 1 + random.Below(policy.world_size() - 1)));
  }
  program.scaled = scenario.awaits_all() && one_in(3);
  if (!program.hooked() && !program.scaled && one_in(2)) program.training.local_steps = 3;

  scenario.fates = {Fate::kStopped};
  if (one_in(2)) scenario.fates.push_back(Fate::kGoesOn);
  if (one_in(3)) scenario.fates.push_back(Fate::kKilled);
  return scenario;
}

class Simulations : public testing::Test {
 protected:
  Simulations() {
    stored::v1::Job job;
    job.set_generation(1);
    CHECK_OK(store_->Accept());
    CHECK_OK(store_->WriteJob(job));
    kept_open_ = NewLog();
  }

  std::unique_ptr<server::Log> NewLog() {
    return store_->OpenLog(1, server::LogKind::kExchange, std::to_string(++logs_)).value();
  }

  // The final weights and rank 0's state.
  std::pair<std::string, std::string> RunUndisturbed(Scenario scenario) {
    scenario.faults = false;
    Tally unused;
    const auto log = NewLog();
    Simulation calm(scenario, 0, *log, unused);
    CHECK_OK(calm.Run());
    return {calm.final_weights(), calm.state_of_rank_0()};
  }

  void RunOne(uint64_t seed) {
    SeededRandom random(seed, 1);
    Scenario scenario = DrawScenario(random);
    const bool new_job =
        scenario.awaits_all() && !scenario.program.hooked() && random.Below(3) == 0;
    if (new_job) {
      scenario.program.carried_over = RunUndisturbed(scenario).second;
      scenario.generation = 2;
    }
    const auto log = NewLog();
    Simulation simulation(scenario, seed, *log, tally_);
    const absl::Status error = simulation.Run();
    simulation.CountStats();
    if (!error.ok()) {
      ++tally_["errors"];
      // Only a rank that falls behind can fail: on a slow link, or with the hook, beyond the ring
      // or without its state.
      EXPECT_TRUE(!scenario.awaits_all() || (scenario.program.hooked() && scenario.kills()))
          << error;
      EXPECT_THAT(
          std::string(error.message()),
          testing::ContainsRegex("rank [0-9] (is .* behind|cannot catch up|differ).* round [0-9]"));
      return;
    }
    if (new_job || scenario.kills()) return;
    simulation.CheckNothingIsLostOrCountedTwice();
    // Sync finishes a round that overlap would have left running, and so changes what follows.
    if (!scenario.awaits_all() || (scenario.program.training.overlap && scenario.fates.size() > 1))
      return;
    ++tally_["exact repeats"];
    EXPECT_TRUE(simulation.final_weights() == RunUndisturbed(scenario).first)
        << "the faults changed the result";
  }

  const ScratchFolder folder_;
  const std::unique_ptr<server::Store> store_ =
      server::Store::Open(folder_.path(), server::Durability::kProcess).value();
  std::unique_ptr<server::Log> kept_open_;
  int logs_ = 0;
  Tally tally_;
};

TEST_F(Simulations, RanksAgreeBitForBitOrGetAnErrorThatNamesTheRankAndTheRound) {
  for (uint64_t seed = 0; seed < 1200 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    RunOne(seed);
  }
  ASSERT_FALSE(HasFailure());
  for (const char* path : {"missed rounds", "skipped rounds", "snapshots", "resumed uploads",
                           "resumed downloads", "inquiries", "rebases", "black holes",
                           "interrupted waits", "server restarts", "exact repeats"}) {
    EXPECT_GT(tally_[path], 100) << path;
  }
  EXPECT_THAT(tally_["errors"], testing::AllOf(testing::Gt(10), testing::Lt(150)));
}

TEST_F(Simulations, AutoWithARatioEndsWithTheSameBitsWhateverIsStoppedOrKilled) {
  for (uint64_t seed = 0; seed < 30 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Scenario scenario = {.ring_bytes = 1 << 20,
                         .fates = {Fate::kKilled, Fate::kStopped, Fate::kGoesOn}};
    scenario.program.spec = {ExchangeKind::kWeights, LayoutOf({2600}),
                             AutoRecipe(seed % 2 == 0 ? Rule::kAutoSgd : Rule::kAutoAdaptive)};
    scenario.program.training = {.local_steps = static_cast<int>(1 + seed % 3), .recipe = Auto{30}};
    scenario.policy.set_world_size(static_cast<uint32_t>(2 + seed % 5 / 3));
    scenario.policy.set_participation(1);
    const auto log = NewLog();
    Simulation simulation(scenario, seed, *log, tally_);
    ASSERT_EQ(simulation.Run(), absl::OkStatus());
    EXPECT_TRUE(simulation.final_weights() == RunUndisturbed(scenario).first)
        << "the faults changed the result";
  }
  for (const char* path : {"inquiries", "black holes", "interrupted waits", "server restarts"})
    EXPECT_GT(tally_[path], 100) << path;
}

TEST_F(Simulations, ShardsEndWithTheBitsOfOneServerWhicheverIsKilled) {
  for (uint64_t seed = 0; seed < 80 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    SeededRandom random(seed, 1);
    Scenario scenario = DrawScenario(random);
    scenario.program.spec.layout = LayoutOf({4200});
    scenario.fates = {Fate::kGoesOn};
    SimulatedShards shards(2 + seed % 3, [this] { return NewLog(); }, scenario.ring_bytes, seed);
    const auto log = NewLog();
    Simulation simulation(scenario, seed, *log, tally_, &shards);
    shards.StartKilling();
    const absl::Status error = simulation.Run();
    simulation.CountStats();
    tally_["shard kills"] += shards.kills();
    if (scenario.awaits_all()) {
      ASSERT_EQ(error, absl::OkStatus());
      if (scenario.program.training.overlap) continue;
      ++tally_["exact repeats"];
      EXPECT_TRUE(simulation.final_weights() == RunUndisturbed(scenario).first);
    } else if (!error.ok()) {
      EXPECT_THAT(
          std::string(error.message()),
          testing::ContainsRegex("rank [0-9] (is .* behind|cannot catch up).* round [0-9]"));
    }
  }
  for (const char* path :
       {"shard kills", "server restarts", "missed rounds", "snapshots", "exact repeats"})
    EXPECT_GT(tally_[path], 15) << path;
}

}  // namespace
}  // namespace gradwire::simulation
