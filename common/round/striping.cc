#include "common/round/striping.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "common/codec/payload.h"
#include "common/codec/record_tag.h"

namespace gradwire {
namespace {

constexpr size_t kStripesOfShard = 16;
constexpr size_t kLargestUncutTensor = 4096;

SparseForm AsSparse(const CompressedTensor& tensor) {
  if (const auto* signs = std::get_if<SignForm>(&tensor.form)) return ToSparse(*signs);
  const auto* sparse = std::get_if<SparseForm>(&tensor.form);
  return sparse != nullptr ? *sparse : SparseForm();
}

// Appends the entries of `from` that lie in a stripe, moved to its other place.
void CopyEntries(const SparseForm& from, size_t begin, size_t size, size_t new_begin,
                 SparseForm& to) {
  auto i =
      static_cast<size_t>(std::ranges::lower_bound(from.indices, begin) - from.indices.begin());
  for (; i < from.indices.size() && from.indices[i] < begin + size; ++i) {
    to.indices.push_back(static_cast<uint32_t>(from.indices[i] - begin + new_begin));
    to.values.push_back(from.values[i]);
  }
}

// A slice of a few entries may have travelled as floats, so the values themselves decide.
ValueCoding JoinedCoding(std::span<const SparseForm> slices, std::span<const float> values) {
  ValueCoding coding = ValueCoding::kFloat32;
  for (const SparseForm& slice : slices) {
    if (!slice.values.empty()) coding = std::max(coding, slice.coding);
  }
  if (coding == ValueCoding::kBFloat16) {
    const auto narrow = [](const SparseForm& slice) {
      return slice.values.empty() || slice.coding == ValueCoding::kBFloat16;
    };
    return std::ranges::all_of(slices, narrow) ? coding : ValueCoding::kFloat32;
  }
  std::set<float> magnitudes;
  for (size_t i = 0; coding != ValueCoding::kFloat32 && i < values.size(); ++i) {
    magnitudes.insert(std::fabs(values[i]));
    if (values[i] == 0 || magnitudes.size() > BitsPerValue(coding)) return ValueCoding::kFloat32;
  }
  return coding;
}

Tensor FilledWithNegativeZeros(const CompressedTensor& tensor, DType dtype) {
  const SparseForm sparse = AsSparse(tensor);
  std::vector<float> values(tensor.size, -0.0F);
  for (size_t i = 0; i < sparse.indices.size(); ++i) values[sparse.indices[i]] = sparse.values[i];
  Tensor filled(tensor.size, dtype);
  Convert(View(values), filled.mutable_view());
  return filled;
}

}  // namespace

Striping::Striping(Layout whole, size_t shards)
    : whole_(std::move(whole)), slices_(shards, whole_) {
  std::vector<uint64_t> loads(shards);
  for (size_t tensor = 0; tensor < whole_.size(); ++tensor) {
    const TensorSpec& spec = whole_[tensor];
    const size_t size = spec.size();
    const size_t wanted = size > kLargestUncutTensor ? kStripesOfShard * shards : 1;
    const bool by_rows =
        spec.shape.size() > 1 && size > 0 && std::cmp_greater_equal(spec.shape[0], wanted);
    const size_t row = by_rows ? size / static_cast<size_t>(spec.shape[0]) : 1;
    // A stripe starts at a word of the tensor's hash.
    const size_t unit = ByteWidth(HeldAs(spec.dtype)) < sizeof(uint32_t) ? sizeof(uint32_t) : 1;
    const size_t stripe = (size / row + wanted * unit - 1) / (wanted * unit) * unit * row;

    std::vector<Stripe>& stripes = stripes_.emplace_back();
    std::vector<size_t> sizes(shards);
    auto shard = static_cast<size_t>(std::ranges::min_element(loads) - loads.begin());
    for (size_t begin = 0; begin < size; begin += stripe, shard = (shard + 1) % shards) {
      stripes.push_back({shard, begin, sizes[shard], std::min(stripe, size - begin)});
      sizes[shard] += stripes.back().size;
    }
    for (size_t s = 0; s < shards; ++s) {
      loads[s] += sizes[s];
      std::vector<int64_t>& shape =
          slices_[s][tensor].shape = {static_cast<int64_t>(sizes[s] / row)};
      if (by_rows) shape.push_back(static_cast<int64_t>(row));
    }
  }
}

std::vector<CompressedTensor> Striping::Split(size_t tensor, const CompressedTensor& whole) const {
  std::vector<CompressedTensor> slices;
  const auto* dense = std::get_if<DenseForm>(&whole.form);
  const SparseForm sparse = AsSparse(whole);
  for (size_t shard = 0; shard < shards(); ++shard) {
    const size_t size = slices_[shard][tensor].size();
    Tensor values = dense != nullptr ? Tensor(size, dense->values.dtype) : Tensor();
    SparseForm entries = {.coding = sparse.coding};
    for (const Stripe& stripe : stripes_[tensor]) {
      if (stripe.shard != shard) continue;
      if (dense != nullptr) {
        Convert(dense->values.Slice(stripe.begin, stripe.size),
                values.mutable_view().Slice(stripe.begin_in_slice, stripe.size));
      } else {
        CopyEntries(sparse, stripe.begin, stripe.size, stripe.begin_in_slice, entries);
      }
    }
    slices.push_back(whole.absent()     ? CompressedTensor{size, AbsentForm{}}
                     : dense != nullptr ? OwningDense(std::move(values))
                                        : CompressedTensor{size, std::move(entries)});
    slices.back().replaces = whole.replaces;
    slices.back().kept = whole.kept;
  }
  return slices;
}

CompressedTensor Striping::JoinDense(size_t tensor,
                                     std::span<const CompressedTensor> slices) const {
  const auto narrow = [](const CompressedTensor& slice) {
    const auto* dense = std::get_if<DenseForm>(&slice.form);
    return slice.size == 0 || (dense != nullptr && dense->values.dtype == DType::kBFloat16);
  };
  const auto wide = [](const CompressedTensor& slice) {
    const auto* dense = std::get_if<DenseForm>(&slice.form);
    return dense != nullptr && dense->values.dtype == DType::kFloat64;
  };
  const DType held = HeldAs(whole_[tensor].dtype);
  const DType dtype = !IsFloat(held)                        ? held
                      : std::ranges::any_of(slices, wide)   ? DType::kFloat64
                      : std::ranges::all_of(slices, narrow) ? DType::kBFloat16
                                                            : DType::kFloat32;
  Tensor joined(whole_[tensor].size(), dtype);
  for (size_t shard = 0; shard < shards(); ++shard) {
    const auto* dense = std::get_if<DenseForm>(&slices[shard].form);
    const Tensor filled =
        dense != nullptr ? Tensor() : FilledWithNegativeZeros(slices[shard], DType::kFloat32);
    const TensorView values = dense != nullptr ? dense->values : filled.view();
    for (const Stripe& stripe : stripes_[tensor]) {
      if (stripe.shard == shard)
        Convert(values.Slice(stripe.begin_in_slice, stripe.size),
                joined.mutable_view().Slice(stripe.begin, stripe.size));
    }
  }
  CompressedTensor whole = OwningDense(std::move(joined));
  whole.replaces = std::ranges::any_of(slices, &CompressedTensor::replaces);
  whole.kept = std::ranges::max(slices, {}, &CompressedTensor::kept).kept;
  return whole;
}

CompressedTensor Striping::Join(size_t tensor, std::span<const CompressedTensor> slices) const {
  const size_t size = whole_[tensor].size();
  if (std::ranges::all_of(slices, &CompressedTensor::absent)) return {size, AbsentForm{}};
  const auto dense = [size](const CompressedTensor& slice) {
    return (slice.size > 0 || size == 0) && std::holds_alternative<DenseForm>(slice.form);
  };
  if (std::ranges::any_of(slices, dense)) return JoinDense(tensor, slices);
  std::vector<SparseForm> parts(slices.size());
  std::ranges::transform(slices, parts.begin(), AsSparse);
  SparseForm joined;
  for (const Stripe& stripe : stripes_[tensor])
    CopyEntries(parts[stripe.shard], stripe.begin_in_slice, stripe.size, stripe.begin, joined);
  joined.coding = JoinedCoding(parts, joined.values);
  return {size, std::move(joined)};
}

std::vector<std::vector<CompressedTensor>> Striping::SplitAll(
    std::span<const CompressedTensor> tensors) const {
  std::vector<std::vector<CompressedTensor>> slices(shards());
  for (size_t tensor = 0; tensor < tensors.size(); ++tensor) {
    std::vector<CompressedTensor> split = Split(tensor, tensors[tensor]);
    for (size_t shard = 0; shard < shards(); ++shard)
      slices[shard].push_back(std::move(split[shard]));
  }
  return slices;
}

std::vector<CompressedTensor> Striping::JoinAll(
    std::vector<std::vector<CompressedTensor>> slices) const {
  std::vector<CompressedTensor> tensors;
  std::vector<CompressedTensor> parts(shards());
  for (size_t tensor = 0; tensor < whole_.size(); ++tensor) {
    for (size_t shard = 0; shard < shards(); ++shard)
      parts[shard] = std::move(slices[shard][tensor]);
    tensors.push_back(Join(tensor, parts));
  }
  return tensors;
}

std::string EncodeJoined(std::span<const CompressedTensor> tensors, const Layout& layout,
                         bool with_contexts) {
  std::vector<CompressedTensor> exact(tensors.begin(), tensors.end());
  for (CompressedTensor& tensor : exact) {
    const auto* sparse = std::get_if<SparseForm>(&tensor.form);
    // Only a tensor that is tiny or has most of its entries can be written as a dense one.
    if (sparse == nullptr || (tensor.size > 16 && sparse->indices.size() < tensor.size / 2))
      continue;
    std::string record;
    AppendRecord(tensor, record);
    const auto tag = static_cast<uint8_t>(record[0]);
    if (tag == record::Tag(ValueCoding::kFloat32, record::kAll)) {
      tensor = OwningDense(FilledWithNegativeZeros(tensor, DType::kFloat32));
    } else if (tag == record::Tag(ValueCoding::kBFloat16, record::kAll)) {
      tensor = OwningDense(FilledWithNegativeZeros(tensor, DType::kBFloat16));
    }
  }
  return with_contexts ? EncodeWithContexts(exact, layout) : EncodePayload(exact);
}

}  // namespace gradwire
