// A worker's hold on its rank: joins the job, then sends heartbeats from a thread of its own and
// rejoins whenever the connection breaks. A Group and its exchanges share one.
#pragma once

#include <sys/types.h>

#include <memory>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/rpc/rpc_stream.h"
#include "gradwire/v1/jobs.pb.h"
#include "worker/client/session/meter.h"

namespace gradwire::client {

// Thread-safe.
class Session {
 public:
  static absl::StatusOr<std::shared_ptr<Session>> Connect(const GroupOptions& options);
  ~Session() { Close(); }

  // Leaves the job, and ends every wait.
  void Close();

  // An error once the session is closed or dismissed, and in a forked child.
  absl::Status Check() const;
  // gRPC's threads do not survive a fork, so a child must neither use nor destroy their objects.
  bool forked() const;

  // For one call by the user.
  Deadline NewDeadline(absl::Duration beyond_timeout = absl::ZeroDuration()) const;
  // Runs `attempt` until it succeeds or fails for good, and `disconnect` after each failure.
  absl::Status Retry(absl::Duration beyond_timeout,
                     absl::FunctionRef<absl::Status(Deadline&)> attempt,
                     absl::FunctionRef<void()> disconnect) const;
  // The error for a wait that ran out while reconnecting after `last_error`.
  absl::Status Unreachable(const absl::Status& last_error) const;

  const GroupOptions& options() const { return options_; }
  const Endpoint& endpoint() const { return endpoint_; }
  // With the rank and the generation that the server gave.
  const v1::Join& join() const { return join_; }
  const v1::Welcome& welcome() const { return welcome_; }
  absl::Duration lease() const { return lease_; }
  Meter& meter() { return meter_; }

 private:
  using Stream = RpcStream<v1::AttendRequest, v1::AttendResponse>;

  Session(GroupOptions options, Endpoint endpoint, v1::Join join);
  absl::StatusOr<v1::AttendResponse> Ask(const v1::AttendRequest& request, Deadline& deadline);
  absl::StatusOr<v1::Welcome> Join(Deadline& deadline);
  absl::Status Beat(v1::Report report);
  void KeepAlive();

  const GroupOptions options_;
  const Endpoint endpoint_;
  const pid_t process_;
  Meter meter_;
  // Fixed once Connect returns.
  v1::Join join_;
  v1::Welcome welcome_;
  absl::Duration lease_ = absl::Seconds(10);

  std::unique_ptr<Stream> stream_;  // The thread's, while it runs.
  absl::Mutex closing_;
  std::thread thread_ ABSL_GUARDED_BY(closing_);
  mutable absl::Mutex mutex_;
  absl::Status ended_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradwire::client
