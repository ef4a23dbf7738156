// The versions of one published model: the newest whole, and the changes that led to it, for as far
// back as they are together smaller than the whole.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "common/codec/payload.h"
#include "proto/publication.h"
#include "server/publication/lineage.h"
#include "server/runtime/memory_budget.h"
#include "server/storage/log.h"

namespace gradwire::server {

// A version as it travels. All followers share its payload.
struct EncodedVersion {
  v1::Version head;
  SharedBytes payload;
  uint32_t digest;
};

// With a durable log, a version is durable before Add returns. After an error of code kInternal the
// memory may be ahead of the log, and the publication must be dropped. Not thread-safe.
class Publication {
 public:
  // All of it outlives the publication.
  struct Context {
    Log& log;
    MemoryBudget& memory;
    int threads;
  };

  // The versions that bring a follower to the one numbered `reached`, which is 0 if there is none.
  struct Path {
    std::vector<EncodedVersion> versions = {};
    uint64_t reached = 0;
  };

  static absl::StatusOr<std::unique_ptr<Publication>> Create(const Context& context,
                                                             publication::VersionLayout layout);
  // Null if the log is empty.
  static absl::StatusOr<std::unique_ptr<Publication>> Load(const Context& context);

  const publication::VersionLayout& layout() const { return layout_; }
  const v1::PublishedModel& model() const { return model_; }
  uint32_t model_digest() const { return model_digest_; }
  const v1::Version& newest() const { return newest_; }
  uint64_t bytes() const { return layout_.bytes() + changes_bytes_; }

  const Lineage& lineage() const { return lineage_; }
  // Whether a whole version goes on from what has been learnt. Requires a newest version.
  absl::StatusOr<bool> IsContinuedBy(const EncodedVersion& version) const;

  enum class Descent : uint8_t { kContinues, kBeginsAnew };
  // Passes over a version that does not follow the newest, and says whether it took it. Nothing
  // else may write to its payload, or read that of a whole version. Only such a one can begin anew.
  absl::StatusOr<bool> Add(const EncodedVersion& version, Descent descent);
  absl::StatusOr<Path> PathFor(const v1::FollowRequest& request, absl::Time now);
  // Frees the copies of whole versions that no follower has come back for.
  void Expire(absl::Time now);
  // Writes everything, to a log that does not follow the changes.
  absl::Status Rewrite();

 private:
  struct Snapshot {
    EncodedVersion version;
    absl::Time last_used;
  };

  Publication(const Context& context, publication::VersionLayout layout,
              MemoryBudget::Reservation memory);
  static absl::StatusOr<std::unique_ptr<Publication>> Allocate(const Context& context,
                                                               publication::VersionLayout layout);
  absl::Status Recover(uint64_t number, Log::Parts parts);
  absl::Status CheckWhole(const EncodedVersion& version) const;
  absl::Status Apply(const EncodedVersion& changes);
  absl::StatusOr<EncodedVersion> Reserved(const EncodedVersion& version);
  void Keep(EncodedVersion changes);
  absl::Status Append(const EncodedVersion& changes);
  absl::Status Checkpoint();

  // The number of the last version up to `last` that has this checksum, among those from which the
  // kept changes lead on; or 0.
  uint64_t Identify(uint32_t checksum, uint64_t last) const;
  // Requires that they are kept, and returns their bytes.
  uint64_t AddChanges(uint64_t after, uint64_t last, std::vector<EncodedVersion>& versions) const;
  uint64_t oldest_base() const { return newest_.number() - changes_.size(); }
  absl::StatusOr<EncodedVersion> SnapshotFor(const v1::Partial& partial, absl::Time now);

  const Context context_;
  const publication::VersionLayout layout_;
  const v1::PublishedModel model_;
  const uint32_t model_digest_;
  MemoryBudget::Reservation memory_;
  v1::Version newest_;
  Lineage lineage_{layout_};
  std::shared_ptr<std::string> whole_ = std::make_shared<std::string>();
  std::deque<EncodedVersion> changes_;  // Consecutive, up to the newest.
  uint64_t changes_bytes_ = 0;
  std::vector<Snapshot> snapshots_;  // Oldest first.

  uint64_t checkpoint_number_ = 0;
  std::vector<uint64_t> spent_;  // Entries of the log that are no longer kept.
};

}  // namespace gradwire::server
