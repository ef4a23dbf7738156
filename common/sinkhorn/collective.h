// The steps at which the ranks of a group combine their per-expert numbers. Nothing else about the
// logits ever leaves a rank.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

namespace gradwire::sinkhorn {

// The most numbers that a rank gives to one step.
inline constexpr size_t kMaxShareValues = size_t{1} << 18;

// The numbers are sent, and never change.
enum class Combination : uint8_t {
  kSweep = 1,  // Log-sum-exp of the log of each expert's mass.
  kSum = 2,
  // Grants requests for places in order: by tier, then by rank. A rank gives the room of each
  // expert, and then each expert's requests tier by tier. The result is read with Allotment.
  kAllot = 3,
};

// What all ranks of a step must agree on.
struct Terms {
  Combination combination = Combination::kSum;
  uint32_t step = 0;  // Counted from the start of the call.
  uint32_t experts = 0;
  uint32_t problems = 0;
  uint32_t k = 0;
  double capacity_factor = 0;
  double tolerance = 0;
  uint32_t max_sweeps = 0;
  uint32_t start_checksum = 0;  // Of the scalings that balancing starts from.
};

struct Share {
  Terms terms;
  uint64_t tokens = 0;
  std::vector<double> values;
};

// Combines one share from each rank, in rank order; tokens are summed. Refuses ranks that disagree.
absl::StatusOr<Share> Combine(std::span<const Share> shares);

// The tokens that are not padding, of that many: each has a mass of 1 in all. A count that is
// within `tolerance` of them all, as a share, is taken for all.
uint64_t RealTokens(std::span<const double> log_masses, uint64_t tokens, double tolerance = 1e-6);

// The sum over experts of |mass / tokens - 1 / experts|.
double BalanceError(std::span<const double> log_masses, uint64_t tokens);

// The result of a kAllot step, as one rank reads it.
class Allotment {
 public:
  Allotment(std::vector<double> values, int rank) : values_(std::move(values)), rank_(rank) {}

  // The places that `expert` gave to all ranks.
  uint64_t granted(size_t expert) const { return static_cast<uint64_t>(values_[4 * expert]); }
  // Whether this rank's next request of that tier is granted.
  bool Take(size_t expert, size_t tier);

 private:
  // For each expert: the places granted; then the tier and the rank at which the room ran out, and
  // how many of those requests are granted.
  std::vector<double> values_;
  int rank_;
};

// How one rank takes part in such steps.
class Collective {
 public:
  virtual ~Collective() = default;
  virtual int rank() const = 0;
  // Waits for the other ranks' shares, and gives what Combine makes of them all.
  virtual absl::StatusOr<Share> Combine(const Share& mine) = 0;
  // Takes part in a step by failing it. Returns the error that every rank gets.
  virtual absl::Status Refuse(const absl::Status& cause) = 0;
};

// A group of one.
class Alone : public Collective {
 public:
  int rank() const override { return 0; }
  absl::StatusOr<Share> Combine(const Share& mine) override {
    return sinkhorn::Combine({&mine, 1});
  }
  absl::Status Refuse(const absl::Status& cause) override { return cause; }
};

}  // namespace gradwire::sinkhorn
