#include "server/shards/leader_links.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "common/rpc/shard_calls.h"

namespace gradwire::server {
namespace {

struct Links {
  absl::StatusOr<std::vector<SharedBytes>> Call(std::vector<std::string> commands) {
    if (!calls) {
      ABSL_ASSIGN_OR_RETURN(const Endpoint endpoint,
                            Endpoint::Create(servers[0], runtime.shard_credentials.Get()));
      calls = std::make_unique<ShardCalls>(endpoint, servers, runtime.lease);
    }
    std::vector<Whole<v1::UseShardRequest>> requests(commands.size());
    for (size_t shard = 0; shard < commands.size(); ++shard) {
      if (commands[shard].empty()) continue;
      requests[shard].payload = Share(std::move(commands[shard]));
      requests[shard].head.mutable_from_leader();
      *requests[shard].head.mutable_slice() = name;
    }
    calls->Begin(std::move(requests), runtime.limits.max_memory_bytes);
    std::optional<absl::StatusOr<ShardCalls::Responses>> responses;
    while (!responses && !runtime.stopping) responses = calls->Await(absl::Milliseconds(100));
    size_t bytes = 0;
    for (const ChunkCount& count : calls->TakeCounts()) bytes += count.bytes;
    job.metrics().CountBetweenShards(bytes);
    if (!responses || !responses->ok()) {
      // The next call reads the credentials again.
      calls.reset();
      return responses ? Explained(responses->status())
                       : absl::UnavailableError("the server is shutting down");
    }
    std::vector<SharedBytes> reports;
    for (const Whole<v1::UseShardResponse>& response : **responses)
      reports.push_back(response.payload ? response.payload : Share(""));
    return reports;
  }

  // For a worker, which would take some codes for its own fault, or for the leader's disk.
  static absl::Status Explained(const absl::Status& status) {
    if (absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status))
      return Refused(
          "all shards of a job need the same --token-file, and the leader's is refused by ",
          status.message());
    return absl::IsInternal(status) || absl::IsNotFound(status) ? Refused(status.message())
                                                                : status;
  }

  Runtime& runtime;
  Job& job;
  std::vector<std::string> servers;
  v1::SliceName name = {};
  std::unique_ptr<ShardCalls> calls = nullptr;
};

}  // namespace

CallShards LinkToShards(Runtime& runtime, Job& job, std::vector<std::string> servers,
                        const std::string& exchange, uint32_t placement) {
  const auto links = std::make_shared<Links>(Links{runtime, job, std::move(servers)});
  links->name.set_job(job.name());
  links->name.set_generation(job.generation());
  links->name.set_exchange(exchange);
  links->name.set_placement(placement);
  return [links](std::vector<std::string> commands) { return links->Call(std::move(commands)); };
}

}  // namespace gradwire::server
