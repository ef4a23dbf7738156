#include "gradwire/tensor.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/errors.h"

namespace gradwire {
namespace {

std::string ShapeText(std::span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

std::string_view RoleName(Role role) { return role == Role::kBuffer ? "buffer" : "parameter"; }
std::vector<std::string_view> PartsWithoutWrappers(std::string_view name) {
  return absl::StrSplit(name, '.', [](std::string_view part) {
    return part != "module" && part != "_orig_mod" && part != "_checkpoint_wrapped_module";
  });
}

}  // namespace

size_t TensorSpec::size() const {
  size_t size = 1;
  for (int64_t extent : shape) size *= static_cast<size_t>(extent);
  return size;
}

absl::Status ValidateShape(std::span<const int64_t> shape) {
  if (shape.size() > kMaxDimensions) {
    return Invalid("shape has ", shape.size(), " dimensions; the limit is ", kMaxDimensions);
  }
  // Zero extents count as one, so that an empty tensor cannot claim overflowing strides.
  size_t size = 1;
  for (int64_t extent : shape) {
    if (extent < 0) return Invalid("shape ", ShapeText(shape), " has a negative extent");
    const auto factor = static_cast<size_t>(std::max<int64_t>(extent, 1));
    if (factor > kMaxTensorElements / size) {
      return Invalid("shape ", ShapeText(shape), " is over the limit of ", kMaxTensorElements,
                     " elements a tensor");
    }
    size *= factor;
  }
  return absl::OkStatus();
}

absl::Status ValidateLayout(const Layout& layout) {
  std::set<std::string_view> names;
  for (const TensorSpec& tensor : layout) {
    const std::string context = absl::StrCat("tensor ", Quote(tensor.name));
    if (tensor.name.empty() || tensor.name.size() > kMaxTensorNameBytes) {
      return Invalid(context, ": a name takes 1 to ", kMaxTensorNameBytes, " bytes");
    }
    if (!names.insert(tensor.name).second) return Invalid(context, " appears twice");
    ABSL_RETURN_IF_ERROR(InContext(context, ValidateShape(tensor.shape)));
    if (tensor.complex && (tensor.shape.empty() || tensor.shape.back() != 2))
      return Invalid(context, ": a complex tensor's last extent must be 2");
    if (!IsFloat(tensor.dtype) && tensor.role != Role::kBuffer) {
      return Invalid(context, ": only buffers can hold integers");
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSameLayout(const Layout& expected, const Layout& actual) {
  std::map<std::string_view, size_t> places;
  for (size_t i = 0; i < expected.size(); ++i) places[expected[i].name] = i;
  for (size_t i = 0; i < std::min(expected.size(), actual.size()); ++i) {
    const TensorSpec& want = expected[i];
    const TensorSpec& got = actual[i];
    const auto differs = [&](std::string_view field, std::string_view a, std::string_view b) {
      return Invalid("tensor ", i, " (", Quote(got.name), ") has ", field, " ", a, ", expected ",
                     b);
    };
    if (const auto place = places.find(got.name); place != places.end() && place->second != i) {
      return differs("place", absl::StrCat(i), absl::StrCat(place->second));
    }
    if (got.shape != want.shape) {
      return differs("shape", ShapeText(got.shape), ShapeText(want.shape));
    }
    if (got.dtype != want.dtype) {
      return differs("dtype", DTypeName(got.dtype), DTypeName(want.dtype));
    }
    if (got.role != want.role) return differs("role", RoleName(got.role), RoleName(want.role));
  }
  if (expected.size() != actual.size()) {
    return Invalid("the layout has ", actual.size(), " tensors, expected ", expected.size());
  }
  return absl::OkStatus();
}

absl::Status CheckSameNames(const Layout& expected, const Layout& actual) {
  for (size_t i = 0; i < expected.size(); ++i) {
    if (PartsWithoutWrappers(actual[i].name) != PartsWithoutWrappers(expected[i].name))
      return Invalid("tensor ", i, " is named ", Quote(actual[i].name), ", expected ",
                     Quote(expected[i].name));
  }
  return absl::OkStatus();
}

bool HasIntegersAsFloats(const Layout& layout) {
  return std::ranges::find(layout, DType::kIntegerAsFloat64, &TensorSpec::dtype) != layout.end();
}

absl::Status CheckFits(const TensorSpec& spec, TensorView view) {
  const bool any_integer = spec.dtype == DType::kIntegerAsFloat64 && !IsFloat(view.dtype);
  if (view.size == spec.size() && (view.dtype == spec.dtype || any_integer))
    return absl::OkStatus();
  return Invalid("tensor ", Quote(spec.name), " has ", view.size, " entries of ",
                 DTypeName(view.dtype), ", expected ", spec.size(), " of ", DTypeName(spec.dtype));
}

uint64_t ElementCount(const Layout& layout) {
  uint64_t count = 0;
  for (const TensorSpec& tensor : layout) count += tensor.size();
  return count;
}

}  // namespace gradwire
