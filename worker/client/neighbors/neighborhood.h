// A group's topology, and the averages over it. Group's header has the contracts.
#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "common/topology/mixing.h"
#include "gradwire/topology.h"
#include "worker/client/neighbors/peer_exchange.h"
#include "worker/client/session/meeting.h"

namespace gradwire::client {

// Thread-safe: a call made while another is in progress is refused.
class Neighborhood {
 public:
  // `session` must outlive it.
  explicit Neighborhood(Session& session)
      : session_(session), meeting_(session, v1::TOPIC_TOPOLOGY) {}

  absl::Status SetTopology(const topology::Graph& graph, bool weighted);
  // The one that was set, or else the default.
  absl::StatusOr<topology::Mixing> UsualMixing(bool always_weighted = false) const;

  absl::Status Average(MutableTensorView values, std::span<const int64_t> shape,
                       const topology::Mixing& mixing);
  absl::Status AverageCompressed(topology::Replicas& replicas, MutableTensorView values);
  absl::StatusOr<std::vector<double>> Diffuse(const topology::DiffusionOptions& options,
                                              const topology::GradientFunction& gradient,
                                              MutableTensorView weights);

  // How many times letters were swapped in full, whatever came of them.
  uint64_t swaps() const { return swaps_; }

  // Waits for the last letters to arrive, unless a call is in progress.
  void Flush();
  // Ends the threads and the port, now or with the call in progress. Requires a closed session.
  void Shut();

 private:
  struct Chosen {
    topology::Graph graph;
    bool weighted;
  };
  using Finish = absl::FunctionRef<absl::StatusOr<double>(
      std::string_view sent, std::span<const std::string_view> received)>;

  // Runs `work` unless another call is in progress.
  absl::Status Alone(absl::FunctionRef<absl::Status()> work);
  std::optional<Chosen> chosen() const;
  // These two run within Alone.
  absl::Status Meet(const Chosen& proposal);
  // `finish` gets the payloads, and returns the distance from the neighbours' average.
  absl::Status Step(v1::Letter letter, absl::FunctionRef<absl::StatusOr<std::string>()> encode,
                    const topology::Mixing& mixing, Finish finish);

  Session& session_;
  absl::Mutex calling_;  // Guards the next three.
  Meeting meeting_;
  std::unique_ptr<PeerExchange> peers_;
  bool met_ = false;
  std::atomic<uint64_t> swaps_ = 0;

  mutable absl::Mutex mutex_;
  std::optional<Chosen> chosen_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::client
