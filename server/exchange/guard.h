// Limits how much one push can move a model, and sets aside a rank that keeps passing the limit.
// All that it knows lies in the ledger's marks, so it judges the same after a recovery.
#pragma once

#include <cstdint>
#include <map>
#include <span>

#include "common/codec/compressed_tensor.h"
#include "gradwire/stored/v1/stored.pb.h"

namespace gradwire::server {

// Buffers have scales of their own, and so are judged apart. Counters among them are left out.
struct PushNorms {
  double parameters = 0;
  double buffers = 0;
};

PushNorms SquaredNormsOf(std::span<const CompressedTensor> tensors, const Layout& layout);
// Their roots, rounded so coarsely that it hardly ever matters in which order shards have summed.
PushNorms NormsFrom(PushNorms squared);

struct Verdict {
  stored::v1::GuardRecord record;  // For the push's mark.
  double parameter_scale = 1;
  double buffer_scale = 1;
};

// Judges the pushes of `round`, by rank. A rank's level is the median norm of its last five pushes,
// this one included, and the usual norm is the median level of the ranks that have pushed lately.
// So neither a few pushes nor a minority of ranks can raise it.
std::map<uint32_t, Verdict> Judge(double guard, uint64_t round,
                                  const std::map<uint32_t, PushNorms>& pushes,
                                  const std::map<uint32_t, stored::v1::Mark>& marks);

}  // namespace gradwire::server
