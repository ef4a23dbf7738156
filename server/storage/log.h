// What an exchange, a slice, a table or a publication is kept in: a checkpoint, and numbered
// entries that follow it.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace gradwire::server {

// Each call is all or nothing, and may block on the disk. Errors are kInternal. Not thread-safe.
class Log {
 public:
  // An entry is a list of byte strings, of any length, under one checksum.
  using Parts = std::span<const std::string_view>;

  virtual ~Log() = default;

  // Whether it outlasts the process. If not, it is only a place for what leaves memory.
  virtual bool durable() const = 0;

  virtual absl::Status Append(uint64_t number, Parts entry) = 0;
  // Replaces the checkpoint and all entries.
  virtual absl::Status Replace(Parts checkpoint) = 0;
  // Leaves only a checkpoint with one empty part.
  absl::Status Clear() { return Replace(std::array<std::string_view, 1>{}); }
  // Replaces the checkpoint, and removes only the entries in `spent`.
  virtual absl::Status Compact(Parts checkpoint, std::span<const uint64_t> spent) = 0;
  // Removes the checkpoint and all entries, after which the store no longer lists the log.
  virtual absl::Status Erase() = 0;
  // Gives the room of all that has been removed back to the file system. Without this call, that
  // room is kept for later writes.
  virtual absl::Status ReleaseSpace() { return absl::OkStatus(); }

  // Visits the checkpoint, as number 0, and then the entries in order.
  virtual absl::Status Read(absl::FunctionRef<absl::Status(uint64_t number, Parts)> visit) = 0;
  // Visits only that one, if it is there.
  virtual absl::Status ReadEntry(uint64_t wanted, absl::FunctionRef<absl::Status(Parts)> visit) {
    return Read([&](uint64_t number, Parts parts) {
      return number == wanted ? visit(parts) : absl::OkStatus();
    });
  }
  // The memory that Read needs.
  virtual absl::StatusOr<uint64_t> LargestEntryBytes() = 0;
};

// Marks a failure to make sense of what was read as damage to the state. A lack of memory is none.
inline absl::Status AsDamagedState(const absl::Status& status) {
  if (status.ok() || absl::IsInternal(status) || absl::IsResourceExhausted(status) ||
      absl::IsUnavailable(status))
    return status;
  return absl::InternalError(absl::StrCat("the state is damaged: ", status.message()));
}

}  // namespace gradwire::server
