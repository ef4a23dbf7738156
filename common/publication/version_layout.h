// Where a published model's tensors lie in the bytes of one version, and how those are cut up for
// coding. docs/wire-format.md is the specification.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "common/publication/change_kernels.h"
#include "gradwire/publication.h"

namespace gradwire::publication {

inline constexpr size_t kSegmentWords = size_t{1} << 20;

// Consecutive words of one tensor.
struct Segment {
  size_t tensor;
  size_t first_word;
  size_t words;
  kernels::WordFormat format;
  uint64_t offset;  // In the version.

  size_t bytes() const { return words * format.bytes; }
};

// Consecutive segments that are coded together, and apart from all others.
using Part = std::vector<Segment>;

class VersionLayout {
 public:
  // Refuses a model without tensors, a bad shape or type, and a name that comes twice.
  static absl::StatusOr<VersionLayout> Create(std::vector<ModelTensor> tensors);

  const std::vector<ModelTensor>& tensors() const { return tensors_; }
  uint64_t elements() const { return elements_; }
  uint64_t bytes() const { return bytes_; }
  const std::vector<Part>& parts() const { return parts_; }

  // It borrows from `version`, and is writable.
  experience::Array TensorIn(char* version, size_t tensor) const;
  // Calls `work` with the number of each part, on up to that many threads at once.
  void ForEachPart(int threads, absl::FunctionRef<void(size_t)> work) const;
  uint32_t Checksum(std::string_view version, int threads) const;

  // Refuses values of another number, shape or kind than the tensors', and those that would be
  // rounded for a tensor that keeps its type.
  absl::Status CheckValues(std::span<const experience::Array> values) const;
  // Whether a publisher of the other model can make these versions. Names the first tensor in
  // which it differs.
  absl::Status CheckSuits(const VersionLayout& other) const;

 private:
  std::vector<ModelTensor> tensors_;
  std::vector<uint64_t> offsets_;
  std::vector<Part> parts_;
  uint64_t elements_ = 0;
  uint64_t bytes_ = 0;
};

// A version's checksum, given the CRC32C of each part's segments.
uint32_t ChecksumOfParts(std::span<const uint32_t> checksums);

// Whether every value of type `held` is also one of type `holder`.
bool HoldsExactly(experience::ElementType holder, experience::ElementType held);

// Without the parts that torch.compile, activation checkpointing and FSDP add, and without a first
// part that DistributedDataParallel may have added.
std::string Unwrapped(std::string_view name);
// The same, but it keeps that first part.
std::string WithoutInnerWrappers(std::string_view name);

// For example "bfloat16 [768, 3]".
std::string DescribeForm(experience::ElementType type, std::span<const int64_t> shape);

}  // namespace gradwire::publication
