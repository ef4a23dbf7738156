// The file that `gradwire-worker train --checkpoint` keeps.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace gradwire::app {

struct Checkpoint {
  std::string replica;  // Replica::SaveState. Without Auto, its round is the position in the data.
  std::string optimizer;  // The LibTorch optimizer's archive.
  int rank = 0;
  // Of round messages so far, so that the summary covers the whole run.
  uint64_t bytes_up = 0;
  uint64_t bytes_down = 0;
  uint64_t warmup_bytes_up = 0;

  // Under Auto only.
  std::string model = "";  // The LibTorch module's archive.
  uint64_t steps = 0;
  bool finished = false;

  uint64_t fingerprint = 0;  // Of the worker's data and settings; 0 from an earlier release.
};

std::string EncodeCheckpoint(const Checkpoint& checkpoint);
absl::StatusOr<Checkpoint> DecodeCheckpoint(std::string_view bytes);

}  // namespace gradwire::app
