// The streams that are open to an exchange, and what the ranks are sending on them.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <ranges>
#include <vector>

#include "server/exchange/catch_up.h"
#include "server/exchange/uploads.h"

namespace gradwire::server {

struct Stream {
  std::shared_ptr<Peer> peer;
  std::optional<uint32_t> rank;  // Empty for an observer.
  uint64_t incarnation = 0;
  uint64_t attempt = 0;
  uint64_t fingerprint = 0;
  float weights_norm = 0;
  v1::Partial partial = {};
  // The request that waits for its answer, unless that is a push.
  std::optional<v1::Fetch> fetch = std::nullopt;
  bool ready = false;
  absl::Time fetched_time = absl::InfinitePast();
  // Of its Waiting messages: how often, and the time and the version as of the last.
  absl::Duration waiting_interval = absl::InfiniteDuration();
  absl::Time told_time = absl::InfinitePast();
  uint64_t told_version = 0;

  void Send(Reply reply);
  CatchUp::Reader reader() const { return {!rank, rank ? *rank : incarnation}; }
};

// Not thread-safe.
class Streams {
 public:
  // `on_detach` hears of a stream just before it is forgotten.
  Streams(Uploads uploads, std::function<void(const Stream&)> on_detach)
      : uploads_(std::move(uploads)), on_detach_(std::move(on_detach)) {}

  auto all() { return std::views::values(streams_); }
  auto all() const { return std::views::values(streams_); }
  bool empty() const { return streams_.empty(); }
  // Null if there is none.
  Stream* Find(const Peer* peer);
  Stream* OfRank(uint32_t rank) const { return rank < by_rank_.size() ? by_rank_[rank] : nullptr; }

  // Requires that its rank has none.
  void Add(Stream stream);
  // The bytes of an upload are kept, for a worker that comes back and names them.
  void Detach(const Peer* peer, absl::Time now);
  void Dismiss(Stream& stream, const absl::Status& status, absl::Time now);
  void FailAll(const absl::Status& status);

  // Those whose Ready waits for its answer.
  size_t ready() const { return ready_; }
  void NoteReady(Stream& stream);
  void AnswerReady(bool skip);

  Uploads& uploads() { return uploads_; }
  const Uploads& uploads() const { return uploads_; }
  // Whether a rank without a stream has left part of an upload behind since then.
  bool HasBrokenUpload(absl::Time since) const;
  // Forgets the uploads of the ranks that have had no stream since before then.
  void ForgetBrokenUploads(absl::Time before);

 private:
  Uploads uploads_;
  const std::function<void(const Stream&)> on_detach_;
  std::map<const Peer*, Stream> streams_;
  std::vector<Stream*> by_rank_;
  std::map<uint32_t, absl::Time> detached_;  // Ranks that have lost their stream, and when.
  size_t ready_ = 0;
};

}  // namespace gradwire::server
