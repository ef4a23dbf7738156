// Choosing items: uniformly, by priority, and for one shuffled pass.
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "common/base/random.h"

namespace gradwire::experience {

// `count` distinct numbers below `size`, in random order, in time that follows `count` alone.
std::vector<uint64_t> DrawDistinct(uint64_t size, size_t count, SeededRandom& random);

// One learner's batches in a shuffled pass over the numbers below `size`. Learners that share the
// seed cover every number once, in equally many batches of up to `batch_size`.
std::vector<std::vector<uint64_t>> PassBatches(uint64_t size, uint64_t seed, size_t learner,
                                               size_t learners, size_t batch_size);

inline constexpr double kMaxPriority = 1e100;

// The priorities of a first-in-first-out queue, by place from the oldest. Changes and draws take
// logarithmic time. Every sum is made anew from its two halves, so none drifts.
class PriorityQueueTree {
 public:
  void PushBack(double priority);
  void PopFront();
  void Set(size_t place, double priority);
  double Get(size_t place) const { return nodes_[Leaf(place)].sum; }

  size_t size() const { return size_; }
  double total() const { return nodes_[1].sum; }
  double highest() const { return nodes_[1].highest; }

  // A place, with a chance in proportion to its priority. Requires a positive total.
  size_t Draw(SeededRandom& random) const;
  // (size * chance)^-exponent, divided by the largest such weight of any place that can be drawn.
  double ImportanceWeight(size_t place, double exponent) const;

 private:
  struct Node {
    double sum = 0;
    double highest = 0;
    double lowest_positive = std::numeric_limits<double>::infinity();
  };

  size_t capacity() const { return nodes_.size() / 2; }
  size_t Leaf(size_t place) const { return capacity() + (front_ + place) % capacity(); }
  void Recompute(size_t node);
  void Grow();

  // A binary heap's order; the leaves are a ring.
  std::vector<Node> nodes_ = std::vector<Node>(4);
  size_t front_ = 0;
  size_t size_ = 0;
};

}  // namespace gradwire::experience
