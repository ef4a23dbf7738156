#include "common/codec/context_record.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/codec/context_coding.h"
#include "common/codec/golomb.h"
#include "common/codec/record_parts.h"
#include "common/codec/record_tag.h"

namespace gradwire::context {
namespace {

// A tag is kFirstContextTag + 8 * kind + prior. The last kind decodes to a SignForm.
constexpr std::array kKinds = {ValueCoding::kFloat32, ValueCoding::kBFloat16, ValueCoding::kSign,
                               ValueCoding::kTwoBit, ValueCoding::kSign};
constexpr size_t kPlanesKind = kKinds.size() - 1;

size_t CodeBits(ValueCoding coding) { return BitsPerValue(coding) <= 2 ? BitsPerValue(coding) : 0; }

void AppendSparse(const SparseForm& sparse, const TensorSpec& spec, size_t kind, std::string& out) {
  Settings settings = {MatrixOf(spec.shape), CodeBits(kKinds[kind])};
  settings.prior = ChoosePrior(sparse.indices, settings.matrix);
  AppendFixed(static_cast<uint8_t>(record::kFirstContextTag + 8 * kind + settings.prior), out);
  AppendVarint(sparse.indices.size(), out);
  std::vector<uint8_t> codes(settings.code_bits > 0 ? sparse.values.size() : 0);
  if (settings.code_bits > 0) {
    const float small = record::AppendLevels(sparse, out);
    std::ranges::transform(sparse.values, codes.begin(),
                           [small](float value) { return record::CodeOf(value, small); });
  }
  AppendEntries(sparse.indices, codes, settings, out);
  if (settings.code_bits == 0) record::AppendFloats(sparse.values, kKinds[kind], out);
}

}  // namespace

void AppendRecord(const CompressedTensor& tensor, const TensorSpec& spec, uint8_t golomb_tag,
                  std::string& out) {
  constexpr size_t kFewestEntries = 8;
  const auto coding = static_cast<ValueCoding>(golomb_tag >> 5);
  const bool listed = (golomb_tag & 31) <= kMaxRiceParameter;
  const size_t kind = listed ? std::ranges::find(kKinds, coding) - kKinds.begin() : kPlanesKind;
  if (kind == kKinds.size() || kKinds[kind] != coding) return;
  const auto* signs = std::get_if<SignForm>(&tensor.form);
  const SparseForm of_signs = signs != nullptr ? ToSparse(*signs) : SparseForm();
  const SparseForm& sparse = signs != nullptr ? of_signs : std::get<SparseForm>(tensor.form);
  if (sparse.indices.size() >= kFewestEntries) AppendSparse(sparse, spec, kind, out);
}

absl::StatusOr<CompressedTensor> ReadRecord(uint8_t tag, const TensorSpec& spec, ByteReader& in) {
  const size_t kind = (tag - record::kFirstContextTag) / 8;
  if (kind >= kKinds.size()) return Damaged("tag ", int{tag}, " is unknown");
  const Settings settings = {MatrixOf(spec.shape), CodeBits(kKinds[kind]), tag % 8U};
  ABSL_ASSIGN_OR_RETURN(const uint64_t count, in.Varint());
  if (kind == kPlanesKind && record::WorthListing(count, spec.size()))
    return Damaged("it has too few signs for a bitmap");
  ABSL_ASSIGN_OR_RETURN(const auto levels, record::ReadLevels(kKinds[kind], in));
  std::string_view rest = in.rest();
  ABSL_ASSIGN_OR_RETURN(Entries entries, ReadEntries(count, settings, rest));
  in = ByteReader(rest);

  SparseForm sparse = {std::move(entries.indices), std::vector<float>(count), kKinds[kind]};
  if (settings.code_bits > 0) {
    std::ranges::transform(entries.codes, sparse.values.begin(),
                           [&](uint8_t code) { return levels[code]; });
  } else {
    ABSL_ASSIGN_OR_RETURN(const TensorView values, record::ReadFloats(kKinds[kind], count, in));
    Convert(values, MutableView(sparse.values));
  }
  if (kind == kPlanesKind) return CompressedTensor{spec.size(), ToSigns(sparse, spec.size())};
  return CompressedTensor{spec.size(), std::move(sparse)};
}

}  // namespace gradwire::context
