// Limits how much one push can move a model, and sets aside a rank that keeps passing the limit.
// All that it knows lies in the ledger's marks, so it judges the same after a recovery.
#pragma once

#include <cstdint>
#include <map>
#include <span>

#include "common/codec/compressed_tensor.h"
#include "gradwire/compression.h"
#include "gradwire/stored/v1/stored.pb.h"

namespace gradwire::server {

// Buffers, and loaded weights with them, travel as values and not as changes, and so are judged
// apart. Integers are left out.
struct PushNorms {
  double parameters = 0;
  double buffers = 0;
};

PushNorms SquaredNormsOf(std::span<const CompressedTensor> tensors, const Layout& layout);
// Their roots, rounded so coarsely that it hardly ever matters in which order shards have summed.
PushNorms NormsFrom(PushNorms squared);

struct JudgedPush {
  PushNorms norms;
  // These matter only to the lenient guard, and are 0 where they are not known.
  uint64_t steps = 0;
  uint64_t examples = 0;
  double weights_norm = 0;
};

struct Verdict {
  stored::v1::GuardRecord record;  // For the push's mark.
  double parameter_scale = 1;
  double buffer_scale = 1;
};

// Judges the pushes of `round`, by rank. A rank's level is the median norm of its last five pushes,
// this one included, and the usual norm is the median level of the ranks that have pushed lately.
// It is no less than what most ranks push in this round. So neither a few pushes nor a minority of
// ranks can raise it. Requires a recipe that is guarded.
std::map<uint32_t, Verdict> Judge(const Recipe& recipe, uint64_t round,
                                  const std::map<uint32_t, JudgedPush>& pushes,
                                  const std::map<uint32_t, stored::v1::Mark>& marks);

}  // namespace gradwire::server
