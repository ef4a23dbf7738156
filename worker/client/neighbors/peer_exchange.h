// Swapping one letter a step with other ranks, directly or through the server.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gradwire/topology.h"
#include "worker/client/neighbors/peer_port.h"
#include "worker/client/neighbors/peer_streams.h"

namespace gradwire::client {

// Not thread-safe.
class PeerExchange {
 public:
  // `session` must outlive it.
  static absl::StatusOr<std::unique_ptr<PeerExchange>> Open(Session& session);
  ~PeerExchange();

  // Empty if this worker receives through the server.
  std::string address() const { return port_ ? port_->address() : ""; }
  // Starts counting steps anew, with these addresses by rank.
  void StartEpoch(uint64_t epoch, std::vector<std::string> addresses);

  // Sends `mine` to the destinations, and returns one message for each source. After an error the
  // step is unfinished, and a call with the same letter and ranks goes on with it.
  absl::StatusOr<std::vector<PeerMessage>> Swap(PeerMessage mine, const topology::Mixing& mixing);
  bool unfinished() const { return step_.has_value(); }

  // Waits until the ranks that are still there have this worker's last letters.
  void Flush();

 private:
  struct Step {
    PeerMessage mine;
    topology::Mixing mixing;
    size_t posted = 0;
    std::vector<PeerMessage> received = {};
  };

  explicit PeerExchange(Session& session) : session_(session) {}

  absl::StatusOr<PeerSender*> SenderTo(int rank);
  absl::StatusOr<PeerMessage> Receive(int rank, Deadline& deadline);
  // Waits until `arrived(slice)`, for as long as bytes move or the deadline lasts.
  absl::Status Await(int rank, Deadline& deadline, absl::FunctionRef<bool(absl::Duration)> arrived);
  absl::Status TimedOut(int rank) const;

  Session& session_;
  Mailbox mailbox_;
  std::unique_ptr<PeerPort> port_;
  std::map<int, PeerSender> senders_;
  std::map<int, RelayReceiver> relay_receivers_;
  std::vector<std::string> addresses_;
  Stamp stamp_;  // Of the last step begun.
  std::optional<Step> step_;
};

}  // namespace gradwire::client
