#include "gradwire/compression.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <type_traits>

#include "common/base/errors.h"
#include "common/compression/method.h"
#include "common/compression/settings.h"

namespace gradwire {

namespace {

template <auto Member>
constexpr Setting MakeSetting(std::string_view name, bool (*valid)(double),
                              std::string_view range) {
  const auto get = [](const Compressor& c) { return static_cast<double>(c.*Member); };
  const auto set = [](Compressor& c, double value) {
    using Value = std::remove_reference_t<decltype(c.*Member)>;
    // The largest int64 rounds to a double beyond it.
    c.*Member = static_cast<Value>(std::is_integral_v<Value> ? std::min(value, 0x1p62) : value);
  };
  return {name, get, set, valid, range};
}

constexpr bool IsShare(double x) { return x > 0 && x <= 1; }

constexpr std::array kSettings = {
    MakeSetting<&Compressor::density>("density", IsShare, "be above 0 and at most 1"),
    MakeSetting<&Compressor::sample_fraction>("sample_fraction", IsShare,
                                              "be above 0 and at most 1"),
    MakeSetting<&Compressor::value_bits>(
        "value_bits", [](double x) { return x == 32 || x == 16 || x == 2; }, "be 32, 16 or 2"),
    MakeSetting<&Compressor::momentum>(
        "momentum", [](double x) { return x >= 0 && x <= kMaxMomentum; }, "be from 0 to 0.9999"),
    MakeSetting<&Compressor::clip_norm>(
        "clip_norm", [](double x) { return x >= 0 && std::isfinite(x); },
        "be finite and not negative"),
    MakeSetting<&Compressor::warmup_rounds>(
        "warmup_rounds", [](double x) { return x >= 0; }, "not be negative"),
};

}  // namespace

std::span<const Setting> CompressorSettings() { return kSettings; }

absl::Status Validate(const Compressor& compressor) {
  const MethodInfo* info = FindMethod(compressor.method);
  if (info == nullptr) {
    return Invalid("compressor ", static_cast<int>(compressor.method), " is unknown");
  }
  for (const Setting& setting : kSettings) {
    const double value = setting.get(compressor);
    if (!setting.valid(value))
      return Invalid(setting.name, " must ", setting.range, ", not ", value);
    if (value != setting.get({}) && !info->Has(setting.name)) {
      return Invalid(setting.name, " does not apply to the compressor ", info->name);
    }
  }
  return absl::OkStatus();
}

double DensityInRound(const Compressor& compressor, uint64_t round) {
  if (compressor.warmup_rounds == 0 || round == 0) return compressor.density;
  const uint64_t stage = (round - 1) / static_cast<uint64_t>(compressor.warmup_rounds);
  const int halvings = 2 * static_cast<int>(std::min<uint64_t>(stage, 1000));
  return std::max(compressor.density, std::ldexp(0.25, -halvings));
}

}  // namespace gradwire
