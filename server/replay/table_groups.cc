// Taking whole groups out of a table, and dropping those that are stale.
#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "proto/policy.h"
#include "server/replay/table.h"

namespace gradwire::server {
namespace {

// A learner that dies before it has said that it has its batch leaves one behind.
constexpr size_t kMaxUnreleasedTakes = 256;

}  // namespace

// The items may be the rest of that group, which a take could have missed, or another group whose
// id counts from 0 in each batch. Joining them would be wrong in either case.
absl::Status Table::CheckGroupsAreNew(const v1::Append& append) const {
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

size_t Table::GroupEnd(size_t place) const {
  do ++place;
  while (place < size() && !items_[place].starts_group);
  return place;
}

size_t Table::StaleGroups(uint64_t min_version) const {
  size_t stale = 0;
  for (const auto& [version, groups] : groups_by_version_) {
    if (version >= min_version) break;
    stale += groups;
  }
  return stale;
}

absl::Status Table::PrepareTake(const v1::Take& request, v1::Changed& outcome) const {
  const size_t wanted = request.groups();
  if (limits().items() != 0 && wanted > limits().items())
    return Invalid(wanted, " groups are over the table's limit of ", limits().items(), " items");
  const size_t fresh = groups_ - StaleGroups(request.min_version());
  if (fresh < wanted) {
    return absl::UnavailableError(absl::StrCat(
        "the table holds ", fresh, " groups",
        request.min_version() > 0 ? absl::StrCat(" of version ", request.min_version(), " or later")
                                  : "",
        ", and the take needs ", wanted));
  }
  uint64_t bytes = 0;
  for (size_t place = 0; std::cmp_less(outcome.groups_size(), wanted); place = GroupEnd(place)) {
    const Item& first = items_[place];
    if (first.IsStale(request.min_version())) continue;
    if (!first.version && request.min_version() > 0) {
      return Invalid("item ", first.id,
                     " was appended without a version, so min_version cannot judge it");
    }
    v1::TakenGroup& group = *outcome.add_groups();
    group.set_first_id(first.id);
    group.set_items(static_cast<uint32_t>(GroupEnd(place) - place));
    group.set_label(first.label.value_or(static_cast<int64_t>(first.id)));
    if (first.version) group.set_version(*first.version);
    for (size_t i = 0; i < group.items(); ++i) bytes += items_[place + i].bytes->size();
    outcome.set_count(outcome.count() + group.items());
    ABSL_RETURN_IF_ERROR(CheckBatch(outcome.count(), bytes));
  }
  return absl::OkStatus();
}

void Table::Take(const v1::Change& change, const v1::Changed& outcome, Removed& removed) {
  if (const uint64_t least = change.take().min_version(); StaleGroups(least) > 0) {
    removed.stale_groups = StaleGroups(least);
    // Stale groups are usually the oldest, and only otherwise is the table made anew.
    while (size() > 0 && items_.front().IsStale(least)) Pop();
    for (size_t left = StaleGroups(least) > 0 ? size() : 0; left > 0; --left) {
      const double priority = priorities_.Get(0);
      Item item = Pop();
      if (!item.IsStale(least)) Push(std::move(item), priority);
    }
  }
  if (outcome.count() == 0) return;
  std::vector<SharedBytes>& taken = taken_[change.writer()];
  while (taken.size() < outcome.count() && size() > 0)
    taken_bytes_ += Cost(*taken.emplace_back(Pop().bytes));
  if (taken_.size() <= kMaxUnreleasedTakes) return;
  for (const auto& [age, writer] : writers_by_age_) {
    if (taken_.contains(writer) && writer != change.writer()) return Release(writer);
  }
}

void Table::Release(uint64_t writer) {
  const auto taken = taken_.extract(writer);
  if (!taken) return;
  for (const SharedBytes& item : taken.mapped()) taken_bytes_ -= Cost(*item);
}

absl::StatusOr<Selection> Table::Taken(uint64_t writer, const v1::Changed& outcome) const {
  const auto taken = taken_.find(writer);
  if (taken == taken_.end() || taken->second.size() != outcome.count())
    return Refused("the groups of this take have been given out, and are no longer kept");
  Selection selection = {{}, taken->second};
  *selection.head.mutable_groups() = outcome.groups();
  return selection;
}

}  // namespace gradwire::server
