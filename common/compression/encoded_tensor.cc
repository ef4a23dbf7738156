#include "common/compression/encoded_tensor.h"

#include <algorithm>
#include <array>
#include <cfloat>

#include "common/base/bytes.h"
#include "common/base/errors.h"
#include "common/codec/payload.h"
#include "common/compression/method.h"
#include "common/formats/archive.h"
#include "common/tensor/kernels.h"

namespace gradwire {
namespace {

constexpr ArchiveFormat kTensorFormat = {"GWT", 1, "encoded tensor"};

}  // namespace

absl::StatusOr<CompressedTensor> CompressOnce(TensorView values, const Compressor& compressor) {
  ABSL_RETURN_IF_ERROR(Validate(compressor));
  ABSL_RETURN_IF_ERROR(ValidateShape(std::array{static_cast<int64_t>(values.size)}));
  const Update update = {values};
  // The pass that packs signs finds their peak, which spares the check's pass.
  if (MethodOf(compressor).sends_signs()) {
    uint32_t peak_bits = 0;
    CompressedTensor signs =
        MethodOf(compressor).compress({values.size, &update, {}, 1, &peak_bits}, compressor, {});
    if (peak_bits < kernels::MagnitudeBits(FLT_MAX)) return signs;
  }
  ABSL_RETURN_IF_ERROR(update.Check(MethodOf(compressor).lossless() ? DBL_MAX : FLT_MAX));
  return MethodOf(compressor)
      .compress({values.size, &update}, compressor,
                {compressor.density, 0, LargestFinite(values.dtype)});
}

void EncodeTensor(const CompressedTensor& tensor, std::span<const int64_t> shape, DType dtype,
                  Coding coding, absl::FunctionRef<char*(size_t)> allocate) {
  std::string header;
  AppendFixed(dtype, header);
  for (int64_t extent : shape) AppendVarint(static_cast<uint64_t>(extent), header);
  Layout layout(1);
  layout[0].shape.assign(shape.begin(), shape.end());
  const SharedBytes payload =
      Share(coding == Coding::kContext ? EncodeWithContexts({&tensor, 1}, layout)
                                       : EncodePayload({&tensor, 1}));
  const std::array<std::string_view, 2> parts = {header, *payload};
  char* out = allocate(ArchiveBytes(kTensorFormat, parts));
  StreamArchive(kTensorFormat, parts,
                [&](std::string_view bytes) { out = std::ranges::copy(bytes, out).out; });
}

absl::StatusOr<DecodedTensor> DecodeTensor(std::string_view bytes) {
  ABSL_ASSIGN_OR_RETURN(const auto parts, ReadArchive(kTensorFormat, bytes));
  if (parts.size() != 2) return Damaged("the encoded tensor has ", parts.size(), " parts, not 2");
  TensorSpec spec = {"tensor", {}};
  ByteReader header(parts[0]);
  ABSL_ASSIGN_OR_RETURN(spec.dtype, header.Fixed<DType>());
  if (!IsFloat(spec.dtype)) return Damaged("the encoded tensor has an unknown dtype");
  while (!header.rest().empty() && spec.shape.size() <= kMaxDimensions) {
    ABSL_ASSIGN_OR_RETURN(const uint64_t extent, header.Varint());
    spec.shape.push_back(static_cast<int64_t>(extent));
  }
  ABSL_RETURN_IF_ERROR(ValidateShape(spec.shape));
  ABSL_ASSIGN_OR_RETURN(auto tensors, DecodePayload(parts[1], {spec}));
  return DecodedTensor{std::move(spec), std::move(tensors[0])};
}

}  // namespace gradwire
