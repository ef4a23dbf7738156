#include "server/exchange/ledger.h"

#include "server/exchange/catch_up.h"
#include "tests/support/checks.h"
#include "tests/support/tensors.h"

namespace gradwire::server {
namespace {

// A log in memory, whose writes can be made to fail.
class FailingLog : public Log {
 public:
  bool failing = false;

  bool durable() const override { return true; }
  absl::Status Append(uint64_t number, Parts entry) override {
    if (failing) return absl::InternalError("the disk is full");
    entries_[number].assign(entry.begin(), entry.end());
    return absl::OkStatus();
  }
  absl::Status Replace(Parts checkpoint) override {
    if (!failing) entries_.clear();
    return Append(0, checkpoint);
  }
  absl::Status Compact(Parts checkpoint, std::span<const uint64_t> spent) override {
    for (uint64_t number : failing ? spent.first(0) : spent) entries_.erase(number);
    return Append(0, checkpoint);
  }
  absl::Status Read(absl::FunctionRef<absl::Status(uint64_t, Parts)> visit) override {
    for (const auto& [number, parts] : entries_) {
      ABSL_RETURN_IF_ERROR(
          visit(number, std::vector<std::string_view>(parts.begin(), parts.end())));
    }
    return absl::OkStatus();
  }
  absl::StatusOr<uint64_t> LargestEntryBytes() override { return 0; }

 private:
  std::map<uint64_t, std::vector<std::string>> entries_;
};

class LedgerTest : public testing::Test {
 protected:
  // With 1,000 weights that are all `first`.
  std::unique_ptr<Ledger> Create(const Recipe& recipe = {}, DType dtype = DType::kFloat32,
                                 float first = 1) {
    auto ledger =
        Ledger::Create(context_, {ExchangeKind::kWeights, {{"t", {1000}, dtype}}, recipe}).value();
    CHECK_OK(ledger->SetFirstWeights(PayloadOf(Values(1000, first), Dense())));
    return ledger;
  }

  static absl::Status Publish(Ledger& ledger, const Values& update,
                              const Compressor& compressor = Dense()) {
    return ledger.Publish({{CompressOnce(View(update), compressor).value()}});
  }

  static Values WeightsOf(Ledger& ledger) {
    return DecodeValues(*ledger.Snapshot()->payload, 1000);
  }

  FailingLog log_;
  MemoryBudget memory_{1 << 20};
  JobMetrics metrics_{"test"};
  const LedgerContext context_ = {log_, memory_, metrics_, /*max_ring_bytes=*/0};
};

TEST_F(LedgerTest, SnapshotsThatSlowWorkersHoldStayWithinTheMemoryBudget) {
  // The ledger takes three times its 4 kB of weights.
  const auto others = memory_.Reserve((1 << 20) - 18'000).value();
  const auto ledger = Create();
  std::vector<SharedBytes> held;
  const auto snapshot = [&] { return ledger->Snapshot().value_or(WeightsSnapshot{}).payload; };
  for (int round = 0; round < 3; ++round) {
    held.push_back(snapshot());
    EXPECT_EQ(snapshot(), held.back()) << "workers share a round's snapshot";
    ASSERT_OK(Publish(*ledger, Values(1000, 1)));
  }
  EXPECT_THAT(held, ElementsAre(testing::NotNull(), testing::NotNull(), nullptr));
  held.clear();
  EXPECT_EQ(WeightsOf(*ledger), Values(1000, 4));
}

TEST_F(LedgerTest, ARoundThatCannotBeStoredLeavesNoTraceInTheLog) {
  auto ledger = Create({.downlink = Stc(0.1), .outer_momentum = 0.5});
  ASSERT_OK(Publish(*ledger, Gaussian(1000, 0)));
  const Values stored = WeightsOf(*ledger);
  log_.failing = true;
  EXPECT_THAT(Publish(*ledger, Gaussian(1000, 1)), FailsWith("the disk is full"));
  EXPECT_THAT(ledger->Checkpoint(), FailsWith("the disk is full"));
  const Values wanted = WeightsOf(*ledger);
  log_.failing = false;
  ledger = Ledger::Load(context_).value();
  EXPECT_EQ(WeightsOf(*ledger), stored);
  ASSERT_OK(Publish(*ledger, Gaussian(1000, 1)));
  EXPECT_EQ(WeightsOf(*ledger), wanted);
}

TEST_F(LedgerTest, NoOuterStepCarriesAWeightBeyondItsType) {
  for (const Compressor& downlink : {Dense(), Stc(0.5), Compressor{.method = Method::kDgc}}) {
    auto ledger = Create({.downlink = downlink, .outer_rate = 100}, DType::kFloat16, 60'000);
    Values update(1000, 30);
    std::fill_n(update.begin(), 250, -30.0F);
    for (int round = 0; round < 6; ++round) ASSERT_OK(Publish(*ledger, update));
    const Values weights = WeightsOf(*ledger);
    EXPECT_LE(Peak(View(weights)), 65504);
    EXPECT_LT(weights[0], 55'000) << "the other weights go on";
    const auto recovered = Ledger::Load(context_).value();
    for (Ledger* each : {ledger.get(), recovered.get()}) ASSERT_OK(Publish(*each, update));
    EXPECT_EQ(WeightsOf(*recovered), WeightsOf(*ledger));
  }
}

TEST_F(LedgerTest, ASnapshotAndTheResultsSinceOutlastTheRingUntilTheyAreTwiceItsSize) {
  const auto ledger = Create();
  CatchUp catch_up(*ledger, memory_);
  const absl::Time now = absl::UnixEpoch();
  const auto advance = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      CHECK_OK(Publish(*ledger, Gaussian(1000, round), Stc(0.01)));
      catch_up.KeepLatest();
    }
  };
  v1::Fetch fetch;
  fetch.set_needs_snapshot(true);
  v1::Partial partial;
  partial.set_digest(catch_up.Answer({false, 1}, fetch, {}, now)[0].digest);
  partial.set_bytes(1);
  advance(10);
  EXPECT_EQ(catch_up.Answer({false, 1}, fetch, partial, now)[0].digest, partial.digest());
  EXPECT_EQ(catch_up.Answer({false, 1}, {}, {}, now).size(), 11);
  const uint64_t used = memory_.used_bytes();
  advance(200);
  EXPECT_LT(memory_.used_bytes(), used);
  EXPECT_EQ(catch_up.Answer({false, 1}, {}, {}, now)[0].message.head.snapshot().version(), 210);
  advance(2);
  ASSERT_NE(catch_up.Find(211), nullptr);
  catch_up.Expire(now + 2 * kTransferRetention);
  EXPECT_EQ(catch_up.Find(211), nullptr);
}

}  // namespace
}  // namespace gradwire::server
