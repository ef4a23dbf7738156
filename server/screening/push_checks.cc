#include "server/screening/push_checks.h"

#include <cfloat>

#include "common/base/errors.h"
#include "common/compression/bit_counts.h"
#include "common/round/downlink.h"

namespace gradwire::server {
namespace {

absl::Status CheckDensity(const CompressedTensor& tensor, size_t whole_size,
                          const Compressor& uplink, uint64_t round) {
  // The smallest form of a few signs is their floats.
  constexpr size_t kMostSignsAsFloats = 8;
  const MethodInfo& method = MethodOf(uplink);
  const auto* sparse = std::get_if<SparseForm>(&tensor.form);
  const bool has_values = sparse != nullptr
                              ? sparse->coding != ValueCoding::kSign && !sparse->values.empty()
                              : std::holds_alternative<DenseForm>(tensor.form);
  if (method.sends_signs() && has_values && tensor.size > kMostSignsAsFloats) {
    return Damaged("it has values, and the recipe allows only signs");
  }
  if (!method.sparse()) return absl::OkStatus();
  const size_t count = sparse != nullptr ? sparse->indices.size() : NonzeroIndices(tensor).size();
  const size_t most = EntriesToKeep(whole_size, DensityInRound(uplink, round));
  if (count <= most) return absl::OkStatus();
  return Damaged("it has ", count, " entries, and the recipe's density allows ", most);
}

}  // namespace

absl::Status CheckPushedTensors(std::span<const CompressedTensor> tensors,
                                const ExchangeSpec& whole, uint64_t base_version) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    const TensorSpec& spec = whole.layout[i];
    absl::Status status;
    if (!IsFloat(spec.dtype)) continue;
    const double limit = !tensors[i].replaces            ? kMaxPushMagnitude
                         : spec.dtype == DType::kFloat64 ? DBL_MAX
                                                         : LargestFinite(spec.dtype);
    if (const double peak = Peak(tensors[i]); peak > limit) {
      status = Damaged("a value of magnitude ", peak, " is over the limit of ", limit);
    } else if (tensors[i].kept != 0) {
      status = Damaged("only a result can keep a share of the old values");
    } else if (spec.role == Role::kParameter && !tensors[i].replaces) {
      // The density only falls during warm-up, and the push was made no earlier than its base.
      status = CheckDensity(tensors[i], spec.size(), whole.recipe.uplink, base_version + 1);
    }
    if (!status.ok()) return InContext("bad payload: tensor " + Quote(spec.name), status);
  }
  return absl::OkStatus();
}

}  // namespace gradwire::server
