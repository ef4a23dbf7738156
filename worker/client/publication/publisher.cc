#include <memory>
#include <optional>
#include <tuple>
#include <utility>

#include "common/base/random.h"
#include "common/publication/changes.h"
#include "common/rpc/incoming_transfer.h"
#include "common/rpc/rpc_stream.h"
#include "gradwire/publication.h"
#include "proto/policy.h"
#include "proto/publication.h"
#include "worker/client/session/group_access.h"
#include "worker/client/session/session.h"

namespace gradwire {

class Publisher::Impl {
 public:
  Impl(std::shared_ptr<client::Session> session, publication::VersionLayout layout,
       PublisherOptions options)
      : session_(std::move(session)), layout_(std::move(layout)), options_(std::move(options)) {}

  bool forked() const { return session_->forked(); }
  const std::vector<ModelTensor>& model() const { return layout_.tensors(); }

  // Has the server create the publication, or compare the model with it.
  absl::Status Open() {
    ABSL_RETURN_IF_ERROR(session_->Check());
    ABSL_RETURN_IF_ERROR(Deliver());
    if (other_types_) {
      ABSL_ASSIGN_OR_RETURN(layout_, FromProto(*std::exchange(other_types_, std::nullopt)));
    }
    opened_ = true;
    return absl::OkStatus();
  }

  absl::StatusOr<uint64_t> Publish(std::span<const experience::Array> values) {
    ABSL_RETURN_IF_ERROR(session_->Check());
    ABSL_RETURN_IF_ERROR(layout_.CheckValues(values));
    const client::CallScope call = session_->EnterCall();
    client::CodecTimer timer(session_->meter());
    // Changes that the server lacks are the base of the next.
    if (pending_ && pending_->head.version().has_base_checksum())
      ABSL_RETURN_IF_ERROR(timer.Without([&] { return Deliver(); }));
    Encode(values);
    ABSL_RETURN_IF_ERROR(timer.Without([&] { return Deliver(); }));
    return last_->number();
  }

 private:
  void Encode(std::span<const experience::Array> values) {
    pending_.emplace();
    // gRPC may still be letting go of the last whole version.
    if (copy_.use_count() > 1) copy_ = std::make_shared<std::string>(*copy_);
    v1::Version& version = *pending_->head.mutable_version();
    version.set_number(newest_.number() + 1);
    const bool first = copy_->empty();
    if (first) {
      copy_->resize(layout_.bytes());
      publication::CopyValues(layout_, values, copy_->data(), options_.threads);
      checksum_ = layout_.Checksum(*copy_, options_.threads);
    }
    // After a restart, the model may be just what was last published.
    if (!first || (newest_.number() > 0 && checksum_ == newest_.checksum())) {
      publication::Changes changes =
          publication::EncodeChanges(layout_, values, copy_->data(), options_.threads);
      version.set_base_checksum(std::exchange(checksum_, changes.checksum));
      version.set_changed_words(changes.words);
      pending_->payload = Share(std::move(changes.payload));
    }
    version.set_checksum(checksum_);
    if (!pending_->payload || pending_->bytes().size() >= layout_.bytes()) return MakeWhole();
    pending_->head.set_digest(Crc32c(pending_->bytes()));
  }

  void MakeWhole() {
    pending_->head.mutable_version()->clear_base_checksum();
    pending_->payload = copy_;
    pending_->head.set_digest(Crc32c(*copy_));
  }

  absl::Status Deliver() {
    const absl::Time start = SteadyNow();
    Deadline deadline = session_->NewDeadline([this] {
      return absl::StrCat("publishing ", Quote(options_.name), ", ", sent_bytes_ >> 20, " MiB of ",
                          (pending_ ? pending_->bytes().size() : 0) >> 20);
    });
    const absl::Status status =
        session_->Retry(deadline, [&] { return Attempt(deadline); }, [&] { stream_.reset(); });
    session_->meter().CountWait(SecondsSince(start));
    if (absl::IsFailedPrecondition(status)) pending_.reset();
    return InContext("publication " + Quote(options_.name), status);
  }

  absl::Status Attempt(Deadline& deadline) {
    if (!stream_) {
      stream_ = std::make_unique<RpcStream<v1::PublishRequest, v1::PublishResponse>>(
          session_->endpoint(), session_->lease(), "/gradwire.v1.PublicationService/Publish");
      const uint64_t before = partial_.bytes();
      ABSL_RETURN_IF_ERROR(Call(OpenRequest(), deadline));
      if (opened_ && std::exchange(other_types_, std::nullopt))
        return Refused("another publisher has made it anew, with other types");
      if (partial_.bytes() > before) deadline.Renew();
    }
    for (bool passed_over = false; pending_; passed_over = true) {
      v1::Version& version = *pending_->head.mutable_version();
      if (newest_.number() == version.number() && newest_.checksum() == version.checksum()) {
        NoteStored(newest_.number());
        break;
      }
      // Another publisher may have come in between, perhaps with this very version.
      version.set_number(newest_.number() + 1);
      if (passed_over && version.has_base_checksum() &&
          (newest_.number() == 0 || newest_.checksum() != version.base_checksum()))
        MakeWhole();
      Whole<v1::PublishRequest> message = *pending_;
      if (last_) *message.head.mutable_after() = *last_;
      v1::Partial partial = partial_;
      ResumeFrom(partial, message);
      session_->meter().CountPayload(Direction::kUp,
                                     CountBits(version, layout_, message.bytes().size()));
      ABSL_RETURN_IF_ERROR(Call(std::move(message), deadline));
    }
    return absl::OkStatus();
  }

  void NoteStored(uint64_t number) {
    last_.emplace().set_number(number);
    last_->set_checksum(pending_->head.version().checksum());
    pending_.reset();
  }

  Whole<v1::PublishRequest> OpenRequest() const {
    Whole<v1::PublishRequest> request;
    v1::OpenPublication& open = *request.head.mutable_open();
    open.set_job(session_->join().job());
    open.set_name(options_.name);
    open.set_generation(session_->join().generation());
    open.set_rank(session_->join().rank());
    open.set_incarnation(session_->join().incarnation());
    open.set_publisher(id_);
    open.set_replaces(options_.replace);
    *open.mutable_model() = ToProto(layout_);
    return request;
  }

  absl::Status Call(Whole<v1::PublishRequest> request, Deadline& deadline) {
    const TrafficKind kind = KindOf(request.head);
    sent_bytes_ = request.head.offset();
    ABSL_RETURN_IF_ERROR(stream_->Send(
        std::move(request), deadline, [](auto& chunks) { return chunks.Next(kVersionChunkBytes); },
        [&](const v1::PublishRequest& chunk) {
          session_->meter().CountMessage(Direction::kUp, kind, chunk.ByteSizeLong());
          sent_bytes_ += chunk.data().size();
        }));
    ABSL_ASSIGN_OR_RETURN(const v1::PublishResponse response, stream_->Read(deadline));
    session_->meter().CountMessage(Direction::kDown, TrafficKind::kControl,
                                   response.ByteSizeLong());
    newest_ = response.newest();
    partial_ = response.partial();
    if (response.has_model()) other_types_ = response.model();
    if (pending_ && response.stored_as() != 0) NoteStored(response.stored_as());
    return absl::OkStatus();
  }

  const std::shared_ptr<client::Session> session_;
  publication::VersionLayout layout_;  // Fixed once it is opened.
  bool opened_ = false;
  const PublisherOptions options_;
  const uint64_t id_ = RandomId();

  std::shared_ptr<std::string> copy_ = std::make_shared<std::string>();  // Of the last values,
  uint32_t checksum_ = 0;                                                // and their checksum.
  std::optional<Whole<v1::PublishRequest>> pending_;  // Until the server is known to have it.
  std::optional<v1::Version> last_;                   // That it is known to have.

  std::unique_ptr<RpcStream<v1::PublishRequest, v1::PublishResponse>> stream_;
  // As the server last said.
  v1::Version newest_;
  v1::Partial partial_;
  std::optional<v1::PublishedModel> other_types_;
  uint64_t sent_bytes_ = 0;
};

absl::StatusOr<std::unique_ptr<Publisher>> Publisher::Open(Group& group,
                                                           std::vector<ModelTensor> model,
                                                           const PublisherOptions& options) {
  ABSL_RETURN_IF_ERROR(ValidateName("publication", options.name));
  for (ModelTensor& tensor : model) tensor.keeps_type |= tensor.role == Role::kBuffer;
  ABSL_ASSIGN_OR_RETURN(auto layout, publication::VersionLayout::Create(std::move(model)));
  auto impl =
      std::make_unique<Impl>(client::GroupAccess::session(group), std::move(layout), options);
  ABSL_RETURN_IF_ERROR(impl->Open());
  return std::unique_ptr<Publisher>(new Publisher(std::move(impl)));
}

Publisher::Publisher(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Publisher::~Publisher() {
  if (impl_->forked()) std::ignore = impl_.release();
}

absl::StatusOr<uint64_t> Publisher::Publish(std::span<const experience::Array> values) {
  return impl_->Publish(values);
}

const std::vector<ModelTensor>& Publisher::model() const { return impl_->model(); }

}  // namespace gradwire
