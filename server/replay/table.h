// One replay table in memory. It knows nothing of gRPC, the disk or the time, and its only
// randomness is the seed in a request.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/codec/payload.h"
#include "common/experience/fields.h"
#include "common/experience/selectors.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "server/runtime/limits.h"
#include "server/runtime/memory_budget.h"

namespace gradwire::server {

// Items for an answer, which shares them with the table.
struct Selection {
  v1::Items head;
  std::vector<SharedBytes> items;
};

// Not thread-safe.
class Table {
  struct Item {
    std::shared_ptr<std::string> bytes;
    uint64_t id;
    std::optional<uint64_t> version;
    std::optional<int64_t> label;  // Of its group. Without one, it is a group by itself.
    bool starts_group;

    bool IsStale(uint64_t min_version) const { return version && *version < min_version; }
  };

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

  // Whether another process now holds that one's rank.
  using IsReplaced = std::function<bool(const v1::Process&)>;

  // The references outlive the table.
  Table(const Limits& limits, MemoryBudget& memory, IsReplaced replaced)
      : limits_(limits), memory_(memory), replaced_(std::move(replaced)) {}

  // The outcome of `change`, if it has been applied already.
  const v1::Changed* Repeated(const v1::Change& change) const;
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
  uint64_t bytes() const { return bytes_; }
  size_t groups() const { return groups_; }
  size_t StaleGroups(uint64_t min_version) const;
  uint64_t first_id() const { return items_.empty() ? next_id_ : items_.front().id; }
  uint64_t next_id() const { return next_id_; }
  const v1::TableLimits& limits() const { return state_.limits(); }

  // It borrows from the table.
  Snapshot MakeSnapshot() const;
  // Makes an append of some items from `place` on, and returns the place after them.
  size_t Reappend(size_t place, stored::v1::TableEntry& entry, std::string& payload) const;
  // To recover: Restore a snapshot, Refill with the appends and normalisations that came before it,
  // and Redo the entries that came after.
  absl::Status Restore(const Snapshot& snapshot);
  absl::Status Refill(const stored::v1::Table& snapshot, const stored::v1::TableEntry& entry,
                      std::string_view payload);
  absl::Status Redo(const stored::v1::TableEntry& entry, std::string_view payload);

 private:
  // The memory that an item takes.
  static uint64_t Cost(std::string_view item);
  static absl::Status CheckGroups(const v1::Append& append, size_t items);
  static Item MakeItem(const stored::v1::TableEntry& entry, size_t index, std::string_view bytes);
  absl::Status CheckBatch(size_t items, uint64_t bytes) const;
  bool IsOverLimit(size_t items, uint64_t bytes) const;

  absl::Status PrepareLimits(const v1::TableLimits& wanted) const;
  absl::Status CheckRoom(const v1::Append& append, std::span<const std::string_view> items) const;
  absl::Status PrepareItems(std::span<const std::string_view> items, Prepared& prepared) const;
  uint64_t GrowthBytes(std::span<const std::string_view> items) const;
  absl::Status PrepareAppend(std::string_view payload, Prepared& prepared) const;
  absl::Status PrepareNormalize(const v1::Normalize& request, v1::Changed& outcome) const;

  void Push(Item item, double priority);
  Item Pop();
  void Normalize(const v1::Changed& moments);
  void Remember(stored::v1::WriterMark mark);
  // The size, if there is no such item.
  size_t PlaceOf(uint64_t id) const;
  absl::Status Select(size_t place, uint64_t& bytes, Selection& selection) const;

  // In table_passes.cc.
  bool IsAbandoned(const stored::v1::Pass& pass, const v1::BeginPass& request) const;
  absl::Status PreparePass(const v1::BeginPass& request, stored::v1::TableEntry& entry) const;
  void BeginPass(const stored::v1::TableEntry& entry);

  // In table_groups.cc.
  absl::Status CheckGroupsAreNew(const v1::Append& append) const;
  size_t GroupEnd(size_t place) const;
  absl::Status PrepareTake(const v1::Take& request, v1::Changed& outcome) const;
  void Take(const v1::Change& change, const v1::Changed& outcome, Removed& removed);
  void Release(uint64_t writer);

  const Limits& limits_;
  MemoryBudget& memory_;
  const IsReplaced replaced_;
  MemoryBudget::Reservation memory_held_;
  std::deque<Item> items_;  // By ascending id. The items of a group are neighbours.
  uint64_t next_id_ = 0;
  uint64_t bytes_ = 0;
  size_t groups_ = 0;
  std::map<uint64_t, size_t> groups_by_version_;
  std::multiset<std::pair<int64_t, std::optional<uint64_t>>> labels_;  // With their versions.
  experience::PriorityQueueTree priorities_;
  experience::Schema schema_;
  stored::v1::Table state_;  // The limits and the passes.

  // By writer: items that have been taken, whose answer may not have arrived. With their Cost.
  std::map<uint64_t, std::vector<SharedBytes>> taken_;
  uint64_t taken_bytes_ = 0;

  // Each writer's last change, and the writers by the time of it.
  std::map<uint64_t, stored::v1::WriterMark> marks_;
  std::map<uint64_t, uint64_t> writers_by_age_;
};

}  // namespace gradwire::server
