#include "server/publication/publication.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/formats/archive.h"
#include "common/publication/changes.h"
#include "gradwire/stored/v1/stored.pb.h"
#include "server/config/limits.h"

namespace gradwire::server {
namespace {

// What the messages and the structures of a version take.
constexpr uint64_t kVersionOverheadBytes = 64;
// Recovery applies at most this many versions to a checkpoint.
constexpr uint64_t kMaxVersionsSinceCheckpoint = 100;

}  // namespace

Publication::Publication(const Context& context, publication::VersionLayout layout,
                         MemoryBudget::Reservation memory)
    : context_(context),
      layout_(std::move(layout)),
      model_(ToProto(layout_)),
      model_digest_(ModelDigest(model_)),
      memory_(std::move(memory)) {}

// One whole is the newest version, and the other is for a version that arrives or is applied.
absl::StatusOr<std::unique_ptr<Publication>> Publication::Allocate(
    const Context& context, publication::VersionLayout layout) {
  ABSL_ASSIGN_OR_RETURN(auto memory, context.memory.Reserve(2 * layout.bytes()));
  return std::unique_ptr<Publication>(
      new Publication(context, std::move(layout), std::move(memory)));
}

absl::StatusOr<std::unique_ptr<Publication>> Publication::Create(
    const Context& context, publication::VersionLayout layout) {
  ABSL_ASSIGN_OR_RETURN(auto made, Allocate(context, std::move(layout)));
  if (context.log.durable()) ABSL_RETURN_IF_ERROR(made->Checkpoint());
  return made;
}

absl::StatusOr<std::unique_ptr<Publication>> Publication::Load(const Context& context) {
  ABSL_ASSIGN_OR_RETURN(const uint64_t entry_bytes, context.log.LargestEntryBytes());
  ABSL_ASSIGN_OR_RETURN(const auto reading, context.memory.Reserve(entry_bytes));
  std::unique_ptr<Publication> loaded;
  ABSL_RETURN_IF_ERROR(context.log.Read([&](uint64_t number, Log::Parts parts) -> absl::Status {
    if (parts.size() != 2) return Damaged("version ", number, " is unreadable");
    if (loaded) return loaded->Recover(number, parts);
    stored::v1::Publication record;
    if (number != 0 || !record.ParseFromString(parts[0]))
      return Damaged("its checkpoint is unreadable");
    ABSL_ASSIGN_OR_RETURN(auto layout, FromProto(record.model()));
    if (parts[1].size() != (record.newest().number() > 0 ? layout.bytes() : 0))
      return Damaged("its checkpoint has the wrong size");
    ABSL_ASSIGN_OR_RETURN(loaded, Allocate(context, std::move(layout)));
    loaded->newest_ = record.newest();
    loaded->lineage_.Restore(record.lineage());
    loaded->checkpoint_number_ = record.newest().number();
    loaded->whole_->assign(parts[1]);
    return absl::OkStatus();
  }));
  if (loaded && !loaded->changes_.empty() &&
      loaded->changes_.back().head.number() != loaded->newest_.number())
    return AsDamagedState(Damaged("version ", loaded->newest_.number(), " is missing"));
  return loaded;
}

absl::Status Publication::Recover(uint64_t number, Log::Parts parts) {
  EncodedVersion changes = {{}, Share(std::string(parts[1])), Crc32c(parts[1])};
  if (!changes.head.ParseFromString(parts[0]) || changes.head.number() != number)
    return Damaged("version ", number, " is unreadable");
  const uint64_t before =
      changes_.empty() ? std::min(number - 1, newest_.number()) : changes_.back().head.number();
  if (number != before + 1 || before == 0) return Damaged("version ", before + 1, " is missing");
  if (number == 2) lineage_.NoteFirstChecksum(changes.head.base_checksum());
  ABSL_ASSIGN_OR_RETURN(changes, Reserved(changes));
  if (number > checkpoint_number_) ABSL_RETURN_IF_ERROR(Apply(changes));
  Keep(std::move(changes));
  return absl::OkStatus();
}

// The payload counts against the budget for as long as any follower is being sent it.
absl::StatusOr<EncodedVersion> Publication::Reserved(const EncodedVersion& version) {
  ABSL_ASSIGN_OR_RETURN(auto memory,
                        context_.memory.Reserve(version.payload->size() + kVersionOverheadBytes));
  const auto owner = std::make_shared<std::pair<SharedBytes, MemoryBudget::Reservation>>(
      version.payload, std::move(memory));
  return EncodedVersion{version.head, {owner, version.payload.get()}, version.digest};
}

absl::Status Publication::Apply(const EncodedVersion& changes) {
  ABSL_RETURN_IF_ERROR(publication::ApplyChanges(layout_, *changes.payload, changes.head.checksum(),
                                                 whole_->data(), context_.threads)
                           .status());
  newest_.set_number(changes.head.number());
  newest_.set_checksum(changes.head.checksum());
  lineage_.Extend(newest_.checksum());
  return absl::OkStatus();
}

void Publication::Keep(EncodedVersion changes) {
  changes_bytes_ += changes.payload->size() + kVersionOverheadBytes;
  changes_.push_back(std::move(changes));
  for (; changes_bytes_ > layout_.bytes() + kVersionOverheadBytes; changes_.pop_front()) {
    changes_bytes_ -= changes_.front().payload->size() + kVersionOverheadBytes;
    spent_.push_back(changes_.front().head.number());
  }
}

absl::Status Publication::Append(const EncodedVersion& changes) {
  const std::string record = changes.head.SerializeAsString();
  return context_.log.Append(changes.head.number(),
                             std::array<std::string_view, 2>{record, *changes.payload});
}

absl::Status Publication::Checkpoint() {
  stored::v1::Publication record;
  *record.mutable_model() = model_;
  *record.mutable_newest() = newest_;
  *record.mutable_lineage() = lineage_.record();
  const std::string bytes = record.SerializeAsString();
  const std::array<std::string_view, 2> parts = {bytes, *whole_};
  ABSL_RETURN_IF_ERROR(changes_.empty() ? context_.log.Replace(parts)
                                        : context_.log.Compact(parts, spent_));
  checkpoint_number_ = newest_.number();
  spent_.clear();
  return absl::OkStatus();
}

absl::Status Publication::Rewrite() {
  ABSL_RETURN_IF_ERROR(context_.log.Replace({}));
  for (const EncodedVersion& changes : changes_) ABSL_RETURN_IF_ERROR(Append(changes));
  return Checkpoint();
}

absl::Status Publication::CheckWhole(const EncodedVersion& version) const {
  if (version.payload->size() == layout_.bytes() &&
      layout_.Checksum(*version.payload, context_.threads) == version.head.checksum())
    return absl::OkStatus();
  return Damaged("bad version: it does not match its size or its checksum");
}

absl::StatusOr<bool> Publication::IsContinuedBy(const EncodedVersion& version) const {
  ABSL_RETURN_IF_ERROR(CheckWhole(version));
  return lineage_.Continues({*version.payload, version.head.checksum()},
                            {*whole_, newest_.checksum()});
}

absl::StatusOr<bool> Publication::Add(const EncodedVersion& version, Descent descent) {
  const v1::Version& head = version.head;
  if (head.number() != newest_.number() + 1) return false;
  if (head.has_base_checksum()) {
    if (newest_.number() == 0 || head.base_checksum() != newest_.checksum()) return false;
    ABSL_ASSIGN_OR_RETURN(EncodedVersion changes, Reserved(version));
    ABSL_RETURN_IF_ERROR(Apply(changes));
    if (context_.log.durable()) ABSL_RETURN_IF_ERROR(Append(changes));
    Keep(std::move(changes));
  } else {
    ABSL_RETURN_IF_ERROR(CheckWhole(version));
    if (newest_.number() == 0 || descent == Descent::kBeginsAnew)
      lineage_.Begin({*version.payload, head.checksum()});
    lineage_.Extend(head.checksum());
    whole_ = std::const_pointer_cast<std::string>(version.payload);
    newest_ = head;
    changes_.clear();
    changes_bytes_ = 0;
  }
  if (!context_.log.durable()) {
    spent_.clear();
  } else if (checkpoint_number_ < oldest_base() ||
             newest_.number() - checkpoint_number_ >= kMaxVersionsSinceCheckpoint) {
    ABSL_RETURN_IF_ERROR(Checkpoint());
  }
  return true;
}

uint64_t Publication::Identify(uint32_t checksum, uint64_t last) const {
  for (uint64_t number = last; number > 0 && number >= oldest_base(); --number) {
    const bool is_newest = number == newest_.number();
    if (checksum ==
        (is_newest ? newest_.checksum() : changes_[number - oldest_base()].head.base_checksum()))
      return number;
  }
  return 0;
}

uint64_t Publication::AddChanges(uint64_t after, uint64_t last,
                                 std::vector<EncodedVersion>& versions) const {
  uint64_t bytes = 0;
  for (uint64_t base = after; base < last; ++base)
    bytes += versions.emplace_back(changes_[base - oldest_base()]).payload->size();
  return bytes;
}

// The newest changes in place, so followers get a copy. They share it until it is some way behind.
absl::StatusOr<EncodedVersion> Publication::SnapshotFor(const v1::Partial& partial,
                                                        absl::Time now) {
  const auto resumed = [&](const Snapshot& snapshot) {
    return partial.bytes() > 0 && snapshot.version.digest == partial.digest();
  };
  const auto recent = [&](const Snapshot& snapshot) {
    std::vector<EncodedVersion> since;
    const uint64_t number = snapshot.version.head.number();
    return number >= oldest_base() &&
           AddChanges(number, newest_.number(), since) <= layout_.bytes() / 16;
  };
  auto chosen = std::ranges::find_if(snapshots_, resumed);
  if (chosen == snapshots_.end()) chosen = std::ranges::find_if(snapshots_, recent);
  if (chosen != snapshots_.end()) {
    chosen->last_used = now;
    return chosen->version;
  }
  if (snapshots_.size() > 1)
    snapshots_.erase(std::ranges::min_element(snapshots_, {}, &Snapshot::last_used));
  auto memory = context_.memory.Reserve(layout_.bytes());
  if (!memory.ok()) {
    snapshots_.clear();
    memory = context_.memory.Reserve(layout_.bytes());
  }
  ABSL_RETURN_IF_ERROR(memory.status());
  const auto copy = std::make_shared<std::pair<std::string, MemoryBudget::Reservation>>(
      *whole_, *std::move(memory));
  return snapshots_
      .emplace_back(EncodedVersion{newest_, {copy, &copy->first}, Crc32c(*whole_)}, now)
      .version;
}

absl::StatusOr<Publication::Path> Publication::PathFor(const v1::FollowRequest& request,
                                                       absl::Time now) {
  Path path;
  const uint64_t last = std::min(newest_.number(), request.exact() ? request.wanted() : UINT64_MAX);
  uint64_t start = request.has_held() ? Identify(request.held().checksum(), last) : 0;
  if (start == 0) {
    if (last == 0 || last < newest_.number()) return path;
    ABSL_ASSIGN_OR_RETURN(path.versions.emplace_back(), SnapshotFor(request.partial(), now));
    start = path.versions[0].head.number();
  }
  path.reached = start >= oldest_base() ? last : start;
  AddChanges(start, path.reached, path.versions);
  return path;
}

void Publication::Expire(absl::Time now) {
  for (Snapshot& snapshot : snapshots_) {
    if (snapshot.version.payload.use_count() > 1) snapshot.last_used = now;
  }
  std::erase_if(snapshots_,
                [now](const Snapshot& old) { return now - old.last_used > kTransferRetention; });
}

}  // namespace gradwire::server
