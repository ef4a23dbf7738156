#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "common/base/bytes.h"
#include "common/codec/context_record.h"
#include "common/codec/golomb.h"
#include "common/codec/payload.h"
#include "common/codec/record_parts.h"
#include "common/codec/record_tag.h"
#include "common/tensor/bit_kernels.h"

namespace gradwire {
namespace {

void AppendDense(TensorView values, std::string& out) {
  const ValueCoding coding = values.dtype == DType::kFloat64    ? ValueCoding::kFloat64
                             : values.dtype == DType::kBFloat16 ? ValueCoding::kBFloat16
                                                                : ValueCoding::kFloat32;
  AppendFixed(record::Tag(coding, record::kAll), out);
  out.append(values.bytes());
}

void AppendSparseFloats(const CompressedTensor& tensor, const SparseForm& sparse,
                        std::string& out) {
  const DType dtype = sparse.coding == ValueCoding::kBFloat16 ? DType::kBFloat16 : DType::kFloat32;
  const size_t count = sparse.indices.size();
  const RiceCode code = CheapestRiceCode(sparse.indices, tensor.size);
  if (VarintBytes(count) + BytesForBits(code.bits) >= (tensor.size - count) * ByteWidth(dtype)) {
    Tensor dense(tensor.size, dtype);
    Expand(tensor, dense.mutable_view());
    AppendDense(dense.view(), out);
    return;
  }
  AppendFixed(record::Tag(sparse.coding, code.parameter), out);
  AppendVarint(count, out);
  {
    BitWriter bits(code.bits, out);
    WriteRice(sparse.indices, code.parameter, bits);
  }
  record::AppendFloats(sparse.values, sparse.coding, out);
}

// Writes `width` bits for each value, a word at a time.
template <typename Value, typename Code>
void PutCodes(std::span<const Value> values, size_t width, BitWriter& out, Code code) {
  const size_t group = BitWriter::kMaxBits / width;
  for (size_t begin = 0; begin < values.size(); begin += group) {
    const size_t count = std::min(group, values.size() - begin);
    uint64_t word = 0;
    for (size_t i = 0; i < count; ++i) word |= code(values[begin + i]) << (i * width);
    out.Put(word, count * width);
  }
}

void AppendSparseLevels(const SparseForm& sparse, size_t size, std::string& out) {
  const size_t count = sparse.indices.size();
  const size_t width = BitsPerValue(sparse.coding);
  const RiceCode code = CheapestRiceCode(sparse.indices, size);
  AppendFixed(record::Tag(sparse.coding, code.parameter), out);
  AppendVarint(count, out);
  const float small = record::AppendLevels(sparse, out);
  BitWriter bits(code.bits + count * width, out);
  WriteRice(sparse.indices, code.parameter, bits);
  PutCodes<float>(sparse.values, width, bits,
                  [small](float value) { return uint64_t{record::CodeOf(value, small)}; });
}

// The same record for `count` signs, without making their values. Requires one at least.
void AppendListedSigns(const SignForm& signs, size_t count, size_t size, std::string& out) {
  std::vector<uint32_t> indices(count + kernels::kListSlack);
  kernels::ListBits(signs.nonzero, 0, indices.data());
  indices.resize(count);
  const RiceCode code = CheapestRiceCode(indices, size);
  AppendFixed(record::Tag(ValueCoding::kSign, code.parameter), out);
  AppendVarint(count, out);
  AppendFixed(signs.scale, out);
  BitWriter bits(code.bits + count, out);
  WriteRice(indices, code.parameter, bits);
  PutCodes<uint32_t>(indices, 1, bits,
                     [&](uint32_t i) { return signs.negative[i / 64] >> (i % 64) & 1; });
}

// Requires a size above 0.
uint64_t GroupedBitmapBits(const SignForm& signs, size_t size) {
  const std::span whole = std::span(signs.nonzero).first(signs.nonzero.size() - 1);
  const uint64_t valid = LastWordMask(size);
  const uint64_t last = kernels::WholeNibbles(~signs.nonzero.back() & valid) & valid;
  return (size + 3) / 4 + 4 * kernels::CountNibbles(whole, ~uint64_t{0}) + std::popcount(last);
}

// Calls `visit(nonzero, groups, count)` for successive stretches of `count` entries, where `groups`
// has all entries of each group with a zero.
template <typename Visit>
void ForEachStretchOfGroups(const SignForm& signs, size_t size, Visit visit) {
  std::array<uint64_t, 512> storage;
  for (size_t begin = 0; begin < size; begin += 64 * storage.size()) {
    const size_t count = std::min(64 * storage.size(), size - begin);
    const std::span nonzero(&signs.nonzero[begin / 64], WordsForBits(count));
    const std::span groups(storage.data(), nonzero.size());
    for (size_t w = 0; w < groups.size(); ++w) groups[w] = kernels::WholeNibbles(~nonzero[w]);
    const uint64_t valid = LastWordMask(count);
    groups.back() = kernels::WholeNibbles(~nonzero.back() & valid) & valid;
    visit(nonzero, groups, count);
  }
}

void PutGroupedBitmap(const SignForm& signs, size_t size, BitWriter& bits) {
  ForEachStretchOfGroups(signs, size, [&](auto /*nonzero*/, auto groups, size_t count) {
    bits.PutEach(groups, count, kernels::kNibbleFirsts);
  });
  ForEachStretchOfGroups(signs, size, [&](auto nonzero, auto groups, size_t /*count*/) {
    bits.PutSelected(nonzero, {groups.data()});
  });
}

// Appends the record if the list of zeros takes fewer bits than `rival_bits`.
bool AppendIfZerosList(const SignForm& signs, size_t zero_count, size_t size, uint64_t rival_bits,
                       std::string& out) {
  // The bits after the last entry are listed too, at the end.
  std::vector<uint32_t> zeros(zero_count + 64 + kernels::kListSlack);
  kernels::ListBits(signs.nonzero, ~uint64_t{0}, zeros.data());
  zeros.resize(zero_count);
  const RiceCode code = CheapestRiceCode(zeros, size);
  if (8 * (1 + VarintBytes(zeros.size())) + code.bits >= rival_bits) return false;
  AppendFixed(record::Tag(ValueCoding::kSign, record::kAllButListed), out);
  AppendFixed(static_cast<uint8_t>(code.parameter), out);
  AppendVarint(zeros.size(), out);
  AppendFixed(signs.scale, out);
  BitWriter bits(code.bits + size - zeros.size(), out);
  WriteRice(zeros, code.parameter, bits);
  bits.PutSelected(signs.negative, {signs.nonzero.data()});
  return true;
}

void AppendSignPlanes(const SignForm& signs, size_t count, size_t size, std::string& out) {
  const size_t zeros = size - count;
  if (zeros == 0) {
    AppendFixed(record::Tag(ValueCoding::kSign, record::kAll), out);
    AppendFixed(signs.scale, out);
    GrowReusing(out, out.size() + BytesForBits(size));
    out.append(reinterpret_cast<const char*>(signs.negative.data()), BytesForBits(size));
    return;
  }
  const uint64_t grouped_bits = GroupedBitmapBits(signs, size);
  const uint64_t bitmap_bits = std::min<uint64_t>(grouped_bits, size);
  // Zeros that cluster, as a gradient's do, suit groups. Listing them would also take far longer.
  if (record::WorthListing(zeros, size) &&
      ExpectedRiceBits(zeros, size) < static_cast<double>(bitmap_bits) &&
      AppendIfZerosList(signs, zeros, size, bitmap_bits, out)) {
    return;
  }
  const bool grouped = grouped_bits < size;
  AppendFixed(record::Tag(ValueCoding::kSign, grouped ? record::kGroupedBitmap : record::kBitmap),
              out);
  AppendFixed(signs.scale, out);
  BitWriter bits(bitmap_bits + count, out);
  if (grouped) {
    PutGroupedBitmap(signs, size, bits);
  } else {
    bits.PutEach(signs.nonzero, size, ~uint64_t{0});
  }
  bits.PutSelected(signs.negative, {signs.nonzero.data()});
}

void AppendSparse(const CompressedTensor& tensor, const SparseForm& sparse, std::string& out) {
  const size_t count = sparse.indices.size();
  if (count == 0) {
    AppendFixed(record::kZeroTag, out);
  } else if (sparse.coding == ValueCoding::kSign && !record::WorthListing(count, tensor.size)) {
    AppendSignPlanes(ToSigns(sparse, tensor.size), count, tensor.size, out);
  } else if (sparse.coding == ValueCoding::kSign || sparse.coding == ValueCoding::kTwoBit) {
    // Two levels and a count outweigh the plain floats of a tensor of two or three entries.
    const size_t start = out.size();
    AppendSparseLevels(sparse, tensor.size, out);
    if (out.size() - start > 1 + tensor.size * sizeof(float)) {
      out.resize(start);
      AppendSparseFloats(tensor, {sparse.indices, sparse.values, ValueCoding::kFloat32}, out);
    }
  } else {
    AppendSparseFloats(tensor, sparse, out);
  }
}

}  // namespace

std::string StartPayload(size_t capacity) {
  std::string payload = ReusedString(capacity);
  AppendFixed(kPayloadVersion, payload);
  return payload;
}

void AppendRecord(const CompressedTensor& tensor, std::string& payload) {
  if (const auto* dense = std::get_if<DenseForm>(&tensor.form)) {
    const bool integers = !IsFloat(dense->values.dtype);
    if (tensor.replaces || integers) {
      payload[0] = kReplacingPayloadVersion;
      AppendFixed(tensor.kept != 0 ? record::kMixtureTag : record::kReplacementTag, payload);
      if (tensor.kept != 0) AppendFixed(tensor.kept, payload);
    }
    if (integers) {
      payload.append(dense->values.bytes());
    } else {
      AppendDense(dense->values, payload);
    }
  } else if (const auto* sparse = std::get_if<SparseForm>(&tensor.form)) {
    AppendSparse(tensor, *sparse, payload);
  } else if (const auto* signs = std::get_if<SignForm>(&tensor.form)) {
    const size_t count = kernels::CountBits(signs->nonzero);
    if (count == 0) {
      AppendFixed(record::kZeroTag, payload);
    } else if (record::WorthListing(count, tensor.size)) {
      AppendListedSigns(*signs, count, tensor.size, payload);
    } else {
      AppendSignPlanes(*signs, count, tensor.size, payload);
    }
  } else {
    AppendFixed(record::kAbsentTag, payload);
  }
}

std::string EncodePayload(std::span<const CompressedTensor> tensors) {
  size_t dense_bytes = 0;
  for (const CompressedTensor& tensor : tensors) {
    if (const auto* dense = std::get_if<DenseForm>(&tensor.form)) {
      dense_bytes += dense->values.bytes().size();
    }
  }
  std::string payload = StartPayload(1 + 2 * tensors.size() + dense_bytes);
  for (const CompressedTensor& tensor : tensors) AppendRecord(tensor, payload);
  return payload;
}

std::string EncodeWithContexts(std::span<const CompressedTensor> tensors, const Layout& layout) {
  std::string payload = StartPayload();
  std::string rival;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const size_t start = payload.size();
    AppendRecord(tensors[i], payload);
    rival.clear();
    context::AppendRecord(tensors[i], layout[i], static_cast<uint8_t>(payload[start]), rival);
    if (rival.empty() || rival.size() >= payload.size() - start) continue;
    payload.replace(start, std::string::npos, rival);
    payload[0] = std::max<char>(payload[0], kContextPayloadVersion);
  }
  return payload;
}

uint64_t MaxPayloadBytes(const Layout& layout) {
  constexpr uint64_t kHeaderBytes = 16;
  uint64_t bytes = 1;
  for (const TensorSpec& tensor : layout) {
    bytes += kHeaderBytes + tensor.size() * ByteWidth(HeldAs(tensor.dtype));
  }
  return bytes;
}

}  // namespace gradwire
