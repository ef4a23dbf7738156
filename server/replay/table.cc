#include "server/replay/table.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/experience/advantages.h"
#include "common/experience/item_format.h"
#include "proto/policy.h"

namespace gradwire::server {
namespace {

absl::Status CheckPriorities(const google::protobuf::RepeatedField<double>& priorities,
                             size_t count) {
  if (std::cmp_not_equal(priorities.size(), count)) {
    return Invalid("there are ", priorities.size(), " priorities for ", count, " items");
  }
  const auto valid = [](double x) { return x >= 0 && x <= experience::kMaxPriority; };
  if (std::ranges::all_of(priorities, valid)) return absl::OkStatus();
  return Invalid("priorities must be from 0 to ", experience::kMaxPriority);
}

absl::Status CheckCallSize(size_t items) {
  if (items <= kMaxItemsInCall) return absl::OkStatus();
  return OverLimit("a call takes up to ", kMaxItemsInCall, " items, not ", items);
}

absl::Status CheckGroups(const v1::Append& append, size_t items) {
  if (append.groups().empty() || std::cmp_equal(append.groups_size(), items))
    return absl::OkStatus();
  return Invalid("there are ", append.groups_size(), " groups for ", items, " items");
}

}  // namespace

absl::Status Table::CheckBatch(size_t items, uint64_t bytes) const {
  if (bytes <= limits_.max_batch_bytes) return CheckCallSize(items);
  return OverLimit("the batch is over the server's --max-batch-bytes of ", limits_.max_batch_bytes);
}

bool Table::IsOverLimit(size_t items, uint64_t bytes) const {
  const auto over = [](uint64_t amount, uint64_t limit) { return limit != 0 && amount > limit; };
  return over(items, limits().items()) || over(bytes, limits().bytes());
}

absl::Status Table::PrepareLimits(const v1::TableLimits& wanted) const {
  const auto other = [](std::string_view name, uint64_t given, uint64_t own) {
    return Refused(name, " is ", given, ", but the table's is ", own);
  };
  if (wanted.has_items() && limits().has_items() && wanted.items() != limits().items()) {
    return other("limit", wanted.items(), limits().items());
  }
  if (wanted.has_bytes() && limits().has_bytes() && wanted.bytes() != limits().bytes()) {
    return other("limit_bytes", wanted.bytes(), limits().bytes());
  }
  if (wanted.has_waits() && limits().has_waits() && wanted.waits() != limits().waits())
    return Refused("when_full is not the table's, which is ", limits().waits() ? "wait" : "evict");
  return absl::OkStatus();
}

absl::Status Table::CheckRoom(const v1::Append& append,
                              std::span<const std::string_view> items) const {
  uint64_t all_bytes = 0;
  uint64_t group_bytes = 0;
  for (int i = 0, first = 0; i < std::ssize(items); ++i) {
    all_bytes += items[i].size();
    if (append.groups().empty()) continue;
    if (append.groups(i) != append.groups(first)) first = i;
    group_bytes = (first == i ? 0 : group_bytes) + items[i].size();
    if (IsOverLimit(i - first + 1, group_bytes))
      return Invalid("group ", append.groups(i), " is over the table's limit or limit_bytes");
  }
  if (!limits().waits() || !IsOverLimit(size() + items.size(), bytes() + all_bytes))
    return absl::OkStatus();
  const std::string batch = absl::StrCat(items.size(), " items of ", all_bytes, " bytes");
  if (IsOverLimit(items.size(), all_bytes))
    return Invalid(batch, " are over the table's limit or limit_bytes, and could never fit");
  return absl::UnavailableError(
      absl::StrCat("the table is full: it holds ", size(), " items, and has no room for ", batch));
}

// At most; what an append evicts pays for what it adds.
uint64_t Table::GrowthBytes(std::span<const std::string_view> items) const {
  size_t count = size() + items.size();
  uint64_t bytes = items_.bytes();
  for (std::string_view item : items) bytes += item.size();
  for (size_t place = 0; IsOverLimit(count, bytes); ++place, --count)
    bytes -= place < size() ? items_[place].bytes->size() : items[place - size()].size();
  const uint64_t before = items_.bytes() + size() * kItemOverheadBytes;
  return std::max(bytes + count * kItemOverheadBytes, before) - before;
}

absl::Status Table::PrepareItems(std::span<const std::string_view> items,
                                 Prepared& prepared) const {
  ABSL_RETURN_IF_ERROR(CheckGroups(prepared.entry.change().append(), items.size()));
  if (size() > 0) prepared.schema = schema_;
  for (std::string_view bytes : items) {
    ABSL_ASSIGN_OR_RETURN(const experience::Experience item, experience::DecodeItem(bytes));
    ABSL_RETURN_IF_ERROR(prepared.schema.Admit(item));
  }
  ABSL_ASSIGN_OR_RETURN(prepared.growth, memory_.Reserve(GrowthBytes(items)));
  for (size_t i = 0; i < items.size(); ++i)
    prepared.items.push_back(Item::Of(prepared.entry, i, items[i]));
  return absl::OkStatus();
}

absl::Status Table::PrepareAppend(std::string_view payload, Prepared& prepared) const {
  ABSL_ASSIGN_OR_RETURN(const auto items, experience::SeparateItems(payload, kMaxItemsInCall));
  const bool own_limit = limits().bytes() != 0 && limits().bytes() < limits_.max_item_bytes;
  const uint64_t limit = own_limit ? limits().bytes() : limits_.max_item_bytes;
  for (std::string_view bytes : items) {
    if (bytes.size() <= limit) continue;
    ABSL_ASSIGN_OR_RETURN(const experience::Experience item, experience::DecodeItem(bytes));
    return Invalid("an item of ", bytes.size(), " bytes, whose largest field is ",
                   experience::LargestField(item), ", is over ",
                   own_limit ? "the table's limit_bytes of " : "the server's --max-item-bytes of ",
                   limit);
  }
  auto& priorities = *prepared.entry.mutable_change()->mutable_append()->mutable_priorities();
  if (priorities.empty()) {
    priorities.resize(static_cast<int>(items.size()),
                      items_.priorities().highest() > 0 ? items_.priorities().highest() : 1);
  }
  ABSL_RETURN_IF_ERROR(CheckPriorities(priorities, items.size()));
  ABSL_RETURN_IF_ERROR(CheckGroups(prepared.entry.change().append(), items.size()));
  ABSL_RETURN_IF_ERROR(items_.CheckGroupsAreNew(prepared.entry.change().append()));
  ABSL_RETURN_IF_ERROR(CheckRoom(prepared.entry.change().append(), items));
  prepared.entry.mutable_outcome()->set_first_id(next_id());
  prepared.entry.mutable_outcome()->set_count(items.size());
  return PrepareItems(items, prepared);
}

absl::Status Table::PrepareNormalize(const v1::Normalize& request, v1::Changed& outcome) const {
  if (request.field() != "advantages") {
    return Invalid("only advantages can be normalised, not ", Quote(request.field()));
  }
  experience::Moments moments;
  for (size_t place = 0; place < size(); ++place) moments.Add(*items_[place].bytes);
  outcome.set_weight(moments.count);
  outcome.set_mean(moments.mean);
  outcome.set_variance(moments.variance());
  return absl::OkStatus();
}

absl::Status Table::PrepareTake(const v1::Take& request, v1::Changed& outcome) const {
  const size_t wanted = request.groups();
  if (limits().items() != 0 && wanted > limits().items())
    return Invalid(wanted, " groups are over the table's limit of ", limits().items(), " items");
  const size_t fresh = groups() - StaleGroups(request.min_version());
  if (fresh < wanted) {
    return absl::UnavailableError(absl::StrCat(
        "the table holds ", fresh, " groups",
        request.min_version() > 0 ? absl::StrCat(" of version ", request.min_version(), " or later")
                                  : "",
        ", and the take needs ", wanted));
  }
  uint64_t bytes = 0;
  for (size_t place = 0; std::cmp_less(outcome.groups_size(), wanted);
       place = items_.GroupEnd(place)) {
    const Item& first = items_[place];
    if (first.IsStale(request.min_version())) continue;
    if (!first.version && request.min_version() > 0) {
      return Invalid("item ", first.id,
                     " was appended without a version, so min_version cannot judge it");
    }
    v1::TakenGroup& group = *outcome.add_groups();
    group.set_first_id(first.id);
    group.set_items(static_cast<uint32_t>(items_.GroupEnd(place) - place));
    group.set_label(first.label.value_or(static_cast<int64_t>(first.id)));
    if (first.version) group.set_version(*first.version);
    for (size_t i = 0; i < group.items(); ++i) bytes += items_[place + i].bytes->size();
    outcome.set_count(outcome.count() + group.items());
    ABSL_RETURN_IF_ERROR(CheckBatch(outcome.count(), bytes));
  }
  return absl::OkStatus();
}

absl::Status Table::CheckLearner(const v1::BeginPass& request) const {
  if (request.learner() >= request.learners() || request.learners() > limits_.max_workers) {
    return Invalid("learner ", request.learner(), " of ", request.learners(),
                   " is out of range; there may be up to ", limits_.max_workers, " learners");
  }
  return absl::OkStatus();
}

absl::StatusOr<Table::Prepared> Table::Prepare(v1::Change change, std::string_view payload) const {
  Prepared prepared;
  const v1::Change& held = *prepared.entry.mutable_change() = std::move(change);
  v1::Changed& outcome = *prepared.entry.mutable_outcome();
  if (held.kind_case() == v1::Change::KIND_NOT_SET) return Invalid("a change has no known kind");
  if (held.has_limits()) ABSL_RETURN_IF_ERROR(PrepareLimits(held.limits()));
  if (held.has_append()) ABSL_RETURN_IF_ERROR(PrepareAppend(payload, prepared));
  if (held.has_normalize()) ABSL_RETURN_IF_ERROR(PrepareNormalize(held.normalize(), outcome));
  if (held.has_begin_pass()) {
    ABSL_RETURN_IF_ERROR(CheckLearner(held.begin_pass()));
    PreparePass(state_.passes(), first_id(), next_id_, replaced_, prepared.entry);
  }
  if (held.has_take() && held.take().groups() > 0 && held.writer() == 0)
    return Invalid("a take needs a writer");
  if (held.has_take()) ABSL_RETURN_IF_ERROR(PrepareTake(held.take(), outcome));
  ABSL_RETURN_IF_ERROR(CheckPriorities(held.prioritize().priorities(),
                                       static_cast<size_t>(held.prioritize().ids_size())));
  return prepared;
}

Table::Removed Table::Apply(Prepared prepared) {
  const v1::Change& change = prepared.entry.change();
  Removed removed;
  writers_.Release(change.writer());
  MemoryBudget::Merge(std::move(prepared.growth), memory_held_);
  next_id_ += prepared.items.size();
  if (change.has_limits()) state_.mutable_limits()->MergeFrom(change.limits());
  if (change.has_append()) schema_ = std::move(prepared.schema);
  for (int i = 0; i < std::ssize(prepared.items); ++i) {
    items_.Push(std::move(prepared.items[i]), change.append().priorities(i));
  }
  if (change.has_clear()) {
    items_ = ItemQueue();
    state_.clear_passes();
  }
  if (change.has_normalize()) items_.Normalize(prepared.entry.outcome());
  for (int i = 0; i < change.prioritize().ids_size(); ++i)
    items_.Prioritize(change.prioritize().ids(i), change.prioritize().priorities(i));
  if (change.has_begin_pass()) BeginPass(prepared.entry, *state_.mutable_passes());
  if (change.has_take()) {
    removed.stale_groups = StaleGroups(change.take().min_version());
    items_.DropStale(change.take().min_version());
    std::vector<SharedBytes> taken;
    while (taken.size() < prepared.entry.outcome().count() && size() > 0)
      taken.push_back(items_.Pop().bytes);
    if (!taken.empty()) writers_.Hold(change.writer(), std::move(taken));
  }
  stored::v1::WriterMark mark;
  mark.set_writer(change.writer());
  mark.set_sequence(change.sequence());
  *mark.mutable_outcome() = prepared.entry.outcome();
  writers_.Remember(std::move(mark));

  // A group goes whole.
  for (; IsOverLimit(size(), bytes()) || (size() > 0 && !items_[0].starts_group); items_.Pop())
    ++removed.evicted_items;
  MemoryBudget::Shrink(memory_held_, bytes() + size() * kItemOverheadBytes + writers_.held_bytes());
  return removed;
}

absl::Status Table::Select(size_t place, uint64_t& bytes, Selection& selection) const {
  selection.head.add_ids(items_[place].id);
  bytes += selection.items.emplace_back(items_[place].bytes)->size();
  return CheckBatch(selection.items.size(), bytes);
}

absl::StatusOr<Selection> Table::Sample(const v1::Sample& request) const {
  const size_t count = request.count();
  const bool prioritised = request.has_importance_exponent();
  if (count == 0) return Invalid("a sample needs at least one item");
  ABSL_RETURN_IF_ERROR(CheckCallSize(count));
  if (!(request.importance_exponent() >= 0 && request.importance_exponent() <= 1)) {
    return Invalid("the importance exponent must be from 0 to 1");
  }
  if (limits().items() != 0 && count > limits().items()) {
    return Invalid("a sample of ", count, " items is over the table's limit of ", limits().items());
  }
  if (size() < count) {
    return absl::UnavailableError(
        absl::StrCat("the table holds ", size(), " items, and the sample needs ", count));
  }
  if (prioritised && items_.priorities().total() == 0) {
    return absl::UnavailableError("every item of the table has priority 0");
  }
  SeededRandom random(request.seed());
  std::vector<uint64_t> places = experience::DrawDistinct(size(), prioritised ? 0 : count, random);
  Selection selection;
  while (places.size() < count) {
    selection.head.add_weights(items_.priorities().ImportanceWeight(
        places.emplace_back(items_.priorities().Draw(random)), request.importance_exponent()));
  }
  // In a large table each of these is a cache miss, and this lets them overlap.
  for (uint64_t place : places) __builtin_prefetch(items_[place].bytes.get());
  uint64_t bytes = 0;
  for (uint64_t place : places) ABSL_RETURN_IF_ERROR(Select(place, bytes, selection));
  return selection;
}

absl::StatusOr<Selection> Table::At(int64_t index) const {
  const uint64_t place = static_cast<uint64_t>(index) + (index < 0 ? size() : 0);
  if (place >= size()) {
    return absl::OutOfRangeError(
        absl::StrCat("index ", index, " is out of range for a table of ", size(), " items"));
  }
  Selection selection;
  uint64_t bytes = 0;
  ABSL_RETURN_IF_ERROR(Select(place, bytes, selection));
  return selection;
}

absl::StatusOr<Selection> Table::Read(const v1::ReadItems& request) const {
  ABSL_RETURN_IF_ERROR(CheckCallSize(static_cast<size_t>(request.ids_size())));
  Selection selection;
  uint64_t bytes = 0;
  for (uint64_t id : request.ids()) {
    if (const size_t place = items_.PlaceOf(id); place < size())
      ABSL_RETURN_IF_ERROR(Select(place, bytes, selection));
  }
  return selection;
}

absl::StatusOr<Selection> Table::Taken(uint64_t writer, const v1::Changed& outcome) const {
  const std::vector<SharedBytes>* taken = writers_.HeldFor(writer);
  if (taken == nullptr || taken->size() != outcome.count())
    return Refused("the groups of this take have been given out, and are no longer kept");
  Selection selection = {{}, *taken};
  *selection.head.mutable_groups() = outcome.groups();
  return selection;
}

Table::Snapshot Table::MakeSnapshot() const {
  Snapshot snapshot = {state_};
  stored::v1::Table& record = snapshot.record;
  record.set_first_id(first_id());
  record.set_next_id(next_id_);
  for (size_t place = 0; place < size(); ++place) {
    record.add_priorities(items_.priorities().Get(place));
    if (next_id_ - first_id() != size()) record.add_ids(items_[place].id);
  }
  snapshot.taken = writers_.Save(record);
  return snapshot;
}

absl::Status Table::Restore(const Snapshot& snapshot) {
  const stored::v1::Table& record = snapshot.record;
  if (!record.ids().empty() && record.ids_size() != record.priorities_size())
    return Damaged("its snapshot has more ids or fewer than items");
  *state_.mutable_limits() = record.limits();
  *state_.mutable_passes() = record.passes();
  next_id_ = std::max<uint64_t>(record.next_id(), record.first_id() + record.priorities_size());
  ABSL_RETURN_IF_ERROR(writers_.Restore(record, snapshot.taken));
  ABSL_ASSIGN_OR_RETURN(memory_held_, memory_.Reserve(writers_.held_bytes()));
  return absl::OkStatus();
}

absl::Status Table::Refill(const stored::v1::Table& snapshot, const stored::v1::TableEntry& entry,
                           std::string_view payload) {
  if (entry.change().has_normalize()) items_.Normalize(entry.outcome());
  ABSL_ASSIGN_OR_RETURN(const auto items, experience::SeparateItems(payload, kMaxItemsInCall));
  ABSL_RETURN_IF_ERROR(CheckGroups(entry.change().append(), items.size()));
  for (size_t i = 0; i < items.size() && std::cmp_less(size(), snapshot.priorities_size()); ++i) {
    const auto place = static_cast<int>(size());
    const uint64_t id = snapshot.ids().empty() ? snapshot.first_id() + size() : snapshot.ids(place);
    if (entry.outcome().first_id() + i != id) continue;
    ABSL_ASSIGN_OR_RETURN(const experience::Experience item, experience::DecodeItem(items[i]));
    ABSL_RETURN_IF_ERROR(schema_.Admit(item));
    ABSL_ASSIGN_OR_RETURN(auto memory, memory_.Reserve(items[i].size() + kItemOverheadBytes));
    MemoryBudget::Merge(std::move(memory), memory_held_);
    items_.Push(Item::Of(entry, i, items[i]), snapshot.priorities(place));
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
