// The ranks that this process holds. A sampler that is given no rank looks here, since one that
// came from an argument or from the server is in no environment variable.
#pragma once

#include <functional>
#include <optional>
#include <thread>

#include "absl/status/statusor.h"

namespace gradwire {

struct RankInWorld {
  int rank;
  int world_size;

  bool operator==(const RankInWorld&) const = default;
};

// Lists a rank for as long as it lives and `is_open` says so. Thread-safe.
class HeldRank {
 public:
  HeldRank(RankInWorld place, std::function<bool()> is_open);
  HeldRank(const HeldRank&) = delete;
  HeldRank& operator=(const HeldRank&) = delete;
  ~HeldRank();

  // The rank in the largest job that this thread has joined, or else that the process has. Refuses
  // to choose between several.
  static absl::StatusOr<std::optional<RankInWorld>> Find();

 private:
  const RankInWorld place_;
  const std::function<bool()> is_open_;
  const std::thread::id thread_ = std::this_thread::get_id();
};

}  // namespace gradwire
