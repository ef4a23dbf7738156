#include "server/replay/item_queue.h"

#include <algorithm>
#include <atomic>

#include "common/base/bytes.h"
#include "common/base/errors.h"
#include "common/codec/payload.h"
#include "common/experience/advantages.h"
#include "proto/policy.h"

namespace gradwire::server {
namespace {

std::shared_ptr<std::string> CopyOfItem(std::string_view bytes) {
  return ShareForReuse(std::move(ReusedString(bytes.size()).append(bytes)));
}

}  // namespace

Item Item::Of(const stored::v1::TableEntry& entry, size_t index, std::string_view bytes) {
  const v1::Append& append = entry.change().append();
  const auto i = static_cast<int>(index);
  const bool labelled = !append.groups().empty();
  return {CopyOfItem(bytes), entry.outcome().first_id() + index,
          append.has_version() ? std::optional(append.version()) : std::nullopt,
          labelled ? std::optional(append.groups(i)) : std::nullopt,
          !labelled || i == 0 || append.groups(i) != append.groups(i - 1)};
}

size_t ItemQueue::PlaceOf(uint64_t id) const {
  // Ids are consecutive unless stale groups have gone from between them.
  if (items_.empty()) return 0;
  if (const uint64_t place = id - items_.front().id; place < size() && items_[place].id == id)
    return place;
  const auto found = std::ranges::lower_bound(items_, id, {}, &Item::id);
  return found != items_.end() && found->id == id ? found - items_.begin() : size();
}

size_t ItemQueue::GroupEnd(size_t place) const {
  do ++place;
  while (place < size() && !items_[place].starts_group);
  return place;
}

size_t ItemQueue::StaleGroups(uint64_t min_version) const {
  size_t stale = 0;
  for (const auto& [version, groups] : groups_by_version_) {
    if (version >= min_version) break;
    stale += groups;
  }
  return stale;
}

// The items may be the rest of that group, which a take could have missed, or another group whose
// id counts from 0 in each batch. Joining them would be wrong in either case.
absl::Status ItemQueue::CheckGroupsAreNew(const v1::Append& append) const {
  const auto version = append.has_version() ? std::optional(append.version()) : std::nullopt;
  std::set<int64_t> begun;
  for (int i = 0; i < append.groups_size(); ++i) {
    const int64_t label = append.groups(i);
    if (i > 0 && label == append.groups(i - 1)) continue;
    if (!begun.insert(label).second)
      return Invalid("the items of group ", label, " are not side by side");
    if (!labels_.contains({label, version})) continue;
    return Invalid(
        "the table already holds a group with the id ", label,
        version ? absl::StrCat(" and version ", *version) : " and no version",
        "; append all items of a group in one call, and give each group an id of its own");
  }
  return absl::OkStatus();
}

size_t ItemQueue::Reappend(size_t place, stored::v1::TableEntry& entry,
                           std::string& payload) const {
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

void ItemQueue::Push(Item item, double priority) {
  bytes_ += item.bytes->size();
  if (item.starts_group) ++groups_;
  if (item.starts_group && item.version) ++groups_by_version_[*item.version];
  if (item.starts_group && item.label) labels_.emplace(*item.label, item.version);
  items_.push_back(std::move(item));
  priorities_.PushBack(priority);
}

Item ItemQueue::Pop() {
  Item item = std::move(items_.front());
  items_.pop_front();
  priorities_.PopFront();
  bytes_ -= item.bytes->size();
  if (item.starts_group) --groups_;
  if (item.starts_group && item.version && --groups_by_version_[*item.version] == 0)
    groups_by_version_.erase(*item.version);
  if (item.starts_group && item.label) labels_.erase(labels_.find({*item.label, item.version}));
  return item;
}

void ItemQueue::DropStale(uint64_t min_version) {
  // Stale groups are usually the oldest, and only otherwise is the queue made anew.
  while (size() > 0 && items_.front().IsStale(min_version)) Pop();
  for (size_t left = StaleGroups(min_version) > 0 ? size() : 0; left > 0; --left) {
    const double priority = priorities_.Get(0);
    Item item = Pop();
    if (!item.IsStale(min_version)) Push(std::move(item), priority);
  }
}

void ItemQueue::Prioritize(uint64_t id, double priority) {
  if (const size_t place = PlaceOf(id); place < size()) priorities_.Set(place, priority);
}

void ItemQueue::Normalize(const v1::Changed& moments) {
  if (moments.weight() == 0) return;
  for (Item& item : items_) {
    // An answer that is still being sent keeps the old values.
    if (item.bytes.use_count() > 1) item.bytes = CopyOfItem(*item.bytes);
    std::atomic_thread_fence(std::memory_order_acquire);
    experience::NormalizeAdvantages(moments.mean(), moments.variance(), *item.bytes);
  }
}

}  // namespace gradwire::server
