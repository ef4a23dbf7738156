#include "server/ledger/local_ledger.h"

#include "common/formats/archive.h"
#include "common/round/aggregation.h"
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
  absl::Status Erase() override {
    if (failing) return absl::InternalError("the disk is full");
    entries_.clear();
    return absl::OkStatus();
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

std::unique_ptr<Ledger> Start(const LedgerContext& context, ExchangeSpec spec) {
  auto ledger = LocalLedger::Make(context, std::move(spec)).value();
  CHECK_OK(ledger->Start());
  return ledger;
}

class LedgerTest : public testing::Test {
 protected:
  // With 1,000 weights that are all `first`.
  std::unique_ptr<Ledger> Create(const Recipe& recipe = {}, DType dtype = DType::kFloat32,
                                 float first = 1) {
    auto ledger = Start(context_, {ExchangeKind::kWeights, {{"t", {1000}, dtype}}, recipe});
    CHECK_OK(ledger->SetFirstWeights(PayloadOf(Values(1000, first), Dense()), 0));
    return ledger;
  }

  static absl::Status Publish(Ledger& ledger, const Values& update,
                              const Compressor& compressor = Dense()) {
    return ledger.Publish({{CompressOnce(View(update), compressor).value()}});
  }

  static Values WeightsOf(Ledger& ledger) {
    return DecodeValues(*ledger.Snapshot().value()->payload, 1000);
  }

  FailingLog log_;
  MemoryBudget memory_{1 << 20};
  JobMetrics metrics_{"test"};
  const LedgerContext context_ = {log_, memory_, metrics_, /*max_ring_bytes=*/0};
};

class PromiseTest : public LedgerTest {
 protected:
  PromiseTest() {
    CHECK_OK(ledger_->Promise(versions_[0].Checksum(), versions_[0].BaseChecksum()));
  }

  void RunRound() {
    const CompressedTensor update =
        CompressOnce(View(Gaussian(kSize, versions_.size())), Stc(0.1)).value();
    CHECK_OK(ledger_->Publish({.aggregate = {update}, .automatic = AutoRound{{}, 300}}));
    versions_.push_back(versions_.back());
    versions_.back().Apply(DecodePayload(ledger_->ring().rounds().back().payload, layout_).value());
  }

  v1::SupplyRequest RequestWith(uint64_t block, uint64_t version) {
    v1::SupplyRequest request;
    v1::Piece& piece = *request.mutable_piece();
    piece.set_first_block(block);
    piece.set_blocks(1);
    piece.set_version(version);
    piece.set_base_checksum(versions_[0].BaseChecksum());
    piece.set_data(
        versions_[version].tensor(0).bytes().substr(4 * kBlockSize * block, 4 * kBlockSize));
    piece.set_digest(Crc32c(piece.data()));
    return request;
  }

  static constexpr size_t kSize = 2 * kBlockSize + 9;
  const Layout layout_ = LayoutOf({kSize});
  std::vector<Weights> versions_ = {
      Weights::Decode(layout_, PayloadOf(Gaussian(kSize, 0), Dense())).value()};
  std::unique_ptr<Ledger> ledger_ =
      Start(context_, {ExchangeKind::kWeights, layout_, AutoRecipe(Rule::kAutoAdaptive)});
};

TEST_F(PromiseTest, PiecesOfAnyVersionMakeTheWeightsOfTheWorkersThroughARestart) {
  RunRound();
  CHECK_OK(ledger_->Supply(RequestWith(1, 1)));
  CHECK_OK(ledger_->Checkpoint());
  RunRound();
  ledger_ = LocalLedger::Load(context_).value();
  EXPECT_EQ(ledger_->Supply(RequestWith(0, 2))->first_block(), 1);
  RunRound();
  EXPECT_EQ(ledger_->Supply(RequestWith(2, 0))->first_block(), 1);
  EXPECT_FALSE(ledger_->Snapshot().value());
  EXPECT_EQ(ledger_->Supply(RequestWith(1, 1))->blocks(), 0);
  EXPECT_EQ(LocalLedger::Load(context_).value()->Checksum(), versions_[3].Checksum());
  EXPECT_EQ(ledger_->BaseChecksum(3), versions_[3].BaseChecksum());
}

TEST_F(PromiseTest, ABadPieceIsRefusedWithItsCause) {
  const auto error = [&](auto change, uint64_t block = 0) {
    v1::SupplyRequest request = RequestWith(block, 0);
    change(*request.mutable_piece());
    return std::string(ledger_->Supply(request).status().message());
  };
  const auto overwrite = [](float value) {
    return [value](v1::Piece& piece) {
      piece.mutable_data()->replace(0, 4, View(Values{value}).bytes());
      piece.set_digest(Crc32c(piece.data()));
    };
  };
  using testing::HasSubstr;
  EXPECT_THAT(error([](auto& piece) { piece.set_first_block(UINT64_MAX); }), HasSubstr("beyond"));
  EXPECT_THAT(error([](auto& piece) { piece.set_blocks(2); }), HasSubstr("shorter"));
  EXPECT_THAT(error([](auto& piece) { piece.set_blocks(0); }), HasSubstr("longer"));
  EXPECT_THAT(error([](auto& piece) { piece.set_version(1); }), HasSubstr("ahead"));
  EXPECT_THAT(error([](auto& piece) { piece.set_digest(1); }), HasSubstr("digest"));
  EXPECT_THAT(error(overwrite(NAN)), HasSubstr("not finite"));
  EXPECT_EQ(error(overwrite(7), 0) + error(overwrite(7), 1), "");
  EXPECT_THAT(error(overwrite(7), 2), HasSubstr("not those that were promised"));
}

TEST_F(LedgerTest, SnapshotsThatSlowWorkersHoldStayWithinTheMemoryBudget) {
  // The ledger takes three times its 4 kB of weights.
  const auto others = memory_.Reserve((1 << 20) - 18'000).value();
  const auto ledger = Create();
  std::vector<SharedBytes> held;
  const auto snapshot = [&] { return ledger->Snapshot()->value_or(WeightsSnapshot{}).payload; };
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
  ledger = LocalLedger::Load(context_).value();
  EXPECT_EQ(WeightsOf(*ledger), stored);
  ASSERT_OK(Publish(*ledger, Gaussian(1000, 1)));
  EXPECT_EQ(WeightsOf(*ledger), wanted);
}

TEST_F(LedgerTest, FirstWeightsThatWereReplacedAreNeverTakenForRoundZero) {
  FailingLog history;
  LedgerContext context = context_;
  context.history = &history;
  const auto ledger = Start(context, {ExchangeKind::kWeights, LayoutOf({1000})});
  ASSERT_OK(ledger->SetFirstWeights(PayloadOf(Values(1000, 1), Dense()), 0));
  history.failing = true;
  EXPECT_THAT(ledger->SetFirstWeights(PayloadOf(Values(1000, 2), Dense()), 0),
              FailsWith("is full"));
  history.failing = false;
  const auto recovered = LocalLedger::Load(context).value();
  ASSERT_OK(Publish(*recovered, Values(1000, 1)));
  EXPECT_EQ(DecodeValues(*recovered->SnapshotAt(0).value().payload, 1000), Values(1000, 1));
  EXPECT_EQ(WeightsOf(*recovered), Values(1000, 2));
}

TEST_F(LedgerTest, ARoundIsStoredAsItsPushesWhereThoseAreSmallerAndReplaysFromThem) {
  const Layout layout = LayoutOf({1000});
  const auto live = Create({.uplink = Stc(0.02), .downlink = Stc(0.02), .outer_momentum = 0.5});
  const auto publish = [&](Ledger& ledger, uint64_t round) {
    RoundInput input;
    std::array<std::vector<CompressedTensor>, 8> tensors;
    std::vector<PushedTensors> pushes;
    for (size_t rank = 0; rank < tensors.size(); ++rank) {
      input.pushes.push_back(Share(PayloadOf(Gaussian(1000, 8 * round + rank), Stc(0.02))));
      tensors[rank] = DecodePayload(input.pushes.back(), layout).value();
      pushes.push_back({tensors[rank], 1 + rank});
      stored::v1::Portion& portion = input.portions.emplace_back();
      portion.set_examples(1 + rank);
      portion.set_parameter_scale(1);
      portion.set_buffer_scale(1);
    }
    input.aggregate = Aggregate(pushes, layout, Aggregation::kMean);
    CHECK_OK(ledger.Publish(std::move(input)));
  };
  for (uint64_t round = 0; round < 3; ++round) publish(*live, round);
  size_t parts = 0;
  ASSERT_OK(log_.Read([&](uint64_t, Log::Parts entry) {
    parts = entry.size();
    return absl::OkStatus();
  }));
  EXPECT_EQ(parts, 3 + 8) << "the record, the result, an empty aggregate and the pushes";
  const auto recovered = LocalLedger::Load(context_).value();
  EXPECT_EQ(recovered->downlink().Parts(), dynamic_cast<LocalLedger&>(*live).downlink().Parts());
  EXPECT_EQ(WeightsOf(*recovered), WeightsOf(*live));
}

TEST_F(LedgerTest, ALargeResultDoesNotCostTheRoundsWhoseCheckpointWasPutOff) {
  FailingLog history;
  LedgerContext context = {log_, memory_, metrics_, /*max_ring_bytes=*/4000, 1, &history};
  context.limits.history_rounds = 1;
  const auto ledger = Start(context, {ExchangeKind::kWeights, LayoutOf({1000})});
  ASSERT_OK(ledger->SetFirstWeights(PayloadOf(Values(1000, 1), Dense()), 0));
  ASSERT_OK(Publish(*ledger, Gaussian(1000, 0), Stc(0.01)));
  const Values first = WeightsOf(*ledger);
  ASSERT_OK(Publish(*ledger, Gaussian(1000, 1)));
  EXPECT_EQ(DescribeRounds(ledger->KeptRounds()), "0 to 2");
  EXPECT_EQ(DecodeValues(*ledger->SnapshotAt(1).value().payload, 1000), first);
}

TEST(StoredState, MemoryThatIsAboutToBeFreeIsNoDamage) {
  MemoryBudget memory(10, [](const MemoryBudget&) { return MemoryBudget::Reclaimed::kNothingYet; });
  const auto held = memory.Reserve(10).value();
  EXPECT_TRUE(absl::IsUnavailable(AsDamagedState(memory.Reserve(1).status())));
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
    const auto recovered = LocalLedger::Load(context_).value();
    for (Ledger* each : std::array<Ledger*, 2>{ledger.get(), recovered.get()})
      ASSERT_OK(Publish(*each, update));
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
  partial.set_digest(catch_up.Answer({false, 1}, fetch, {}, now).value()[0].digest);
  partial.set_bytes(1);
  advance(10);
  EXPECT_EQ(catch_up.Answer({false, 1}, fetch, partial, now).value()[0].digest, partial.digest());
  EXPECT_EQ(catch_up.Answer({false, 1}, {}, {}, now)->size(), 11);
  const uint64_t used = memory_.used_bytes();
  advance(200);
  EXPECT_LT(memory_.used_bytes(), used);
  EXPECT_EQ(catch_up.Answer({false, 1}, {}, {}, now).value()[0].message.head.snapshot().version(),
            210);
  advance(2);
  ASSERT_NE(catch_up.Find(211), nullptr);
  catch_up.Expire(now + 2 * kTransferRetention);
  EXPECT_EQ(catch_up.Find(211), nullptr);
}

}  // namespace
}  // namespace gradwire::server
