// What both ends make of the messages of PublicationService.
#pragma once

#include "common/publication/version_layout.h"
#include "gradwire/stats.h"
#include "gradwire/v1/publication.pb.h"

namespace gradwire {

// On a link of 1 Mbit/s, one takes half a second.
inline constexpr size_t kVersionChunkBytes = 64 << 10;

v1::PublishedModel ToProto(const publication::VersionLayout& layout);
absl::StatusOr<publication::VersionLayout> FromProto(const v1::PublishedModel& model);
uint32_t ModelDigest(const v1::PublishedModel& model);

// Changes are counted as a round is, and a whole version as a snapshot, which has no such counts.
BitCounts CountBits(const v1::Version& version, const publication::VersionLayout& layout,
                    size_t payload_bytes);

}  // namespace gradwire
