#include "server/exchange/uploads.h"

#include <utility>

#include "proto/convert.h"

namespace gradwire::server {

absl::StatusOr<std::optional<Whole<v1::RunRequest>>> Uploads::Add(uint32_t rank,
                                                                  v1::RunRequest chunk) {
  Upload& upload = uploads_[rank];
  if (!upload.transfer.in_progress() && DigestOf(chunk)) {
    uint64_t max_bytes = max_payload_bytes_;
    if (!chunk.push().layout().empty()) {
      ABSL_ASSIGN_OR_RETURN(const Layout layout, FromProto(chunk.push().layout()));
      ABSL_RETURN_IF_ERROR(limits_.Check(layout));
      max_bytes = MaxPayloadBytes(layout);
    }
    ABSL_ASSIGN_OR_RETURN(const uint64_t bytes,
                          Assembler<v1::RunRequest>::CheckLength(chunk, max_bytes));
    if (chunk.offset() == 0) {
      Forget(rank);
      ABSL_ASSIGN_OR_RETURN(upload.memory, memory_.Reserve(bytes));
    }
  }
  return upload.transfer.Add(std::move(chunk));
}

void Uploads::Forget(uint32_t rank) {
  uploads_[rank].transfer.Forget();
  uploads_[rank].memory.reset();
}

}  // namespace gradwire::server
