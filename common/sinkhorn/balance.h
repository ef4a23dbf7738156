// Sinkhorn balancing of tokens over experts, alone or with the rows spread over a group.
#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "common/sinkhorn/collective.h"
#include "gradwire/sinkhorn.h"
#include "gradwire/tensor.h"

namespace gradwire::sinkhorn {

inline constexpr size_t kMaxExperts = 16'384;
inline constexpr size_t kMaxLogits = size_t{1} << 31;

// This rank's logits: problems by tokens by experts.
struct Logits {
  TensorView values;
  size_t problems = 1;
  size_t tokens = 0;
  size_t experts = 0;

  // Leading extents are problems. Refuses a shape that is not valid or is over a limit.
  static absl::StatusOr<Logits> Create(TensorView values, std::span<const int64_t> shape);

  size_t problem_size() const { return tokens * experts; }
  TensorView Problem(size_t index) const {
    return values.Slice(index * problem_size(), problem_size());
  }
};

// Finds the scalings, and writes this rank's rows of the log plan if `log_plan` is given. All ranks
// get the same error. `terms` holds whatever else the ranks must agree on. A problem with fewer
// real tokens than `least_tokens` keeps the scalings that it starts from.
absl::StatusOr<Balanced> Balance(const Logits& logits, const BalanceOptions& options,
                                 Collective& group, std::optional<MutableTensorView> log_plan,
                                 Terms terms = {}, uint64_t least_tokens = 0);

}  // namespace gradwire::sinkhorn
