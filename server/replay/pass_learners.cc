#include "server/replay/pass_learners.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace gradwire::server {

std::vector<uint32_t> PassLearners::Absent(const v1::BeginPass& request,
                                           std::span<const Presence> presences) {
  std::vector<uint32_t> absent;
  for (uint32_t rank = 0; rank < std::min<size_t>(request.learners(), presences.size()); ++rank) {
    const bool gone = presences[rank] == Presence::kLeft || presences[rank] == Presence::kRemoved;
    if (gone && rank != request.learner()) absent.push_back(rank);
  }
  return absent;
}

void PassLearners::NoteProcess(uint32_t rank, uint64_t incarnation) {
  Learner& learner = ranks_[rank];
  if (learner.incarnation != 0 && learner.incarnation != incarnation) learner = {};
  learner.incarnation = incarnation;
}

absl::Status PassLearners::CheckOthersLearn(const v1::BeginPass& request) const {
  constexpr size_t kMostNamed = 16;
  const auto own = ranks_.find(request.learner());
  if (own == ranks_.end() || !own->second.has_begun) return absl::OkStatus();
  std::vector<uint32_t> idle;
  for (const auto& [rank, other] : ranks_) {
    if (other.was_given_share && !other.has_begun && idle.size() < kMostNamed &&
        !std::ranges::binary_search(request.absent(), rank))
      idle.push_back(rank);
  }
  if (idle.empty()) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat(
      "rank ", absl::StrJoin(idle, ", "), " never began the last pass, so part of the table went ",
      "unread. A pass is divided among all ranks; if only some learn, give each its own number "
      "and ",
      "their count, as in shuffled_pass(0, 1) for a single learner"));
}

void PassLearners::NoteBegun(const v1::BeginPass& request) {
  ranks_[request.learner()].has_begun = true;
  for (uint32_t rank = 0; rank < request.learners(); ++rank) {
    if (!std::ranges::binary_search(request.absent(), rank)) ranks_[rank].was_given_share = true;
  }
}

}  // namespace gradwire::server
