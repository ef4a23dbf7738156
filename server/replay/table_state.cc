// A table's snapshot, and its way back from the store.
#include "absl/status/status_macros.h"
#include "common/experience/item_format.h"
#include "proto/policy.h"
#include "server/replay/table.h"

namespace gradwire::server {

stored::v1::Table Table::Snapshot() const {
  stored::v1::Table snapshot = state_;
  snapshot.set_first_id(first_id_);
  for (size_t place = 0; place < size(); ++place) snapshot.add_priorities(priorities_.Get(place));
  for (const auto& [age, writer] : writers_by_age_) *snapshot.add_marks() = marks_.at(writer);
  return snapshot;
}

void Table::Restore(const stored::v1::Table& snapshot) {
  *state_.mutable_limits() = snapshot.limits();
  *state_.mutable_passes() = snapshot.passes();
  first_id_ = snapshot.first_id();
  for (const stored::v1::WriterMark& mark : snapshot.marks()) Remember(mark);
}

absl::Status Table::Refill(const stored::v1::Table& snapshot, const stored::v1::TableEntry& entry,
                           std::string_view payload) {
  if (entry.change().has_normalize()) Normalize(entry.outcome());
  ABSL_ASSIGN_OR_RETURN(const auto items, experience::SeparateItems(payload, kMaxItemsInCall));
  if (items.empty()) return absl::OkStatus();
  const uint64_t evicted = next_id() - entry.outcome().first_id();
  if (evicted >= items.size() ||
      size() + items.size() - evicted > static_cast<size_t>(snapshot.priorities_size())) {
    return Damaged("its items do not match its snapshot");
  }
  Prepared prepared;
  ABSL_RETURN_IF_ERROR(PrepareItems(std::span(items).subspan(evicted), prepared));
  schema_ = std::move(prepared.schema);
  for (Item& item : prepared.items) {
    Push(std::move(item), snapshot.priorities(static_cast<int>(size())));
  }
  return absl::OkStatus();
}

absl::Status Table::Redo(const stored::v1::TableEntry& entry, std::string_view payload) {
  ABSL_ASSIGN_OR_RETURN(const auto items, experience::SeparateItems(payload, kMaxItemsInCall));
  if (std::ssize(items) != entry.change().append().priorities_size() ||
      (!items.empty() && entry.outcome().first_id() != next_id()) ||
      entry.change().prioritize().ids_size() != entry.change().prioritize().priorities_size()) {
    return Damaged("a change does not follow from those before it");
  }
  Prepared prepared = {entry};
  ABSL_RETURN_IF_ERROR(PrepareItems(items, prepared));
  Apply(std::move(prepared));
  return absl::OkStatus();
}

}  // namespace gradwire::server
