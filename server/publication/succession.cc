#include "server/publication/succession.h"

#include "absl/status/status_macros.h"
#include "common/base/errors.h"

namespace gradwire::server {
namespace {

// The number of the latest version up to `last` that has this checksum, or 0.
uint64_t NumberOf(const Publication& publication, uint32_t checksum, uint64_t last) {
  uint64_t number = publication.newest().number();
  for (const uint32_t recent : publication.lineage().recent()) {
    if (number == 0 || (number <= last && recent == checksum)) return number;
    --number;
  }
  return 0;
}

absl::Status RivalIsAtWork(const PublisherIdentity& rival) {
  return Refused("another publisher, on rank ", rival.rank, ", publishes other weights under this ",
                 "name; let one rank publish a model, and give each model a name of its own");
}

absl::Status WouldGoBack(uint64_t newest) {
  return Refused(
      "these weights do not go on from version ", newest, ", and followers would lose what it has ",
      "learnt. To resume, first load a checkpoint, or pull that version into the model with a ",
      "Follower. For a new run, use another job name, or export the job and then run ",
      "`gradwire-jobs restart` on it. To publish them all the same, give the publisher "
      "replace=True");
}

}  // namespace

absl::StatusOr<Succession> JudgeSuccession(const Publication& publication,
                                           const Incumbent& incumbent,
                                           const OfferedVersion& offered) {
  const v1::Version& newest = publication.newest();
  const v1::Version& head = offered.version.head;
  const std::optional<v1::Version>& after = offered.after;
  if (newest.number() == 0 ||
      (incumbent.publisher && incumbent.publisher->id == offered.publisher.id))
    return Succession();

  // Ranks that train one model may all publish it, and whichever is first adds each version.
  if (after) {
    const uint64_t next = after->number() + 1;
    if (NumberOf(publication, head.checksum(), next) == next) return Succession{next};
    if (after->checksum() == newest.checksum()) return Succession();
  }
  const bool same_process =
      incumbent.publisher && incumbent.publisher->incarnation == offered.publisher.incarnation;
  if (incumbent.live && (after || !same_process)) {
    const uint64_t known = NumberOf(publication, head.checksum(), newest.number());
    if (known == 0 || same_process) return RivalIsAtWork(*incumbent.publisher);
    return Succession{known};
  }

  // Changes apply only to the newest version. A publisher that is ahead has outlasted the state.
  if (head.has_base_checksum() || (after && after->number() > newest.number())) return Succession();
  const Succession anew = {.descent = Publication::Descent::kBeginsAnew};
  if (offered.publisher.replaces && !after) return anew;
  ABSL_ASSIGN_OR_RETURN(const bool continues, publication.IsContinuedBy(offered.version));
  if (continues) return Succession();
  if (!publication.lineage().IsFirst(newest.checksum())) return WouldGoBack(newest.number());
  if (incumbent.live) return RivalIsAtWork(*incumbent.publisher);
  return same_process ? Succession() : anew;
}

}  // namespace gradwire::server
