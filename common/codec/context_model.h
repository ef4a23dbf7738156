// What context coding learns about one tensor while it is coded: how often each column is hit, and
// how signs follow their row and column. docs/context-coding.md defines every step.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <span>
#include <vector>

#include "common/codec/fixed_point.h"

namespace gradwire::context {

// A hit adds this much to its column's weight.
inline constexpr uint32_t kHitWeight = 16;
// The weight of a column that has not been hit. A record chooses one, or none for equal weights.
inline constexpr std::array<uint32_t, 7> kPriors = {1, 2, 4, 8, 16, 32, 128};
inline constexpr size_t kEqualWeights = kPriors.size();

// Whether the columns' state costs no more than the entries do.
inline bool CanWeighColumns(size_t columns, size_t entries) {
  return columns <= 16 * entries && columns <= size_t{1} << 22;
}

// A row's next entry lies in each column with a chance that follows the column's weight.
class ColumnWeights {
 public:
  ColumnWeights(uint32_t columns, size_t entries, size_t prior)
      : columns_(columns),
        interval_(std::max(std::min<size_t>(columns / 8, entries / 16), size_t{columns} / 32)) {
    if (prior == kEqualWeights) return;
    prior_ = kPriors[prior];
    hits_.resize(columns);
    while (4 * first_stride_ < columns) first_stride_ *= 4;
    from_.resize(4 * first_stride_ + 1);
    Sum();
  }

  // The weight of this column and all later ones.
  uint32_t From(uint32_t column) const { return hits_.empty() ? columns_ - column : from_[column]; }

  // The last column from which there is at least that weight, or else 0. Requires a weight.
  uint32_t Find(uint32_t weight) const {
    if (hits_.empty()) return columns_ - std::min(columns_, weight);
    uint32_t column = 0;
    // The loads of a step do not wait for each other, as those of a binary search would.
    for (uint32_t stride = first_stride_; stride > 0; stride /= 4) {
      const uint32_t* const from = &from_[column];
      column += stride * (static_cast<uint32_t>(from[stride] >= weight) +
                          static_cast<uint32_t>(from[2 * stride] >= weight) +
                          static_cast<uint32_t>(from[3 * stride] >= weight));
    }
    return column;
  }

  void NoteHit(uint32_t column) {
    if (!hits_.empty()) hits_[column] += kHitWeight;
  }

  // Takes in the hits so far, if there are enough new ones to pay for a pass over the columns.
  void BeforeRow(size_t coded) {
    if (hits_.empty() ||
        coded - summed_ <= std::max(interval_, std::min<size_t>(coded / 16, 4 * size_t{columns_})))
      return;
    summed_ = coded;
    Sum();
  }

 private:
  // Old hits fade, which also keeps the sums within 32 bits.
  void Sum() {
    const int fading = from_[0] / columns_ > 128 * kHitWeight || from_[0] > 1U << 30 ? 1 : 0;
    uint32_t sum = 0;
    for (uint32_t column = columns_; column-- > 0;) {
      hits_[column] >>= fading;
      sum += hits_[column] + prior_;
      from_[column] = sum;
    }
  }

  const uint32_t columns_;
  const size_t interval_;
  uint32_t prior_ = 0;
  uint32_t first_stride_ = 1;
  size_t summed_ = 0;
  std::vector<uint32_t> hits_;
  std::vector<uint32_t> from_;
};

// Where the next of a row's entries lies, if those that are left fall at random, by weight, on the
// columns after the last.
class NextColumn {
 public:
  // Chances of 2^32. Each column has at least 1.
  struct Chances {
    uint64_t begin;
    uint64_t end;
  };

  NextColumn(const ColumnWeights& weights, uint32_t columns, uint32_t entries)
      : weights_(weights),
        columns_(columns),
        left_(entries),
        first_log_(fixed::Log2(weights.From(0))) {}

  uint32_t first() const { return first_; }
  uint32_t end() const { return columns_; }

  Chances Of(uint32_t column) {
    const bool last = column + 1 == columns_;
    next_log_ = last ? 0 : fixed::Log2(weights_.From(column + 1));
    return {Before(column, fixed::Log2(weights_.From(column))),
            last ? uint64_t{1} << 32 : Before(column + 1, next_log_)};
  }

  // The entry lies in the column that Of was last asked about.
  void Pass(uint32_t column) {
    first_ = column + 1;
    first_log_ = next_log_;
    --left_;
  }

  // About the column at which that chance is reached.
  uint32_t Guess(uint32_t chance) const {
    // This division does not have to wait for the chance.
    const uint64_t share = UINT32_MAX / left_;
    const uint64_t fall = ((((uint64_t{32} << 32) - fixed::Log2(~chance | 1)) >> 6) * share) >> 26;
    const uint64_t weight = (weights_.From(first_) * fixed::NegativePower(fall)) >> 32;
    return std::clamp(weights_.Find(static_cast<uint32_t>(weight) + 1), first_, columns_ - 1);
  }

 private:
  // None lies before the column with a chance of (its weight / the first's)^left.
  uint64_t Before(uint32_t column, uint64_t log) const {
    const uint64_t spread = (uint64_t{1} << 32) - (columns_ - first_);
    uint64_t exponent = 0;
    const uint64_t later = __builtin_mul_overflow(first_log_ - log, uint64_t{left_}, &exponent)
                               ? 0
                               : fixed::NegativePower(exponent);
    return spread - ((spread * later) >> 32) + (column - first_);
  }

  const ColumnWeights& weights_;
  const uint32_t columns_;
  uint32_t first_ = 0;
  uint32_t left_;
  uint64_t first_log_;
  uint64_t next_log_ = 0;
};

// Logistic regression on what the signs so far suggest, learnt as they are coded.
class SignModel {
 public:
  // With no columns, it learns from the row alone.
  explicit SignModel(size_t columns) : columns_(columns) {}

  // The chance, of 65,536, that the entry is positive.
  uint32_t Predict(uint32_t column) {
    const Column of = columns_.empty() ? Column() : columns_[column];
    votes_ = of.votes;
    inputs_ = {(Soft(of.votes) * Soft(agreement_ / 2)) >> 8, Soft(of.sum), Soft(row_sum_),
               256 * last_sign_ * static_cast<int>(column - last_column_ <= 4)};
    const int32_t log_odds = inputs_[0] * (factors_[0] >> 8) + inputs_[1] * (factors_[1] >> 8) +
                             inputs_[2] * (factors_[2] >> 8) + inputs_[3] * (factors_[3] >> 8);
    chance_ = kChances[std::clamp(log_odds >> 13, -kSurest, kSurest - 1) + kSurest];
    return static_cast<uint32_t>(chance_);
  }

  // Follows Predict.
  void Learn(uint32_t column, bool negative) {
    const int sign = 1 - 2 * static_cast<int>(negative);
    const int32_t error = 32768 * (sign + 1) - chance_;
    const int32_t step = error >> slowness_;
    for (size_t i = 0; i < inputs_.size(); ++i) factors_[i] += (step * inputs_[i]) >> 8;
    if (++seen_ % 64 == 0) {
      slowness_ = 2 + std::min(static_cast<int>(std::bit_width(seen_ / 64)), 5);
      for (int32_t& factor : factors_) factor = std::clamp(factor, -(1 << 20), 1 << 20);
    }
    agreement_ = Bounded(agreement_ + sign * std::clamp(votes_, -2, 2));
    row_sum_ = Bounded(row_sum_ + sign);
    last_sign_ = sign;
    last_column_ = column;
  }

  // A row that has mostly gone against the columns votes with its signs turned.
  template <typename IsNegative>
  void AfterRow(std::span<const uint32_t> indices, uint32_t first_index, IsNegative is_negative) {
    const int turn = agreement_ < 0 ? -1 : 1;
    for (size_t i = 0; !columns_.empty() && i < indices.size(); ++i) {
      Column& of = columns_[indices[i] - first_index];
      const int sign = 1 - 2 * static_cast<int>(is_negative(i));
      of = {Bounded(of.votes + turn * sign), Bounded(of.sum + sign)};
    }
    agreement_ = row_sum_ = last_sign_ = 0;
  }

 private:
  struct Column {
    int8_t votes = 0;
    int8_t sum = 0;
  };

  static constexpr int kBound = 15;
  static constexpr int kSurest = 96;  // In eighths of a bit.

  // 256 x / (|x| + 2), towards 0.
  static constexpr std::array<int32_t, 2 * kBound + 1> kSoft = [] {
    std::array<int32_t, 2 * kBound + 1> soft = {};
    for (int x = -kBound; x <= kBound; ++x) soft[x + kBound] = 256 * x / ((x < 0 ? -x : x) + 2);
    return soft;
  }();
  // 65,536 / (1 + 2^-x), at the middle of each eighth.
  static constexpr std::array<int32_t, 2 * kSurest> kChances = [] {
    std::array<int32_t, 2 * kSurest> chances = {};
    for (uint64_t i = 0; i < kSurest; ++i) {
      const uint64_t odds = fixed::NegativePower((2 * i + 1) << 28);
      chances[kSurest + i] =
          static_cast<int32_t>((uint64_t{1} << 48) / ((uint64_t{1} << 32) + odds));
      chances[kSurest - 1 - i] = 65536 - chances[kSurest + i];
    }
    return chances;
  }();

  static int32_t Soft(int x) { return kSoft[x + kBound]; }
  static int8_t Bounded(int x) { return static_cast<int8_t>(std::clamp(x, -kBound, kBound)); }

  std::vector<Column> columns_;
  std::array<int32_t, 4> factors_ = {3 << 16, 0, 1 << 16, 1 << 15};
  std::array<int32_t, 4> inputs_ = {};
  int32_t chance_ = 0;
  int votes_ = 0;
  uint32_t seen_ = 0;
  int slowness_ = 2;
  // Of the present row.
  int agreement_ = 0;
  int row_sum_ = 0;
  int last_sign_ = 0;
  uint32_t last_column_ = 0;
};

}  // namespace gradwire::context
