// The IDX format of MNIST: two zero bytes, a type, the number of dimensions, their extents, and the
// elements, all big-endian.
#include <array>

#include "common/base/bytes.h"
#include "common/base/errors.h"
#include "worker/app/data/array.h"

namespace gradwire::app {

absl::StatusOr<StoredArray> ParseIdx(std::string_view bytes) {
  struct Type {
    char code;
    char kind;
    size_t width;
  };
  constexpr std::array<Type, 6> kTypes = {{{0x08, 'u', 1},
                                           {0x09, 'i', 1},
                                           {0x0b, 'i', 2},
                                           {0x0c, 'i', 4},
                                           {0x0d, 'f', 4},
                                           {0x0e, 'f', 8}}};
  if (bytes.size() < 4 || bytes[0] != 0 || bytes[1] != 0) {
    return Damaged("it is neither an IDX nor a .npy file");
  }
  const auto type = std::ranges::find(kTypes, bytes[2], &Type::code);
  if (type == kTypes.end()) return Damaged("its IDX element type is unknown");
  StoredArray stored = {.kind = type->kind, .width = type->width, .big_endian = true};
  ByteReader in(bytes.substr(4));
  for (int d = 0; d < static_cast<uint8_t>(bytes[3]); ++d) {
    ABSL_ASSIGN_OR_RETURN(const uint32_t extent, in.Fixed<uint32_t>());
    stored.shape.push_back(__builtin_bswap32(extent));
  }
  stored.data = in.rest();
  return stored;
}

}  // namespace gradwire::app
