#include "worker/client/exchange/weights_supplier.h"

#include <algorithm>
#include <utility>

#include "common/base/units.h"
#include "common/round/weight_blocks.h"
#include "common/rpc/rpc_stream.h"

namespace gradwire::client {
namespace {

// A round that comes to lie behind a piece is delayed by about this much.
constexpr absl::Duration kPieceTime = absl::Milliseconds(150);

}  // namespace

WeightsSupplier::WeightsSupplier(std::shared_ptr<Session> session, const v1::Open& open,
                                 ReadPiece read)
    : session_(std::move(session)), read_(std::move(read)), silence_(session_->lease()) {
  request_.set_job(open.job());
  request_.set_exchange(open.exchange());
  request_.set_generation(open.generation());
  request_.set_rank(open.rank());
  request_.set_incarnation(open.incarnation());
  request_.set_run(open.run());
}

WeightsSupplier::~WeightsSupplier() {
  stopping_ = true;
  if (thread_.joinable()) thread_.join();
}

void WeightsSupplier::Work() {
  Deadline lifetime(absl::InfiniteDuration(),
                    [this] { return stopping_ ? absl::CancelledError() : session_->Check(); });
  while (!SupplyOnOneStream(lifetime).ok() && lifetime.BackOff()) {
  }
  done_ = true;
}

absl::Status WeightsSupplier::Run() {
  in_foreground_ = true;
  Deadline deadline = session_->NewDeadline([this] {
    return absl::StrCat("sending the first weights: ", FormatBytes(sent_bytes_), " sent");
  });
  return session_->Retry(deadline, [&] { return SupplyOnOneStream(deadline); }, [] {});
}

absl::Status WeightsSupplier::SupplyOnOneStream(Deadline& lifetime) {
  RpcStream<v1::SupplyRequest, v1::SupplyResponse> stream(session_->endpoint(), session_->lease(),
                                                          "/gradwire.v1.ExchangeService/Supply");
  request_.clear_piece();
  absl::Duration round_trip = absl::InfiniteDuration();
  double blocks = 1;
  while (lifetime.Continue()) {
    request_.set_next_blocks(static_cast<uint32_t>(blocks));
    const absl::Time start = SteadyNow();
    Deadline deadline(silence_.get(),
                      [&] { return lifetime.Continue() ? absl::OkStatus() : lifetime.ended(); });
    session_->meter().CountMessage(Direction::kUp, KindOf(request_), request_.ByteSizeLong());
    const absl::Status written = stream.Write(request_, deadline);
    const auto response = written.ok() ? stream.Read(deadline) : written;
    if (deadline.timed_out() && lifetime.ended().ok()) {
      silence_.NoteGivingUp();
      return absl::UnavailableError("it did not answer");
    }
    ABSL_RETURN_IF_ERROR(response.status());
    session_->meter().CountMessage(Direction::kDown, TrafficKind::kControl,
                                   response->ByteSizeLong());
    if (response->blocks() == 0) return absl::OkStatus();
    if (request_.has_piece()) lifetime.Renew();
    sent_bytes_ += request_.piece().data().size();
    if (in_foreground_) session_->meter().NoteTransfer();

    const absl::Duration took = SteadyNow() - start;
    round_trip = std::min(round_trip, took);
    const double fitting = std::max(request_.piece().blocks(), 1U) *
                           absl::FDivDuration(std::max(kPieceTime, round_trip),
                                              took - round_trip + absl::Milliseconds(1));
    blocks = std::clamp<double>(std::min(fitting, 2 * blocks), 1, kMostBlocksInPiece);
    v1::Piece& piece = *request_.mutable_piece();
    piece.set_first_block(response->first_block());
    piece.set_blocks(response->blocks());
    ABSL_RETURN_IF_ERROR(read_(piece));
  }
  return lifetime.ended();
}

}  // namespace gradwire::client
