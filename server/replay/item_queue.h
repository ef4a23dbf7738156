// The items of a replay table in the order of their ids, with their groups and priorities.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "common/experience/selectors.h"
#include "gradwire/stored/v1/stored.pb.h"

namespace gradwire::server {

// What a table's own structures take for an item.
inline constexpr uint64_t kItemOverheadBytes = 200;

struct Item {
  // A copy of the item with that index in an append.
  static Item Of(const stored::v1::TableEntry& entry, size_t index, std::string_view bytes);

  bool IsStale(uint64_t min_version) const { return version && *version < min_version; }

  std::shared_ptr<std::string> bytes;
  uint64_t id;
  std::optional<uint64_t> version;
  std::optional<int64_t> label;  // Of its group. Without one, it is a group by itself.
  bool starts_group;
};

// The items of a group are neighbours. Not thread-safe.
class ItemQueue {
 public:
  size_t size() const { return items_.size(); }
  uint64_t bytes() const { return bytes_; }
  size_t groups() const { return groups_; }
  const Item& operator[](size_t place) const { return items_[place]; }
  const experience::PriorityQueueTree& priorities() const { return priorities_; }
  // The size, if there is no such item.
  size_t PlaceOf(uint64_t id) const;
  size_t GroupEnd(size_t place) const;
  size_t StaleGroups(uint64_t min_version) const;
  absl::Status CheckGroupsAreNew(const v1::Append& append) const;
  // Makes an append of some items from `place` on, and returns the place after them.
  size_t Reappend(size_t place, stored::v1::TableEntry& entry, std::string& payload) const;

  void Push(Item item, double priority);
  Item Pop();
  void DropStale(uint64_t min_version);
  // An item that has gone is passed over.
  void Prioritize(uint64_t id, double priority);
  void Normalize(const v1::Changed& moments);

 private:
  std::deque<Item> items_;
  uint64_t bytes_ = 0;
  size_t groups_ = 0;
  std::map<uint64_t, size_t> groups_by_version_;
  std::multiset<std::pair<int64_t, std::optional<uint64_t>>> labels_;  // With their versions.
  experience::PriorityQueueTree priorities_;
};

}  // namespace gradwire::server
