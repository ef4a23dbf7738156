#include "common/experience/advantages.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <unordered_map>

#include "common/base/errors.h"
#include "common/experience/fields.h"
#include "common/experience/item_format.h"

namespace gradwire::experience {

// West's update, which subtracts no large sums from each other.
void Moments::Add(double value, double weight) {
  if (weight == 0) return;
  count += weight;
  const double deviation = value - mean;
  mean += deviation * (weight / count);
  squared_deviations += weight * deviation * (value - mean);
}

void Moments::Add(std::string_view item) {
  const Experience decoded = DecodeItem(item).value();
  const Array* advantages = FindArray(decoded, "advantages");
  if (advantages == nullptr) return;
  const Array* mask = FindArray(decoded, "action_mask");
  const std::vector<double> values = advantages->Numbers();
  const auto weights = mask != nullptr ? mask->Numbers() : std::vector<double>(values.size(), 1);
  for (size_t i = 0; i < values.size(); ++i) Add(values[i], weights[i]);
}

void NormalizeAdvantages(double mean, double variance, std::span<char> item) {
  const Experience decoded = DecodeItem({item.data(), item.size()}).value();
  const Array* advantages = FindArray(decoded, "advantages");
  if (advantages == nullptr) return;
  const DType dtype = AsFloatType(advantages->type).value();
  const double deviation = std::sqrt(std::max(variance, 1e-8));
  // An entry that the mask leaves out can be any number of deviations out.
  const double largest = LargestFinite(dtype);
  std::vector<double> values = advantages->Numbers();
  for (double& value : values) value = std::clamp((value - mean) / deviation, -largest, largest);
  const Array rounded = Array::Allocate(advantages->type, advantages->shape);
  Convert(View(values), {rounded.owner.get(), values.size(), dtype});
  std::ranges::copy(rounded.bytes(), item.begin() + (advantages->data - item.data()));
}

absl::StatusOr<std::vector<double>> GroupAdvantages(std::span<const double> rewards,
                                                    std::span<const int64_t> groups, bool scale,
                                                    double epsilon) {
  if (groups.size() != rewards.size())
    return Invalid("there are ", groups.size(), " groups for ", rewards.size(), " rewards");
  if (!(Peak(View(rewards)) <= FLT_MAX)) return Invalid("a reward is not finite as float32");
  if (!(epsilon >= 0)) return Invalid("epsilon must not be negative, not ", epsilon);
  std::unordered_map<int64_t, Moments> by_group;
  for (size_t i = 0; i < rewards.size(); ++i) by_group[groups[i]].Add(rewards[i], 1);
  std::vector<double> advantages(rewards.size());
  for (size_t i = 0; i < rewards.size(); ++i) {
    const Moments& group = by_group[groups[i]];
    if (group.squared_deviations == 0) continue;
    const double deviation = std::sqrt(group.squared_deviations / (group.count - 1));
    advantages[i] = (rewards[i] - group.mean) / (scale ? deviation + epsilon : 1);
  }
  return advantages;
}

}  // namespace gradwire::experience
