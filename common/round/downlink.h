// The server's half of a round's mathematics: from the aggregate to the published result.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/round/auto_rule.h"
#include "gradwire/compression.h"

namespace gradwire {

// Pushes that enter the server's state may not exceed this magnitude. It leaves workers room to
// accumulate updates of kMaxUpdateMagnitude, and the server room for the largest outer step.
inline constexpr double kMaxPushMagnitude = 0x1p76;

// What a round under an automatic rule is to do.
struct AutoRound {
  Factors factors;
  uint64_t result_bytes = 0;  // For the parameters.
  uint64_t steps = 1;         // The most that a push has.
  Damping damping = Damping::kUsual;
};

// How a round selects from each tensor, or nothing where it does not. `present` is false for the
// tensors that no worker sent, or that are replaced.
std::vector<std::optional<RoundSettings>> SelectionFor(const Layout& layout, const Recipe& recipe,
                                                       const std::vector<bool>& present,
                                                       uint64_t round,
                                                       const std::optional<AutoRound>& automatic);

// The outer step and the downlink compressor, with the momentum of the one and the residual of the
// other. Not thread-safe.
class Downlink {
 public:
  // Requires a valid layout and recipe.
  Downlink(Layout layout, const Recipe& recipe);

  // Takes in the aggregate of round `round`, and gives the tensors to publish. One that no worker
  // sent stays absent.
  std::vector<CompressedTensor> Publish(std::span<const CompressedTensor> aggregate, uint64_t round,
                                        const std::optional<AutoRound>& automatic = std::nullopt,
                                        int threads = 1);
  // The same for a round whose entries have been selected already, by a leader or before a restart.
  // So a stored round has the same result under any later release.
  void Follow(std::span<const CompressedTensor> aggregate, Factors factors,
              std::span<const CompressedTensor> selected);

  // For a shard, which holds part of each tensor. Neither changes the state. The first gives the
  // largest entries that Publish would select from, and the second all of them.
  SparseForm Candidates(size_t tensor, const CompressedTensor& aggregate, Factors factors,
                        size_t count);
  CompressedTensor Unselected(size_t tensor, const CompressedTensor& aggregate) const;

  // Whether a round changes anything here.
  bool has_state() const { return sparse_ || recipe_.outer_momentum != 0; }
  std::span<const float> residual(size_t tensor) const { return feedback_[tensor].residual(); }
  // The residual and the momentum of each tensor in turn, as float32; empty where there is none.
  std::vector<std::string_view> Parts() const;
  absl::Status Restore(std::span<const std::string_view> parts);

 private:
  bool PassesThrough(size_t tensor, const CompressedTensor& aggregate) const;
  CompressedTensor OuterStep(const CompressedTensor& aggregate, std::vector<float>& momentum) const;
  // `select` gives what to send of a tensor's residual.
  std::vector<CompressedTensor> Commit(std::span<const CompressedTensor> aggregate, Factors factors,
                                       absl::FunctionRef<CompressedTensor(size_t tensor)> select);

  Layout layout_;
  Recipe recipe_;
  bool sparse_;
  std::vector<ErrorFeedback> feedback_;
  std::vector<std::vector<float>> momentum_;
};

}  // namespace gradwire
