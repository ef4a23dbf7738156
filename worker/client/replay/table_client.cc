#include "worker/client/replay/table_client.h"

#include <tuple>
#include <utility>

#include "common/base/random.h"

namespace gradwire::client {

TableClient::TableClient(std::shared_ptr<Session> session, std::string table, uint64_t seed)
    : session_(std::move(session)),
      table_(std::move(table)),
      seed_(SeededRandom(seed, session_->join().rank()).Next()) {}

TableClient::~TableClient() {
  if (!session_->forked()) return;
  for (std::vector<Connection>& idle : idle_) {
    for (Connection& connection : idle) std::ignore = connection.stream.release();
  }
}

uint64_t TableClient::NextSeed() { return SeededRandom(seed_, draws_++).Next(); }

TableClient::Connection TableClient::TakeConnection(bool for_take) {
  const absl::MutexLock lock(mutex_);
  std::vector<Connection>& idle = idle_.at(for_take ? 1 : 0);
  if (idle.empty()) return {RandomId()};
  Connection connection = std::move(idle.back());
  idle.pop_back();
  return connection;
}

// It only frees the server's copy early, as the next take would, so nothing waits for its answer.
void TableClient::Release(Connection& connection, Deadline& deadline) {
  v1::UseRequest request;
  request.mutable_change()->set_writer(connection.writer);
  request.mutable_change()->set_sequence(connection.sequence += 2);
  request.mutable_change()->mutable_release();
  connection.release_unanswered = connection.stream->Write(request, deadline).ok();
  if (!connection.release_unanswered) connection.stream.reset();
}

absl::Status TableClient::Connect(Connection& connection, Deadline& deadline) {
  connection.release_unanswered = false;
  connection.stream = std::make_unique<CountedStream<v1::UseRequest, v1::UseResponse>>(
      session_->endpoint(), session_->lease(), "/gradwire.v1.ReplayService/Use", session_->meter(),
      TrafficKind::kReplay);
  v1::UseRequest request;
  request.mutable_open()->set_job(session_->join().job());
  request.mutable_open()->set_generation(session_->join().generation());
  request.mutable_open()->set_table(table_);
  request.mutable_open()->set_rank(session_->join().rank());
  request.mutable_open()->set_incarnation(session_->join().incarnation());
  ABSL_RETURN_IF_ERROR(connection.stream->Write(request, deadline));
  return connection.stream->Read(deadline).status();
}

absl::StatusOr<Whole<v1::UseResponse>> TableClient::Call(Whole<v1::UseRequest> request) {
  constexpr uint64_t kMaxAnswerBytes = uint64_t{1} << 36;
  ABSL_RETURN_IF_ERROR(session_->Check());
  const CallScope call = session_->EnterCall();
  const absl::Time start = SteadyNow();
  const double wait_seconds =
      std::max(request.head.wait_seconds(), request.head.sample().wait_seconds());
  const bool takes = request.head.change().has_take();
  Connection connection = TakeConnection(takes);
  if (request.head.has_change()) {
    request.head.mutable_change()->set_writer(connection.writer);
    request.head.mutable_change()->set_sequence(takes ? connection.sequence + 1
                                                      : ++connection.sequence);
  }
  Whole<v1::UseResponse> response;
  // The server's answer to a wait that ran out says why, so this one must last a little longer.
  const double timeout_seconds =
      std::max(session_->options().timeout_seconds, wait_seconds > 0 ? wait_seconds + 1 : 0);
  Deadline deadline = session_->NewDeadline([this] { return "waiting for table " + Quote(table_); },
                                            timeout_seconds);
  const auto attempt = [&]() -> absl::Status {
    if (!connection.stream) ABSL_RETURN_IF_ERROR(Connect(connection, deadline));
    if (std::exchange(connection.release_unanswered, false))
      ABSL_RETURN_IF_ERROR(connection.stream->Read(deadline).status());
    if (request.head.has_sample()) {
      request.head.mutable_sample()->set_wait_seconds(wait_seconds - SecondsSince(start));
    } else if (wait_seconds > 0) {
      request.head.set_wait_seconds(wait_seconds - SecondsSince(start));
    }
    ABSL_RETURN_IF_ERROR(connection.stream->Send(request, deadline));
    ABSL_ASSIGN_OR_RETURN(response, connection.stream->Receive(kMaxAnswerBytes, deadline));
    return absl::OkStatus();
  };
  const absl::Status status =
      session_->Retry(deadline, attempt, [&] { connection.stream.reset(); });
  session_->meter().CountWait(SecondsSince(start));
  if (takes && status.ok()) Release(connection, deadline);
  const absl::MutexLock lock(mutex_);
  idle_.at(takes ? 1 : 0).push_back(std::move(connection));
  if (!status.ok()) return InContext("table " + Quote(table_), status);
  return response;
}

}  // namespace gradwire::client
