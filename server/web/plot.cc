#include "server/web/plot.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace gradwire::server {
namespace {

// The plotting area within a view box of 340 by 160.
constexpr double kLeft = 48;
constexpr double kRight = 334;
constexpr double kTop = 8;
constexpr double kBottom = 140;

std::string DurationText(double seconds) {
  if (seconds < 120) return absl::StrFormat("%.0f s", seconds);
  return seconds < 7200 ? absl::StrFormat("%.0f min", seconds / 60)
                        : absl::StrFormat("%.1f h", seconds / 3600);
}

}  // namespace

std::string WithPrefix(double amount) {
  constexpr std::array kPrefixes = {"", "k", "M", "G", "T", "P", "E"};
  size_t prefix = 0;
  for (; std::fabs(amount) >= 999.5 && prefix + 1 < kPrefixes.size(); ++prefix) amount /= 1000;
  return absl::StrFormat("%.3g %s", amount, kPrefixes[prefix]);
}

std::string PlotLines(std::span<const Line> lines, Scale scale) {
  const bool logarithmic = scale == Scale::kLogarithmic;
  const auto scaled = [&](double value) { return logarithmic ? std::log10(value) : value; };
  double low = INFINITY;
  double high = -INFINITY;
  double end = 1;
  for (const Line& line : lines) {
    for (const auto& [seconds, value] : line.points) {
      if (!std::isfinite(scaled(value))) continue;
      low = std::min(low, scaled(value));
      high = std::max(high, scaled(value));
      end = std::max(end, seconds);
    }
  }
  if (low > high) return "";
  // Two equal steps between round numbers: powers of ten, or from 0 on a linear scale.
  low = logarithmic ? std::floor(low) : std::min(low, 0.0);
  const double step = logarithmic ? std::max(1.0, std::ceil((high - low) / 2))
                                  : (high > low ? (high - low) / 2 : 1);
  const auto y_of = [&](double y) { return kBottom - (y - low) / (2 * step) * (kBottom - kTop); };

  std::string svg = "<svg viewBox='0 0 340 160' role='img'>";
  for (double y : {low, low + step, low + 2 * step}) {
    absl::StrAppendFormat(&svg, "<path class='grid' d='M%g %.1fH%g'/>", kLeft, y_of(y), kRight);
    absl::StrAppendFormat(&svg, "<text x='%g' y='%.1f' text-anchor='end'>%s</text>", kLeft - 5,
                          y_of(y) + 4, WithPrefix(logarithmic ? std::pow(10, y) : y));
  }
  absl::StrAppendFormat(&svg, "<text x='%g' y='156'>0</text>", kLeft);
  absl::StrAppendFormat(&svg, "<text x='%g' y='156' text-anchor='end'>%s</text>", kRight,
                        DurationText(end));
  for (const Line& line : lines) {
    absl::StrAppend(&svg, "<polyline class='", line.style, "' points='");
    for (const auto& [seconds, value] : line.points) {
      if (!std::isfinite(scaled(value))) continue;
      absl::StrAppendFormat(&svg, "%.1f,%.1f ", kLeft + seconds / end * (kRight - kLeft),
                            y_of(scaled(value)));
    }
    svg += "'/>";
  }
  return svg + "</svg>";
}

}  // namespace gradwire::server
