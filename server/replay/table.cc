#include "server/replay/table.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/experience/advantages.h"
#include "common/experience/item_format.h"
#include "proto/policy.h"

namespace gradwire::server {
namespace {

// What the table's own structures take for an item.
constexpr uint64_t kItemOverheadBytes = 200;
constexpr size_t kMaxRememberedWriters = 16'384;

absl::Status CheckPriorities(const google::protobuf::RepeatedField<double>& priorities,
                             size_t count) {
  if (std::cmp_not_equal(priorities.size(), count)) {
    return Invalid("there are ", priorities.size(), " priorities for ", count, " items");
  }
  const auto valid = [](double x) { return x >= 0 && x <= experience::kMaxPriority; };
  if (std::ranges::all_of(priorities, valid)) return absl::OkStatus();
  return Invalid("priorities must be from 0 to ", experience::kMaxPriority);
}

std::shared_ptr<std::string> CopyOfItem(std::string_view bytes) {
  return ShareForReuse(std::move(ReusedString(bytes.size()).append(bytes)));
}

absl::Status CheckCallSize(size_t items) {
  if (items <= kMaxItemsInCall) return absl::OkStatus();
  return OverLimit("a call takes up to ", kMaxItemsInCall, " items, not ", items);
}

}  // namespace

uint64_t Table::Cost(std::string_view item) { return item.size() + kItemOverheadBytes; }

absl::Status Table::CheckGroups(const v1::Append& append, size_t items) {
  if (append.groups().empty() || std::cmp_equal(append.groups_size(), items))
    return absl::OkStatus();
  return Invalid("there are ", append.groups_size(), " groups for ", items, " items");
}

Table::Item Table::MakeItem(const stored::v1::TableEntry& entry, size_t index,
                            std::string_view bytes) {
  const v1::Append& append = entry.change().append();
  const auto i = static_cast<int>(index);
  const bool labelled = !append.groups().empty();
  return {CopyOfItem(bytes), entry.outcome().first_id() + index,
          append.has_version() ? std::optional(append.version()) : std::nullopt,
          labelled ? std::optional(append.groups(i)) : std::nullopt,
          !labelled || i == 0 || append.groups(i) != append.groups(i - 1)};
}

absl::Status Table::CheckBatch(size_t items, uint64_t bytes) const {
  if (bytes <= limits_.max_batch_bytes) return CheckCallSize(items);
  return OverLimit("the batch is over the server's --max-batch-bytes of ", limits_.max_batch_bytes);
}

bool Table::IsOverLimit(size_t items, uint64_t bytes) const {
  const auto over = [](uint64_t amount, uint64_t limit) { return limit != 0 && amount > limit; };
  return over(items, limits().items()) || over(bytes, limits().bytes());
}

const v1::Changed* Table::Repeated(const v1::Change& change) const {
  const auto mark = marks_.find(change.writer());
  return mark != marks_.end() && change.sequence() <= mark->second.sequence()
             ? &mark->second.outcome()
             : nullptr;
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
  if (!limits().waits() || !IsOverLimit(size() + items.size(), bytes_ + all_bytes))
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
  uint64_t bytes = bytes_;
  for (std::string_view item : items) bytes += item.size();
  for (size_t place = 0; IsOverLimit(count, bytes); ++place, --count)
    bytes -= place < size() ? items_[place].bytes->size() : items[place - size()].size();
  const uint64_t before = bytes_ + size() * kItemOverheadBytes;
  return std::max(bytes + count * kItemOverheadBytes, before) - before;
}

absl::Status Table::PrepareItems(std::span<const std::string_view> items,
                                 Prepared& prepared) const {
  ABSL_RETURN_IF_ERROR(CheckGroups(prepared.entry.change().append(), items.size()));
  if (!items_.empty()) prepared.schema = schema_;
  for (std::string_view bytes : items) {
    ABSL_ASSIGN_OR_RETURN(const experience::Experience item, experience::DecodeItem(bytes));
    ABSL_RETURN_IF_ERROR(prepared.schema.Admit(item));
  }
  ABSL_ASSIGN_OR_RETURN(prepared.growth, memory_.Reserve(GrowthBytes(items)));
  for (size_t i = 0; i < items.size(); ++i)
    prepared.items.push_back(MakeItem(prepared.entry, i, items[i]));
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
                      priorities_.highest() > 0 ? priorities_.highest() : 1);
  }
  ABSL_RETURN_IF_ERROR(CheckPriorities(priorities, items.size()));
  ABSL_RETURN_IF_ERROR(CheckGroups(prepared.entry.change().append(), items.size()));
  ABSL_RETURN_IF_ERROR(CheckGroupsAreNew(prepared.entry.change().append()));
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
  for (const Item& item : items_) moments.Add(*item.bytes);
  outcome.set_weight(moments.count);
  outcome.set_mean(moments.mean);
  outcome.set_variance(moments.variance());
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
  if (held.has_begin_pass()) ABSL_RETURN_IF_ERROR(PreparePass(held.begin_pass(), prepared.entry));
  if (held.has_take() && held.take().groups() > 0 && held.writer() == 0)
    return Invalid("a take needs a writer");
  if (held.has_take()) ABSL_RETURN_IF_ERROR(PrepareTake(held.take(), outcome));
  ABSL_RETURN_IF_ERROR(CheckPriorities(held.prioritize().priorities(),
                                       static_cast<size_t>(held.prioritize().ids_size())));
  return prepared;
}

void Table::Push(Item item, double priority) {
  bytes_ += item.bytes->size();
  if (item.starts_group) ++groups_;
  if (item.starts_group && item.version) ++groups_by_version_[*item.version];
  if (item.starts_group && item.label) labels_.emplace(*item.label, item.version);
  items_.push_back(std::move(item));
  priorities_.PushBack(priority);
}

Table::Item Table::Pop() {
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

void Table::Normalize(const v1::Changed& moments) {
  if (moments.weight() == 0) return;
  for (Item& item : items_) {
    // An answer that is still being sent keeps the old values.
    if (item.bytes.use_count() > 1) item.bytes = CopyOfItem(*item.bytes);
    std::atomic_thread_fence(std::memory_order_acquire);
    experience::NormalizeAdvantages(moments.mean(), moments.variance(), *item.bytes);
  }
}

void Table::Remember(stored::v1::WriterMark mark) {
  if (mark.writer() == 0) return;
  mark.set_age(writers_by_age_.empty() ? 1 : writers_by_age_.rbegin()->first + 1);
  stored::v1::WriterMark& held = marks_[mark.writer()];
  writers_by_age_.erase(held.age());
  writers_by_age_[mark.age()] = mark.writer();
  held = std::move(mark);
  if (marks_.size() > kMaxRememberedWriters) {
    const uint64_t oldest = writers_by_age_.extract(writers_by_age_.begin()).mapped();
    marks_.erase(oldest);
    Release(oldest);
  }
}

Table::Removed Table::Apply(Prepared prepared) {
  const v1::Change& change = prepared.entry.change();
  Removed removed;
  Release(change.writer());
  MemoryBudget::Merge(std::move(prepared.growth), memory_held_);
  next_id_ += prepared.items.size();
  if (change.has_limits()) state_.mutable_limits()->MergeFrom(change.limits());
  if (change.has_append()) schema_ = std::move(prepared.schema);
  for (int i = 0; i < std::ssize(prepared.items); ++i) {
    Push(std::move(prepared.items[i]), change.append().priorities(i));
  }
  if (change.has_clear()) {
    items_ = std::deque<Item>();
    bytes_ = groups_ = 0;
    groups_by_version_.clear();
    labels_.clear();
    priorities_ = {};
    state_.clear_passes();
  }
  if (change.has_normalize()) Normalize(prepared.entry.outcome());
  for (int i = 0; i < change.prioritize().ids_size(); ++i) {
    const size_t place = PlaceOf(change.prioritize().ids(i));
    if (place < size()) priorities_.Set(place, change.prioritize().priorities(i));
  }
  if (change.has_begin_pass()) BeginPass(prepared.entry);
  if (change.has_take()) Take(change, prepared.entry.outcome(), removed);
  stored::v1::WriterMark mark;
  mark.set_writer(change.writer());
  mark.set_sequence(change.sequence());
  *mark.mutable_outcome() = prepared.entry.outcome();
  Remember(std::move(mark));

  // A group goes whole.
  for (; IsOverLimit(size(), bytes_) || (size() > 0 && !items_.front().starts_group); Pop())
    ++removed.evicted_items;
  MemoryBudget::Shrink(memory_held_, bytes_ + size() * kItemOverheadBytes + taken_bytes_);
  return removed;
}

size_t Table::PlaceOf(uint64_t id) const {
  // Ids are consecutive unless stale groups have gone from between them.
  if (const uint64_t place = id - first_id(); place < size() && items_[place].id == id)
    return place;
  const auto found = std::ranges::lower_bound(items_, id, {}, &Item::id);
  return found != items_.end() && found->id == id ? found - items_.begin() : size();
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
  if (prioritised && priorities_.total() == 0) {
    return absl::UnavailableError("every item of the table has priority 0");
  }
  SeededRandom random(request.seed());
  std::vector<uint64_t> places = experience::DrawDistinct(size(), prioritised ? 0 : count, random);
  Selection selection;
  while (places.size() < count) {
    selection.head.add_weights(priorities_.ImportanceWeight(
        places.emplace_back(priorities_.Draw(random)), request.importance_exponent()));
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
    if (const size_t place = PlaceOf(id); place < size())
      ABSL_RETURN_IF_ERROR(Select(place, bytes, selection));
  }
  return selection;
}

}  // namespace gradwire::server
