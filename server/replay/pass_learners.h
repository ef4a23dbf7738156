// Which of a job's ranks take part in the passes through one table. A share that goes to a rank
// which only acts is never read.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "gradwire/v1/replay.pb.h"
#include "server/jobs/membership.h"

namespace gradwire::server {

// Not thread-safe.
class PassLearners {
 public:
  // The ranks that can read no share of a pass which `request` begins, ascending.
  static std::vector<uint32_t> Absent(const v1::BeginPass& request,
                                      std::span<const Presence> presences);

  // A process that takes a rank over has missed no pass.
  void NoteProcess(uint32_t rank, uint64_t incarnation);
  // These two take a request that has its absent ranks. kUnavailable, with the ranks, if this one
  // has begun a pass before and others have yet to begin any.
  absl::Status CheckOthersLearn(const v1::BeginPass& request) const;
  void NoteBegun(const v1::BeginPass& request);

 private:
  struct Learner {
    uint64_t incarnation = 0;
    bool has_begun = false;
    bool was_given_share = false;
  };

  std::map<uint32_t, Learner> ranks_;
};

}  // namespace gradwire::server
