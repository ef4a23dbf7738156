// The shards of a simulated exchange. Any of them may be killed before or after any command, and
// then starts again from its logs.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <vector>

#include "common/base/random.h"
#include "server/shards/command_format.h"
#include "server/shards/slice.h"

namespace gradwire::simulation {

class SimulatedShards {
 public:
  using NewLog = std::function<std::unique_ptr<server::Log>()>;

  SimulatedShards(size_t count, const NewLog& new_log, uint64_t ring_bytes, uint64_t seed)
      : ring_bytes_(ring_bytes), random_(seed, 2), shards_(count) {
    for (Shard& shard : shards_) {
      for (auto& log : shard.logs) log = new_log();
      placement_.add_servers(absl::StrCat("shard:", placement_.servers_size()));
    }
  }

  const stored::v1::Placement& placement() const { return placement_; }
  uint64_t kills() const { return kills_; }
  void StartKilling() { killing_ = true; }
  void KillOne() { Kill(shards_[random_.Below(shards_.size())]); }

  // The others may or may not have obeyed by the time that one has failed.
  absl::StatusOr<std::vector<SharedBytes>> Command(const std::vector<std::string>& commands) {
    std::vector<SharedBytes> reports;
    absl::Status failure;
    for (size_t i = 0; i < shards_.size(); ++i) {
      if (!failure.ok() && random_.Below(2) == 0) continue;
      const absl::StatusOr<std::string> report = Obey(shards_[i], commands[i]);
      failure.Update(report.status());
      reports.push_back(Share(report.value_or("")));
    }
    ABSL_RETURN_IF_ERROR(failure);
    return reports;
  }

  absl::StatusOr<std::vector<Whole<v1::UseShardResponse>>> Use(
      std::vector<Whole<v1::UseShardRequest>> requests) {
    std::vector<Whole<v1::UseShardResponse>> responses(requests.size());
    for (size_t i = 0; i < requests.size(); ++i) {
      const v1::UseShardRequest head = requests[i].head;
      ABSL_RETURN_IF_ERROR(MaybeKill(shards_[i]));
      server::Slice& slice = SliceOf(shards_[i]);
      if (head.has_download()) {
        ABSL_ASSIGN_OR_RETURN(responses[i].payload,
                              slice.Download(head.download(), absl::UnixEpoch()));
        responses[i].head.set_digest(Crc32c(responses[i].bytes()));
        continue;
      }
      for (Splitter chunks(std::move(requests[i])); !chunks.done();)
        ABSL_RETURN_IF_ERROR(
            slice.Stage(head.stage(), chunks.Next(ChunkSizer::kLeastBytes)).status());
    }
    return responses;
  }

 private:
  struct Shard {
    std::array<std::unique_ptr<server::Log>, 4> logs;
    std::unique_ptr<server::Slice> slice;
  };

  server::SliceContext ContextOf(Shard& shard) {
    return {{*shard.logs[0], memory_, metrics_, ring_bytes_, 1, shard.logs[3].get()},
            *shard.logs[1],
            *shard.logs[2]};
  }

  server::Slice& SliceOf(Shard& shard) {
    if (!shard.slice) shard.slice = server::Slice::Load(ContextOf(shard)).value();
    return *shard.slice;
  }

  void Kill(Shard& shard) {
    shard.slice.reset();
    ++kills_;
  }

  absl::Status MaybeKill(Shard& shard) {
    if (!killing_ || random_.Below(120) > 0) return absl::OkStatus();
    Kill(shard);
    return absl::UnavailableError("killed");
  }

  absl::StatusOr<std::string> Obey(Shard& shard, const std::string& packed) {
    stored::v1::Command command;
    const std::vector<std::string_view> parts = server::Unpack(packed, command).value();
    if (command.has_install()) {
      CHECK_OK(server::Slice::Install(ContextOf(shard), command.install(), parts));
      return server::Pack(stored::v1::Report());
    }
    ABSL_RETURN_IF_ERROR(MaybeKill(shard));
    absl::StatusOr<std::string> report = SliceOf(shard).Obey(command, parts, absl::UnixEpoch());
    ABSL_RETURN_IF_ERROR(MaybeKill(shard));
    return report;
  }

  const uint64_t ring_bytes_;
  SeededRandom random_;
  server::MemoryBudget memory_{1 << 30};
  server::JobMetrics metrics_{"simulated"};
  stored::v1::Placement placement_;
  std::vector<Shard> shards_;
  bool killing_ = false;
  uint64_t kills_ = 0;
};

}  // namespace gradwire::simulation
