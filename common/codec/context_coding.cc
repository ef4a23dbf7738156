#include "common/codec/context_coding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "common/base/errors.h"
#include "common/codec/context_model.h"
#include "common/codec/range_coder.h"

namespace gradwire::context {
namespace {

// The two directions. Each call takes what the encoder is to write, and returns what was written or
// read, so that one walk over the tensor serves both.
class Writing {
 public:
  static constexpr bool kReads = false;

  bool Bit(uint32_t zero, bool bit) {
    coder.Bit(zero, bit);
    return bit;
  }
  uint32_t Raw(uint32_t bits, int count) {
    coder.Raw(bits, count);
    return bits & ((1U << count) - 1);
  }
  uint32_t Column(NextColumn& next, uint32_t column) {
    const NextColumn::Chances chances = next.Of(column);
    coder.Span(chances.begin, chances.end);
    return column;
  }

  RangeEncoder coder;
};

class Reading {
 public:
  static constexpr bool kReads = true;

  explicit Reading(std::string_view bytes) : coder(bytes) {}

  bool Bit(uint32_t zero, bool /*bit*/) { return coder.Bit(zero); }
  uint32_t Raw(uint32_t /*bits*/, int count) { return static_cast<uint32_t>(coder.Raw(count)); }
  // The guess is nearly always right. Otherwise the search tries its neighbour, and then halves.
  uint32_t Column(NextColumn& next, uint32_t /*column*/) {
    uint32_t first = next.first();
    uint32_t end = next.end();
    uint32_t column = next.Guess(coder.ApproximateChance());
    for (bool near = true;; near = false) {
      const NextColumn::Chances chances = next.Of(column);
      const int side = coder.TrySpan(chances.begin, chances.end);
      if (side == 0) return column;
      (side < 0 ? end : first) = side < 0 ? column : column + 1;
      column = near ? column + side : first + (end - first) / 2;
    }
  }

  BasicRangeDecoder<std::endian::big> coder;
};

// A number from 1: its length in unary, the bit below its highest, and the rest as they are.
struct CountModel {
  std::array<BitModel, 32> longer;
  std::array<BitModel, 32> second_bit;
};

template <typename Direction>
class Walk {
 public:
  using Index = std::conditional_t<Direction::kReads, uint32_t, const uint32_t>;
  using Code = std::conditional_t<Direction::kReads, uint8_t, const uint8_t>;

  Walk(Direction& io, const Settings& settings, std::span<Index> indices, std::span<Code> codes)
      : io_(io),
        matrix_(settings.matrix),
        code_bits_(settings.code_bits),
        indices_(indices),
        codes_(codes),
        weights_(matrix_.columns, indices.size(), settings.prior),
        signs_(settings.prior == kEqualWeights ? 0 : matrix_.columns),
        history_(settings.prior == kEqualWeights ? 0 : matrix_.columns) {}

  // False if what was read does not fit the matrix.
  bool Run() {
    for (uint64_t row = 0; done_ < indices_.size(); ++row) {
      uint32_t step = 1;
      uint32_t count = 0;
      if constexpr (!Direction::kReads) {
        step += indices_[done_] / matrix_.columns - static_cast<uint32_t>(row);
        const uint64_t end = (row + step) * matrix_.columns;
        while (done_ + count < indices_.size() && indices_[done_ + count] < end) ++count;
      }
      row += Count(row_steps_, step) - 1;
      count = Count(row_counts_, count);
      if (row >= matrix_.rows || count > matrix_.columns || count > indices_.size() - done_)
        return false;
      first_index_ = static_cast<uint32_t>(row * matrix_.columns);
      weights_.BeforeRow(done_);
      if (count > matrix_.columns / 4) {
        DenseRow(count);
      } else if (!SparseRow(count)) {
        return false;
      }
      if (code_bits_ > 0) {
        const auto codes = codes_.subspan(done_ - count);
        signs_.AfterRow(indices_.subspan(done_ - count, count), first_index_,
                        [&](size_t i) { return (codes[i] & 1) != 0; });
      }
    }
    return true;
  }

 private:
  bool Bit(BitModel& model, bool bit) {
    bit = io_.Bit(model.zero(), bit);
    model.Update(bit);
    return bit;
  }

  uint32_t Count(CountModel& model, uint32_t number) {
    int rest = 0;
    while (rest < 31 && Bit(model.longer[rest], number >> rest > 1)) ++rest;
    if (rest == 0) return 1;
    const uint32_t high = Bit(model.second_bit[rest], ((number >> (rest - 1)) & 1) != 0) ? 3 : 2;
    return high << (rest - 1) | io_.Raw(number, rest - 1);
  }

  uint32_t Written() const { return indices_[done_] - first_index_; }

  bool SparseRow(uint32_t count) {
    NextColumn next(weights_, matrix_.columns, count);
    for (uint32_t i = 0; i < count; ++i) {
      if (next.first() == next.end()) return false;
      const uint32_t column = io_.Column(next, Written());
      next.Pass(column);
      Entry(column, count);
    }
    return true;
  }

  // A bit for each column, given the one before it and the same column in the last two such rows.
  void DenseRow(uint32_t count) {
    const size_t fullness =
        std::min<size_t>(std::bit_width(matrix_.columns / (matrix_.columns - count + 1)), 4);
    bool hit = false;
    for (uint32_t column = 0, left = count; column < matrix_.columns; ++column) {
      const size_t earlier = history_.empty() ? 0 : history_[column];
      const bool known = left == 0 || left == matrix_.columns - column;
      hit = known ? left > 0
                  : Bit(cells_[8 * (fullness - 1) + 2 * earlier + (hit ? 1 : 0)],
                        Written() == column);
      if (!history_.empty())
        history_[column] = static_cast<uint8_t>((2 * earlier + (hit ? 1 : 0)) % 4);
      if (!hit) continue;
      Entry(column, count);
      --left;
    }
  }

  [[gnu::always_inline]] void Entry(uint32_t column, uint32_t row_count) {
    if constexpr (Direction::kReads) indices_[done_] = first_index_ + column;
    weights_.NoteHit(column);
    if (code_bits_ > 0) {
      const bool negative = io_.Bit(signs_.Predict(column), (codes_[done_] & 1) != 0);
      signs_.Learn(column, negative);
      const bool large =
          code_bits_ > 1 && Bit(magnitudes_[Heat(column, row_count)], (codes_[done_] & 2) != 0);
      if constexpr (Direction::kReads)
        codes_[done_] = static_cast<uint8_t>((negative ? 1 : 0) | (large ? 2 : 0));
    }
    ++done_;
  }

  // The likelier an entry was, the likelier it is large.
  size_t Heat(uint32_t column, uint32_t row_count) const {
    const uint64_t weight = weights_.From(column) - weights_.From(column + 1);
    const auto odds = static_cast<int>(std::bit_width(weights_.From(0))) -
                      static_cast<int>(std::bit_width(weight * row_count));
    return static_cast<size_t>(std::clamp(odds + 2, 0, 11));
  }

  Direction& io_;
  const Matrix matrix_;
  const size_t code_bits_;
  const std::span<Index> indices_;
  const std::span<Code> codes_;
  size_t done_ = 0;
  uint32_t first_index_ = 0;  // Of the present row.

  CountModel row_steps_;
  CountModel row_counts_;
  ColumnWeights weights_;
  SignModel signs_;
  std::vector<uint8_t> history_;
  std::array<BitModel, 32> cells_;
  std::array<BitModel, 12> magnitudes_;
};

size_t LeastBytes(size_t entries) {
  return (entries + kMostEntriesInByte - 1) / kMostEntriesInByte;
}

}  // namespace

Matrix MatrixOf(std::span<const int64_t> shape) {
  Matrix matrix;
  if (shape.size() > 1) matrix.rows = static_cast<uint32_t>(shape[0]);
  for (int64_t extent : shape.subspan(shape.size() > 1 ? 1 : 0))
    matrix.columns *= static_cast<uint32_t>(extent);
  return matrix;
}

// With a prior of a hits and a mean of m hits, a share (a / (a + m))^a of the columns has none.
size_t ChoosePrior(std::span<const uint32_t> indices, Matrix matrix) {
  if (matrix.rows == 1 || !CanWeighColumns(matrix.columns, indices.size())) return kEqualWeights;
  std::vector<uint8_t> hit(matrix.columns);
  for (uint32_t index : indices) hit[index % matrix.columns] = 1;
  const auto empty = static_cast<uint32_t>(std::ranges::count(hit, 0));
  const uint64_t rarity = fixed::Log2(matrix.columns + 1) - fixed::Log2(empty + 1);
  const auto mean = static_cast<uint32_t>(
      std::min<uint64_t>(256 * kHitWeight * indices.size() / matrix.columns, 1 << 30));
  const auto expected = [&](uint32_t prior) {
    return prior * (fixed::Log2(256 * prior + mean) - fixed::Log2(256 * prior)) / kHitWeight;
  };
  size_t prior = 0;
  while (prior + 1 < kPriors.size() &&
         expected(kPriors[prior]) + expected(kPriors[prior + 1]) < 2 * rarity)
    ++prior;
  return prior;
}

void AppendEntries(std::span<const uint32_t> indices, std::span<const uint8_t> codes,
                   const Settings& settings, std::string& out) {
  Writing writing;
  Walk(writing, settings, indices, codes).Run();
  const size_t least = out.size() + LeastBytes(indices.size());
  std::move(writing.coder).AppendShortest(out);
  out.resize(std::max(out.size(), least));
}

absl::StatusOr<Entries> ReadEntries(uint64_t count, const Settings& settings,
                                    std::string_view& bytes) {
  const uint64_t size = uint64_t{settings.matrix.rows} * settings.matrix.columns;
  if (count == 0 || count > size) return Damaged("it lists ", count, " of ", size, " entries");
  if (LeastBytes(count) > bytes.size()) return Damaged("the data is truncated");
  if (settings.prior != kEqualWeights && !CanWeighColumns(settings.matrix.columns, count))
    return Damaged("it has too few entries to weigh ", settings.matrix.columns, " columns");
  Entries entries = {std::vector<uint32_t>(count),
                     std::vector<uint8_t>(settings.code_bits > 0 ? count : 0)};
  Reading reading(bytes);
  const bool fits = Walk<Reading>(reading, settings, entries.indices, entries.codes).Run();
  const size_t used = reading.coder.ShortestBytes();
  if (used > bytes.size()) return Damaged("the data is truncated");
  if (!fits) return Damaged("its entries do not fit its shape");
  if (!reading.coder.EndsShortest()) return Damaged("its coded entries do not end as they must");
  const size_t length = std::max(used, LeastBytes(count));
  if (bytes.substr(used, length - used).find_first_not_of('\0') != std::string_view::npos)
    return Damaged("padding bits are set");
  bytes.remove_prefix(length);
  return entries;
}

}  // namespace gradwire::context
