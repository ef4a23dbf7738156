// The server's half of a round's mathematics: from the workers' tensors to the published result.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/round/auto_rule.h"
#include "common/round/compressor_state.h"
#include "gradwire/compression.h"

namespace gradwire {

// Pushes that enter the server's state may not exceed this magnitude. It leaves workers room to
// accumulate updates of kMaxUpdateMagnitude, and the server room for the largest outer step.
inline constexpr double kMaxPushMagnitude = 0x1p76;

struct PushedTensors {
  std::span<const CompressedTensor> tensors;
  uint64_t examples = 1;
  // What the guard scales its changes by. Below 1, the second leaves out its replacements.
  double parameter_scale = 1;
  double buffer_scale = 1;
};

// Aggregates the pushes, tensor by tensor. If no push has an example, all weigh the same. Buffers,
// and the `loaded` parameters (ascending), take the mean of the replacements that were sent.
std::vector<CompressedTensor> Aggregate(std::span<const PushedTensors> pushes, const Layout& layout,
                                        Aggregation aggregation,
                                        std::span<const uint32_t> loaded = {});

// What a round under an automatic rule is to do.
struct AutoRound {
  OuterFactors factors;
  uint64_t result_bytes = 0;  // For the parameters.
  uint64_t steps = 1;         // The most that a push has.
  bool last = false;
};

// How a round selects from each tensor, or nothing where it does not. `present` is false for the
// tensors that no worker sent, or that are replaced.
std::vector<std::optional<RoundSettings>> SelectionFor(const Layout& layout, const Recipe& recipe,
                                                       const std::vector<bool>& present,
                                                       uint64_t round,
                                                       const std::optional<AutoRound>& automatic);

// What a sparse method sends of a whole tensor, given at least the entries that it would select.
CompressedTensor SelectAmong(const CompressedTensor& candidates, const Compressor& compressor,
                             RoundSettings settings);

// The outer step and the downlink compressor, with the state of both. Not thread-safe.
class Downlink {
 public:
  // Requires a valid layout and recipe.
  Downlink(Layout layout, const Recipe& recipe);

  // The payload to publish for round `round`. A tensor that no worker sent stays absent.
  std::string Encode(std::span<const CompressedTensor> aggregate, uint64_t round, int threads = 1);

  // Changes the state as Encode did when it turned `aggregate` into `published`. It selects
  // nothing, so a stored round replays the same under any later release.
  void Replay(std::span<const CompressedTensor> aggregate,
              std::span<const CompressedTensor> published);

  // The same two under an automatic rule.
  std::string Encode(std::span<const CompressedTensor> aggregate, const AutoRound& round,
                     int threads = 1);
  void Replay(std::span<const CompressedTensor> aggregate,
              std::span<const CompressedTensor> published, OuterFactors factors);

  // For a shard, which holds part of each tensor, and changes its state by Replay. This gives the
  // largest entries that Encode would select from.
  CompressedTensor Candidates(size_t tensor, const CompressedTensor& aggregate,
                              OuterFactors factors, size_t count);
  // What Encode would publish of a tensor that it does not select from.
  CompressedTensor Unselected(size_t tensor, const CompressedTensor& aggregate) const;

  // Whether Encode changes anything, and so whether Replay is needed.
  bool has_state() const { return sparse_ || recipe_.outer_momentum != 0; }

  CompressorState& state() { return state_; }
  const CompressorState& state() const { return state_; }

 private:
  bool PassesThrough(size_t tensor, const CompressedTensor& aggregate) const;
  // What was left of a tensor's changes does not apply to its replacement.
  void ForgetReplaced(std::span<const CompressedTensor> aggregate);
  CompressedTensor OuterStep(const CompressedTensor& aggregate, std::vector<float>& momentum) const;

  Layout layout_;
  Recipe recipe_;
  bool sparse_;
  CompressorState state_;
};

}  // namespace gradwire
