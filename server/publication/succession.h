// Which publisher may add the next version. Followers must not be sent back to untrained weights,
// nor to and fro between two models.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/statusor.h"
#include "server/publication/publication.h"

namespace gradwire::server {

// As in its OpenPublication.
struct PublisherIdentity {
  uint64_t id = 0;
  uint32_t rank = 0;
  uint64_t incarnation = 0;
  bool replaces = false;
};

struct OfferedVersion {
  PublisherIdentity publisher;
  EncodedVersion version;
  std::optional<v1::Version> after;  // The publisher's last.
};

// Who added the newest version, if that was since the server started.
struct Incumbent {
  std::optional<PublisherIdentity> publisher = std::nullopt;
  bool live = false;
};

struct Succession {
  // If not 0, the publication has the version already, under this number.
  uint64_t repeats = 0;
  Publication::Descent descent = Publication::Descent::kContinues;
};

// A refusal names the way out.
absl::StatusOr<Succession> JudgeSuccession(const Publication& publication,
                                           const Incumbent& incumbent,
                                           const OfferedVersion& offered);

}  // namespace gradwire::server
