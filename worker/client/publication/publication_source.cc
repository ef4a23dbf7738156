#include "worker/client/publication/publication_source.h"

#include <utility>

#include "common/publication/changes.h"

namespace gradwire::client {

absl::StatusOr<v1::Newest> PublicationSource::Refresh(const WantedVersion& wanted,
                                                      double wait_seconds, Deadline& deadline) {
  v1::Newest newest;
  const auto attempt = [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(Ask(wanted, wait_seconds, deadline));
    for (bool adopted = false;;) {
      ABSL_ASSIGN_OR_RETURN(const auto response, Receive(deadline));
      const v1::FollowResponse& head = response.head;
      if (head.has_model()) {
        ABSL_RETURN_IF_ERROR(Adopt(head.model()));
        deadline.Renew();
        adopted = true;
      } else if (head.has_version()) {
        ABSL_RETURN_IF_ERROR(Take(head.version(), response.payload));
        deadline.Renew();
      } else if (std::exchange(adopted, false)) {
        ABSL_RETURN_IF_ERROR(Ask(wanted, wait_seconds, deadline));
      } else {
        newest = head.newest();
        return absl::OkStatus();
      }
    }
  };
  ABSL_RETURN_IF_ERROR(session_.Retry(deadline, attempt, [this] {
    stream_.reset();
    transfer_.Interrupt();
  }));
  if (held_ && newest.reached() != 0) {
    const absl::MutexLock lock(downloaded_.mutex);
    held_->set_number(newest.reached());
    Show(std::vector<bool>(layout_->tensors().size()));
  }
  return newest;
}

absl::Status PublicationSource::Ask(const WantedVersion& wanted, double wait_seconds,
                                    Deadline& deadline) {
  if (!stream_) {
    stream_ = std::make_unique<RpcStream<v1::FollowRequest, v1::FollowResponse>>(
        session_.endpoint(), session_.lease(), "/gradwire.v1.PublicationService/Follow");
  }
  v1::FollowRequest request;
  request.set_job(session_.join().job());
  request.set_name(options_.name);
  if (layout_) request.set_model_digest(model_digest_);
  if (held_) *request.mutable_held() = *held_;
  if (transfer_.received_bytes() > 0) *request.mutable_partial() = transfer_.partial();
  request.set_wanted(wanted.number);
  request.set_exact(wanted.exact);
  request.set_wait_seconds(wait_seconds);
  session_.meter().CountMessage(Direction::kUp, TrafficKind::kControl, request.ByteSizeLong());
  return stream_->Write(request, deadline);
}

absl::StatusOr<Whole<v1::FollowResponse>> PublicationSource::Receive(Deadline& deadline) {
  Meter& meter = session_.meter();
  absl::Time since = SteadyNow();
  const auto count = [&](const v1::FollowResponse& chunk) {
    meter.CountWait(SecondsSince(std::exchange(since, SteadyNow())));
    meter.CountMessage(Direction::kDown, KindOf(transfer_.in_progress() ? transfer_.head() : chunk),
                       chunk.ByteSizeLong());
  };
  ABSL_ASSIGN_OR_RETURN(
      auto whole, stream_->Receive(transfer_, layout_ ? layout_->bytes() : 0, deadline, count));
  if (whole.head.has_version()) transfer_.Forget();
  return whole;
}

absl::Status PublicationSource::Adopt(const v1::PublishedModel& published) {
  ABSL_ASSIGN_OR_RETURN(publication::VersionLayout layout, FromProto(published));
  ABSL_ASSIGN_OR_RETURN(
      std::vector<TensorMatch> matches,
      MatchTensors(layout.tensors(), model_, options_.strict ? Unsourced::kNone : Unsourced::kAny));
  for (const auto& [source, place] : matches) {
    const ModelTensor& tensor = layout.tensors()[source];
    if (publication::HoldsExactly(model_[place].type, tensor.type)) continue;
    return Invalid("tensor ", Quote(tensor.name), " is published as ", ElementTypeName(tensor.type),
                   ", which the follower's ", ElementTypeName(model_[place].type),
                   " cannot hold exactly; convert the follower's tensor, or publish in its type");
  }
  Release();
  layout_.reset();
  held_.reset();
  copy_.reset();
  if (options_.read_model) {
    copy_ = std::make_shared<std::string>(layout.bytes(), '\0');
    for (const auto& [source, place] : matches)
      ABSL_RETURN_IF_ERROR(options_.read_model(place, layout.TensorIn(copy_->data(), source)));
    held_.emplace().set_checksum(layout.Checksum(*copy_, options_.threads));
  }
  layout_ = std::move(layout);
  model_digest_ = ModelDigest(published);
  matches_ = std::move(matches);
  return absl::OkStatus();
}

absl::Status PublicationSource::Take(const v1::Version& version, const SharedBytes& payload) {
  const CodecTimer timer(session_.meter());
  if (!layout_ || !payload) return Damaged("the server sent a version without its model or bytes");
  session_.meter().CountPayload(Direction::kDown, CountBits(version, *layout_, payload->size()));
  const absl::MutexLock lock(downloaded_.mutex);
  std::vector<bool> changed(layout_->tensors().size(), true);
  if (version.has_base_checksum()) {
    if (!held_ || held_->checksum() != version.base_checksum())
      return Damaged("the server sent changes to another version than the follower's");
    ABSL_ASSIGN_OR_RETURN(changed, publication::ApplyChanges(*layout_, *payload, version.checksum(),
                                                             copy_->data(), options_.threads));
  } else {
    if (payload->size() != layout_->bytes() ||
        layout_->Checksum(*payload, options_.threads) != version.checksum())
      return Damaged("version ", version.number(), " does not match its checksum");
    // Nothing else holds the payload.
    const auto before = std::exchange(copy_, std::const_pointer_cast<std::string>(payload));
    for (size_t i = 0; shown_ && i < changed.size(); ++i) {
      changed[i] = layout_->TensorIn(before->data(), i).bytes() !=
                   layout_->TensorIn(copy_->data(), i).bytes();
    }
  }
  held_.emplace().set_number(version.number());
  held_->set_checksum(version.checksum());
  session_.meter().Update([](Stats& stats) { ++stats.rounds; });
  Show(changed);
  return absl::OkStatus();
}

void PublicationSource::Show(const std::vector<bool>& changed) {
  if (!std::exchange(shown_, true)) {
    downloaded_.tensors.clear();
    downloaded_.frozen.clear();
    for (const TensorMatch& match : matches_)
      downloaded_.tensors.push_back({match.place, {}, true});
  }
  for (size_t i = 0; i < matches_.size(); ++i) {
    FollowedTensor& tensor = downloaded_.tensors[i];
    tensor.values = layout_->TensorIn(copy_->data(), matches_[i].source);
    tensor.values.owner = nullptr;  // The next download writes here, so Owned() must copy.
    tensor.changed = tensor.changed || changed[matches_[i].source];
  }
  downloaded_.number = held_->number();
}

std::string PublicationSource::DescribeTransfer() const {
  if (!transfer_.in_progress()) return "";
  return absl::StrCat("receiving version ", transfer_.head().version().number(), ", ",
                      transfer_.received_bytes() >> 20, " MiB of ", transfer_.total_bytes() >> 20);
}

}  // namespace gradwire::client
