// Line plots as inline SVG.
#pragma once

#include <span>
#include <string>
#include <utility>
#include <vector>

namespace gradwire::server {

struct Line {
  std::string style;                              // A class of the page's style sheet.
  std::vector<std::pair<double, double>> points;  // Seconds, then the value.
};

enum class Scale : uint8_t { kLinear, kLogarithmic };

// Leaves out the points that the scale cannot show. Empty if none is left.
std::string PlotLines(std::span<const Line> lines, Scale scale);

// With three digits and an SI prefix, such as "1.25 G". Below 1,000 there is only the space.
std::string WithPrefix(double amount);

}  // namespace gradwire::server
