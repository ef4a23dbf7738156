// The server's state on disk: jobs, and for each exchange a checkpoint and the rounds since. A
// replay table is kept in the same way, as a snapshot and its changes.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "server/storage/database.h"

namespace gradwire::server {

enum class Durability : uint8_t {
  kPower,    // A write has reached the disk when it returns.
  kProcess,  // It has reached the operating system.
};

struct ExchangeKey {
  uint64_t generation;
  std::string name;
};

// Thread-safe. Each call is one transaction, and may block on the disk. Errors are kInternal.
class Store {
 public:
  // An entry is a list of byte strings, of any length, under one checksum.
  using Parts = std::span<const std::string_view>;

  // Locks `folder`, and creates it and the database if there is none. Refuses a folder that is
  // locked, damaged or of a newer format.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const std::string& folder,
                                                     Durability durability);
  // A store that is gone with the process. A server without a state folder puts idle jobs there.
  static absl::StatusOr<std::unique_ptr<Store>> OpenTemporary();
  ~Store();

  bool persistent() const { return lock_fd_ >= 0; }
  Durability durability() const { return durability_; }

  absl::StatusOr<std::vector<stored::v1::Job>> ReadJobs();
  // Replaces any job of the same name, with all that it stored.
  absl::Status WriteJob(const stored::v1::Job& job);
  absl::Status DeleteJob(const std::string& name);

  absl::StatusOr<std::vector<std::string>> ReadExchangeNames(uint64_t generation);
  // Replaces all the exchange's entries.
  absl::Status WriteCheckpoint(const ExchangeKey& key, Parts parts);
  absl::Status AppendRound(const ExchangeKey& key, uint64_t round, Parts parts);
  // Replaces the checkpoint, and removes only the rounds in `spent`.
  absl::Status Compact(const ExchangeKey& key, Parts parts, std::span<const uint64_t> spent);
  // Visits the checkpoint, as round 0, and then the rounds in order. `visit` must not use the
  // store.
  absl::Status ReadEntries(const ExchangeKey& key,
                           absl::FunctionRef<absl::Status(uint64_t round, Parts)> visit);

 private:
  Store() = default;
  absl::Status OpenFile(const std::string& folder, Durability durability);
  absl::Status Insert(const ExchangeKey& key, uint64_t round, Parts parts)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  int lock_fd_ = -1;
  Durability durability_ = Durability::kProcess;
  absl::Mutex mutex_;
  std::unique_ptr<Database> database_ ABSL_GUARDED_BY(mutex_);
};

// Marks a failure to make sense of what was read as damage to the state.
absl::Status AsDamagedState(const absl::Status& status);

}  // namespace gradwire::server
