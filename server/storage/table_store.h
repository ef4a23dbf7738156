// Where replay tables are kept: a store of their own within the state folder, so that writing them
// never holds up a round. It is created when the first table is.
#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string>

#include "absl/synchronization/mutex.h"
#include "server/storage/store.h"

namespace gradwire::server {

// Thread-safe.
class TableStore {
 public:
  // Without a `state_folder`, nothing is kept.
  TableStore(const std::string& state_folder, Durability durability)
      : folder_(state_folder.empty() ? "" : std::filesystem::path(state_folder) / "replay"),
        durability_(durability) {}

  // Opens what is there, and removes the tables of generations other than `live`. Returns the
  // generations that have tables.
  absl::StatusOr<std::set<uint64_t>> Recover(const std::set<uint64_t>& live);

  // The store, ready for that generation's tables; or null if nothing is kept.
  absl::StatusOr<Store*> For(uint64_t generation);

  absl::Status Forget(uint64_t generation);

 private:
  const std::filesystem::path folder_;
  const Durability durability_;
  absl::Mutex mutex_;
  std::unique_ptr<Store> store_ ABSL_GUARDED_BY(mutex_);
  std::set<uint64_t> generations_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
