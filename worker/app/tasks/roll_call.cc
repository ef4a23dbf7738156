#include "worker/app/tasks/roll_call.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "common/base/clock.h"
#include "common/rpc/jobs_client.h"
#include "worker/client/session/group_access.h"
#include "worker/client/session/meeting.h"

namespace gradwire::app {

absl::Status RollCall::Answer(Group& group) {
  client::Meeting meeting(*client::GroupAccess::session(group), v1::TOPIC_ROLL_CALL);
  ABSL_RETURN_IF_ERROR(meeting.Attend({}).status());
  group_ = &group;
  NoteProgress();
  return absl::OkStatus();
}

void RollCall::NoteProgress() { quiet_since_ = SteadyNow(); }

bool RollCall::Heard() {
  if (group_ == nullptr || heard_) return heard_;
  const client::Session& session = *client::GroupAccess::session(*group_);
  const double timeout_seconds = session.options().timeout_seconds;
  if (SecondsSince(quiet_since_) < std::clamp(timeout_seconds / 16, 0.25, 2.0)) return false;
  const auto job = JobsClient(session.endpoint(), absl::Seconds(1) + 4 * session.round_trip())
                       .Get(session.join().job());
  const auto awaits_this_rank = [&](const v1::MeetingInfo& meeting) {
    return meeting.topic() == "roll call" &&
           std::ranges::count(meeting.awaited_ranks(), session.join().rank()) > 0;
  };
  heard_ = job.ok() && std::ranges::any_of(job->meetings(), awaits_this_rank);
  NoteProgress();
  return heard_;
}

}  // namespace gradwire::app
