#include "worker/client/exchange/driver.h"

#include <tuple>
#include <utility>

#include "common/rpc/jobs_client.h"

namespace gradwire::client {

Driver::Driver(std::shared_ptr<Session> session, std::string exchange, ExchangeSpec spec)
    : session_(std::move(session)),
      exchange_(std::move(exchange)),
      participant_(session_->join(), exchange_, std::move(spec), session_->meter()) {}

Driver::~Driver() {
  if (session_->forked()) std::ignore = stream_.release();
}

void Driver::Disconnect() {
  stream_.reset();
  answered_ = false;
  participant_.Disconnect();
}

absl::Status Driver::Start() {
  std::optional<Whole<v1::RunRequest>> request;
  if (stream_) request = participant_.NextRequest();
  if (!request) return absl::OkStatus();
  const Meter::Busy busy(session_->meter());
  const absl::Time start = SteadyNow();
  Deadline deadline = session_->NewDeadline();
  const absl::Status sent = stream_->Send(*std::move(request), deadline);
  if (sent.ok()) {
    stream_->Expect();
  } else {
    if (answered_ && deadline.ended().ok()) {
      session_->meter().Update([](Stats& stats) { ++stats.reconnects; });
    }
    Disconnect();
  }
  session_->meter().Update([&](Stats& stats) { stats.wait_seconds += SecondsSince(start); });
  return deadline.timed_out() ? session_->Unreachable(sent) : deadline.ended();
}

absl::Status Driver::Run() {
  ABSL_RETURN_IF_ERROR(session_->Check());
  const Meter::Busy busy(session_->meter());
  const absl::Time start = SteadyNow();
  codec_seconds_ = 0;
  absl::Status status = RunWithRetries();
  session_->meter().Update(
      [&](Stats& stats) { stats.wait_seconds += SecondsSince(start) - codec_seconds_; });
  return status;
}

absl::Status Driver::RunWithRetries() {
  Deadline deadline = session_->NewDeadline();
  absl::Status last_error = absl::UnavailableError("it did not answer");
  awaited_.clear();
  while (true) {
    absl::Status status = Converse(deadline);
    if (status.ok()) return status;
    const bool was_connected = answered_;
    Disconnect();
    if (deadline.ended().ok()) {
      if (!Endpoint::WorthRetrying(status)) return session_->endpoint().Explain(status);
      last_error = status;
      if (was_connected) session_->meter().Update([](Stats& stats) { ++stats.reconnects; });
    }
    if (deadline.BackOff()) continue;
    if (!deadline.timed_out()) return deadline.ended();
    if (awaited_.empty()) return session_->Unreachable(last_error);
    return absl::DeadlineExceededError(
        absl::StrCat("timed out after ", session_->options().timeout_seconds, " s in round ",
                     participant_.version() + 1, " of job ", Quote(session_->join().job()),
                     ", waiting for ", awaited_));
  }
}

absl::Status Driver::Converse(Deadline& deadline) {
  while (!participant_.done()) {
    if (!stream_) {
      stream_ = std::make_unique<ExchangeStream>(session_->endpoint(), session_->lease(),
                                                 session_->meter());
    }
    if (std::optional<Whole<v1::RunRequest>> request = participant_.NextRequest()) {
      ABSL_RETURN_IF_ERROR(stream_->Send(*std::move(request), deadline));
    }
    ABSL_ASSIGN_OR_RETURN(const Whole<v1::RunResponse> response, Receive(deadline));
    answered_ = true;
    if (participant_.catching_up() &&
        (response.head.has_result() || response.head.snapshot().version() > 0)) {
      deadline.Renew();
      session_->meter().Update(
          [&](Stats& stats) { stats.catch_up_bytes += stream_->received_bytes(); });
    }
    ABSL_RETURN_IF_ERROR(Timed([&] { return participant_.Handle(response); }));
  }
  return absl::OkStatus();
}

// A worker that waits for its turn is not stuck for as long as the others finish rounds.
absl::StatusOr<Whole<v1::RunResponse>> Driver::Receive(Deadline& deadline) {
  uint64_t version = participant_.version();
  while (true) {
    auto response =
        stream_->Receive(MaxPayloadBytes(participant_.layout()), deadline,
                         [&](const v1::RunResponse& head) { participant_.Preview(head); });
    if (response.ok() || !deadline.timed_out() || !answered_) return response;
    const v1::ExchangeInfo info = AskServer();
    if (participant_.pushing() || info.version() <= version) {
      awaited_ = info.awaited();
      return response;
    }
    version = info.version();
    deadline.Renew();
  }
}

// Empty if the server does not answer promptly.
v1::ExchangeInfo Driver::AskServer() const {
  const auto job = JobsClient(session_->endpoint(), absl::Seconds(1)).Get(session_->join().job());
  if (!job.ok()) return {};
  for (const v1::ExchangeInfo& exchange : job->exchanges()) {
    if (exchange.name() == exchange_) return exchange;
  }
  return {};
}

}  // namespace gradwire::client
