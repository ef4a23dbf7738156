#include "worker/client/neighbors/neighborhood.h"

#include <array>
#include <cfloat>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "common/base/sha256.h"
#include "common/compression/update.h"
#include "proto/convert.h"

namespace gradwire::client {
namespace {

using topology::Graph;
using topology::Mixing;

void ListEdges(const Graph& graph, v1::TopologyProposal& proposal) {
  constexpr int64_t kMaxKeptEdges = 16'384;
  if (std::ranges::count_if(graph.weights(), [](double w) { return w > 0; }) > kMaxKeptEdges)
    return;
  for (int sender = 0; sender < graph.size(); ++sender) {
    for (int receiver = 0; receiver < graph.size(); ++receiver) {
      if (graph.weight(sender, receiver) == 0) continue;
      v1::TopologyEdge& edge = *proposal.add_edges();
      edge.set_sender(static_cast<uint32_t>(sender));
      edge.set_receiver(static_cast<uint32_t>(receiver));
      edge.set_weight(graph.weight(sender, receiver));
    }
  }
}

v1::Letter LetterFor(DType dtype, std::span<const int64_t> shape) {
  v1::Letter letter;
  letter.set_dtype(ToProto(dtype));
  letter.mutable_shape()->Assign(shape.begin(), shape.end());
  return letter;
}

absl::Status CheckMatches(const PeerMessage& mine, const PeerMessage& theirs, int rank) {
  const v1::Letter& own = mine.letter;
  const v1::Letter& other = theirs.letter;
  if (!other.failure().empty()) {
    return Refused("rank ", rank, " gave no values: ", PlainLine(other.failure()));
  }
  if (other.dtype() != own.dtype() || !std::ranges::equal(other.shape(), own.shape())) {
    const auto describe = [](const v1::Letter& letter) {
      return absl::StrCat(DTypeName(FromProto(letter.dtype()).value_or(DType::kInt64)), " [",
                          absl::StrJoin(letter.shape(), ", "), "]");
    };
    return Invalid("rank ", rank, " sent ", describe(other), ", and this rank ", describe(own));
  }
  if (other.has_mixer_checksum() != own.has_mixer_checksum() ||
      other.mixer_checksum() != own.mixer_checksum()) {
    return Invalid("rank ", rank, " mixes with another compressor, rate or start than this rank");
  }
  if (!own.has_mixer_checksum() && theirs.payload->size() != mine.payload->size()) {
    return Damaged("rank ", rank, " sent a payload of the wrong length");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Neighborhood::Alone(absl::FunctionRef<absl::Status()> work)
    ABSL_NO_THREAD_SAFETY_ANALYSIS {
  ABSL_RETURN_IF_ERROR(session_.Check());
  if (!calling_.try_lock()) return Refused("another thread's neighbour exchange is unfinished");
  const absl::Cleanup unlock = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { calling_.unlock(); };
  ABSL_RETURN_IF_ERROR(session_.Check());
  absl::Status status = work();
  if (!session_.Check().ok()) peers_.reset();
  return status;
}

std::optional<Neighborhood::Chosen> Neighborhood::chosen() const {
  const absl::ReaderMutexLock lock(mutex_);
  return chosen_;
}

absl::Status Neighborhood::Meet(const Chosen& proposal) {
  if (!peers_) {
    auto peers = PeerExchange::Open(session_);
    if (!peers.ok()) return meeting_.Fail(peers.status());
    peers_ = *std::move(peers);
  }
  v1::MeetRequest request;
  v1::TopologyProposal& topology = *request.mutable_topology();
  const Sha256Digest digest = Sha256(std::array{View(proposal.graph.weights()).bytes()});
  topology.mutable_digest()->assign(digest.begin(), digest.end());
  topology.set_weighted(proposal.weighted);
  topology.set_address(peers_->address());
  if (session_.join().rank() == 0) ListEdges(proposal.graph, topology);
  ABSL_ASSIGN_OR_RETURN(const v1::MeetResponse response, meeting_.Attend(std::move(request)));
  const auto& addresses = response.peers().addresses();
  if (addresses.size() != proposal.graph.size()) return Damaged("the server left out addresses");
  peers_->StartEpoch(response.number(), {addresses.begin(), addresses.end()});
  met_ = true;
  return absl::OkStatus();
}

absl::Status Neighborhood::SetTopology(const Graph& graph, bool weighted) {
  const uint32_t world_size = session_.join().policy().world_size();
  if (std::cmp_not_equal(graph.size(), world_size)) {
    return Invalid("the graph has ", graph.size(), " ranks, and the job has ", world_size);
  }
  return Alone([&]() -> absl::Status {
    if (peers_ && peers_->unfinished()) {
      return Refused("the topology cannot change while a neighbour exchange is unfinished");
    }
    Chosen proposal = {graph, weighted};
    ABSL_RETURN_IF_ERROR(Meet(proposal));
    const absl::MutexLock lock(mutex_);
    chosen_ = std::move(proposal);
    return absl::OkStatus();
  });
}

absl::StatusOr<Mixing> Neighborhood::UsualMixing(bool always_weighted) const {
  ABSL_RETURN_IF_ERROR(session_.Check());
  const auto rank = static_cast<int>(session_.join().rank());
  {
    const absl::ReaderMutexLock lock(mutex_);
    if (chosen_) return chosen_->graph.MixingOf(rank, always_weighted || chosen_->weighted);
  }
  ABSL_ASSIGN_OR_RETURN(
      const Graph graph,
      Graph::Exponential(static_cast<int>(session_.join().policy().world_size())));
  return graph.MixingOf(rank, true);
}

absl::Status Neighborhood::Step(v1::Letter letter,
                                absl::FunctionRef<absl::StatusOr<std::string>()> encode,
                                const Mixing& mixing, Finish finish) {
  if (!met_) {
    const auto world_size = static_cast<int>(session_.join().policy().world_size());
    ABSL_ASSIGN_OR_RETURN(const Graph usual, Graph::Exponential(world_size));
    ABSL_RETURN_IF_ERROR(Meet({usual, false}));
  }
  Meter& meter = session_.meter();
  const CallScope call = session_.EnterCall();
  const absl::Time start = SteadyNow();
  absl::StatusOr<std::string> payload = encode();
  const absl::Status encoded = payload.status();
  // The neighbours are waiting, and should hear why there are no values.
  if (!encoded.ok()) letter.set_failure(PlainLine(encoded.message()));
  const PeerMessage mine = {std::move(letter), Share(std::move(payload).value_or(""))};
  const absl::Time swap_start = SteadyNow();
  const absl::StatusOr<std::vector<PeerMessage>> received = peers_->Swap(mine, mixing);
  const double wait_seconds = SecondsSince(swap_start);
  meter.CountWait(wait_seconds);
  if (received.ok()) ++swaps_;
  ABSL_RETURN_IF_ERROR(encoded);
  ABSL_RETURN_IF_ERROR(received.status());

  std::vector<std::string_view> payloads;
  for (size_t i = 0; i < received->size(); ++i) {
    ABSL_RETURN_IF_ERROR(CheckMatches(mine, (*received)[i], mixing.sources[i].rank));
    payloads.emplace_back(*(*received)[i].payload);
  }
  ABSL_ASSIGN_OR_RETURN(const double distance, finish(*mine.payload, payloads));
  meter.Measure(v1::MEASURE_CONSENSUS_DISTANCE, distance);
  const auto& shape = mine.letter.shape();
  meter.Update([&](Stats& stats) {
    ++stats.neighbor_averages;
    stats.neighbor_dense_bytes += sizeof(float) * mixing.destinations.size() *
                                  TensorSpec{"", {shape.begin(), shape.end()}}.size();
    stats.codec_seconds += SecondsSince(start) - wait_seconds;
  });
  return absl::OkStatus();
}

absl::Status Neighborhood::Average(MutableTensorView values, std::span<const int64_t> shape,
                                   const Mixing& mixing) {
  ABSL_RETURN_IF_ERROR(
      topology::CheckMixing(mixing, static_cast<int>(session_.join().rank()),
                            static_cast<int>(session_.join().policy().world_size())));
  if (!IsFloat(values.dtype)) return Invalid("an average takes floating-point values");
  ABSL_RETURN_IF_ERROR(ValidateShape(shape));
  ABSL_RETURN_IF_ERROR(CheckFits({"values", {shape.begin(), shape.end()}, values.dtype}, values));
  const auto encode = [&]() -> absl::StatusOr<std::string> {
    ABSL_RETURN_IF_ERROR(Update{values}.Check(DBL_MAX));
    return std::string(TensorView(values).bytes());
  };
  const auto finish = [&](std::string_view /*sent*/,
                          std::span<const std::string_view> payloads) -> absl::StatusOr<double> {
    std::vector<TensorView> views;
    for (std::string_view payload : payloads) views.push_back(View(payload, values.dtype));
    return topology::Mix(mixing, views, values);
  };
  return Alone([&] { return Step(LetterFor(values.dtype, shape), encode, mixing, finish); });
}

absl::Status Neighborhood::AverageCompressed(topology::Replicas& replicas,
                                             MutableTensorView values) {
  v1::Letter letter = LetterFor(replicas.spec().dtype, replicas.spec().shape);
  letter.set_mixer_checksum(replicas.checksum());
  return Alone([&] {
    return Step(
        letter, [&] { return replicas.Encode(values); }, replicas.mixing(),
        [&](auto sent, auto payloads) { return replicas.Absorb(sent, payloads, values); });
  });
}

absl::StatusOr<std::vector<double>> Neighborhood::Diffuse(
    const topology::DiffusionOptions& options, const topology::GradientFunction& gradient,
    MutableTensorView weights) {
  ABSL_RETURN_IF_ERROR(session_.Check());
  const auto world_size = static_cast<int>(session_.join().policy().world_size());
  const std::optional<Chosen> set = chosen();
  const bool exact = options.method == topology::DiffusionMethod::kExactDiffusion;
  ABSL_ASSIGN_OR_RETURN(const Graph graph, set     ? absl::StatusOr<Graph>(set->graph)
                                           : exact ? Graph::SymmetricExponential(world_size)
                                                   : Graph::Exponential(world_size));
  ABSL_RETURN_IF_ERROR(topology::CheckSuits(options, graph));
  ABSL_RETURN_IF_ERROR(Alone([&] { return met_ ? absl::OkStatus() : Meet({graph, true}); }));
  const Mixing mixing = graph.MixingOf(static_cast<int>(session_.join().rank()), true);
  const auto mix = [&](MutableTensorView values) {
    if (session_.options().interrupted && session_.options().interrupted()) {
      return absl::CancelledError("interrupted");
    }
    return Average(values, std::array{static_cast<int64_t>(values.size)}, mixing);
  };
  return topology::Diffuse(options, gradient, mix, weights);
}

void Neighborhood::Flush() {
  Alone([this] {
    if (peers_) peers_->Flush();
    return absl::OkStatus();
  }).IgnoreError();
}

// It must not wait: a signal handler may be closing the group from within a call.
void Neighborhood::Shut() {
  if (!calling_.try_lock()) return;
  peers_.reset();
  calling_.unlock();
}

}  // namespace gradwire::client
