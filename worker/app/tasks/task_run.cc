#include "worker/app/tasks/task_run.h"

#include <iostream>

#include "absl/status/status_macros.h"
#include "common/base/file.h"
#include "nlohmann/json.hpp"

namespace gradwire::app {

TaskRun::TaskRun(const TaskSettings& settings)
    : settings_(settings), options_(settings.group), progress_(settings.rounds) {
  options_.interrupted = [this] { return settings_.group.interrupted() || roll_call_.Heard(); };
}

absl::Status TaskRun::Join() {
  ABSL_ASSIGN_OR_RETURN(group_, JoinGroup(options_));
  options_.rank = group_->rank();
  return absl::OkStatus();
}

absl::Status TaskRun::Enter(SiteData data) {
  entrant_ = {std::move(data),    settings_.split,  settings_.seed,
              settings_.identity, settings_.resume, settings_.options};
  ABSL_ASSIGN_OR_RETURN(entry_, app::Enter(*group_, entrant_));
  return absl::OkStatus();
}

// A new group starts every exchange, meeting and neighbour's letter afresh, as the restarted
// worker's does.
absl::Status TaskRun::KeepInStep(absl::FunctionRef<absl::Status()> attempt) {
  while (true) {
    absl::Status status = attempt();
    if (status.ok() || !roll_call_.heard() || settings_.group.interrupted()) {
      roll_call_.StopListening();
      return status;
    }
    if (!settings_.quiet) ShowWait("a worker has restarted, so all ranks start together again");
    group_->CloseAfterFailure();
    earlier_ = BytesSoFar();
    roll_call_ = {};
    group_.reset();
    ABSL_RETURN_IF_ERROR(Join());
    entrant_.resume = true;
    ABSL_RETURN_IF_ERROR(app::Enter(*group_, entrant_).status());
  }
}

absl::Status TaskRun::NoteStep(uint64_t round, double loss) {
  roll_call_.NoteProgress();
  if (!settings_.quiet) {
    const Bytes bytes = BytesSoFar();
    progress_.Update(round, loss, bytes.up + bytes.down);
  }
  return options_.interrupted() ? absl::CancelledError() : absl::OkStatus();
}

bool TaskRun::AlreadyFinished(uint64_t rounds) const {
  if (rounds < settings_.rounds) return false;
  if (rounds > 0 && !settings_.quiet) std::cout << AlreadyFinishedText(settings_.group.job, rounds);
  return true;
}

TaskRun::Bytes TaskRun::BytesSoFar() const {
  const Stats stats = group_->stats();
  const auto updates = [](const Traffic& traffic) {
    return traffic.round_bytes + traffic.neighbor_bytes + traffic.relay_bytes;
  };
  return {earlier_.up + updates(stats.up), earlier_.down + updates(stats.down),
          earlier_.dense + stats.up.bits.dense_bits / 8 + stats.neighbor_dense_bytes,
          earlier_.replay + stats.up.replay_bytes + stats.down.replay_bytes,
          earlier_.routing + stats.up.routing_bytes + stats.down.routing_bytes};
}

absl::Status TaskRun::Finish(const TaskResults& results) {
  group_->Close();
  nlohmann::ordered_json json = {{"rank", group_->rank()}};
  for (const auto& result : results) {
    std::visit([&](const auto& value) { json[result.first] = value; }, result.second);
    if (const auto* number = std::get_if<double>(&result.second); number && !settings_.quiet) {
      std::cout << result.first << " " << *number << "\n";
    }
  }
  const Bytes bytes = BytesSoFar();
  json["bytes_up"] = bytes.up;
  json["bytes_down"] = bytes.down;
  json["dense_bytes"] = bytes.dense;
  json["replay_bytes"] = bytes.replay;
  json["routing_bytes"] = bytes.routing;
  if (settings_.summary.empty()) return absl::OkStatus();
  return WriteFileAtomically(settings_.summary, json.dump(2) + "\n");
}

}  // namespace gradwire::app
