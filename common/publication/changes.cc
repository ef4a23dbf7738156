#include "common/publication/changes.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <functional>
#include <memory>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/bytes.h"
#include "common/base/errors.h"
#include "common/codec/range_coder.h"
#include "common/tensor/bit_kernels.h"

namespace gradwire::publication {
namespace {

using experience::Array;
using kernels::kExponentClasses;

constexpr char kChangesFormat = 1;
constexpr int kTopExponentBits = 11;
constexpr size_t kWordsInBlock = kernels::ClassIndex::kWords;

struct Change {
  uint32_t rank;  // The words of its class before it in its segment.
  int64_t move;   // The new word less the old, as signed integers of their width.
};
using ChangesByClass = std::array<std::vector<Change>, kExponentClasses>;

// What has been learnt of the words with one exponent.
struct Statistics {
  NumberModel<5> gap;
  BitModel down;
  BitModel beyond_one;
  NumberModel<6> distance;
};

struct PartModel {
  BitModel changed;
  NumberModel<5> count;
  std::array<Statistics, 64> by_exponent;

  Statistics& Of(int top, size_t word_class) {
    return by_exponent[(static_cast<size_t>(top) - word_class) % by_exponent.size()];
  }
};

// Calls `work` with a zero of the signed type that has so many bytes.
template <typename Work>
auto WithWordType(size_t bytes, Work work) {
  if (bytes == 1) return work(int8_t{});
  if (bytes == 2) return work(int16_t{});
  return bytes == 4 ? work(int32_t{}) : work(int64_t{});
}

template <typename Word>
uint64_t WordAt(const char* words, size_t index) {
  std::make_unsigned_t<Word> word;
  std::memcpy(&word, words + index * sizeof(word), sizeof(word));
  return word;
}

template <typename Word>
void SetWord(char* words, size_t index, uint64_t value) {
  const auto word = static_cast<Word>(value);
  std::memcpy(words + index * sizeof(word), &word, sizeof(word));
}

// The highest exponent among some evenly spread words.
template <typename Word>
int TopExponent(const Segment& segment, const char* words) {
  uint64_t top = 0;
  for (size_t i = 0; i < segment.words; i += segment.words / 64 + 1)
    top = std::max(top, WordAt<Word>(words, i) << (65 - 8 * sizeof(Word)) >> 49);
  return static_cast<int>(top >> segment.format.exponent_shift);
}

// Words of the segment as they are published: where they lie if they have that type, and else in
// `scratch`.
const char* PublishedWords(const ModelTensor& tensor, const Array& values, const Segment& segment,
                           size_t begin, size_t count, char* scratch) {
  const size_t first = segment.first_word + begin;
  if (values.type == tensor.type) return values.data + first * segment.format.bytes;
  const TensorView from =
      View(values.bytes(), AsFloatType(values.type).value()).Slice(first, count);
  const DType to = AsFloatType(tensor.type).value();
  if (from.dtype == DType::kFloat32 && to == DType::kBFloat16) {
    kernels::RoundToBFloat16(static_cast<const char*>(from.data), count, scratch);
  } else {
    Convert(from, {scratch, count, to});
  }
  return scratch;
}

class PartEncoder {
 public:
  template <typename Word>
  void Add(const ModelTensor& tensor, const Array& values, const Segment& segment, char* words) {
    const int top = TopExponent<Word>(segment, words);
    for (std::vector<Change>& list : changes_) list.clear();
    passed_ = {};
    const uint64_t before = changed_words;
    for (size_t begin = 0; begin < segment.words; begin += kWordsInBlock) {
      const size_t count = std::min(kWordsInBlock, segment.words - begin);
      char* const block = words + begin * sizeof(Word);
      kernels::IndexClasses(block, count, segment.format, top, index_);
      UpdateBlock<Word>(block, count,
                        PublishedWords(tensor, values, segment, begin, count, scratch_.data()));
      checksum = kernels::ExtendCrc32c(checksum, {block, count * sizeof(Word)});
    }
    coder.Bit(model_.changed, changed_words != before);
    if (changed_words != before) Write(top);
  }

  RangeEncoder coder;
  uint32_t checksum = 0;
  uint64_t changed_words = 0;

 private:
  template <typename Word>
  void UpdateBlock(char* block, size_t count, const char* fresh) {
    const size_t found =
        kernels::FindDifferentWords(block, fresh, count, sizeof(Word), indices_.data());
    changed_words += found;
    for (const uint32_t i : std::span(indices_).first(found)) {
      const auto [word_class, rank] = kernels::RankOf(index_, i);
      const uint64_t word = WordAt<Word>(fresh, i);
      changes_[word_class].push_back(
          {passed_[word_class] + rank, static_cast<Word>(word - WordAt<Word>(block, i))});
      SetWord<Word>(block, i, word);
    }
    std::ranges::transform(passed_, index_.totals, passed_.begin(), std::plus());
  }

  void Write(int top) {
    coder.Raw(static_cast<uint64_t>(top), kTopExponentBits);
    for (size_t word_class = 0; word_class < kExponentClasses; ++word_class) {
      Statistics& statistics = model_.Of(top, word_class);
      coder.Number(model_.count, changes_[word_class].size() + 1);
      uint32_t next = 0;
      for (const auto [rank, move] : changes_[word_class]) {
        const auto bits = static_cast<uint64_t>(move);
        const uint64_t distance = move < 0 ? 0 - bits : bits;
        coder.Number(statistics.gap, rank + 1 - std::exchange(next, rank + 1));
        coder.Bit(statistics.down, move < 0);
        coder.Bit(statistics.beyond_one, distance > 1);
        if (distance > 1) coder.Number(statistics.distance, distance - 1);
      }
    }
  }

  PartModel model_;
  ChangesByClass changes_;
  std::array<uint32_t, kExponentClasses> passed_ = {};  // The words of earlier blocks.
  kernels::ClassIndex index_ = {};
  std::array<uint32_t, kWordsInBlock> indices_ = {};
  alignas(uint64_t) std::array<char, kWordsInBlock * sizeof(uint64_t)> scratch_ = {};
};

// What a segment was: the old words at `indices`, or all of them if that is shorter.
struct Original {
  const Segment* segment;
  std::vector<uint32_t> indices = {};
  std::string words = {};

  void Restore(char* version) const {
    char* const to = version + segment->offset;
    const size_t width = segment->format.bytes;
    if (indices.empty()) std::ranges::copy(words, to);
    for (size_t i = 0; i < indices.size(); ++i)
      std::memcpy(to + indices[i] * width, &words[i * width], width);
  }
};

struct AppliedPart {
  bool sound = false;
  uint32_t checksum = 0;
  std::vector<Original> originals;
};

class PartDecoder {
 public:
  PartDecoder(std::string_view bytes, AppliedPart& applied) : coder_(bytes), applied_(applied) {}

  // These two say whether the bytes are sound.
  template <typename Word>
  bool Apply(const Segment& segment, char* words) {
    if (!coder_.Bit(model_.changed)) {
      applied_.checksum = kernels::ExtendCrc32c(applied_.checksum, {words, segment.bytes()});
      return true;
    }
    const auto top = static_cast<int>(coder_.Raw(kTopExponentBits));
    size_t unplaced = 0;
    if (!Read(top, segment.words, unplaced)) return false;
    Original& original = applied_.originals.emplace_back(&segment);
    const bool listed = unplaced * (sizeof(uint32_t) + sizeof(Word)) < segment.bytes();
    if (!listed) original.words.assign(words, segment.bytes());
    original.indices.reserve(listed ? unplaced : 0);
    original.words.reserve(listed ? unplaced * sizeof(Word) : 0);
    std::array<size_t, kExponentClasses> next = {};
    std::array<uint32_t, kExponentClasses> passed = {};
    for (size_t begin = 0; begin < segment.words; begin += kWordsInBlock) {
      const size_t count = std::min(kWordsInBlock, segment.words - begin);
      char* const block = words + begin * sizeof(Word);
      kernels::IndexClasses(block, count, segment.format, top, index_);
      for (uint32_t word_class = 0; word_class < kExponentClasses; ++word_class) {
        const uint32_t first = passed[word_class];
        passed[word_class] += index_.totals[word_class];
        for (const Change& change : std::span(changes_[word_class]).subspan(next[word_class])) {
          if (change.rank >= passed[word_class]) break;
          const size_t i = kernels::PlaceOf(index_, {word_class, change.rank - first});
          if (listed) {
            original.indices.push_back(static_cast<uint32_t>(begin + i));
            original.words.append(block + i * sizeof(Word), sizeof(Word));
          }
          SetWord<Word>(block, i, WordAt<Word>(block, i) + static_cast<uint64_t>(change.move));
          ++next[word_class];
          --unplaced;
        }
      }
      applied_.checksum = kernels::ExtendCrc32c(applied_.checksum, {block, count * sizeof(Word)});
    }
    return unplaced == 0;
  }
  bool Finish() const { return coder_.used_exactly(); }

 private:
  bool Read(int top, size_t words, size_t& total) {
    for (size_t word_class = 0; word_class < kExponentClasses; ++word_class) {
      Statistics& statistics = model_.Of(top, word_class);
      const uint64_t count = coder_.Number(model_.count) - 1;
      total += count;
      if (total > words || coder_.overrun()) return false;
      changes_[word_class].resize(count);
      uint64_t next = 0;
      for (auto& [rank, move] : changes_[word_class]) {
        next += coder_.Number(statistics.gap);
        if (next > words) return false;
        rank = static_cast<uint32_t>(next - 1);
        const bool down = coder_.Bit(statistics.down);
        const uint64_t distance =
            coder_.Bit(statistics.beyond_one) ? coder_.Number(statistics.distance) + 1 : 1;
        move = static_cast<int64_t>(down ? 0 - distance : distance);
      }
    }
    return true;
  }

  RangeDecoder coder_;
  AppliedPart& applied_;
  PartModel model_;
  ChangesByClass changes_;
  kernels::ClassIndex index_ = {};
};

absl::StatusOr<std::vector<std::string_view>> SeparateParts(std::string_view payload,
                                                            size_t count) {
  ByteReader reader(payload);
  ABSL_ASSIGN_OR_RETURN(const char format, reader.Fixed<char>());
  if (format != kChangesFormat) return Damaged("their format is unknown");
  std::vector<std::string_view> parts(count);
  for (std::string_view& part : parts) {
    ABSL_ASSIGN_OR_RETURN(const uint64_t length, reader.Varint());
    ABSL_ASSIGN_OR_RETURN(part, reader.Take(length));
  }
  if (!reader.rest().empty()) return Damaged("they have bytes after their end");
  return parts;
}

}  // namespace

void CopyValues(const VersionLayout& layout, std::span<const Array> values, char* version,
                int threads) {
  layout.ForEachPart(threads, [&](size_t part) {
    for (const Segment& segment : layout.parts()[part]) {
      char* const to = version + segment.offset;
      const char* from = PublishedWords(layout.tensors()[segment.tensor], values[segment.tensor],
                                        segment, 0, segment.words, to);
      if (from != to) std::memcpy(to, from, segment.bytes());
    }
  });
}

Changes EncodeChanges(const VersionLayout& layout, std::span<const Array> values, char* version,
                      int threads) {
  std::vector<Changes> parts(layout.parts().size());
  layout.ForEachPart(threads, [&](size_t part) {
    const auto encoder = std::make_unique<PartEncoder>();
    for (const Segment& segment : layout.parts()[part]) {
      WithWordType(segment.format.bytes, [&]<typename Word>(Word) {
        encoder->Add<Word>(layout.tensors()[segment.tensor], values[segment.tensor], segment,
                           version + segment.offset);
      });
    }
    parts[part] = {std::move(encoder->coder).Finish(), encoder->checksum, encoder->changed_words};
  });
  Changes changes = {{kChangesFormat}, 0, 0};
  std::vector<uint32_t> checksums;
  for (Changes& part : parts) {
    AppendVarint(part.payload.size(), changes.payload);
    changes.payload += std::exchange(part.payload, {});
    changes.words += part.words;
    checksums.push_back(part.checksum);
  }
  changes.checksum = ChecksumOfParts(checksums);
  return changes;
}

absl::StatusOr<std::vector<bool>> ApplyChanges(const VersionLayout& layout,
                                               std::string_view payload, uint32_t checksum,
                                               char* version, int threads) {
  ABSL_ASSIGN_OR_RETURN(const auto bytes,
                        InContext("bad changes", SeparateParts(payload, layout.parts().size())));
  std::vector<AppliedPart> parts(bytes.size());
  layout.ForEachPart(threads, [&](size_t part) {
    const auto decoder = std::make_unique<PartDecoder>(bytes[part], parts[part]);
    const auto apply = [&](const Segment& segment) {
      return WithWordType(segment.format.bytes, [&]<typename Word>(Word) {
        return decoder->Apply<Word>(segment, version + segment.offset);
      });
    };
    parts[part].sound = std::ranges::all_of(layout.parts()[part], apply) && decoder->Finish();
  });
  std::vector<uint32_t> checksums;
  for (const AppliedPart& part : parts) checksums.push_back(part.checksum);
  const bool sound =
      std::ranges::all_of(parts, &AppliedPart::sound) && ChecksumOfParts(checksums) == checksum;
  std::vector<bool> changed(layout.tensors().size());
  for (const AppliedPart& part : parts) {
    for (const Original& original : part.originals) {
      changed[original.segment->tensor] = true;
      if (!sound) original.Restore(version);
    }
  }
  if (!sound) return Damaged("bad changes: they do not lead to the version that they name");
  return changed;
}

}  // namespace gradwire::publication
