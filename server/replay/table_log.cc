#include "server/replay/table_log.h"

#include <algorithm>
#include <array>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"

namespace gradwire::server {
namespace {

// What a row costs in the store, beyond its contents.
constexpr uint64_t kRowOverheadBytes = 128;
constexpr uint64_t kLeastBytesToCompact = 1 << 20;

}  // namespace

// `next_id` is the table's before the entry.
void TableLog::Note(uint64_t next_id, const stored::v1::TableEntry& entry, uint64_t bytes) {
  bytes += kRowOverheadBytes;
  if (entry.change().has_append() && entry.outcome().count() > 0) {
    needed_.push_back({last_number_, entry.outcome().first_id() + entry.outcome().count(), bytes});
  } else if (entry.change().has_normalize()) {
    needed_.push_back({last_number_, next_id, bytes});
  } else {
    spent_.push_back(last_number_);
    spent_bytes_ += bytes;
  }
}

absl::Status TableLog::Load(Table& table) {
  stored::v1::Table snapshot;
  const auto refilled = [&] {
    if (std::ssize(table) == snapshot.priorities_size()) return absl::OkStatus();
    return Damaged("it lacks items that its snapshot lists");
  };
  const auto visit = [&](uint64_t number, Log::Parts parts) -> absl::Status {
    if (number == 0) {
      if (parts.empty() || !snapshot.ParseFromString(parts[0])) {
        return Damaged("its snapshot is unreadable");
      }
      return table.Restore({snapshot, {parts.begin() + 1, parts.end()}});
    }
    stored::v1::TableEntry entry;
    if (parts.size() != 2 || !entry.ParseFromString(parts[0])) {
      return Damaged("change ", number, " is unreadable");
    }
    const uint64_t expected = std::max(last_number_, snapshot.last_entry()) + 1;
    last_number_ = number;
    Note(table.next_id(), entry, parts[0].size() + parts[1].size());
    if (number <= snapshot.last_entry()) return table.Refill(snapshot, entry, parts[1]);
    if (number != expected) return Damaged("change ", expected, " is missing");
    if (number == snapshot.last_entry() + 1) ABSL_RETURN_IF_ERROR(refilled());
    return table.Redo(entry, parts[1]);
  };
  ABSL_RETURN_IF_ERROR(log_->Read(visit));
  if (last_number_ > snapshot.last_entry()) return absl::OkStatus();
  last_number_ = snapshot.last_entry();
  return AsDamagedState(refilled());
}

absl::Status TableLog::Append(const Table& table, const stored::v1::TableEntry& entry,
                              std::string_view payload) {
  const std::string record = entry.SerializeAsString();
  ABSL_RETURN_IF_ERROR(
      log_->Append(last_number_ + 1, std::array<std::string_view, 2>{record, payload}));
  ++last_number_;
  Note(table.next_id(), entry, record.size() + payload.size());
  return absl::OkStatus();
}

absl::Status TableLog::WriteSnapshot(const Table& table, std::span<const uint64_t> spent) {
  auto [record, parts] = table.MakeSnapshot();
  record.set_last_entry(last_number_);
  const std::string bytes = record.SerializeAsString();
  parts.insert(parts.begin(), bytes);
  return log_->Compact(parts, spent);
}

absl::Status TableLog::Rewrite(const Table& table) {
  ABSL_RETURN_IF_ERROR(log_->Replace({}));
  last_number_ = 0;
  for (size_t place = 0; place < table.size();) {
    stored::v1::TableEntry entry;
    std::string items;
    place = table.Reappend(place, entry, items);
    const std::string record = entry.SerializeAsString();
    ABSL_RETURN_IF_ERROR(
        log_->Append(++last_number_, std::array<std::string_view, 2>{record, items}));
  }
  return WriteSnapshot(table, {});
}

absl::Status TableLog::CompactIfDue(const Table& table) {
  for (; !needed_.empty() && needed_.front().end_id <= table.first_id(); needed_.pop_front()) {
    spent_.push_back(needed_.front().number);
    spent_bytes_ += needed_.front().bytes;
  }
  // A snapshot takes 8 bytes an item, so this keeps its cost in proportion to what was written.
  if (spent_bytes_ < kLeastBytesToCompact + 32 * table.size()) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(WriteSnapshot(table, spent_));
  spent_.clear();
  spent_bytes_ = 0;
  return absl::OkStatus();
}

}  // namespace gradwire::server
