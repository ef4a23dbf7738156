#include "common/experience/advantages.h"

#include <algorithm>
#include <cmath>

#include "common/experience/fields.h"
#include "common/experience/item_format.h"

namespace gradwire::experience {

// One entry at a time by West's update, which subtracts no large sums from each other.
void Moments::Add(std::string_view item) {
  const Experience decoded = DecodeItem(item).value();
  const Array* advantages = FindArray(decoded, "advantages");
  if (advantages == nullptr) return;
  const Array* mask = FindArray(decoded, "action_mask");
  const std::vector<double> values = advantages->Numbers();
  const auto weights = mask != nullptr ? mask->Numbers() : std::vector<double>(values.size(), 1);
  for (size_t i = 0; i < values.size(); ++i) {
    if (weights[i] == 0) continue;
    count += weights[i];
    const double deviation = values[i] - mean;
    mean += deviation * (weights[i] / count);
    squared_deviations += weights[i] * deviation * (values[i] - mean);
  }
}

void NormalizeAdvantages(double mean, double variance, std::span<char> item) {
  const Experience decoded = DecodeItem({item.data(), item.size()}).value();
  const Array* advantages = FindArray(decoded, "advantages");
  if (advantages == nullptr) return;
  const DType dtype = AsFloatType(advantages->type).value();
  const double deviation = std::sqrt(std::max(variance, 1e-8));
  // An entry under a channel in the mask can be any number of deviations out.
  const double largest = LargestFinite(dtype);
  std::vector<double> values = advantages->Numbers();
  for (double& value : values) value = std::clamp((value - mean) / deviation, -largest, largest);
  const Array rounded = Array::Allocate(advantages->type, advantages->shape);
  Convert(View(values), {rounded.owner.get(), values.size(), dtype});
  std::ranges::copy(rounded.bytes(), item.begin() + (advantages->data - item.data()));
}

}  // namespace gradwire::experience
