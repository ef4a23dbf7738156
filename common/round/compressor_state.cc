#include "common/round/compressor_state.h"

#include <cmath>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/tensor/huge_pages.h"

namespace gradwire {
namespace {

absl::Status CheckStateVector(std::string_view bytes, size_t size) {
  if (bytes.empty()) return absl::OkStatus();
  if (bytes.size() != size * sizeof(float)) {
    return Damaged("a stored vector has ", bytes.size(), " bytes, expected ", size * sizeof(float));
  }
  if (!std::isfinite(Peak(View(bytes, DType::kFloat32)))) {
    return Damaged("a stored value is not finite");
  }
  return absl::OkStatus();
}

std::vector<float> StateVector(std::string_view bytes) {
  std::vector<float> values = ZerosInHugePages<float>(bytes.size() / sizeof(float));
  Convert(View(bytes, DType::kFloat32), MutableView(values));
  return values;
}

}  // namespace

std::vector<uint32_t> ChangedEntries(TensorView before, TensorView after) {
  std::vector<uint32_t> changed;
  for (uint32_t i = 0; i < before.size; ++i) {
    if (before.Slice(i, 1).bytes() != after.Slice(i, 1).bytes()) changed.push_back(i);
  }
  return changed;
}

CompressorState::CompressorState(const Layout& layout, const Compressor& compressor)
    : momentum(layout.size()) {
  for (const TensorSpec& spec : layout) feedback.emplace_back(compressor, spec.size());
}

std::vector<std::string_view> CompressorState::Parts() const {
  std::vector<std::string_view> parts;
  for (size_t i = 0; i < feedback.size(); ++i) {
    parts.push_back(View(feedback[i].residual()).bytes());
    parts.push_back(View(momentum[i]).bytes());
  }
  return parts;
}

void CompressorState::Clear(size_t tensor) {
  feedback[tensor].set_residual({});
  momentum[tensor].clear();
}

void CompressorState::ClearWhereChanged(size_t tensor, TensorView before, TensorView after) {
  const std::span<const float> kept = feedback[tensor].residual();
  std::vector<float> residual(kept.begin(), kept.end());
  for (const uint32_t i : ChangedEntries(before, after)) {
    if (!residual.empty()) residual[i] = 0;
    if (!momentum[tensor].empty()) momentum[tensor][i] = 0;
  }
  feedback[tensor].set_residual(std::move(residual));
}

absl::Status CompressorState::Restore(std::span<const std::string_view> parts) {
  if (parts.size() != 2 * feedback.size()) {
    return Damaged("the state has ", parts.size(), " parts, expected ", 2 * feedback.size());
  }
  for (size_t i = 0; i < parts.size(); ++i) {
    ABSL_RETURN_IF_ERROR(CheckStateVector(parts[i], feedback[i / 2].size()));
  }
  for (size_t i = 0; i < feedback.size(); ++i) {
    feedback[i].set_residual(StateVector(parts[2 * i]));
    momentum[i] = StateVector(parts[2 * i + 1]);
  }
  return absl::OkStatus();
}

}  // namespace gradwire
