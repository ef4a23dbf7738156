// One replay table in memory. It knows nothing of gRPC, the disk or the time, and its only
// randomness is the seed in a request.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <string>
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
    MemoryBudget::Reservation memory;
  };

 public:
  // A change that has passed every check, and holds the memory that it needs.
  struct Prepared {
    stored::v1::TableEntry entry;
    std::vector<Item> items = {};
    experience::Schema schema = {};
  };

  // The arguments outlive the table.
  Table(const Limits& limits, MemoryBudget& memory) : limits_(limits), memory_(memory) {}

  // The outcome of `change`, if it has been applied already.
  const v1::Changed* Repeated(const v1::Change& change) const;
  // Changes nothing.
  absl::StatusOr<Prepared> Prepare(v1::Change change, std::string_view payload) const;
  // Requires that nothing was applied since the Prepare. Returns the number of items evicted.
  size_t Apply(Prepared prepared);

  // kUnavailable, with the reason, while the table has too few items.
  absl::StatusOr<Selection> Sample(const v1::Sample& request) const;
  absl::StatusOr<Selection> At(int64_t index) const;
  absl::StatusOr<Selection> Read(const v1::ReadItems& request) const;

  size_t size() const { return items_.size(); }
  std::string_view item(size_t place) const { return *items_[place].bytes; }
  uint64_t bytes() const { return bytes_; }
  uint64_t first_id() const { return first_id_; }
  uint64_t next_id() const { return first_id_ + items_.size(); }
  const v1::TableLimits& limits() const { return state_.limits(); }

  // All but the items themselves.
  stored::v1::Table Snapshot() const;
  // To recover: Restore a snapshot, Refill with the appends and normalisations that came before it,
  // and Redo the entries that came after.
  void Restore(const stored::v1::Table& snapshot);
  absl::Status Refill(const stored::v1::Table& snapshot, const stored::v1::TableEntry& entry,
                      std::string_view payload);
  absl::Status Redo(const stored::v1::TableEntry& entry, std::string_view payload);

 private:
  absl::Status PrepareLimits(const v1::TableLimits& wanted) const;
  absl::Status PrepareItems(std::span<const std::string_view> items, Prepared& prepared) const;
  absl::Status PrepareAppend(std::string_view payload, Prepared& prepared) const;
  absl::Status PrepareNormalize(const v1::Normalize& request, v1::Changed& outcome) const;
  absl::Status PreparePass(const v1::BeginPass& request, v1::Changed& outcome) const;
  // The place of the pass that the learner would join, or the number of passes.
  int PassFor(const v1::BeginPass& request) const;

  void Push(Item item, double priority);
  void Pop();
  void Normalize(const v1::Changed& moments);
  void BeginPass(const v1::BeginPass& request, const v1::Changed& outcome);
  void Remember(stored::v1::WriterMark mark);
  absl::Status Select(size_t place, uint64_t& bytes, Selection& selection) const;

  const Limits& limits_;
  MemoryBudget& memory_;
  std::deque<Item> items_;
  uint64_t first_id_ = 0;
  uint64_t bytes_ = 0;
  experience::PriorityQueueTree priorities_;
  experience::Schema schema_;
  stored::v1::Table state_;  // The limits and the passes.

  // Each writer's last change, and the writers by the time of it.
  std::map<uint64_t, stored::v1::WriterMark> marks_;
  std::map<uint64_t, uint64_t> writers_by_age_;
};

}  // namespace gradwire::server
