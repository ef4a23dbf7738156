#include "server/exchange/ledger.h"

#include "tests/support/checks.h"
#include "tests/support/tensors.h"

namespace gradwire::server {
namespace {

TEST(Ledger, SnapshotsThatSlowWorkersHoldStayWithinTheMemoryBudget) {
  const auto store = Store::OpenTemporary().value();
  MemoryBudget memory(18'000);  // The ledger takes three times its 4 kB of weights.
  JobMetrics metrics("test");
  const ExchangeSpec spec = {ExchangeKind::kWeights, LayoutOf({1000})};
  const auto ledger = Ledger::Create({{1, "model"}, *store, memory, metrics, 0}, spec).value();
  const Values ones(1000, 1);
  ASSERT_OK(ledger->SetFirstWeights(PayloadOf(ones, Dense())));
  const std::array update = {CompressOnce(View(ones), Dense()).value()};

  std::vector<SharedBytes> held;
  for (int round = 0; round < 3; ++round) {
    held.push_back(ledger->Snapshot());
    EXPECT_EQ(ledger->Snapshot(), held.back()) << "workers share a round's snapshot";
    ASSERT_OK(ledger->Publish(std::array{CountedPush{0, 0, {update}}}, spec.layout));
  }
  EXPECT_THAT(held, ElementsAre(testing::NotNull(), testing::NotNull(), nullptr));
  held.clear();
  EXPECT_EQ(DecodeValues(*ledger->Snapshot(), 1000), Values(1000, 4));
}

}  // namespace
}  // namespace gradwire::server
