#include "worker/client/exchange/edit_watch.h"

#include <algorithm>
#include <array>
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

// Loading weights changes a tensor in each of its interleaved parts. A smaller edit is shared as
// part of the step.
bool ChangesThroughout(const Update& change) {
  constexpr size_t kParts = 16;
  std::vector<bool> changed(std::clamp<size_t>(change.size() / kBlockSize, 1, kParts));
  std::array<float, kBlockSize> scratch;
  for (size_t begin = 0; begin < change.size(); begin += kBlockSize) {
    const size_t count = std::min(kBlockSize, change.size() - begin);
    if (Peak(View(change.Read(begin, {scratch.data(), count}))) != 0)
      changed[begin / kBlockSize % changed.size()] = true;
  }
  return std::ranges::count(changed, false) == 0;
}

}  // namespace

bool HasOtherWeights(std::span<const Slot> model, ModelStore& store, const Layout& layout) {
  // Another optimizer may have stepped these already.
  const auto of_another = [&](size_t i) {
    return layout[i].role == Role::kParameter && model[i].present && !layout[i].trained;
  };
  const std::vector<size_t> theirs = PlacesWhere(layout, of_another);
  constexpr double kGreatestStep = 0.1;  // As a share of the weights' norm.
  const bool beyond_a_step =
      store.SquaredNorm(theirs, Vector::kChange) >
      kGreatestStep * kGreatestStep * store.SquaredNorm(theirs, Vector::kPublished);
  const auto watched = PlacesWhere(layout, [&](size_t i) {
    return layout[i].role == Role::kParameter && (beyond_a_step || !of_another(i));
  });
  bool loaded = false;
  for (const size_t i : store.vectors().Edited(watched)) {
    store.vectors().Read({&i, 1}, Vector::kChange,
                         [&](size_t, const Update& change) { loaded = ChangesThroughout(change); });
    if (loaded) break;
  }
  return loaded;
}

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

std::vector<size_t> EditWatch::EditedAt(const Finish& finish, Vectors& vectors,
                                        const Layout& layout) const {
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
  std::ranges::copy(vectors.Edited(without_steps), std::back_inserter(edited));
  return edited;
}

}  // namespace client
}  // namespace gradwire
