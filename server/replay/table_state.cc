// A table's snapshot, and its way back from the store.
#include "absl/status/status_macros.h"
#include "common/base/bytes.h"
#include "common/experience/item_format.h"
#include "proto/policy.h"
#include "server/replay/table.h"

namespace gradwire::server {

Table::Snapshot Table::MakeSnapshot() const {
  Snapshot snapshot = {state_};
  stored::v1::Table& record = snapshot.record;
  record.set_first_id(first_id());
  record.set_next_id(next_id_);
  for (size_t place = 0; place < size(); ++place) {
    record.add_priorities(priorities_.Get(place));
    if (next_id_ - first_id() != size()) record.add_ids(items_[place].id);
  }
  for (const auto& [age, writer] : writers_by_age_) {
    stored::v1::WriterMark& mark = *record.add_marks() = marks_.at(writer);
    const auto taken = taken_.find(writer);
    mark.set_unreleased(taken != taken_.end());
    for (size_t i = 0; mark.unreleased() && i < taken->second.size(); ++i)
      snapshot.taken.emplace_back(*taken->second[i]);
  }
  return snapshot;
}

size_t Table::Reappend(size_t place, stored::v1::TableEntry& entry, std::string& payload) const {
  constexpr size_t kEntryBytes = 1 << 20;
  const Item& first = items_[place];
  entry.mutable_outcome()->set_first_id(first.id);
  v1::Append& append = *entry.mutable_change()->mutable_append();
  if (first.version) append.set_version(*first.version);
  const auto belongs = [&](const Item& item, size_t count) {
    if (first.label || item.label) return !item.starts_group;
    return item.id == first.id + count && item.version == first.version &&
           payload.size() < kEntryBytes && count < kMaxItemsInCall;
  };
  size_t count = 0;
  do {
    const Item& item = items_[place + count];
    if (item.label) append.add_groups(*item.label);
    AppendVarint(item.bytes->size(), payload);
    payload.append(*item.bytes);
    ++count;
  } while (place + count < size() && belongs(items_[place + count], count));
  return place + count;
}

absl::Status Table::Restore(const Snapshot& snapshot) {
  const stored::v1::Table& record = snapshot.record;
  if (!record.ids().empty() && record.ids_size() != record.priorities_size())
    return Damaged("its snapshot has more ids or fewer than items");
  *state_.mutable_limits() = record.limits();
  *state_.mutable_passes() = record.passes();
  next_id_ = std::max<uint64_t>(record.next_id(), record.first_id() + record.priorities_size());
  std::span taken = snapshot.taken;
  for (const stored::v1::WriterMark& mark : record.marks()) {
    Remember(mark);
    for (uint64_t i = 0; mark.unreleased() && i < mark.outcome().count(); ++i) {
      if (taken.empty()) return Damaged("its snapshot lacks items that were taken");
      taken_bytes_ += Cost(*taken_[mark.writer()].emplace_back(Share(std::string(taken[0]))));
      taken = taken.subspan(1);
    }
  }
  ABSL_ASSIGN_OR_RETURN(memory_held_, memory_.Reserve(taken_bytes_));
  return absl::OkStatus();
}

absl::Status Table::Refill(const stored::v1::Table& snapshot, const stored::v1::TableEntry& entry,
                           std::string_view payload) {
  if (entry.change().has_normalize()) Normalize(entry.outcome());
  ABSL_ASSIGN_OR_RETURN(const auto items, experience::SeparateItems(payload, kMaxItemsInCall));
  ABSL_RETURN_IF_ERROR(CheckGroups(entry.change().append(), items.size()));
  for (size_t i = 0; i < items.size() && std::cmp_less(size(), snapshot.priorities_size()); ++i) {
    const auto place = static_cast<int>(size());
    const uint64_t id = snapshot.ids().empty() ? snapshot.first_id() + size() : snapshot.ids(place);
    if (entry.outcome().first_id() + i != id) continue;
    ABSL_ASSIGN_OR_RETURN(const experience::Experience item, experience::DecodeItem(items[i]));
    ABSL_RETURN_IF_ERROR(schema_.Admit(item));
    ABSL_ASSIGN_OR_RETURN(auto memory, memory_.Reserve(Cost(items[i])));
    MemoryBudget::Merge(std::move(memory), memory_held_);
    Push(MakeItem(entry, i, items[i]), snapshot.priorities(place));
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
