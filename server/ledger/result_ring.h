// An exchange's most recent results, for workers that missed them.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <utility>

#include "common/codec/payload.h"
#include "common/compression/bit_counts.h"
#include "gradwire/v1/exchange.pb.h"

namespace gradwire::server {

struct PublishedRound {
  v1::Result result;  // Without the fields that differ from worker to worker.
  SharedBytes payload;
  BitCounts counts;
  uint32_t digest = 0;  // Of the payload.
  std::optional<uint32_t> model_checksum = std::nullopt;
};

// Holds consecutive rounds within a number of bytes, but always the latest.
class ResultRing {
 public:
  explicit ResultRing(uint64_t max_bytes) : max_bytes_(max_bytes) {}

  // With `keep_all`, it may grow beyond its bytes.
  void Add(PublishedRound round, bool keep_all = false) {
    bytes_ += Cost(round);
    rounds_.push_back(std::move(round));
    for (; !keep_all && full() && rounds_.size() > 1; rounds_.pop_front()) {
      bytes_ -= Cost(rounds_.front());
    }
  }

  // Keeps the latest all the same.
  void DropBefore(uint64_t round) {
    for (; rounds_.size() > 1 && rounds_.front().result.round() < round; rounds_.pop_front())
      bytes_ -= Cost(rounds_.front());
  }

  // Null if the round is not held.
  const PublishedRound* Find(uint64_t round) const {
    if (rounds_.empty()) return nullptr;
    const uint64_t place = round - rounds_.front().result.round();
    return place < rounds_.size() ? &rounds_[place] : nullptr;
  }

  const std::deque<PublishedRound>& rounds() const { return rounds_; }
  void Clear() {
    rounds_.clear();
    bytes_ = 0;
  }
  uint64_t max_bytes() const { return max_bytes_; }
  uint64_t bytes() const { return bytes_; }
  bool full() const { return bytes_ > max_bytes_; }

  // The memory that a round takes.
  static uint64_t Cost(const PublishedRound& round) {
    return sizeof(round) + round.payload->size() + round.result.skip_reason().size();
  }

 private:
  uint64_t max_bytes_;
  uint64_t bytes_ = 0;
  std::deque<PublishedRound> rounds_;
};

}  // namespace gradwire::server
