#include "worker/app/data/split.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <numeric>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "common/base/errors.h"
#include "common/base/random.h"

namespace gradwire::app {
namespace {

// By class, and then by part. They need not sum to 1.
using ClassShares = std::vector<std::vector<double>>;

// Marsaglia and Tsang's method, since the standard library's draws differ between its versions and
// sites must agree. A small `alpha` gives values that only their logarithms can tell apart.
double LogOfGammaDraw(double alpha, SeededRandom& random) {
  const auto log_uniform = [&] { return std::log(1 - random.Uniform()); };
  const double d = alpha + 2.0 / 3;
  while (true) {
    const double radius = std::sqrt(-2 * log_uniform());
    const double x = radius * std::cos(2 * std::numbers::pi * random.Uniform());
    const double v = std::pow(1 + x / std::sqrt(9 * d), 3);
    if (v > 0 && log_uniform() < x * x / 2 + d * (1 - v + std::log(v)))
      return std::log(d * v) + log_uniform() / alpha;
  }
}

ClassShares DirichletShares(size_t classes, size_t parts, double alpha, SeededRandom& random) {
  ClassShares shares(classes, std::vector<double>(parts));
  for (std::vector<double>& of_class : shares) {
    for (double& share : of_class) share = LogOfGammaDraw(alpha, random);
    const double largest = std::ranges::max(of_class);
    for (double& share : of_class) share = std::exp(share - largest);
  }
  return shares;
}

// The classes are dealt out in turn, and each part draws the rest of its own.
ClassShares SharesOfFewClasses(size_t classes, size_t parts, size_t each, SeededRandom& random) {
  ClassShares shares(classes, std::vector<double>(parts));
  std::vector<size_t> order(classes);
  std::iota(order.begin(), order.end(), 0);
  random.Shuffle(std::span(order));
  std::vector<size_t> held(parts);
  for (size_t turn = 0; turn < std::max(classes, parts); ++turn) {
    shares[order[turn % classes]][turn % parts] = 1;
    ++held[turn % parts];
  }
  for (size_t part = 0; part < parts; ++part) {
    while (held[part] < each)
      held[part] += std::exchange(shares[random.Below(classes)][part], 1) == 0 ? 1 : 0;
  }
  return shares;
}

std::vector<std::vector<uint32_t>> Deal(const std::map<int64_t, std::vector<uint32_t>>& classes,
                                        const ClassShares& shares) {
  std::vector<std::vector<uint32_t>> parts(shares[0].size());
  for (auto of_class = shares.begin(); const auto& [label, examples] : classes) {
    std::vector<double> ends(parts.size());
    std::partial_sum(of_class->begin(), of_class->end(), ends.begin());
    ++of_class;
    auto begin = examples.begin();
    for (size_t part = 0; part < parts.size(); ++part) {
      const auto end = examples.begin() + std::llround(ends[part] / ends.back() *
                                                       static_cast<double>(examples.size()));
      parts[part].insert(parts[part].end(), std::exchange(begin, end), end);
    }
  }
  return parts;
}

absl::StatusOr<std::vector<uint32_t>> PartByShares(std::span<const int64_t> labels,
                                                   std::span<const uint32_t> shuffled, Split split,
                                                   size_t part, size_t parts,
                                                   SeededRandom& random) {
  constexpr int kMostDraws = 100;
  constexpr size_t kMostShares = size_t{1} << 26;
  std::map<int64_t, std::vector<uint32_t>> classes;
  for (const uint32_t example : shuffled) classes[labels[example]].push_back(example);
  if (classes.size() * parts > kMostShares)
    return OverLimit("this --split takes up to ", kMostShares, " classes times workers");
  const bool few = split.kind == Split::kClasses;
  const auto each = static_cast<size_t>(split.parameter);
  if (few && (each > classes.size() || each * parts < classes.size())) {
    return Refused("--split classes:", each, " cannot share ", classes.size(), " classes among ",
                   parts, " workers; give from ", (classes.size() + parts - 1) / parts, " to ",
                   classes.size());
  }
  for (int draw = 0; draw < kMostDraws; ++draw) {
    auto dealt =
        Deal(classes, few ? SharesOfFewClasses(classes.size(), parts, each, random)
                          : DirichletShares(classes.size(), parts, split.parameter, random));
    if (std::ranges::none_of(dealt, &std::vector<uint32_t>::empty)) return std::move(dealt[part]);
  }
  return Refused("this --split leaves one of the ", parts,
                 " workers without examples; give it a larger number");
}

}  // namespace

absl::StatusOr<Split> ParseSplit(std::string_view text) {
  constexpr double kLeastAlpha = 1e-6;
  constexpr double kMostParameter = 1e6;
  if (text == "iid") return Split{Split::kIid};
  if (text == "by-class") return Split{Split::kByClass};
  if (text == "none") return Split{Split::kNone};
  std::string_view number = text;
  if (absl::ConsumePrefix(&number, "dirichlet:")) {
    double alpha = 0;
    if (absl::SimpleAtod(number, &alpha) && alpha >= kLeastAlpha && alpha <= kMostParameter)
      return Split{Split::kDirichlet, alpha};
    return Invalid("dirichlet:ALPHA takes a number from 0.000001 to 1000000, not ", Quote(number));
  }
  if (absl::ConsumePrefix(&number, "classes:")) {
    int classes = 0;
    if (absl::SimpleAtoi(number, &classes) && classes >= 1 && classes <= kMostParameter)
      return Split{Split::kClasses, static_cast<double>(classes)};
    return Invalid("classes:K takes a whole number from 1 to 1000000, not ", Quote(number));
  }
  return Invalid(Quote(text), " is not iid, by-class, dirichlet:ALPHA, classes:K or none");
}

absl::StatusOr<std::vector<uint32_t>> ExamplesOfPart(std::span<const int64_t> labels, Split split,
                                                     int part, int parts, uint64_t seed) {
  std::vector<uint32_t> all(labels.size());
  std::iota(all.begin(), all.end(), 0);
  if (split.kind == Split::kNone) return all;
  if (std::ssize(all) < parts)
    return Refused(all.size(), " training examples cannot be split among ", parts, " workers");
  SeededRandom random(seed, 0);
  random.Shuffle(std::span(all));
  // A worker that alone holds its examples has nobody to leave some to.
  if (!split.has_equal_parts() && parts > 1)
    return PartByShares(labels, all, split, static_cast<size_t>(part), static_cast<size_t>(parts),
                        random);
  if (split.kind == Split::kByClass)
    std::ranges::stable_sort(all, {}, [&](uint32_t example) { return labels[example]; });
  const auto boundary = [&](int i) { return all.begin() + std::ssize(all) * i / parts; };
  return std::vector(boundary(part), boundary(part + 1));
}

}  // namespace gradwire::app
