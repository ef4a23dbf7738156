// What is known of each rank of a job, for the status page and `gradwire-jobs show`. It is kept out
// of Prometheus, where it would take a dozen series a rank.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "gradwire/stored/v1/stored.pb.h"

namespace gradwire::server {

// Thread-safe.
class SiteTable {
 public:
  // The name that a worker gives itself.
  void SetName(uint32_t rank, std::string name);
  // Requires finite times that are not negative.
  void AddReport(uint32_t rank, const v1::Report& report, absl::Time now);

  // Each finished round of any exchange, and then each push that it counted.
  void NoteRound();
  void NotePush(uint32_t rank);
  void NoteLatePush(uint32_t rank);
  void SetGuardRecord(uint32_t rank, const std::string& exchange,
                      const stored::v1::GuardRecord& record);
  // By rank: the weights in the objective.
  void SetShares(std::map<uint32_t, double> shares);
  void Forget(uint32_t rank);

  size_t CountSetAside() const;
  // The exchanges that have set the rank aside.
  std::vector<std::string> SetAsideBy(uint32_t rank) const;
  // Completes the sites of `info`, which have their ranks and presences, and names the slowest.
  void Describe(v1::JobInfo& info) const;

 private:
  // Sums in which older reports count less.
  struct Recent {
    double steps = 0;
    double compute_seconds = 0;
    double codec_seconds = 0;
    double wait_seconds = 0;
    double link_seconds = 0;
  };
  struct Guarded {
    uint64_t clipped_pushes = 0;
    bool set_aside = false;
  };
  struct Site {
    std::string name;
    Recent recent;
    absl::Time reported = absl::InfinitePast();
    float link_bits_per_second = 0;
    float round_trip_seconds = 0;
    uint64_t last_round = 0;
    uint64_t late_pushes = 0;
    std::map<std::string, Guarded> guarded;  // By exchange.
  };

  mutable absl::Mutex mutex_;
  std::map<uint32_t, Site> sites_ ABSL_GUARDED_BY(mutex_);
  std::map<uint32_t, double> shares_ ABSL_GUARDED_BY(mutex_);
  uint64_t rounds_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time last_report_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

// The time of a site's step without that for which it waits for the others.
double OwnSeconds(const v1::SiteInfo& site);

}  // namespace gradwire::server
