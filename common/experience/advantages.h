// Masked normalisation of the advantages of encoded items. Both calls require an item that Schema
// has admitted, and pass over one without advantages.
#pragma once

#include <span>
#include <string_view>

namespace gradwire::experience {

// Of the advantages, weighted by the action mask and held in float64.
struct Moments {
  double count = 0;
  double mean = 0;
  double squared_deviations = 0;

  void Add(double value, double weight);
  void Add(std::string_view item);
  double variance() const { return count > 0 ? squared_deviations / count : 0; }
};

// a = (a - mean) / sqrt(max(variance, 1e-8)) for every entry, in place.
void NormalizeAdvantages(double mean, double variance, std::span<char> item);

}  // namespace gradwire::experience
