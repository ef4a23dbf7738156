// What a replay table remembers of those who change it, so that a repeated change has one effect
// and gets the same answer.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "common/codec/payload.h"
#include "gradwire/stored/v1/stored.pb.h"

namespace gradwire::server {

// Not thread-safe.
class Writers {
 public:
  // The outcome of `change`, if it has been applied already.
  const v1::Changed* Repeated(const v1::Change& change) const;
  void Remember(stored::v1::WriterMark mark);

  // Items that a writer has taken stay until its next change, since the answer may not arrive.
  void Hold(uint64_t writer, std::vector<SharedBytes> items);
  const std::vector<SharedBytes>* HeldFor(uint64_t writer) const;
  void Release(uint64_t writer);
  uint64_t held_bytes() const { return held_bytes_; }

  // It adds the marks to `record`, and lends the held items.
  std::vector<std::string_view> Save(stored::v1::Table& record) const;
  absl::Status Restore(const stored::v1::Table& record, std::span<const std::string_view> held);

 private:
  // Each writer's last change, and the writers by the time of it.
  std::map<uint64_t, stored::v1::WriterMark> marks_;
  std::map<uint64_t, uint64_t> writers_by_age_;
  std::map<uint64_t, std::vector<SharedBytes>> held_;
  uint64_t held_bytes_ = 0;
};

}  // namespace gradwire::server
