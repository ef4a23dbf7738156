#include "common/compression/method.h"

#include <algorithm>
#include <array>
#include <string>

#include "common/base/errors.h"

namespace gradwire {

extern const MethodInfo kNoneMethod, kDgcMethod, kStcMethod, kSignSgdMethod;

namespace {
constexpr std::array kMethods = {&kNoneMethod, &kDgcMethod, &kStcMethod, &kSignSgdMethod};
}  // namespace

SparseForm SelectForRound(const Signal& signal, const Compressor& compressor,
                          const RoundSettings& round) {
  SparseForm entries = SelectLargest(signal, round.density, compressor.sample_fraction, round.seed);
  for (float& value : entries.values)
    value = std::clamp(value, -round.max_magnitude, round.max_magnitude);
  return entries;
}

const MethodInfo* FindMethod(Method method) {
  for (const MethodInfo* info : kMethods) {
    if (info->method == method) return info;
  }
  return nullptr;
}

std::string_view MethodName(Method method) {
  const MethodInfo* info = FindMethod(method);
  return info != nullptr ? info->name : "unknown";
}

absl::StatusOr<Method> ParseMethod(std::string_view name) {
  std::string known;
  for (const MethodInfo* info : kMethods) {
    if (info->name == name) return info->method;
    absl::StrAppend(&known, known.empty() ? "" : ", ", info->name);
  }
  return Invalid("compressor ", Quote(name), " is not one of ", known);
}

}  // namespace gradwire
