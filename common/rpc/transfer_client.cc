#include "common/rpc/transfer_client.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "common/base/units.h"
#include "proto/policy.h"

namespace gradwire {
namespace {

std::string DescribeBytes(std::string_view verb, TrafficKind kind, std::string_view of_round,
                          uint64_t done, uint64_t total) {
  return absl::StrCat(verb, kind == TrafficKind::kRound ? of_round : "the weights", ", ",
                      FormatBytes(done), " of ", FormatBytes(total));
}

}  // namespace

TransferClient::TransferClient(Conversation& conversation, absl::Duration timeout,
                               absl::Duration lease)
    : conversation_(conversation),
      silence_(
          std::max(absl::Seconds(1), std::min(timeout / 3, std::max(lease, absl::Seconds(3))))),
      waiting_interval_(std::min({absl::Seconds(1), silence_.get() / 4, timeout / 4})) {}

std::optional<v1::RunRequest> TransferClient::NextChunk(absl::Time now) {
  if (!upload_ || upload_->chunks.done()) {
    std::optional<Whole<v1::RunRequest>> request = conversation_.NextRequest();
    if (!request) return std::nullopt;
    if (request->head.has_open()) {
      v1::Open& open = *request->head.mutable_open();
      open.set_protocol(kProtocol);
      open.set_waiting_interval_seconds(
          static_cast<float>(absl::ToDoubleSeconds(waiting_interval_)));
      if (download_.received_bytes() > 0) *open.mutable_partial() = download_.partial();
    }
    ResumeFrom(servers_partial_, *request);
    const TrafficKind kind = KindOf(request->head);
    const uint64_t total = request->bytes().size();
    const uint64_t offset = request->head.offset();
    upload_ = {Splitter(*std::move(request)), kind, total, offset};
    heard_ = now;
  }
  v1::RunRequest chunk = upload_->chunks.Next(sizer_, now);
  conversation_.Count({Direction::kUp, upload_->kind, chunk.ByteSizeLong(), FramingBytes(chunk),
                       upload_->total_bytes > chunk.data().size()});
  return chunk;
}

void TransferClient::Hear(absl::Time now) {
  silence_.NoteAnswer(now - std::exchange(heard_, now) - waiting_interval_);
  answered_ = true;
}

// While the server lacks part of the request, only its getting more shows that the link works.
void TransferClient::OnWaiting(const v1::Waiting& waiting, absl::Time now) {
  if (!waiting.has_received_bytes()) {
    Hear(now);
    awaited_ = PlainLine(waiting.awaited());
    stalemate_ = waiting.stalemate();
    progress_ += waiting.progress() ? 1 : 0;
    if (!upload_ || !upload_->chunks.done()) return;
    progress_ += upload_->confirmed_bytes < upload_->total_bytes ? 1 : 0;
    sizer_.NoteDelivered(now);
    upload_.reset();
  } else if (upload_ && waiting.received_bytes() > upload_->confirmed_bytes) {
    Hear(now);
    upload_->confirmed_bytes = waiting.received_bytes();
    ++progress_;
  }
}

absl::Status TransferClient::OnOpened(const v1::Opened& opened) {
  ABSL_RETURN_IF_ERROR(CheckProtocol(kProtocol, opened.protocol()));
  servers_partial_ = opened.partial();
  return absl::OkStatus();
}

absl::Status TransferClient::OnChunk(v1::RunResponse chunk, absl::Time now) {
  const bool first = !download_.in_progress();
  const v1::RunResponse& head = first ? chunk : download_.head();
  conversation_.Count({Direction::kDown, KindOf(head), chunk.ByteSizeLong(), FramingBytes(chunk),
                       !first || chunk.more_bytes() > 0,
                       head.has_snapshot() && head.snapshot().version() == 0});
  if (chunk.has_waiting()) {
    OnWaiting(chunk.waiting(), now);
    return absl::OkStatus();
  }
  Hear(now);
  progress_ += chunk.data().empty() ? 0 : 1;
  if (first) {
    awaited_.clear();
    sizer_.NoteDelivered(now);
    upload_.reset();
    if (chunk.has_opened()) ABSL_RETURN_IF_ERROR(OnOpened(chunk.opened()));
    ABSL_RETURN_IF_ERROR(
        Assembler<v1::RunResponse>::CheckLength(chunk, conversation_.max_payload_bytes()).status());
    conversation_.Preview(chunk, now);
  }
  ABSL_ASSIGN_OR_RETURN(auto whole, download_.Add(std::move(chunk)));
  if (!whole) return absl::OkStatus();
  if (whole->payload) download_.Forget();
  return conversation_.Handle(*std::move(whole), now);
}

absl::Status TransferClient::CheckSilence(absl::Time now, absl::Duration round_trip) {
  const absl::Duration silent = now - heard_;
  if (silent <= std::max(silence_.get(), 4 * round_trip)) return absl::OkStatus();
  silence_.NoteGivingUp();
  return absl::UnavailableError(
      absl::StrFormat("the link has carried nothing for %.0f s", absl::ToDoubleSeconds(silent)));
}

void TransferClient::Disconnect(bool broken) {
  if (broken && answered_) conversation_.CountReconnect();
  conversation_.Disconnect();
  download_.Interrupt();
  answered_ = false;
  awaited_.clear();
  servers_partial_.Clear();
  sizer_ = {};
  upload_.reset();
}

std::string TransferClient::Awaited(absl::Time now) const {
  return now - heard_ <= std::max(absl::Seconds(1), 3 * waiting_interval_) ? awaited_ : "";
}

std::string TransferClient::DescribeTransfer() const {
  if (download_.in_progress()) {
    return DescribeBytes("receiving ", KindOf(download_.head()), "the result",
                         download_.received_bytes(), download_.total_bytes());
  }
  if (!upload_ || upload_->total_bytes == 0) return "";
  return DescribeBytes("sending ", upload_->kind, "the update", upload_->confirmed_bytes,
                       upload_->total_bytes);
}

}  // namespace gradwire
