#include "worker/client/session/session.h"

#include <unistd.h>

#include <atomic>
#include <utility>

#include "common/base/errors.h"
#include "common/base/random.h"
#include "proto/policy.h"

namespace gradwire::client {
namespace {

constexpr absl::Duration kReportInterval = absl::Milliseconds(500);
constexpr absl::Duration kFarewellTimeout = absl::Milliseconds(700);

absl::Status UsedAfterFork() {
  return Refused(
      "gradwire cannot be used in a process forked from one that has connected; use the group in "
      "the parent, or start the process with spawn");
}

// gRPC's state belongs to the first process that used it, and a fork does not carry it along.
bool GrpcBelongsToAnotherProcess() {
  static std::atomic<pid_t> owner = 0;
  pid_t found = 0;
  return !owner.compare_exchange_strong(found, getpid()) && found != getpid();
}

absl::StatusOr<v1::Join> MakeJoin(const GroupOptions& options) {
  if (!options.world_size) return Invalid("world_size is not given, nor is WORLD_SIZE set");
  if (*options.world_size < 1) {
    return Invalid("world_size must be at least 1, not ", *options.world_size);
  }
  if (options.rank.value_or(0) < 0) return Invalid("rank must not be negative");
  if (options.min_workers < 0) return Invalid("min_workers must not be negative");
  if (!(options.timeout_seconds > 0)) {
    return Invalid("timeout must be above 0 seconds, not ", options.timeout_seconds);
  }
  v1::Join join;
  join.set_job(options.job);
  join.set_incarnation(RandomId());
  if (options.rank) join.set_rank(static_cast<uint32_t>(*options.rank));
  v1::JobPolicy& policy = *join.mutable_policy();
  policy.set_world_size(static_cast<uint32_t>(*options.world_size));
  policy.set_min_workers(static_cast<uint32_t>(options.min_workers));
  policy.set_straggler_seconds(options.straggler_seconds);
  policy.set_participation(options.participation);
  ABSL_RETURN_IF_ERROR(ValidateJoin(join));
  return join;
}

}  // namespace

Session::Session(GroupOptions options, Endpoint endpoint, v1::Join join)
    : options_(std::move(options)),
      endpoint_(std::move(endpoint)),
      process_(getpid()),
      join_(std::move(join)) {}

absl::StatusOr<std::shared_ptr<Session>> Session::Connect(const GroupOptions& options) {
  ABSL_ASSIGN_OR_RETURN(GroupOptions filled, WithEnvironment(options));
  ABSL_ASSIGN_OR_RETURN(v1::Join join, MakeJoin(filled));
  if (GrpcBelongsToAnotherProcess()) return UsedAfterFork();
  ABSL_ASSIGN_OR_RETURN(Endpoint endpoint, Endpoint::Create(filled.server, filled.security));
  std::shared_ptr<Session> session(
      new Session(std::move(filled), std::move(endpoint), std::move(join)), [](const Session* old) {
        if (!old->forked()) delete old;
      });

  v1::Welcome& welcome = session->welcome_;
  const auto attempt = [&](Deadline& deadline) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(welcome, session->Join(deadline));
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(session->Retry(absl::ZeroDuration(), attempt, [] {}));
  if (welcome.rank() >= session->join_.policy().world_size() || !(welcome.lease_seconds() > 0)) {
    return Damaged("the server at ", session->endpoint_.address(), " gave an impossible welcome");
  }
  session->join_.set_rank(welcome.rank());
  session->join_.set_generation(welcome.generation());
  session->lease_ = absl::Seconds(welcome.lease_seconds());
  const absl::MutexLock lock(session->closing_);
  session->thread_ = std::thread(&Session::KeepAlive, session.get());
  return session;
}

absl::StatusOr<v1::AttendResponse> Session::Ask(const v1::AttendRequest& request,
                                                Deadline& deadline) {
  ABSL_RETURN_IF_ERROR(stream_->Write(request, deadline));
  ABSL_ASSIGN_OR_RETURN(v1::AttendResponse response, stream_->Read(deadline));
  meter_.CountMessage(Direction::kUp, TrafficKind::kControl, request.ByteSizeLong());
  meter_.CountMessage(Direction::kDown, TrafficKind::kControl, response.ByteSizeLong());
  return response;
}

absl::StatusOr<v1::Welcome> Session::Join(Deadline& deadline) {
  stream_ = std::make_unique<Stream>(endpoint_, lease_, "/gradwire.v1.JobService/Attend");
  v1::AttendRequest request;
  *request.mutable_join() = join_;
  ABSL_ASSIGN_OR_RETURN(const v1::AttendResponse response, Ask(request, deadline));
  return response.welcome();
}

// A heartbeat under way when the session ends gets a moment more, so that its report arrives.
absl::Status Session::Beat(v1::Report report) {
  absl::Time give_up = absl::InfiniteFuture();
  Deadline deadline(absl::InfiniteDuration(), [&] {
    const absl::Status ended = Check();
    if (!ended.ok()) give_up = std::min(give_up, SteadyNow() + kFarewellTimeout);
    return SteadyNow() >= give_up ? ended : absl::OkStatus();
  });
  v1::AttendRequest request;
  if (report.ByteSizeLong() > 0) *request.mutable_report() = std::move(report);
  return Ask(request, deadline).status();
}

// Never gives up on a server that is down: the user's own calls time out and say so.
void Session::KeepAlive() {
  const auto has_ended = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return !ended_.ok(); };
  absl::Status status;
  absl::Time due = SteadyNow() + lease_ / 4;
  for (bool leaving = false; status.ok() && !leaving;) {
    {
      const absl::MutexLock lock(mutex_);
      leaving = mutex_.AwaitWithTimeout(absl::Condition(&has_ended),
                                        std::min(kReportInterval, due - SteadyNow()));
    }
    v1::Report report = meter_.TakeReport();
    report.set_leaving(leaving);
    if (report.ByteSizeLong() == 0 && SteadyNow() < due) continue;
    status = Beat(std::move(report));
    Deadline deadline(absl::InfiniteDuration(), [this] { return Check(); });
    while (Endpoint::WorthRetrying(status) && deadline.BackOff()) status = Join(deadline).status();
    due = SteadyNow() + lease_ / 4;
  }
  stream_.reset();
  const absl::MutexLock lock(mutex_);
  ended_.Update(endpoint_.Explain(status));
}

void Session::Close() {
  if (forked()) return;
  {
    const absl::MutexLock lock(mutex_);
    ended_ = Refused("the group is closed");
  }
  const absl::MutexLock lock(closing_);
  if (thread_.joinable()) thread_.join();
}

bool Session::forked() const { return getpid() != process_; }

absl::Status Session::Check() const {
  if (forked()) return UsedAfterFork();
  const absl::ReaderMutexLock lock(mutex_);
  return ended_;
}

Deadline Session::NewDeadline(absl::Duration beyond_timeout) const {
  return Deadline(absl::Seconds(options_.timeout_seconds) + beyond_timeout, [this] {
    const bool interrupted = options_.interrupted && options_.interrupted();
    return interrupted ? absl::CancelledError("interrupted") : Check();
  });
}

absl::Status Session::Retry(absl::Duration beyond_timeout,
                            absl::FunctionRef<absl::Status(Deadline&)> attempt,
                            absl::FunctionRef<void()> disconnect) const {
  Deadline deadline = NewDeadline(beyond_timeout);
  absl::Status last_error = absl::UnavailableError("it did not answer");
  do {
    absl::Status status = attempt(deadline);
    if (status.ok()) return status;
    disconnect();
    if (!deadline.ended().ok()) break;
    if (!Endpoint::WorthRetrying(status)) return endpoint_.Explain(status);
    last_error = status;
  } while (deadline.BackOff());
  return deadline.timed_out() ? Unreachable(last_error) : deadline.ended();
}

absl::Status Session::Unreachable(const absl::Status& last_error) const {
  return absl::DeadlineExceededError(absl::StrCat("timed out after ", options_.timeout_seconds,
                                                  " s: ", endpoint_.Explain(last_error).message()));
}

}  // namespace gradwire::client
