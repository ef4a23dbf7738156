#include "server/jobs/job_service.h"

#include <memory>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/clock.h"
#include "server/runtime/server_stream.h"

namespace gradwire::server {
namespace {

// One worker's hold on its rank. Heartbeats are answered at once, however busy the executor is.
class AttendStream : public ServerStream<v1::AttendRequest, v1::AttendResponse> {
 public:
  using ServerStream::ServerStream;

 private:
  void OnRequest(v1::AttendRequest request) override {
    if (job_) return Reply(request, Renew(request.report()));
    runtime().job_strand->Post([self = Shared<AttendStream>(), request = std::move(request)] {
      self->Reply(request, self->Join(request.join()));
    });
  }

  // On the strand, so that it follows a Join that is still queued there.
  void OnClosed() override {
    runtime().job_strand->Post([self = Shared<AttendStream>()] {
      if (self->job_) self->job_->membership().Leave(self->ticket_);
    });
  }

  absl::StatusOr<v1::AttendResponse> Join(const v1::Join& join) {
    ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Job> job, runtime().jobs.Admit(join));
    const auto rank = join.has_rank() ? std::optional(join.rank()) : std::nullopt;
    ABSL_ASSIGN_OR_RETURN(ticket_,
                          InContext("job " + Quote(job->name()),
                                    job->membership().Join(rank, join.incarnation(), SteadyNow())));
    job_ = std::move(job);
    v1::AttendResponse response;
    response.mutable_welcome()->set_rank(ticket_.rank);
    response.mutable_welcome()->set_generation(job_->generation());
    response.mutable_welcome()->set_lease_seconds(absl::ToDoubleSeconds(runtime().lease));
    response.mutable_welcome()->set_needs_token(runtime().token.required());
    response.mutable_welcome()->set_needs_client_certificate(runtime().needs_client_certificate);
    response.mutable_welcome()->set_insecure(runtime().insecure);
    return response;
  }

  absl::StatusOr<v1::AttendResponse> Renew(const v1::Report& report) {
    ABSL_RETURN_IF_ERROR(job_->closed());
    ABSL_RETURN_IF_ERROR(job_->membership().Renew(ticket_, SteadyNow()));
    ABSL_RETURN_IF_ERROR(job_->reports().Add(ticket_.rank, report));
    Membership& membership = job_->membership();
    const absl::Time now = SteadyNow();
    if (report.transferring()) membership.NoteTransfer(ticket_.rank, now);
    membership.SetBusyUntil(ticket_.rank, report.busy_seconds() > 0
                                              ? now + absl::Seconds(report.busy_seconds())
                                              : absl::InfinitePast());
    if (report.leaving()) membership.Leave(ticket_, Membership::Departure::kAnnounced);
    v1::AttendResponse response;
    response.set_others_busy(membership.OthersBusy(ticket_.rank, now));
    return response;
  }

  void Reply(const v1::AttendRequest& request, absl::StatusOr<v1::AttendResponse> response) {
    if (!response.ok()) return Refuse(response.status());
    job_->metrics().CountWire(Direction::kUp, TrafficKind::kControl, request.ByteSizeLong());
    job_->metrics().CountWire(Direction::kDown, TrafficKind::kControl, response->ByteSizeLong());
    Answer(*std::move(response));
  }

  std::shared_ptr<Job> job_;
  Membership::Ticket ticket_ = {};
};

}  // namespace

grpc::ServerBidiReactor<v1::AttendRequest, v1::AttendResponse>* JobService::Attend(
    grpc::CallbackServerContext* context) {
  return std::make_shared<AttendStream>(runtime_)->Begin(*context);
}

grpc::ServerUnaryReactor* JobService::Answer(grpc::CallbackServerContext& context,
                                             absl::AnyInvocable<absl::Status()> work) {
  grpc::ServerUnaryReactor* reactor = context.DefaultReactor();
  if (const absl::Status allowed = runtime_.token.Check(context); !allowed.ok()) {
    reactor->Finish(ToGrpc(allowed, context));
    return reactor;
  }
  runtime_.job_strand->Post([this, &context, reactor, work = std::move(work)]() mutable {
    const absl::Status status = work();
    runtime_.Report(status);
    reactor->Finish(ToGrpc(status, context));
  });
  return reactor;
}

grpc::ServerUnaryReactor* JobService::ListJobs(grpc::CallbackServerContext* context,
                                               const v1::ListJobsRequest* /*request*/,
                                               v1::ListJobsResponse* response) {
  return Answer(*context, [this, response] {
    for (const auto& job : runtime_.jobs.All()) *response->add_jobs() = job->Describe(SteadyNow());
    return absl::OkStatus();
  });
}

grpc::ServerUnaryReactor* JobService::GetJob(grpc::CallbackServerContext* context,
                                             const v1::GetJobRequest* request,
                                             v1::GetJobResponse* response) {
  return Answer(*context, [this, request, response]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const auto job, runtime_.jobs.Find(request->job()));
    *response->mutable_job() = job->Describe(SteadyNow());
    return absl::OkStatus();
  });
}

grpc::ServerUnaryReactor* JobService::RestartJob(grpc::CallbackServerContext* context,
                                                 const v1::RestartJobRequest* request,
                                                 v1::RestartJobResponse* /*response*/) {
  return Answer(*context, [this, request] { return runtime_.jobs.Restart(request->job()); });
}

grpc::ServerUnaryReactor* JobService::DeleteJob(grpc::CallbackServerContext* context,
                                                const v1::DeleteJobRequest* request,
                                                v1::DeleteJobResponse* /*response*/) {
  return Answer(*context, [this, request] { return runtime_.jobs.Delete(request->job()); });
}

}  // namespace gradwire::server
