#include "server/shards/job_mirror.h"

#include <atomic>
#include <utility>

#include "absl/status/status_macros.h"
#include "common/base/clock.h"
#include "google/protobuf/util/message_differencer.h"
#include "server/shards/command_format.h"
#include "server/shards/leader_links.h"

namespace gradwire::server {
namespace {

stored::v1::MirrorJob CopyOf(Runtime& runtime, const Job& job) {
  stored::v1::MirrorJob copy;
  *copy.mutable_job() = job.record();
  *copy.mutable_identities() = runtime.identities.HashesOf(job.name());
  return copy;
}

absl::Status SendCopy(Runtime& runtime, Job& job, const std::vector<std::string>& servers,
                      const stored::v1::MirrorJob& copy) {
  std::vector<std::string> commands(servers.size());
  for (size_t shard = 1; shard < servers.size(); ++shard) {
    stored::v1::Command command;
    *command.mutable_mirror() = copy;
    stored::v1::Job& record = *command.mutable_mirror()->mutable_job();
    record.mutable_shards()->Assign(servers.begin(), servers.end());
    record.set_shard(static_cast<uint32_t>(shard));
    commands[shard] = Pack(command);
  }
  return servers.size() > 1 ? LinkToShards(runtime, job, servers)(std::move(commands)).status()
                            : absl::OkStatus();
}

class Mirrors : public JobPart, public std::enable_shared_from_this<Mirrors> {
 public:
  Mirrors(Runtime& runtime, std::shared_ptr<Job> job)
      : runtime_(runtime),
        job_(std::move(job)),
        strand_(std::make_shared<Strand>(runtime.shard_executor)) {}

  void Update(std::function<void(const absl::Status&)> done) {
    ++queued_;
    strand_->Post([self = shared_from_this(), done = std::move(done)] {
      const absl::Status status = self->Send();
      self->failed_ = !status.ok();
      --self->queued_;
      if (done) done(status);
    });
  }

  void Tick(bool /*idle*/) override {
    if (!failed_ || queued_ > 0 || SteadyNow() < next_try_) return;
    next_try_ = SteadyNow() + absl::Seconds(2);
    Update(nullptr);
  }

 private:
  absl::Status Send() {
    ABSL_RETURN_IF_ERROR(job_->closed());
    const stored::v1::MirrorJob copy = CopyOf(runtime_, *job_);
    if (!failed_ && google::protobuf::util::MessageDifferencer::Equals(copy, sent_))
      return absl::OkStatus();
    sent_ = copy;
    return SendCopy(runtime_, *job_, job_->shards(), copy);
  }

  Runtime& runtime_;
  const std::shared_ptr<Job> job_;
  const std::shared_ptr<Strand> strand_;
  stored::v1::MirrorJob sent_;
  std::atomic<bool> failed_ = false;
  std::atomic<int> queued_ = 0;
  absl::Time next_try_ = absl::InfinitePast();  // Used by Tick alone.
};

}  // namespace

void Mirror(Runtime& runtime, const std::shared_ptr<Job>& job,
            std::function<void(const absl::Status&)> done) {
  if (job->shards().empty() || job->is_copy()) return done ? done(absl::OkStatus()) : void();
  const auto mirrors = job->FindOrAdd<Mirrors>(
      "mirrors", "", [&](size_t) { return std::make_shared<Mirrors>(runtime, job); });
  if (mirrors.ok()) return (*mirrors)->Update(std::move(done));
  if (done) done(mirrors.status());
}

absl::Status MirrorTo(Runtime& runtime, Job& job, const std::vector<std::string>& servers) {
  return SendCopy(runtime, job, servers, CopyOf(runtime, job));
}

absl::Status RemoveCopies(Runtime& runtime, Job& job, const std::vector<std::string>& servers,
                          const std::vector<std::string>& moved_to) {
  stored::v1::MirrorJob removal = CopyOf(runtime, job);
  removal.set_remove(true);
  removal.mutable_moved_to()->Assign(moved_to.begin(), moved_to.end());
  return SendCopy(runtime, job, servers, removal);
}

absl::Status DeleteCopy(Runtime& runtime, const std::string& job) {
  ABSL_RETURN_IF_ERROR(runtime.jobs.Delete(job));
  ABSL_RETURN_IF_ERROR(runtime.identities.ReplaceOf(job, {}));
  runtime.streams.EndRevoked();
  return absl::OkStatus();
}

absl::Status AdoptMirror(Runtime& runtime, const stored::v1::MirrorJob& mirror) {
  const stored::v1::Job& record = mirror.job();
  if (mirror.remove()) {
    const auto job = runtime.jobs.Find(record.name(), record.generation());
    const bool stays =
        !job.ok() || !(*job)->is_copy() || std::ranges::equal((*job)->shards(), mirror.moved_to());
    return stays ? absl::OkStatus() : DeleteCopy(runtime, record.name());
  }
  absl::Status adopted = runtime.jobs.AdoptCopy(record);
  // A full disk must not keep a revoked token alive.
  if (!adopted.ok() && !absl::IsInternal(adopted)) return adopted;
  ABSL_RETURN_IF_ERROR(runtime.identities.ReplaceOf(record.name(), mirror.identities()));
  runtime.streams.EndRevoked();
  return adopted;
}

}  // namespace gradwire::server
