#include "common/experience/selectors.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

namespace gradwire::experience {

// The first steps of a Fisher-Yates shuffle, which keep only the entries that have moved.
std::vector<uint64_t> DrawDistinct(uint64_t size, size_t count, SeededRandom& random) {
  std::unordered_map<uint64_t, uint64_t> moved(2 * count);
  const auto at = [&](uint64_t place) -> uint64_t& {
    return moved.try_emplace(place, place).first->second;
  };
  std::vector<uint64_t> drawn(count);
  for (size_t i = 0; i < count; ++i) {
    const uint64_t displaced = at(i);
    drawn[i] = std::exchange(at(i + random.Below(size - i)), displaced);
  }
  return drawn;
}

std::vector<std::vector<uint64_t>> PassBatches(uint64_t size, uint64_t seed, size_t learner,
                                               size_t learners, size_t batch_size) {
  std::vector<uint64_t> order(size);
  std::iota(order.begin(), order.end(), 0);
  SeededRandom(seed).Shuffle(std::span(order));
  const uint64_t together = uint64_t{learners} * batch_size;
  std::vector<std::vector<uint64_t>> batches((size + together - 1) / together);
  for (uint64_t i = learner; i < size; i += learners) {
    batches[i / learners % batches.size()].push_back(order[i]);
  }
  return batches;
}

void PriorityQueueTree::Recompute(size_t node) {
  const Node& left = nodes_[2 * node];
  const Node& right = nodes_[2 * node + 1];
  nodes_[node] = {left.sum + right.sum, std::max(left.highest, right.highest),
                  std::min(left.lowest_positive, right.lowest_positive)};
}

void PriorityQueueTree::Grow() {
  std::vector<Node> grown(2 * nodes_.size());
  for (size_t place = 0; place < size_; ++place) grown[nodes_.size() + place] = nodes_[Leaf(place)];
  nodes_ = std::move(grown);
  front_ = 0;
  for (size_t node = capacity() - 1; node > 0; --node) Recompute(node);
}

void PriorityQueueTree::Set(size_t place, double priority) {
  size_t node = Leaf(place);
  nodes_[node] = priority > 0 ? Node{priority, priority, priority} : Node();
  while ((node /= 2) > 0) Recompute(node);
}

void PriorityQueueTree::PushBack(double priority) {
  if (size_ == capacity()) Grow();
  Set(size_++, priority);
}

void PriorityQueueTree::PopFront() {
  Set(0, 0);
  front_ = (front_ + 1) % capacity();
  --size_;
}

size_t PriorityQueueTree::Draw(SeededRandom& random) const {
  // Measured from the oldest place, so that a draw does not depend on how far the ring has turned.
  double point = random.Uniform() * total();
  for (size_t node = Leaf(0); node > 1; node /= 2) {
    if (node % 2 == 1) point += nodes_[node - 1].sum;
  }
  if (point >= total()) point -= total();
  size_t node = 1;
  while (node < capacity()) {
    node *= 2;
    // Rounding can carry the point past a sum, and must not lead into an empty half.
    if (point >= nodes_[node].sum && nodes_[node + 1].sum > 0) point -= nodes_[node++].sum;
  }
  return (node - front_) % capacity();
}

double PriorityQueueTree::ImportanceWeight(size_t place, double exponent) const {
  return std::pow(nodes_[1].lowest_positive / Get(place), exponent);
}

}  // namespace gradwire::experience
