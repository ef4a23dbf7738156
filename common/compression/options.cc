#include "gradwire/compression.h"

#include <algorithm>
#include <cmath>

#include "common/base/errors.h"
#include "common/compression/method.h"

namespace gradwire {

absl::Status Validate(const Compressor& c) {
  const MethodInfo* info = FindMethod(c.method);
  if (info == nullptr) return Invalid("compressor ", static_cast<int>(c.method), " is unknown");
  if (!(c.density > 0 && c.density <= 1)) {
    return Invalid("density must be above 0 and at most 1, not ", c.density);
  }
  if (!(c.sample_fraction > 0 && c.sample_fraction <= 1)) {
    return Invalid("sample_fraction must be above 0 and at most 1, not ", c.sample_fraction);
  }
  if (c.value_bits != 32 && c.value_bits != 16 && c.value_bits != 2) {
    return Invalid("value_bits must be 32, 16 or 2, not ", c.value_bits);
  }
  if (!(c.momentum >= 0 && c.momentum <= kMaxMomentum)) {
    return Invalid("momentum must be from 0 to ", kMaxMomentum, ", not ", c.momentum);
  }
  if (!(c.clip_norm >= 0 && std::isfinite(c.clip_norm))) {
    return Invalid("clip_norm must be finite and not negative, not ", c.clip_norm);
  }
  if (c.warmup_rounds < 0) {
    return Invalid("warmup_rounds must not be negative, not ", c.warmup_rounds);
  }
  const auto lacks = [&](std::string_view setting) {
    return Invalid(setting, " does not apply to the compressor ", info->name);
  };
  if (!info->sparse && c.density != 1) return lacks("density");
  if (!info->sparse && c.sample_fraction != 1) return lacks("sample_fraction");
  if (!info->sparse && c.warmup_rounds != 0) return lacks("warmup_rounds");
  if (!info->has_momentum && c.momentum != 0) return lacks("momentum");
  if (c.method != Method::kDgc && c.value_bits != 32) return lacks("value_bits");
  if (c.method != Method::kDgc && c.clip_norm != 0) return lacks("clip_norm");
  return absl::OkStatus();
}

double DensityInRound(const Compressor& compressor, uint64_t round) {
  if (compressor.warmup_rounds == 0 || round == 0) return compressor.density;
  const uint64_t stage = (round - 1) / static_cast<uint64_t>(compressor.warmup_rounds);
  const int halvings = 2 * static_cast<int>(std::min<uint64_t>(stage, 1000));
  return std::max(compressor.density, std::ldexp(0.25, -halvings));
}

}  // namespace gradwire
