#include "worker/app/data/split.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "tests/support/checks.h"

namespace gradwire::app {
namespace {

// By part and then by class, the number of examples. Each class has 200.
std::vector<std::vector<int>> CountsOfSplit(const char* text, int classes, int parts,
                                            uint64_t seed) {
  std::vector<int64_t> labels(200 * classes);
  for (size_t i = 0; i < labels.size(); ++i) labels[i] = static_cast<int64_t>(i) % classes;
  std::vector counts(parts, std::vector<int>(classes));
  std::vector<int> holders(labels.size());
  for (int part = 0; part < parts; ++part) {
    const auto examples =
        ExamplesOfPart(labels, ParseSplit(text).value(), part, parts, seed).value();
    EXPECT_FALSE(examples.empty());
    for (const uint32_t example : examples) {
      ++counts[part][labels[example]];
      ++holders[example];
    }
  }
  EXPECT_EQ(std::ranges::count(holders, 1), std::ssize(holders));
  return counts;
}

TEST(Split, EachPartHasExactlyItsNumberOfClasses) {
  for (const auto& [text, each, parts] :
       {std::tuple("classes:1", 1, 10), {"classes:2", 2, 13}, {"classes:3", 3, 4}}) {
    for (const std::vector<int>& part : CountsOfSplit(text, 10, parts, 5))
      EXPECT_EQ(10 - std::ranges::count(part, 0), each) << text;
  }
}

// A share of Dirichlet(alpha) among n has the variance (n - 1) / (n * n * (n * alpha + 1)).
TEST(Split, DirichletSharesHaveTheVarianceOfTheirAlpha) {
  for (const auto& [text, alpha] :
       {std::pair("dirichlet:0.001", 0.001), {"dirichlet:0.5", 0.5}, {"dirichlet:5", 5}}) {
    double variance = 0;
    for (const std::vector<int>& part : CountsOfSplit(text, 150, 4, 1)) {
      for (const int count : part) variance += std::pow(count / 200.0 - 0.25, 2) / 600;
    }
    EXPECT_NEAR(variance * 16 * (4 * alpha + 1) / 3, 1, 0.2) << text;
  }
}

TEST(Split, ABadOneIsRefusedWithItsCause) {
  const auto message = [](const auto& result) { return std::string(result.status().message()); };
  for (const char* text : {"dirichlet:0", "dirichlet:nan", "dirichlet:", "dirichlet:-1"})
    EXPECT_THAT(message(ParseSplit(text)), testing::HasSubstr("ALPHA takes a number"));
  for (const char* text : {"classes:0", "classes:1.5", "classes:99999999999"})
    EXPECT_THAT(message(ParseSplit(text)), testing::HasSubstr("K takes a whole number"));
  EXPECT_THAT(message(ParseSplit("shards")), testing::HasSubstr("is not iid"));
  const std::vector<int64_t> labels = {0, 1, 2, 3, 4, 0, 1, 2, 3, 4};
  for (const double each : {2, 6})
    EXPECT_THAT(message(ExamplesOfPart(labels, {Split::kClasses, each}, 0, 2, 0)),
                testing::HasSubstr("give from 3 to 5"));
  EXPECT_THAT(message(ExamplesOfPart(labels, {Split::kDirichlet, 1e-6}, 0, 10, 0)),
              testing::HasSubstr("without examples"));
}

}  // namespace
}  // namespace gradwire::app
