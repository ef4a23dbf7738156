#include "server/exchange/streams.h"

#include <algorithm>
#include <utility>

namespace gradwire::server {

void Stream::Send(Reply reply) {
  if (!reply.message.bytes().empty()) {
    reply.message.head.set_digest(reply.digest);
    ResumeFrom(partial, reply.message);
  }
  peer->Send(std::move(reply));
}

Stream* Streams::Find(const Peer* peer) {
  const auto found = streams_.find(peer);
  return found != streams_.end() ? &found->second : nullptr;
}

void Streams::Add(Stream stream) {
  const Peer* const peer = stream.peer.get();
  Stream& added = streams_[peer] = std::move(stream);
  if (!added.rank) return;
  by_rank_.resize(std::max<size_t>(by_rank_.size(), *added.rank + 1));
  by_rank_[*added.rank] = &added;
  detached_.erase(*added.rank);
}

void Streams::Detach(const Peer* peer, absl::Time now) {
  const Stream* const stream = Find(peer);
  if (stream == nullptr) return;
  on_detach_(*stream);
  if (stream->rank) {
    by_rank_[*stream->rank] = nullptr;
    uploads_.Interrupt(*stream->rank);
    detached_[*stream->rank] = now;
  }
  ready_ -= stream->ready ? 1 : 0;
  streams_.erase(peer);
}

void Streams::Dismiss(Stream& stream, const absl::Status& status, absl::Time now) {
  stream.peer->Fail(status);
  Detach(stream.peer.get(), now);
}

void Streams::FailAll(const absl::Status& status) {
  while (!streams_.empty()) Dismiss(streams_.begin()->second, status, absl::InfinitePast());
}

void Streams::NoteReady(Stream& stream) {
  stream.ready = true;
  ++ready_;
}

void Streams::AnswerReady(bool skip) {
  if (std::exchange(ready_, 0) == 0) return;
  for (Stream& stream : all()) {
    if (!std::exchange(stream.ready, false)) continue;
    Reply reply;
    reply.message.head.mutable_proceed()->set_skip(skip);
    stream.Send(std::move(reply));
  }
}

bool Streams::HasBrokenUpload(absl::Time since) const {
  return std::ranges::any_of(detached_, [&](const auto& detached) {
    return uploads_.of(detached.first).received_bytes() > 0 && detached.second > since;
  });
}

void Streams::ForgetBrokenUploads(absl::Time before) {
  std::erase_if(detached_, [&](const auto& detached) {
    if (detached.second < before) uploads_.Forget(detached.first);
    return detached.second < before;
  });
}

}  // namespace gradwire::server
