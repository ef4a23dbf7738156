// Keeps the runs of one exchange: gives them the time, stores their record and their extras, and
// has the hosts of those that have ended shrink.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "server/exchange/runs.h"
#include "server/runtime/hosted_part.h"

namespace gradwire::server {

enum class IfMissing : uint8_t { kAdd, kRefuse };

absl::Status NoSuchExchange(const Job& job, const std::string& name);

// Thread-safe; no call but Recover blocks.
class RunKeeper : public HostedPart {
 public:
  template <typename T>
  using Answer = absl::AnyInvocable<void(absl::StatusOr<T>)>;

  static absl::StatusOr<std::shared_ptr<RunKeeper>> Find(Runtime& runtime,
                                                         const std::shared_ptr<Job>& job,
                                                         const std::string& name,
                                                         IfMissing if_missing);
  static std::vector<std::shared_ptr<RunKeeper>> All(const Job& job);
  // Reads the records that are among a job's logs.
  static absl::Status Recover(Runtime& runtime, const std::shared_ptr<Job>& job,
                              std::span<const std::string> logs);

  RunKeeper(Runtime& runtime, const std::shared_ptr<Job>& job, std::string name);

  const std::string& name() const { return name_; }
  Runs& runs() { return runs_; }

  void Enter(v1::EnterRequest request, Answer<v1::EnterResponse> answer);
  // These two may block.
  absl::Status StoreExtras(uint32_t run, std::string_view extras);
  absl::StatusOr<std::string> ReadExtras(uint32_t run);
  // Follows the erasing of a run's ledger. It may block.
  absl::Status Forget(uint32_t run);
  // Runs `task` where it may block.
  using HostedPart::Post;

  void Describe(v1::JobInfo& info) const override;

 private:
  bool WantsTicks() const override { return true; }
  void OnTick() override;
  void OnClose(const absl::Status& status) override;

  absl::StatusOr<std::unique_ptr<Log>> OpenLog(const std::string& name);
  absl::Status Save();
  void TellHosts();

  const std::string name_;
  const std::weak_ptr<Job> shared_job_;
  mutable Runs runs_;
  absl::Time next_refresh_ = absl::InfinitePast();
  absl::Time next_try_ = absl::InfinitePast();  // After a failure of the disk or a shard.
};

}  // namespace gradwire::server
