#include "server/services/meeting_service.h"

#include <set>
#include <utility>

#include "common/base/clock.h"
#include "server/meetings/rendezvous.h"
#include "server/neighbors/topology_keeper.h"
#include "server/routing/group_sweeps.h"
#include "server/runtime/hosted_part.h"
#include "server/runtime/server_stream.h"

namespace gradwire::server {
namespace {

Rendezvous::Conclude ConclusionOf(v1::Topic topic, Runtime& runtime,
                                  const std::shared_ptr<Job>& job) {
  if (topic == v1::TOPIC_ROUTING) return ConcludeRoutingSteps(job->metrics());
  if (topic == v1::TOPIC_TOPOLOGY) return ConcludeTopologies(runtime, job);
  return [](std::span<const v1::MeetRequest> /*requests*/) { return v1::MeetResponse(); };
}

// Runs one rendezvous on a strand. Thread-safe.
class MeetingRoom : public HostedPart {
 public:
  MeetingRoom(Runtime& runtime, const std::shared_ptr<Job>& job, v1::Topic topic)
      : HostedPart(runtime, job, runtime.executor),
        topic_(topic),
        ranks_(job->policy().world_size()),
        rendezvous_(job->membership(), ranks_, ConclusionOf(topic, runtime, job)) {}

  size_t ranks() const { return ranks_; }

  void Enter(std::shared_ptr<Endable> stream, v1::MeetResponse previous, Task done) {
    Post([this, stream = std::move(stream), previous = std::move(previous),
          done = std::move(done)]() mutable {
      if (const absl::Status closed = job().closed(); !closed.ok()) return stream->End(closed);
      streams_.insert(stream);
      rendezvous_.Restore(previous);
      done();
    });
  }

  void Arrive(uint32_t rank, Rendezvous::Arrival arrival) {
    Post([this, rank, arrival = std::move(arrival)]() mutable {
      rendezvous_.Arrive(rank, std::move(arrival), SteadyNow());
    });
  }

  void Leave(uint32_t rank, std::shared_ptr<Endable> stream) {
    Post([this, rank, stream = std::move(stream)] {
      rendezvous_.Withdraw(rank, stream.get());
      streams_.erase(stream);
    });
  }

 private:
  bool WantsTicks() const override { return rendezvous_.waiting() || described_; }

  void OnTick() override {
    rendezvous_.Poll(SteadyNow());
    v1::JobInfo info;
    described_ = rendezvous_.waiting();
    if (described_) {
      const std::vector<uint32_t> missing = rendezvous_.Missing();
      v1::MeetingInfo& meeting = *info.add_meetings();
      meeting.set_topic(topic_ == v1::TOPIC_ROUTING    ? "routing"
                        : topic_ == v1::TOPIC_TOPOLOGY ? "topology"
                                                       : "roll call");
      meeting.mutable_awaited_ranks()->Assign(missing.begin(), missing.end());
    }
    SetDescription(std::move(info));
  }

  void OnClose(const absl::Status& status) override {
    for (const auto& stream : std::exchange(streams_, {})) stream->End(status);
  }

  const v1::Topic topic_;
  const size_t ranks_;
  Rendezvous rendezvous_;
  std::set<std::shared_ptr<Endable>> streams_;
  bool described_ = false;  // Whether the description names a meeting.
};

class MeetStream : public ServerStream<v1::MeetRequest, v1::MeetResponse> {
 public:
  using ServerStream::ServerStream;

 private:
  void OnRequest(v1::MeetRequest request) override {
    const size_t bytes = request.ByteSizeLong();
    const absl::Status status = room_ ? Arrive(std::move(request), bytes) : Enter(request, bytes);
    if (!status.ok()) Refuse(status);
  }

  void OnClosed() override {
    if (room_) room_->Leave(seat_.rank(), Shared<MeetStream>());
  }

  void Count(Direction direction, size_t bytes) {
    job_->metrics().CountWire(
        direction,
        seat_.topic() == v1::TOPIC_ROUTING ? TrafficKind::kRouting : TrafficKind::kControl, bytes);
  }

  absl::Status Enter(v1::MeetRequest& request, size_t bytes) {
    seat_ = std::move(*request.mutable_seat());
    if (seat_.topic() == v1::TOPIC_UNSPECIFIED || !v1::Topic_IsValid(seat_.topic())) {
      return Invalid("a stream must start with a Seat of a known topic");
    }
    ABSL_ASSIGN_OR_RETURN(job_, runtime().jobs.Find(seat_.job(), seat_.generation()));
    ABSL_RETURN_IF_ERROR(job_->membership().CheckHolder(seat_.rank(), seat_.incarnation()));
    if (!job_->membership().roster().removed().empty())
      return Refused(
          "neighbour averaging and routing over a group need all ranks, and some have been "
          "removed");
    Count(Direction::kUp, bytes);
    // A room has the ranks that the job had when it was made.
    ABSL_ASSIGN_OR_RETURN(
        room_, job_->FindOrAdd<MeetingRoom>("meeting", v1::Topic_Name(seat_.topic()), [&](size_t) {
          return std::make_shared<MeetingRoom>(runtime(), job_, seat_.topic());
        }));
    if (seat_.rank() >= room_->ranks()) {
      room_.reset();
      return Refused("rank ", seat_.rank(), " was added after the others had begun to meet");
    }
    room_->Enter(Shared<MeetStream>(), std::move(*seat_.mutable_previous()),
                 [self = Shared<MeetStream>()] { self->ReadNext(); });
    return absl::OkStatus();
  }

  absl::Status Arrive(v1::MeetRequest request, size_t bytes) {
    Count(Direction::kUp, bytes);
    ABSL_RETURN_IF_ERROR(job_->membership().CheckHolder(seat_.rank(), seat_.incarnation()));
    if (!request.has_failure() && seat_.topic() != v1::TOPIC_ROLL_CALL &&
        !(seat_.topic() == v1::TOPIC_ROUTING ? request.has_share() : request.has_topology())) {
      return Invalid("the request does not belong to this stream's topic");
    }
    ABSL_ASSIGN_OR_RETURN(auto memory, runtime().memory.Reserve(2 * bytes));
    const auto answer = [self = Shared<MeetStream>()](const v1::MeetResponse& response) {
      self->Count(Direction::kDown, response.ByteSizeLong());
      self->Answer(response);
    };
    room_->Arrive(seat_.rank(), {static_cast<Endable*>(this), seat_.attempt(), std::move(request),
                                 std::move(memory), answer});
    return absl::OkStatus();
  }

  v1::Seat seat_;
  std::shared_ptr<Job> job_;
  std::shared_ptr<MeetingRoom> room_;
};

}  // namespace

grpc::ServerBidiReactor<v1::MeetRequest, v1::MeetResponse>* MeetingService::Meet(
    grpc::CallbackServerContext* context) {
  return std::make_shared<MeetStream>(runtime_)->Begin(*context);
}

}  // namespace gradwire::server
