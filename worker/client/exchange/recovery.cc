#include "worker/client/exchange/recovery.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace gradwire::client {

Recovery Recover(const Saved& saved, const v1::Opened& opened) {
  const bool from_checkpoint = saved.provenance == Provenance::kCheckpoint;
  const bool foreign = saved.of_another_rank || saved.rolled_back;
  const uint64_t reached = std::max(saved.version, saved.pushed_round);
  Recovery recovery = {.version = from_checkpoint || saved.holds_weights ? saved.version
                                                                         : opened.version()};
  recovery.overtaken = from_checkpoint && !saved.rolled_back && opened.counted_round() > reached;
  // Also if it is not overtaken: its push may be a repeat, which has a new sequence number.
  if (from_checkpoint && saved.repeatable && !foreign) {
    if (!recovery.overtaken || opened.oldest_result() <= saved.version + 1) {
      recovery.overtaken = false;
      recovery.repeats_until = opened.counted_round();
    } else {
      recovery.notice =
          absl::StrCat("rank ", saved.rank,
                       " goes on from the job's weights and cannot repeat its run exactly, ",
                       "because the server no longer has the result of round ", saved.version + 1);
    }
  }
  // The user's optimizer has the weights, and can reach the others' only by every result.
  if (recovery.overtaken && !saved.holds_weights) recovery.repeats_until = opened.counted_round();

  recovery.superseded = saved.provenance == Provenance::kOtherJob &&
                        opened.has_initial_checksum() &&
                        opened.initial_checksum() != saved.checksum;
  if (recovery.superseded) {
    recovery.notice =
        absl::StrCat("rank ", saved.rank, " does not use its saved weights, because the job has ",
                     "already finished round ", opened.version(), " from other first weights");
  }
  recovery.keeps_pushes = !saved.rolled_back && !(recovery.overtaken && saved.holds_weights);
  recovery.own = saved.provenance != Provenance::kOwn && !recovery.overtaken && !foreign &&
                 !recovery.superseded;
  recovery.resumes = recovery.own && from_checkpoint &&
                     (saved.version < recovery.repeats_until || opened.version() <= reached);
  recovery.runs_ahead = saved.ahead && !saved.rolled_back && !recovery.overtaken &&
                        opened.version() <= saved.pushed_round;
  return recovery;
}

}  // namespace gradwire::client
