// Where the runs of one exchange begin and end, as a state machine that does no I/O. Each run has a
// ledger of its own. A run has ended when every rank has finished and left.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "server/exchange/census_taker.h"
#include "server/jobs/membership.h"

namespace gradwire::server {

inline constexpr int kMaxRuns = 1024;

// Both clocks. Leases go by the first, and only the second outlasts a restart.
struct Moment {
  absl::Time steady;
  absl::Time wall;
};

// Thread-safe. A run is named by the number of runs that came before it.
class Runs {
 public:
  // `membership` outlives it.
  Runs(std::string name, const Membership& membership);

  void Restore(stored::v1::Runs record);
  // The record, if it has changed since the last call.
  std::optional<stored::v1::Runs> TakeChanges();
  void NoteUnstored();

  uint32_t latest() const;
  bool Has(uint32_t run) const;
  // Whether what that rank is to do depends on what has gone before.
  bool HasPast(uint32_t rank) const;
  void Describe(absl::Time now, v1::JobInfo& info) const;

  absl::StatusOr<v1::EnterResponse> Enter(const v1::EnterRequest& request, Moment now);

  // What the ledgers and their coordinators report. This one makes up for what a crash has kept
  // from the record, or an earlier release has not recorded. `finished` says that the last round
  // was the last of its ranks.
  void NoteRecovered(uint32_t run, uint64_t rounds,
                     const std::map<uint32_t, stored::v1::Mark>& marks, bool finished,
                     absl::Time wall);
  void NoteLoaded(uint32_t run, v1::ExchangeSpec spec, uint64_t rounds);
  // These two refuse any run but the latest.
  absl::Status NoteOpened(uint32_t run, uint32_t rank, uint64_t incarnation);
  absl::Status NotePush(uint32_t run, uint32_t rank, uint64_t incarnation, uint64_t fingerprint,
                        bool idle);
  void NoteRound(uint32_t run, uint64_t round, std::span<const uint32_t> finished_ranks);
  void NoteRollback(uint32_t run, uint64_t round);

  // Notices who has left, and so whether the run has ended.
  void Refresh(Moment now);
  // The ranks that left on purpose after all had finished, while a process of that time has stayed.
  std::set<uint32_t> Retired(absl::Time now);
  // The runs that are to give up all but their final weights. An extendable one keeps the rest for
  // `grace`.
  std::vector<uint32_t> DueToShrink(absl::Time wall, absl::Duration grace) const;
  // Says whether the run was still to shrink.
  bool TakeShrink(uint32_t run);
  // The earlier runs that hold nothing worth keeping.
  std::vector<uint32_t> Worthless() const;
  void Forget(uint32_t run);

 private:
  using Run = stored::v1::Run;
  using Whereabouts = Membership::Whereabouts;

  Run& last() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return *record_.mutable_runs()->rbegin(); }
  const Run& latest_run() const ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return *record_.runs().rbegin();
  }
  Run* Find(uint32_t run) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status CheckLatest(uint32_t run) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Of the process that last pushed for the rank. One that is expected counts as there.
  Whereabouts WhereIs(uint32_t rank, const stored::v1::Standing& standing, absl::Time now) const;
  // A rank other than `besides` whose process is still in the latest run.
  std::optional<uint32_t> SomeoneThere(std::optional<uint32_t> besides, absl::Time now) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  std::optional<uint32_t> SomeoneUnfinished(absl::Time now) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Whether another process of the rank has been here before, and nobody has stayed in a run
  // without rounds.
  bool StartedInVain(const v1::EnterRequest& request, absl::Time now) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  // Whether the worker is known for one that has trained in this run.
  bool Recognises(const v1::EnterRequest& request) const ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::Status CheckMeantToGoOn(const v1::EnterRequest& request, absl::Time now) const
      ABSL_SHARED_LOCKS_REQUIRED(mutex_);
  absl::Status Decide(const v1::EnterRequest& request, Moment now, v1::EnterResponse& response)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Begin(Moment now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::string name_;
  const Membership& membership_;
  mutable absl::Mutex mutex_;
  stored::v1::Runs record_ ABSL_GUARDED_BY(mutex_);  // It has a run at least.
  bool changed_ ABSL_GUARDED_BY(mutex_) = false;
  CensusTaker census_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
