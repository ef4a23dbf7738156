#include "server/replay/writers.h"

#include <utility>

#include "common/base/errors.h"
#include "server/replay/item_queue.h"

namespace gradwire::server {
namespace {

constexpr size_t kMaxRememberedWriters = 16'384;
// A learner that dies before it has said that it has its batch leaves one behind.
constexpr size_t kMaxUnreleasedTakes = 256;

}  // namespace

const v1::Changed* Writers::Repeated(const v1::Change& change) const {
  const auto mark = marks_.find(change.writer());
  return mark != marks_.end() && change.sequence() <= mark->second.sequence()
             ? &mark->second.outcome()
             : nullptr;
}

void Writers::Remember(stored::v1::WriterMark mark) {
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

void Writers::Hold(uint64_t writer, std::vector<SharedBytes> items) {
  for (const SharedBytes& item : items) held_bytes_ += item->size() + kItemOverheadBytes;
  held_[writer] = std::move(items);
  if (held_.size() <= kMaxUnreleasedTakes) return;
  for (const auto& [age, other] : writers_by_age_) {
    if (held_.contains(other) && other != writer) return Release(other);
  }
}

const std::vector<SharedBytes>* Writers::HeldFor(uint64_t writer) const {
  const auto held = held_.find(writer);
  return held != held_.end() ? &held->second : nullptr;
}

void Writers::Release(uint64_t writer) {
  const auto held = held_.extract(writer);
  if (!held) return;
  for (const SharedBytes& item : held.mapped()) held_bytes_ -= item->size() + kItemOverheadBytes;
}

std::vector<std::string_view> Writers::Save(stored::v1::Table& record) const {
  std::vector<std::string_view> items;
  for (const auto& [age, writer] : writers_by_age_) {
    const std::vector<SharedBytes>* held = HeldFor(writer);
    (*record.add_marks() = marks_.at(writer)).set_unreleased(held != nullptr);
    for (size_t i = 0; held != nullptr && i < held->size(); ++i) items.emplace_back(*(*held)[i]);
  }
  return items;
}

absl::Status Writers::Restore(const stored::v1::Table& record,
                              std::span<const std::string_view> held) {
  for (const stored::v1::WriterMark& mark : record.marks()) {
    Remember(mark);
    if (!mark.unreleased()) continue;
    const uint64_t count = mark.outcome().count();
    if (held.size() < count) return Damaged("its snapshot lacks items that were taken");
    std::vector<SharedBytes> items;
    for (const std::string_view item : held.first(count)) items.push_back(Share(std::string(item)));
    held = held.subspan(count);
    Release(mark.writer());
    Hold(mark.writer(), std::move(items));
  }
  return absl::OkStatus();
}

}  // namespace gradwire::server
