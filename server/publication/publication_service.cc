#include "server/publication/publication_service.h"

#include <algorithm>
#include <utility>

#include "proto/policy.h"
#include "server/publication/publication_host.h"
#include "server/runtime/server_stream.h"

namespace gradwire::server {
namespace {

class PublishStream : public ServerStream<v1::PublishRequest, v1::PublishResponse> {
 public:
  using ServerStream::ServerStream;

 private:
  void OnRequest(v1::PublishRequest request) override {
    const absl::Status status = host_ ? Forward(std::move(request)) : Open(request);
    if (!status.ok()) Refuse(status);
  }

  void OnClosed() override {
    if (host_) host_->Detach(this);
  }

  absl::Status Open(const v1::PublishRequest& request) {
    if (!request.has_open()) return Invalid("a stream must start with OpenPublication");
    open_ = request.open();
    ABSL_ASSIGN_OR_RETURN(job_, runtime().jobs.FindOwn(open_.job(), open_.generation()));
    ABSL_RETURN_IF_ERROR(job_->membership().CheckHolder(open_.rank(), open_.incarnation()));
    job_->metrics().CountWire(Direction::kUp, TrafficKind::kControl, request.ByteSizeLong());
    ABSL_ASSIGN_OR_RETURN(auto layout, FromProto(open_.model()));
    ABSL_RETURN_IF_ERROR(runtime().limits.Check(layout.tensors().size(), layout.elements()));
    ABSL_ASSIGN_OR_RETURN(host_,
                          PublicationHost::Find(runtime(), job_, open_.name(), /*add=*/true));
    host_->Open(this, {open_.publisher(), open_.rank(), open_.incarnation(), open_.replaces()},
                std::move(layout), ThenAnswer());
    return absl::OkStatus();
  }

  absl::Status Forward(v1::PublishRequest chunk) {
    ABSL_RETURN_IF_ERROR(job_->closed());
    ABSL_RETURN_IF_ERROR(job_->membership().CheckHolder(open_.rank(), open_.incarnation()));
    job_->membership().Hear(open_.rank(), open_.incarnation(), SteadyNow());
    if (chunk.has_version()) kind_ = KindOf(chunk.version());
    job_->metrics().CountWire(Direction::kUp, kind_, chunk.ByteSizeLong());
    host_->Upload(this, open_.publisher(), std::move(chunk), ThenAnswer());
    return absl::OkStatus();
  }

  PublicationHost::PublishAnswer ThenAnswer() {
    return [self = Shared<PublishStream>()](
               const absl::StatusOr<std::optional<v1::PublishResponse>>& response) {
      if (!response.ok()) return self->Refuse(response.status());
      if (!*response) return self->ReadNext();
      self->job_->metrics().CountWire(Direction::kDown, TrafficKind::kControl,
                                      (*response)->ByteSizeLong());
      self->Answer(**response);
    };
  }

  v1::OpenPublication open_;
  std::shared_ptr<Job> job_;
  std::shared_ptr<PublicationHost> host_;
  TrafficKind kind_ = TrafficKind::kControl;
};

bool Trains(const Job& job, const std::string& name) {
  const v1::JobInfo info = job.Describe(SteadyNow());
  return std::ranges::any_of(info.exchanges(), [&](const v1::ExchangeInfo& exchange) {
    return exchange.name() == name && exchange.spec().kind() == v1::EXCHANGE_KIND_WEIGHTS;
  });
}

// Each request finds its job anew, since a follower may come before the job or outlast it.
class FollowStream : public ServerStream<v1::FollowRequest, v1::FollowResponse> {
 public:
  using ServerStream::ServerStream;

 private:
  void OnRequest(v1::FollowRequest request) override {
    const auto found = runtime().jobs.FindOwn(request.job());
    if (absl::IsFailedPrecondition(found.status())) return Refuse(found.status());
    const std::shared_ptr<Job> job = found.value_or(nullptr);
    if (!job) return Send(nullptr, {}, FollowAnswer());
    job->metrics().CountWire(Direction::kUp, TrafficKind::kControl, request.ByteSizeLong());
    const auto host = PublicationHost::Find(runtime(), job, request.name(), /*add=*/false);
    if (absl::IsInvalidArgument(host.status())) return Refuse(host.status());
    if (!host.ok()) {
      FollowAnswer answer;
      answer.newest.set_training(Trains(*job, request.name()));
      return Send(job, {}, answer);
    }
    if (host_ != *host) OnClosed();
    host_ = *host;
    auto answer = [self = Shared<FollowStream>(), job,
                   partial = request.partial()](absl::StatusOr<FollowAnswer> served) {
      self->Send(job, partial, std::move(served));
    };
    host_->Follow({this, std::move(request), std::move(answer)});
  }

  void OnClosed() override {
    if (host_) host_->Detach(this);
  }

  void Send(const std::shared_ptr<Job>& job, v1::Partial partial,
            absl::StatusOr<FollowAnswer> answer) {
    if (!answer.ok()) return Refuse(answer.status());
    const auto send = [&](Whole<v1::FollowResponse> message) {
      const TrafficKind kind = KindOf(message.head);
      Write([job, kind,
             chunks = Splitter(std::move(message))]() mutable -> std::optional<v1::FollowResponse> {
        if (chunks.done()) return std::nullopt;
        v1::FollowResponse chunk = chunks.Next(kVersionChunkBytes);
        if (job) job->metrics().CountWire(Direction::kDown, kind, chunk.ByteSizeLong());
        return chunk;
      });
    };
    Whole<v1::FollowResponse> message;
    if (answer->model) {
      *message.head.mutable_model() = *std::move(answer->model);
      send(std::exchange(message, {}));
    }
    for (const EncodedVersion& version : answer->versions) {
      *message.head.mutable_version() = version.head;
      message.head.set_digest(version.digest);
      message.payload = version.payload;
      ResumeFrom(partial, message);
      send(std::exchange(message, {}));
    }
    *message.head.mutable_newest() = answer->newest;
    send(std::move(message));
    ReadNext();
  }

  std::shared_ptr<PublicationHost> host_;
};

}  // namespace

grpc::ServerBidiReactor<v1::PublishRequest, v1::PublishResponse>* PublicationService::Publish(
    grpc::CallbackServerContext* context) {
  return std::make_shared<PublishStream>(runtime_)->Begin(*context);
}

grpc::ServerBidiReactor<v1::FollowRequest, v1::FollowResponse>* PublicationService::Follow(
    grpc::CallbackServerContext* context) {
  return std::make_shared<FollowStream>(runtime_)->Begin(*context);
}

}  // namespace gradwire::server
