#include "common/publication/version_layout.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <set>
#include <thread>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/errors.h"
#include "common/formats/archive.h"
#include "common/tensor/bit_kernels.h"

namespace gradwire::publication {
namespace {

using experience::Array;
using experience::ElementType;

constexpr uint64_t kTensorAlignment = 16;
constexpr size_t kPartWords = size_t{1} << 23;

kernels::WordFormat WordFormatOf(ElementType type) {
  const bool wide_exponent = type == ElementType::kBFloat16 || type == ElementType::kFloat32;
  return {std::min(ElementBytes(type), sizeof(uint64_t)), wide_exponent                   ? 7
                                                          : type == ElementType::kFloat16 ? 10
                                                          : type == ElementType::kFloat64 ? 4
                                                                                          : 15};
}

absl::Status CheckTensor(const ModelTensor& tensor) {
  const auto too_long = [](const std::string& name) { return name.size() > kMaxTensorNameBytes; };
  if (too_long(tensor.name) || std::ranges::any_of(tensor.state_names, too_long))
    return Invalid("its name is over ", kMaxTensorNameBytes, " bytes");
  if (tensor.type > experience::kLastElementType) return Invalid("its type is unknown");
  return ValidateShape(tensor.shape);
}

// A setting that is not given takes the job's value.
bool TakesTypeOf(const ModelTensor& offered, const ModelTensor& published) {
  return offered.keeps_type && !published.keeps_type && AsFloatType(offered.type) &&
         AsFloatType(published.type) && offered.name == published.name &&
         offered.shape == published.shape;
}

}  // namespace

bool HoldsExactly(ElementType holder, ElementType held) {
  return holder == held ||
         (AsFloatType(holder) && AsFloatType(held) && ElementBytes(holder) > ElementBytes(held));
}

std::string WithoutInnerWrappers(std::string_view name) {
  std::vector<std::string_view> parts = absl::StrSplit(name, '.');
  for (const char* wrapper : {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
    std::erase(parts, wrapper);
  return absl::StrJoin(parts, ".");
}

std::string Unwrapped(std::string_view name) {
  return std::string(absl::StripPrefix(WithoutInnerWrappers(name), "module."));
}

std::string DescribeForm(ElementType type, std::span<const int64_t> shape) {
  return absl::StrCat(ElementTypeName(type), " [", absl::StrJoin(shape, ", "), "]");
}

uint32_t ChecksumOfParts(std::span<const uint32_t> checksums) {
  return Crc32c({reinterpret_cast<const char*>(checksums.data()), checksums.size_bytes()});
}

absl::StatusOr<VersionLayout> VersionLayout::Create(std::vector<ModelTensor> tensors) {
  // With this, a short description cannot ask for much memory in segments.
  constexpr uint64_t kMaxElements = uint64_t{1} << 40;
  VersionLayout layout;
  std::set<std::string_view> names;
  size_t words_in_part = kPartWords;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const ModelTensor& tensor = tensors[i];
    ABSL_RETURN_IF_ERROR(InContext("tensor " + Quote(tensor.name), CheckTensor(tensor)));
    if (!names.insert(tensor.name).second) return Invalid("two tensors are ", Quote(tensor.name));
    const size_t elements = Array{tensor.type, tensor.shape}.size();
    layout.elements_ += elements;
    if (layout.elements_ > kMaxElements)
      return OverLimit("the model has over ", kMaxElements, " elements");
    const kernels::WordFormat format = WordFormatOf(tensor.type);
    const size_t words = elements * ElementBytes(tensor.type) / format.bytes;
    layout.bytes_ = (layout.bytes_ + kTensorAlignment - 1) / kTensorAlignment * kTensorAlignment;
    layout.offsets_.push_back(layout.bytes_);
    for (size_t first = 0; first < words; first += kSegmentWords) {
      if (words_in_part >= kPartWords) {
        layout.parts_.emplace_back();
        words_in_part = 0;
      }
      const Segment segment = {i, first, std::min(kSegmentWords, words - first), format,
                               layout.bytes_};
      layout.parts_.back().push_back(segment);
      words_in_part += segment.words;
      layout.bytes_ += segment.bytes();
    }
  }
  if (layout.elements_ == 0) return Invalid("the model has no weights");
  layout.tensors_ = std::move(tensors);
  return layout;
}

Array VersionLayout::TensorIn(char* version, size_t tensor) const {
  char* const data = version + offsets_[tensor];
  return {tensors_[tensor].type, tensors_[tensor].shape, data, {std::shared_ptr<char[]>(), data}};
}

void VersionLayout::ForEachPart(int threads, absl::FunctionRef<void(size_t)> work) const {
  std::atomic<size_t> next = 0;
  const auto take_parts = [&] {
    for (size_t part = next++; part < parts_.size(); part = next++) work(part);
  };
  std::vector<std::jthread> helpers;
  while (std::ssize(helpers) + 1 < std::min<ptrdiff_t>(threads, std::ssize(parts_)))
    helpers.emplace_back(take_parts);
  take_parts();
}

uint32_t VersionLayout::Checksum(std::string_view version, int threads) const {
  std::vector<uint32_t> checksums(parts_.size());
  ForEachPart(threads, [&](size_t part) {
    for (const Segment& segment : parts_[part]) {
      checksums[part] =
          kernels::ExtendCrc32c(checksums[part], version.substr(segment.offset, segment.bytes()));
    }
  });
  return ChecksumOfParts(checksums);
}

absl::Status VersionLayout::CheckValues(std::span<const Array> values) const {
  if (values.size() != tensors_.size())
    return Invalid("there are ", values.size(), " tensors, expected ", tensors_.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const ModelTensor& tensor = tensors_[i];
    const bool rounds =
        !tensor.keeps_type && AsFloatType(tensor.type) && AsFloatType(values[i].type);
    if (values[i].shape == tensor.shape && (rounds || HoldsExactly(tensor.type, values[i].type)))
      continue;
    return Invalid("tensor ", Quote(tensor.name), " is ",
                   DescribeForm(values[i].type, values[i].shape), ", but it is published as ",
                   DescribeForm(tensor.type, tensor.shape));
  }
  return absl::OkStatus();
}

absl::Status VersionLayout::CheckSuits(const VersionLayout& other) const {
  const auto describe = [](const std::vector<ModelTensor>& tensors, size_t i) -> std::string {
    if (i >= tensors.size()) return "no more tensors";
    return absl::StrCat(Quote(tensors[i].name), " as ",
                        DescribeForm(tensors[i].type, tensors[i].shape));
  };
  for (size_t i = 0; i < std::max(tensors_.size(), other.tensors_.size()); ++i) {
    if (i < std::min(tensors_.size(), other.tensors_.size()) &&
        TakesTypeOf(other.tensors_[i], tensors_[i]))
      continue;
    const std::string own = describe(tensors_, i);
    const std::string others = describe(other.tensors_, i);
    if (own != others) return Refused("it has ", others, " where the versions have ", own);
  }
  return absl::OkStatus();
}

}  // namespace gradwire::publication
