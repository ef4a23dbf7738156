#include <cmath>
#include <set>

#include "common/base/random.h"
#include "common/sinkhorn/route.h"
#include "hwy/targets.h"
#include "tests/support/checks.h"
#include "tests/support/tensors.h"

namespace gradwire::sinkhorn {
namespace {

Logits LogitsOf(const Values& values, size_t experts) {
  return {View(values), 1, values.size() / experts, experts};
}

TEST(Sinkhorn, EveryHighwayTargetBalancesEveryWidthAlike) {
  Alone alone;
  for (size_t experts : {1, 3, 8, 19}) {
    const Values logits = Gaussian(37 * experts, experts);
    std::vector<double> exact(logits.size());
    ASSERT_OK(Balance(LogitsOf(logits, experts), {1e-9}, alone, MutableView(exact)));
    for (int64_t target : hwy::SupportedAndGeneratedTargets()) {
      hwy::SetSupportedTargetsForTest(target | HWY_STATIC_TARGET);
      Values plan(logits.size());
      EXPECT_OK(Balance(LogitsOf(logits, experts), {1e-5}, alone, MutableView(plan)));
      EXPECT_THAT(plan, Pointwise(FloatNear(1e-3F), Values(exact.begin(), exact.end())));
    }
    hwy::SetSupportedTargetsForTest(0);
  }
}

TEST(Routing, NoTokenIsDroppedOrRepeatsAnExpertAndNoExpertIsOverItsCapacity) {
  Alone alone;
  SeededRandom random(1);
  for (int trial = 0; trial < 400; ++trial) {
    const size_t experts = 1 + random.Below(7);
    const size_t tokens = 1 + random.Below(25);
    const size_t k = 1 + random.Below(experts);
    // Few kinds of token, and few sweeps, make the worst collisions.
    const Values kinds = AwkwardTensor(trial % 6, experts * (1 + random.Below(4)), random.Next());
    Values logits(tokens * experts);
    for (size_t i = 0; i < logits.size(); ++i) logits[i] = kinds[i % kinds.size()];
    std::vector<int64_t> chosen(tokens * k);
    const RouteOptions options = {static_cast<int>(k), 1, {.max_sweeps = 1 + trial % 20}};
    ASSERT_OK(Route(LogitsOf(logits, experts), options, alone, chosen));
    std::vector<size_t> loads(experts);
    for (size_t token = 0; token < tokens; ++token) {
      const std::set<int64_t> own(&chosen[token * k], &chosen[token * k] + k);
      ASSERT_TRUE(own.size() == k && !own.contains(kDropped)) << "trial " << trial;
      for (int64_t expert : own) ++loads[expert];
    }
    if (tokens < experts) continue;
    ASSERT_LE(std::ranges::max(loads), (tokens * k + experts - 1) / experts) << "trial " << trial;
  }
}

TEST(Routing, FewerTokensThanExpertsGetTheirHighestLogits) {
  Alone alone;
  const Values logits = {0, 3, -INFINITY, 2, 1, 5, -INFINITY, 0};
  std::vector<int64_t> chosen(4);
  ASSERT_OK(Route(LogitsOf(logits, 4), {.k = 2}, alone, chosen));
  EXPECT_THAT(chosen, ElementsAre(1, 3, 1, 0));
}

}  // namespace
}  // namespace gradwire::sinkhorn
