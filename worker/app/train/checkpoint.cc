#include "worker/app/train/checkpoint.h"

#include <vector>

#include "absl/status/status_macros.h"
#include "common/base/errors.h"
#include "common/formats/archive.h"
#include "gradwire/stored/v1/stored.pb.h"

namespace gradwire::app {
namespace {

constexpr ArchiveFormat kCheckpointFormat = {"GWC", 1, "checkpoint"};

}  // namespace

std::string EncodeCheckpoint(const Checkpoint& checkpoint) {
  stored::v1::TrainingRun run;
  run.set_rank(checkpoint.rank);
  run.set_bytes_up(checkpoint.bytes_up);
  run.set_bytes_down(checkpoint.bytes_down);
  run.set_warmup_bytes_up(checkpoint.warmup_bytes_up);
  run.set_steps(checkpoint.steps);
  run.set_finished(checkpoint.finished);
  run.set_fingerprint(checkpoint.fingerprint);
  const std::string record = run.SerializeAsString();
  std::vector<std::string_view> parts = {record, checkpoint.replica, checkpoint.optimizer};
  if (!checkpoint.model.empty()) parts.push_back(checkpoint.model);
  return WriteArchive(kCheckpointFormat, parts);
}

absl::StatusOr<Checkpoint> DecodeCheckpoint(std::string_view bytes) {
  ABSL_ASSIGN_OR_RETURN(const auto parts, ReadArchive(kCheckpointFormat, bytes));
  stored::v1::TrainingRun run;
  if (parts.size() < 3 || parts.size() > 4 || !run.ParseFromString(parts[0])) {
    return Damaged("the checkpoint is unreadable");
  }
  return Checkpoint{std::string(parts[1]),
                    std::string(parts[2]),
                    run.rank(),
                    run.bytes_up(),
                    run.bytes_down(),
                    run.warmup_bytes_up(),
                    std::string(parts.size() == 4 ? parts[3] : ""),
                    run.steps(),
                    run.finished(),
                    run.fingerprint()};
}

}  // namespace gradwire::app
