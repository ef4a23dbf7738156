// Runs one exchange of a job: gives its coordinator a strand and the time, and moves its state
// between memory and the store.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "server/exchange/coordinator.h"
#include "server/runtime/runtime.h"

namespace gradwire::server {

// Thread-safe; no call but Recover blocks.
class ExchangeHost : public JobPart, public std::enable_shared_from_this<ExchangeHost> {
 public:
  enum class IfMissing : uint8_t { kAdd, kRefuse };

  static absl::StatusOr<std::shared_ptr<ExchangeHost>> Find(Runtime& runtime,
                                                            const std::shared_ptr<Job>& job,
                                                            const std::string& name,
                                                            IfMissing if_missing);
  // Reads every stored exchange once, so that damage stops the server before it serves.
  static absl::Status Recover(Runtime& runtime);

  ExchangeHost(Runtime& runtime, std::shared_ptr<Job> job, std::string name);

  // `spec` is the Open's, and empty for an observer. `done` runs when the request has been handled.
  void Open(std::shared_ptr<Peer> peer, v1::Open open, std::optional<ExchangeSpec> spec, Task done);
  void Handle(const Peer* peer, Request request, Task done);
  void Detach(std::shared_ptr<Peer> peer);

  void Tick(bool idle) override;
  void Close(const absl::Status& status) override;
  void Describe(v1::JobInfo& info) const override;

 private:
  // These run on the strand.
  absl::Status Load(const std::optional<ExchangeSpec>& spec);
  absl::Status Admit(const std::optional<ExchangeSpec>& spec);
  void OnTick(bool idle);
  void CheckStored(const absl::Status& status);
  void Unload();
  void Publish();

  Runtime& runtime_;
  const std::shared_ptr<Job> job_;
  const std::string name_;
  const std::shared_ptr<Strand> strand_;
  std::atomic<bool> wants_tick_ = false;

  // Used on the strand alone.
  std::unique_ptr<Coordinator> coordinator_;
  absl::Time next_spill_ = absl::InfinitePast();

  mutable absl::Mutex mutex_;
  v1::ExchangeInfo info_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::server
