#include "worker/client/session/attendance.h"

#include <algorithm>
#include <utility>

#include "common/base/errors.h"
#include "proto/policy.h"

namespace gradwire::client {

Attendance::Attendance(const Endpoint& endpoint, Meter& meter, v1::Join join)
    : endpoint_(endpoint), meter_(meter), join_(std::move(join)) {}

void Attendance::Send(Stream& stream, const v1::AttendRequest& request) {
  stream.unanswered.push_back({SteadyNow(), request.ByteSizeLong()});
  stream.rpc.StartWrite(request);
}

absl::Status Attendance::OnWelcome(const v1::Welcome& welcome) {
  if (welcome_) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(CheckProtocol(kProtocol, welcome.protocol()));
  if (welcome.rank() >= join_.policy().world_size() || !(welcome.lease_seconds() > 0)) {
    return Damaged("the server at ", endpoint_.address(), " gave an impossible welcome");
  }
  welcome_ = welcome;
  join_.set_rank(welcome.rank());
  join_.set_generation(welcome.generation());
  silence_ = SilenceLimit(std::clamp(lease() / 2, absl::Seconds(1), absl::Seconds(5)));
  return absl::OkStatus();
}

absl::Status Attendance::Drain(Stream& stream, absl::Duration wait) {
  while (true) {
    const bool was_writing = !stream.rpc.can_write();
    ABSL_ASSIGN_OR_RETURN(const auto response, stream.rpc.Poll(wait));
    if (!response && !(was_writing && stream.rpc.can_write())) return absl::OkStatus();
    if (!response) continue;
    wait = absl::ZeroDuration();
    if (stream.unanswered.empty()) return absl::UnavailableError("it answered out of turn");
    const Stream::Sent sent = stream.unanswered.front();
    stream.unanswered.pop_front();
    meter_.CountMessage(Direction::kUp, TrafficKind::kControl, sent.bytes);
    meter_.CountMessage(Direction::kDown, TrafficKind::kControl, response->ByteSizeLong());
    // A welcome also takes the connection's set-up.
    if (stream.welcomed) meter_.NoteRoundTrip(SteadyNow() - sent.time);
    if (!std::exchange(stream.welcomed, true)) ABSL_RETURN_IF_ERROR(OnWelcome(response->welcome()));
    if (response->others_busy()) others_busy_at_ = SteadyNow();
    // The answer had not come at the last look.
    round_trip_ = std::max(absl::ZeroDuration(), last_look_ - std::max(sent.time, awake_since_));
    silence_.NoteAnswer(round_trip_);
  }
}

bool Attendance::IsSilent(const Stream& stream) const {
  return !stream.unanswered.empty() &&
         SteadyNow() - std::max(stream.unanswered.front().time, awake_since_) > silence_.get();
}

void Attendance::GiveUpReplacement(const absl::Status& cause) {
  replacement_.reset();
  trouble_ = cause;
  ++failures_;
  backoff_.NoteFailure();
}

absl::Status Attendance::Maintain(absl::Duration wait) {
  // The time for which this process was stopped is no silence of the link's.
  if (SteadyNow() - last_look_ > absl::Seconds(2)) last_look_ = awake_since_ = SteadyNow();
  if (const absl::Status status =
          current_
              ? Drain(*current_, awaits_answer() && !replacement_ ? wait : absl::ZeroDuration())
              : absl::OkStatus();
      !status.ok()) {
    current_.reset();
    if (!Endpoint::WorthRetrying(status)) return status;
  }
  if (!replacement_ && (!current_ || IsSilent(*current_)) && SteadyNow() >= backoff_.until()) {
    replacement_ = std::make_unique<Stream>(endpoint_, lease());
    v1::AttendRequest request;
    *request.mutable_join() = join_;
    Send(*replacement_, request);
  }
  if (!replacement_) {
    if (!current_) absl::SleepFor(std::min(wait, backoff_.until() - SteadyNow()));
  } else if (const absl::Status status = Drain(*replacement_, wait); !status.ok()) {
    GiveUpReplacement(status);
    if (!Endpoint::WorthRetrying(status)) return status;
  } else if (replacement_->welcomed) {
    // A queue would have delivered the old stream's answers first.
    if (current_ && Drain(*current_, absl::ZeroDuration()).ok() && !current_->unanswered.empty() &&
        current_->unanswered.front().time < replacement_->began) {
      endpoint_.NoteBlackHole();
    }
    current_ = std::move(replacement_);
    backoff_ = {};
  } else if (IsSilent(*replacement_)) {
    silence_.NoteGivingUp();
    GiveUpReplacement(absl::UnavailableError("it did not answer"));
  }
  last_look_ = SteadyNow();
  return absl::OkStatus();
}

void Attendance::Beat(const v1::Report& report) {
  v1::AttendRequest request;
  if (report.ByteSizeLong() > 0) *request.mutable_report() = report;
  if (can_report()) Send(*current_, request);
  if (!replacement_ || !replacement_->rpc.can_write()) return;
  request.Clear();
  if (report.busy_seconds() > 0) request.mutable_report()->set_busy_seconds(report.busy_seconds());
  Send(*replacement_, request);
}

void Attendance::Leave(v1::Report report) {
  const absl::Time give_up = SteadyNow() + absl::Milliseconds(700);
  report.set_leaving(true);
  replacement_.reset();
  for (bool said = false; current_ && SteadyNow() < give_up;) {
    if (!said && can_report()) {
      Beat(report);
      said = true;
    }
    if (!Drain(*current_, absl::Milliseconds(10)).ok() || (said && current_->unanswered.empty()))
      break;
  }
  current_.reset();
}

}  // namespace gradwire::client
