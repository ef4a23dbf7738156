#include "server/neighbors/topology_keeper.h"

#include <array>

#include "common/rpc/address.h"

namespace gradwire::server {
namespace {

// No exchange can have this name.
constexpr const char* kTopologyEntry = "#topology";
constexpr size_t kMaxAddressBytes = 300;

class KeptTopology : public JobPart {
 public:
  void Set(v1::TopologyInfo topology) {
    const absl::MutexLock lock(mutex_);
    topology_ = std::move(topology);
  }

  void Describe(v1::JobInfo& info) const override {
    const absl::ReaderMutexLock lock(mutex_);
    *info.mutable_topology() = topology_;
  }

 private:
  mutable absl::Mutex mutex_;
  v1::TopologyInfo topology_ ABSL_GUARDED_BY(mutex_);
};

absl::StatusOr<std::unique_ptr<Log>> TopologyLog(Runtime& runtime, const Job& job) {
  return runtime.store->OpenLog(job.generation(), LogKind::kExchange, kTopologyEntry);
}

absl::Status Keep(Job& job, v1::TopologyInfo topology) {
  ABSL_ASSIGN_OR_RETURN(const auto kept, job.FindOrAdd<KeptTopology>("topology", "", [](size_t) {
    return std::make_shared<KeptTopology>();
  }));
  kept->Set(std::move(topology));
  return absl::OkStatus();
}

absl::StatusOr<v1::TopologyInfo> Agree(std::span<const v1::MeetRequest> requests) {
  const v1::TopologyProposal& first = requests[0].topology();
  v1::TopologyInfo topology;
  topology.set_weighted(first.weighted());
  *topology.mutable_edges() = first.edges();
  for (size_t rank = 0; rank < requests.size(); ++rank) {
    const v1::TopologyProposal& own = requests[rank].topology();
    if (own.digest() != first.digest() || own.weighted() != first.weighted()) {
      return Invalid("the ranks disagree on the topology: rank ", rank, " gave another ",
                     own.digest() != first.digest() ? "graph" : "weighted flag", " than rank 0");
    }
    if (!own.address().empty() &&
        (own.address().size() > kMaxAddressBytes || !ParseAddress(own.address()).ok())) {
      return Invalid("rank ", rank, " gave the address ", Quote(own.address()), ", not HOST:PORT");
    }
    topology.add_addresses(own.address());
  }
  return topology;
}

}  // namespace

Rendezvous::Conclude ConcludeTopologies(Runtime& runtime, const std::shared_ptr<Job>& job) {
  return [&runtime,
          job](std::span<const v1::MeetRequest> requests) -> absl::StatusOr<v1::MeetResponse> {
    ABSL_ASSIGN_OR_RETURN(v1::TopologyInfo topology, Agree(requests));
    // A worker shows its token to the neighbours that it connects to.
    const auto direct = std::ranges::find_if_not(topology.addresses(), &std::string::empty);
    if (direct != topology.addresses().end() && !job->membership().roster().holders().empty()) {
      return Refused(
          "sites with tokens of their own reach each other only through the server; give rank ",
          direct - topology.addresses().begin(), " the peer_address \"relay\"");
    }
    if (runtime.store->durable()) {
      const std::string record = topology.SerializeAsString();
      ABSL_ASSIGN_OR_RETURN(const auto log, TopologyLog(runtime, *job));
      ABSL_RETURN_IF_ERROR(InContext("the server cannot store the topology",
                                     log->Replace(std::array<std::string_view, 1>{record})));
    }
    v1::MeetResponse response;
    *response.mutable_peers()->mutable_addresses() = topology.addresses();
    ABSL_RETURN_IF_ERROR(Keep(*job, std::move(topology)));
    return response;
  };
}

absl::Status RecoverTopologies(Runtime& runtime) {
  for (const std::shared_ptr<Job>& job : runtime.jobs.All()) {
    ABSL_ASSIGN_OR_RETURN(const auto log, TopologyLog(runtime, *job));
    ABSL_RETURN_IF_ERROR(log->Read([&](uint64_t /*number*/, Log::Parts parts) {
      v1::TopologyInfo topology;
      if (parts.size() != 1 || !topology.ParseFromString(parts[0])) {
        return Damaged("the topology of job ", Quote(job->name()), " is unreadable");
      }
      return Keep(*job, std::move(topology));
    }));
  }
  return absl::OkStatus();
}

}  // namespace gradwire::server
