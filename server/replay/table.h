// One replay table in memory. It knows nothing of gRPC, the disk or the time, and its only
// randomness is the seed in a request.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/codec/payload.h"
#include "common/experience/fields.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "server/config/limits.h"
#include "server/replay/item_queue.h"
#include "server/replay/open_passes.h"
#include "server/replay/writers.h"
#include "server/runtime/memory_budget.h"

namespace gradwire::server {

// Items for an answer, which shares them with the table.
struct Selection {
  v1::Items head;
  std::vector<SharedBytes> items;
};

// Not thread-safe.
class Table {
 public:
  // A change that has passed every check, and holds the memory that it needs.
  struct Prepared {
    stored::v1::TableEntry entry;
    std::vector<Item> items = {};
    experience::Schema schema = {};
    MemoryBudget::Reservation growth = nullptr;
  };

  struct Removed {
    size_t evicted_items = 0;
    size_t stale_groups = 0;
  };

  // All but the items that the table holds.
  struct Snapshot {
    stored::v1::Table record;
    std::vector<std::string_view> taken = {};  // And not yet released.
  };

  // The references outlive the table.
  Table(const Limits& limits, MemoryBudget& memory, IsReplaced replaced)
      : limits_(limits), memory_(memory), replaced_(std::move(replaced)) {}

  // The outcome of `change`, if it has been applied already.
  const v1::Changed* Repeated(const v1::Change& change) const { return writers_.Repeated(change); }
  // Changes nothing. kUnavailable, with the reason, while there are too few groups or no room.
  absl::StatusOr<Prepared> Prepare(v1::Change change, std::string_view payload) const;
  // Requires that nothing was applied since the Prepare.
  Removed Apply(Prepared prepared);

  // kUnavailable, with the reason, while the table has too few items.
  absl::StatusOr<Selection> Sample(const v1::Sample& request) const;
  absl::StatusOr<Selection> At(int64_t index) const;
  absl::StatusOr<Selection> Read(const v1::ReadItems& request) const;
  // The items of the writer's last change, which was a take with that outcome.
  absl::StatusOr<Selection> Taken(uint64_t writer, const v1::Changed& outcome) const;

  size_t size() const { return items_.size(); }
  uint64_t bytes() const { return items_.bytes(); }
  size_t groups() const { return items_.groups(); }
  size_t StaleGroups(uint64_t min_version) const { return items_.StaleGroups(min_version); }
  uint64_t first_id() const { return size() == 0 ? next_id_ : items_[0].id; }
  uint64_t next_id() const { return next_id_; }
  const v1::TableLimits& limits() const { return state_.limits(); }

  // It borrows from the table.
  Snapshot MakeSnapshot() const;
  size_t Reappend(size_t place, stored::v1::TableEntry& entry, std::string& payload) const {
    return items_.Reappend(place, entry, payload);
  }
  // To recover: Restore a snapshot, Refill with the appends and normalisations that came before it,
  // and Redo the entries that came after.
  absl::Status Restore(const Snapshot& snapshot);
  absl::Status Refill(const stored::v1::Table& snapshot, const stored::v1::TableEntry& entry,
                      std::string_view payload);
  absl::Status Redo(const stored::v1::TableEntry& entry, std::string_view payload);

 private:
  absl::Status CheckBatch(size_t items, uint64_t bytes) const;
  bool IsOverLimit(size_t items, uint64_t bytes) const;

  absl::Status PrepareLimits(const v1::TableLimits& wanted) const;
  absl::Status CheckRoom(const v1::Append& append, std::span<const std::string_view> items) const;
  absl::Status PrepareItems(std::span<const std::string_view> items, Prepared& prepared) const;
  uint64_t GrowthBytes(std::span<const std::string_view> items) const;
  absl::Status PrepareAppend(std::string_view payload, Prepared& prepared) const;
  absl::Status PrepareNormalize(const v1::Normalize& request, v1::Changed& outcome) const;

  absl::Status CheckLearner(const v1::BeginPass& request) const;
  absl::Status PrepareTake(const v1::Take& request, v1::Changed& outcome) const;
  absl::Status Select(size_t place, uint64_t& bytes, Selection& selection) const;

  const Limits& limits_;
  MemoryBudget& memory_;
  const IsReplaced replaced_;
  MemoryBudget::Reservation memory_held_;
  ItemQueue items_;
  uint64_t next_id_ = 0;
  experience::Schema schema_;
  stored::v1::Table state_;  // The limits and the passes.
  Writers writers_;
};

}  // namespace gradwire::server
