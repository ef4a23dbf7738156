// Runs one slice on a shard, and moves it between memory and its logs.
#pragma once

#include <array>
#include <memory>
#include <string>

#include "absl/functional/any_invocable.h"
#include "server/runtime/hosted_part.h"
#include "server/shards/slice.h"

namespace gradwire::server {

// Thread-safe; no call blocks. Each gives its outcome to `answer`, on the slice's strand.
class SliceHost : public HostedPart {
 public:
  template <typename T>
  using Answer = absl::AnyInvocable<void(absl::StatusOr<T>)>;

  // Only the leader's command to install a slice may add one that the store does not have.
  static absl::StatusOr<std::shared_ptr<SliceHost>> Find(const std::shared_ptr<Job>& job,
                                                         const v1::SliceName& name);
  // Reads every stored slice once, so that damage stops the server before it serves.
  static absl::Status Recover(Runtime& runtime);

  SliceHost(Runtime& runtime, std::shared_ptr<Job> job, std::string name);

  // `stream` tells a rank's present upload from one whose stream has been replaced. The answer is
  // empty while more chunks are to come.
  void Stage(const void* stream, v1::Stage stage, v1::UseShardRequest chunk,
             Answer<std::optional<v1::Partial>> answer);
  void Download(v1::Download download, Answer<SharedBytes> answer);
  // `parts` point into `owner`.
  void Obey(stored::v1::Command command, std::vector<std::string_view> parts, SharedBytes owner,
            Answer<std::string> answer);

  static absl::StatusOr<std::shared_ptr<SliceHost>> Add(Runtime& runtime,
                                                        const std::shared_ptr<Job>& job,
                                                        const std::string& name);
  static std::string NameOf(const v1::SliceName& name);

 private:
  bool WantsTicks() const override { return slice_ != nullptr; }
  void OnTick() override;
  absl::StatusOr<bool> Read() override;
  bool InUse(bool attended) const override;
  absl::Status Spill() override { return slice_->ledger().Checkpoint(); }
  void Drop(const absl::Status& status) override;

  absl::StatusOr<SliceContext> OpenLogs();
  // The leader must not take this shard's failure for one of its own disk.
  absl::Status Checked(const absl::Status& status);

  const std::string name_;
  // Used on the strand alone.
  std::array<std::unique_ptr<Log>, 4> logs_;
  std::unique_ptr<Slice> slice_;
  std::map<uint32_t, const void*> uploaders_;
};

}  // namespace gradwire::server
