#include "worker/client/exchange/edit_watch.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <utility>

namespace gradwire {

// An odd stride meets every column of the usual matrices.
size_t SampleStride(size_t size) {
  constexpr size_t kLeastEntries = 256;
  return size < 3 * kLeastEntries ? 1 : (size / kLeastEntries - 1) | 1;
}

namespace client {
namespace {

using stored::v1::WatchedTensor;

void Age(WatchedTensor& tensor, uint64_t steps) {
  constexpr uint64_t kRecentSteps = 64;
  for (WatchedTensor::Edit& edit : *tensor.mutable_edits())
    edit.set_steps_ago(edit.steps_ago() + steps);
  google::protobuf::erase_if(*tensor.mutable_edits(), [](const WatchedTensor::Edit& edit) {
    return edit.steps_ago() > kRecentSteps;
  });
}

}  // namespace

bool EditWatch::IsLoad(const WatchedTensor& tensor, double squared_size) const {
  constexpr double kSquaredMargin = 16;
  const auto alike = [&](const WatchedTensor::Edit& edit) {
    return squared_size <= kSquaredMargin * edit.squared_size();
  };
  if (std::ranges::count_if(tensor.edits(), alike) >= 2) return false;
  if (tensor.squared_step() != 0) return squared_size > tensor.squared_step();
  // Other code may train it, with steps like those of the rest.
  return std::ranges::all_of(history_, [&](const WatchedTensor& other) {
    return squared_size * static_cast<double>(other.entries()) >=
           kSquaredMargin * other.squared_step() * static_cast<double>(tensor.entries());
  });
}

std::vector<size_t> EditWatch::Note(const SampledChanges& changes, const Layout& layout,
                                    Training training) {
  while (std::cmp_less(history_.size(), std::max(changes.last_step.size(), changes.edits.size())))
    history_.Add();
  for (WatchedTensor& tensor : history_) Age(tensor, changes.steps);
  for (size_t i = 0; i < changes.last_step.size(); ++i) {
    const SampleChange& step = changes.last_step[i];
    history_[static_cast<int>(i)].set_entries(step.entries);
    history_[static_cast<int>(i)].set_squared_step(std::isfinite(step.squared) ? step.squared : 0);
  }
  std::vector<size_t> edited;
  bool is_load = training.rewound;
  bool throughout = false;
  for (size_t i = 0; i < changes.edits.size(); ++i) {
    const auto& [entries, changed, squared] = changes.edits[i];
    if (!(squared > 0)) continue;
    WatchedTensor& tensor = history_[static_cast<int>(i)];
    tensor.set_entries(entries);
    edited.push_back(i);
    is_load |= IsLoad(tensor, squared);
    throughout |= 2 * changed > entries;
    tensor.add_edits()->set_squared_size(squared);
    if (tensor.edits_size() > 2) tensor.mutable_edits()->DeleteSubrange(0, 1);
  }
  // Fused steps find a smaller edit themselves, without a pause.
  if (edited.empty() || !is_load || (training.fused && !throughout)) return {};
  // Samples miss a load into a tensor of which training has changed only some rows.
  for (const size_t i : changes.touched) {
    if (i < layout.size() && layout[i].trained) edited.push_back(i);
  }
  return edited;
}

std::vector<size_t> EditWatch::EditedAt(const Finish& finish, ModelStore& store,
                                        ModelStore::Model model, const Layout& layout) const {
  std::vector<size_t> without_steps;
  std::vector<size_t> edited;
  for (size_t i = 0; i < layout.size(); ++i) {
    const bool buffer = layout[i].role == Role::kBuffer;
    const bool stepped = !buffer && finish.steps > 0 && finish.rates[i].has_value();
    if (buffer ? finish.with_buffers : !stepped) without_steps.push_back(i);
    // An edit that is made after every step can escape the samples now and then.
    const bool lately = finish.steps > 0 && std::cmp_less(i, history_.size()) &&
                        !history_[static_cast<int>(i)].edits().empty();
    if (lately || (stepped && std::ranges::count(finish.touched, i) > 0)) edited.push_back(i);
  }
  std::ranges::copy(store.Edited(model, without_steps), std::back_inserter(edited));
  return edited;
}

}  // namespace client
}  // namespace gradwire
