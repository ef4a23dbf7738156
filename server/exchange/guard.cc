#include "server/exchange/guard.h"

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

// Of an even number of pushes the higher median counts, as norms grow when training starts. Of an
// even number of ranks the lower does, so that half of them cannot raise it.
double UsualNorm(std::span<const Norms* const> ranks) {
  std::vector<double> levels;
  for (const Norms* norms : ranks) {
    if (!norms->empty())
      levels.push_back(NthSmallest({norms->begin(), norms->end()}, norms->size() / 2));
  }
  return levels.empty() ? INFINITY : NthSmallest(levels, (levels.size() - 1) / 2);
}

}  // namespace

PushNorms SquaredNormsOf(std::span<const CompressedTensor> tensors, const Layout& layout) {
  PushNorms squared;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (layout[i].dtype == DType::kInt64) continue;
    (layout[i].role == Role::kParameter ? squared.parameters : squared.buffers) +=
        SquaredNorm(tensors[i]);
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

std::map<uint32_t, Verdict> Judge(double guard, uint64_t round,
                                  const std::map<uint32_t, PushNorms>& pushes,
                                  const std::map<uint32_t, stored::v1::Mark>& marks) {
  std::map<uint32_t, Verdict> verdicts;
  std::vector<const Norms*> of_parameters;
  std::vector<const Norms*> of_buffers;
  const auto consult = [&](const stored::v1::GuardRecord& record) {
    of_parameters.push_back(&record.parameter_norms());
    of_buffers.push_back(&record.buffer_norms());
  };
  for (const auto& [rank, norms] : pushes) {
    stored::v1::GuardRecord& record = verdicts[rank].record;
    if (const auto mark = marks.find(rank); mark != marks.end()) record = mark->second.guard();
    Remember(norms.parameters, *record.mutable_parameter_norms());
    Remember(norms.buffers, *record.mutable_buffer_norms());
    consult(record);
  }
  for (const auto& [rank, mark] : marks) {
    if (!pushes.contains(rank) && round - mark.round() <= kRecentRounds) consult(mark.guard());
  }
  const PushNorms limits = {guard * UsualNorm(of_parameters), guard * UsualNorm(of_buffers)};

  for (auto& [rank, verdict] : verdicts) {
    const PushNorms& norms = pushes.at(rank);
    if (norms.parameters > limits.parameters)
      verdict.parameter_scale = limits.parameters / norms.parameters;
    if (norms.buffers > limits.buffers) verdict.buffer_scale = limits.buffers / norms.buffers;
    stored::v1::GuardRecord& record = verdict.record;
    record.set_clipped(verdict.parameter_scale < 1 || verdict.buffer_scale < 1);
    if (record.clipped()) {
      record.set_clipped_pushes(record.clipped_pushes() + 1);
      record.set_strikes(std::min(record.strikes() + 1, kMostStrikes));
    } else if (norms.parameters > 0 && record.strikes() > 0) {
      record.set_strikes(record.strikes() - 1);
    }
    record.set_set_aside(record.strikes() == kMostStrikes ||
                         (record.set_aside() && record.strikes() > 0));
  }
  return verdicts;
}

}  // namespace gradwire::server
