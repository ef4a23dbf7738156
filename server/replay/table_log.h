// A table on disk: a snapshot of all but its items, and its changes. The items stay in the appends
// that brought them, so each is written once.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <vector>

#include "server/replay/table.h"
#include "server/storage/log.h"

namespace gradwire::server {

// Not thread-safe.
class TableLog {
 public:
  explicit TableLog(std::unique_ptr<Log> log) : log_(std::move(log)) {}

  bool durable() const { return log_->durable(); }

  // Fills an empty table from the store.
  absl::Status Load(Table& table);

  // Makes durable a change that has been prepared for `table`.
  absl::Status Append(const Table& table, const stored::v1::TableEntry& entry,
                      std::string_view payload);

  // Writes the whole table, to a log that does not follow its changes. Only Load may follow.
  absl::Status Rewrite(const Table& table);

  // Once enough entries have stopped mattering, replaces them with a new snapshot.
  absl::Status CompactIfDue(const Table& table);

 private:
  // An entry that matters for as long as an item with an id below `end_id` lives.
  struct Needed {
    uint64_t number;
    uint64_t end_id;
    uint64_t bytes;
  };

  absl::Status WriteSnapshot(const Table& table, std::span<const uint64_t> spent);
  void Note(uint64_t next_id, const stored::v1::TableEntry& entry, uint64_t bytes);

  std::unique_ptr<Log> log_;
  uint64_t last_number_ = 0;
  std::deque<Needed> needed_;
  std::vector<uint64_t> spent_;
  uint64_t spent_bytes_ = 0;
};

}  // namespace gradwire::server
