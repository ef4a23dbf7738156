#include "server/screening/guard.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace gradwire::server {
namespace {

using Norms = google::protobuf::RepeatedField<double>;

constexpr int kRecentPushes = 5;
constexpr uint64_t kRecentRounds = 64;
// A clipped push adds a strike, and another takes one away. A rank is set aside from this many
// until it has none.
constexpr uint32_t kMostStrikes = 5;
// The lenient guard is no longer lenient with a rank of which it has clipped this many.
constexpr uint64_t kSuspectPushes = 3;

// A push that changes nothing, as from a rank that has finished, says nothing about its rank.
void Remember(double norm, Norms& norms) {
  if (norm == 0) return;
  if (norms.size() >= kRecentPushes) norms.erase(norms.begin());
  norms.Add(norm);
}

double NthSmallest(std::vector<double> values, size_t place) {
  std::ranges::nth_element(values, values.begin() + static_cast<ptrdiff_t>(place));
  return values[place];
}

// Of an even number of ranks the lower median counts, so that half of them cannot raise it.
double LowerMedian(std::vector<double> values) {
  const size_t place = (values.size() - 1) / 2;
  return NthSmallest(std::move(values), place);
}

// The norms of one kind, of the ranks that have pushed lately.
class Level {
 public:
  // `now` is 0 for a rank that has no such part in this round.
  void Add(const Norms& recent, double now) {
    if (recent.empty()) return;
    // Of an even number of pushes the higher median counts, as norms grow when training starts.
    levels_.push_back(NthSmallest({recent.begin(), recent.end()}, recent.size() / 2));
    in_this_round_.push_back(now);
  }

  size_t ranks() const { return levels_.size(); }
  double Usual(bool trusts_lone_rank) const {
    if (levels_.empty()) return INFINITY;
    return std::max(LowerMedian(levels_),
                    ranks() > 1 || trusts_lone_rank ? LowerMedian(in_this_round_) : 0);
  }

 private:
  std::vector<double> levels_;
  std::vector<double> in_this_round_;
};

// Between the norms of many steps that agree and of as many that are noise.
double PerRootStep(const JudgedPush& push) {
  return push.norms.parameters / std::sqrt(std::max<uint64_t>(push.steps, 1));
}

// Honest sites differ by much, so this asks for every sign of a fault at once. `peak` is the
// highest that the usual norm has been, since a site that has converged, or whose rate has decayed,
// pushes next to nothing.
bool IsGrossOutlier(const JudgedPush& push, const stored::v1::GuardRecord& record, double usual,
                    double peak, size_t ranks, double usual_examples) {
  constexpr double kSuspectsFactor = 3;
  constexpr double kGrossFactor = 50;
  constexpr double kHarmfulShareOfWeights = 0.01;
  // At the optimum the weighted gradients cancel, so a small site's is the larger.
  const double smallness =
      push.examples > 0 ? std::max(1.0, usual_examples / static_cast<double>(push.examples)) : 1;
  // A faulty site's pushes vary, and the smaller ones do harm too.
  if (record.clipped_pushes() >= kSuspectPushes)
    return PerRootStep(push) > kSuspectsFactor * usual * smallness;
  if (PerRootStep(push) <= kGrossFactor * peak * smallness) return false;
  // Of two sites, only the size of the weights can say which is wrong.
  if (push.weights_norm == 0) return ranks > 2;
  return push.norms.parameters > kHarmfulShareOfWeights * push.weights_norm *
                                     static_cast<double>(std::max<uint64_t>(push.steps, 1));
}

void CountStrike(bool clipped, bool changes_weights, stored::v1::GuardRecord& record) {
  record.set_clipped(clipped);
  if (clipped) {
    record.set_clipped_pushes(record.clipped_pushes() + 1);
    record.set_strikes(std::min(record.strikes() + 1, kMostStrikes));
  } else if (changes_weights && record.strikes() > 0) {
    record.set_strikes(record.strikes() - 1);
  }
  record.set_set_aside(record.strikes() == kMostStrikes ||
                       (record.set_aside() && record.strikes() > 0));
}

}  // namespace

PushNorms SquaredNormsOf(std::span<const CompressedTensor> tensors, const Layout& layout) {
  PushNorms squared;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!IsFloat(layout[i].dtype)) continue;
    const bool change = layout[i].role == Role::kParameter && !tensors[i].replaces;
    (change ? squared.parameters : squared.buffers) += SquaredNorm(tensors[i]);
  }
  return squared;
}

PushNorms NormsFrom(PushNorms squared) {
  const auto coarse_root = [](double square) {
    constexpr int kBits = 16;
    int exponent = 0;
    const double fraction = std::frexp(std::sqrt(square), &exponent);
    return std::ldexp(std::round(std::ldexp(fraction, kBits)), exponent - kBits);
  };
  return {coarse_root(squared.parameters), coarse_root(squared.buffers)};
}

std::map<uint32_t, Verdict> Judge(const Recipe& recipe, uint64_t round,
                                  const std::map<uint32_t, JudgedPush>& pushes,
                                  const std::map<uint32_t, stored::v1::Mark>& marks) {
  std::map<uint32_t, Verdict> verdicts;
  Level parameters;
  Level buffers;
  double peak = 0;
  double most_examples = 0;
  for (const auto& [rank, push] : pushes) {
    stored::v1::GuardRecord& record = verdicts[rank].record;
    if (const auto mark = marks.find(rank); mark != marks.end()) record = mark->second.guard();
    const double norm = recipe.lenient_guard ? PerRootStep(push) : push.norms.parameters;
    Remember(norm, *record.mutable_parameter_norms());
    if (!recipe.lenient_guard) Remember(push.norms.buffers, *record.mutable_buffer_norms());
    parameters.Add(record.parameter_norms(), norm);
    buffers.Add(record.buffer_norms(), push.norms.buffers);
    most_examples = std::max(most_examples, static_cast<double>(push.examples));
  }
  for (const auto& [rank, mark] : marks) {
    peak = std::max(peak, mark.guard().peak_norm());
    if (pushes.contains(rank) || round - mark.round() > kRecentRounds) continue;
    parameters.Add(mark.guard().parameter_norms(), 0);
    buffers.Add(mark.guard().buffer_norms(), 0);
  }
  const PushNorms usual = {parameters.Usual(recipe.lenient_guard), buffers.Usual(false)};
  // What one rank pushes while the others have nothing yet is no measure for them. One that has
  // the rounds to itself is, or it would converge and make every later site an outlier.
  if (parameters.ranks() > 1 || pushes.size() == 1) peak = std::max(peak, usual.parameters);

  for (auto& [rank, verdict] : verdicts) {
    const JudgedPush& push = pushes.at(rank);
    if (!recipe.lenient_guard) {
      verdict.parameter_scale =
          std::min(1.0, recipe.guard * usual.parameters / push.norms.parameters);
      verdict.buffer_scale = std::min(1.0, recipe.guard * usual.buffers / push.norms.buffers);
    } else if (IsGrossOutlier(push, verdict.record, usual.parameters,
                              std::max(peak, usual.parameters), parameters.ranks(),
                              most_examples)) {
      verdict.parameter_scale = verdict.buffer_scale = usual.parameters / PerRootStep(push);
    }
    if (recipe.lenient_guard) verdict.record.set_peak_norm(peak);
    CountStrike(verdict.parameter_scale < 1 || verdict.buffer_scale < 1, push.norms.parameters > 0,
                verdict.record);
  }
  return verdicts;
}

}  // namespace gradwire::server
