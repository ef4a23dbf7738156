#include "gradwire/tensor.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "absl/log/check.h"
#include "common/tensor/kernels.h"
#include "hwy/base.h"

namespace gradwire {
namespace {

static_assert(std::endian::native == std::endian::little, "the formats are little-endian");

template <typename Visitor>
auto VisitDType(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::kFloat64:
      return visit(double{});
    case DType::kFloat16:
      return visit(hwy::float16_t{});
    case DType::kBFloat16:
      return visit(hwy::bfloat16_t{});
    case DType::kInt64:
      return visit(int64_t{});
    case DType::kFloat32:
      break;
  }
  return visit(float{});
}

template <typename T>
T LoadAt(const void* data, size_t index) {
  T value;
  hwy::CopyBytes<sizeof(T)>(static_cast<const char*>(data) + index * sizeof(T), &value);
  return value;
}

template <typename To, typename From>
To ConvertValue(From value) {
  if constexpr (hwy::IsSpecialFloat<From>()) {
    return ConvertValue<To>(hwy::ConvertScalarTo<float>(value));
  } else if constexpr (hwy::IsSpecialFloat<To>()) {
    return hwy::ConvertScalarTo<To>(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<To> && !std::is_integral_v<From>) {
    constexpr double kLargest = 0x1.fffffffffffffp62;
    const double rounded = std::nearbyint(static_cast<double>(value));
    return std::isnan(rounded) ? 0 : static_cast<To>(std::clamp(rounded, -kLargest, kLargest));
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace

size_t ByteWidth(DType dtype) {
  return VisitDType(dtype, [](auto zero) { return sizeof(zero); });
}

std::string_view DTypeName(DType dtype) {
  constexpr std::array<std::string_view, 5> kNames = {"float32", "float64", "float16", "bfloat16",
                                                      "int64"};
  return kNames.at(static_cast<size_t>(dtype));
}

DType HeldAs(DType dtype) { return ByteWidth(dtype) == 8 ? DType::kFloat64 : DType::kFloat32; }

float LargestFinite(DType dtype) {
  return dtype == DType::kFloat16 ? 65504 : dtype == DType::kBFloat16 ? 0x1.fep127F : FLT_MAX;
}

void Convert(TensorView from, MutableTensorView to) {
  CHECK_EQ(from.size, to.size);
  if (from.size == 0) return;
  if (from.dtype == to.dtype) {
    std::memmove(to.data, from.data, from.bytes().size());
    return;
  }
  VisitDType(from.dtype, [&]<typename From>(From) {
    VisitDType(to.dtype, [&]<typename To>(To) {
      auto* out = static_cast<To*>(to.data);
      for (size_t i = 0; i < from.size; ++i) out[i] = ConvertValue<To>(LoadAt<From>(from.data, i));
    });
  });
}

double Peak(TensorView view) {
  if (HeldAs(view.dtype) == DType::kFloat64) {
    // Magnitudes order as their bit patterns do, with NaN above infinity.
    uint64_t peak = 0;
    std::array<double, kBlockSize> block;
    for (size_t begin = 0; begin < view.size; begin += kBlockSize) {
      const std::span values(block.data(), std::min(kBlockSize, view.size - begin));
      Convert(view.Slice(begin, values.size()), MutableView(values));
      for (double x : values) peak = std::max(peak, std::bit_cast<uint64_t>(std::fabs(x)));
    }
    return std::bit_cast<double>(peak);
  }
  if (view.dtype == DType::kFloat32 && std::bit_cast<uintptr_t>(view.data) % sizeof(float) == 0) {
    return std::bit_cast<float>(
        kernels::PeakBits({static_cast<const float*>(view.data), view.size}));
  }
  uint32_t peak = 0;
  std::array<float, kBlockSize> block;
  for (size_t begin = 0; begin < view.size; begin += kBlockSize) {
    const std::span values(block.data(), std::min(kBlockSize, view.size - begin));
    Convert(view.Slice(begin, values.size()), MutableView(values));
    peak = std::max(peak, kernels::PeakBits(values));
  }
  return std::bit_cast<float>(peak);
}

}  // namespace gradwire
